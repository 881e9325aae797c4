"""How nests are best fused and lowered for a GPU, where a launch costs as much as reading ten megabytes."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from operator import mul

from tilewright.dtypes import DType
from tilewright.ir import block, host, ttir
from tilewright.loops.affine import Affine
from tilewright.loops.blocks import ordering, procedures
from tilewright.loops.blocks.folds import product_in
from tilewright.loops.blocks.formula import FOLD, Formula, FreeLoops, formula_of
from tilewright.loops.expr import CHECK, Expr, Storage, unguarded_loads, walk
from tilewright.loops.group import Group, with_one_row_dimension
from tilewright.loops.kernel import FusedKernel
from tilewright.loops.lower import sorts
from tilewright.loops.nest import Call, Flow, Nest, contraction, with_producers
from tilewright.loops.policy import LoopPolicy, Winograd
from tilewright.loops.sizes import ceildiv, typical

_LARGEST_FORMULA = 600
_USUAL_TILE, _PLAIN_TILE = 128, 16  # a side of a product's tile, and of another reduction's
_MOST_REPEATS, _LITTLE_WORK = 1.5, 1 << 14
_MOST_READING_ROWS = 1024  # up to which a product's right operand is computed again by each block that reads it
_FEWEST_CHANNELS = 16
_RUN, _FEWEST_RUNS, _FEW_RESULTS = 512, 8, 1 << 15


def _work(formula: Formula) -> int:
    """The terms of its reductions. One that runs in another's loop is repeated for each tile of what it lacks."""
    free, extents, counts = FreeLoops(), [typical(loop.extent) for loop in formula.loops], dict[Expr, int]()
    for outer in (x for x in walk(formula.body) if x.op == FOLD):
        for fold in (x for x in walk(outer) if x.op == FOLD):
            lacking = () if free[fold].isdisjoint(outer.data.loops) else free[outer] - free[fold]
            tiles = math.prod(
                ceildiv(extents[number], _USUAL_TILE if product_in(outer, free) else _PLAIN_TILE) for number in lacking
            )
            points = math.prod(extents[number] for number in {*free[fold], *fold.data.loops})
            counts[fold] = max(counts.get(fold, 0), points * tiles)
    return sum(counts.values())


def _reads_whole(reader: Nest, storage: Storage) -> bool:
    """Whether it is sure to read every element."""

    def covers(offset: Affine) -> bool:
        terms = sorted(offset.terms, key=lambda term: typical(term[1]))
        reached = accumulate((atom.by for atom, _ in terms), mul, initial=1)
        return offset.is_linear and [*(k for _, k in terms), storage.size] == list(reached)

    return any(covers(x.data.offset) for x in unguarded_loads(reader.body) if x.data.array.storage is storage)


def _keeps_checks(stages: Sequence[Nest]) -> bool:
    """A stage is computed only where it is read, and a check must be made everywhere."""
    whole = {stages[-1]}
    for stage in reversed(stages[:-1]):
        whole |= {stage} if any(_reads_whole(reader, stage.result.storage) for reader in whole) else set()
    return all(stage in whole for stage in stages if any(x.op == CHECK for x in walk(stage.body)))


def _with_long_loops(group: Group) -> Group:
    """A product's tile needs long loops: an image's rows of pixels become one, and so do a thin image's windows."""
    found = next(filter(None, (contraction(stage) for stage in group.stages if stage.shape == group.rows)), None)
    if found and found.rows and typical(group.rows[found.rows[-1]]) < _USUAL_TILE:
        group = with_one_row_dimension(group)

    def flat(stage: Nest) -> Nest:
        is_thin = len(stage.reduction) > 1 and typical(stage.reduction[-1]) < _FEWEST_CHANNELS
        return stage.reshaped(stage.shape, (math.prod(stage.reduction),)) if is_thin and contraction(stage) else stage

    return Group(list(map(flat, group.stages)), group.rows)


def _cheap_operands(group: Group) -> set[Storage]:
    """The right operands in a chain of products, such as attention's keys, that few blocks read."""
    products = [(stage, found) for stage in group.stages if (found := contraction(stage))]
    is_chain = len({stage.shape for stage, _ in products}) > 1 or any(
        x.combiner and not contraction(x) for x in group.stages
    )
    return {
        found.right.data.array.storage
        for stage, found in products
        if is_chain and typical(math.prod(stage.shape[dim] for dim in found.rows)) <= _MOST_READING_ROWS
    }


@dataclass
class BlockPolicy(LoopPolicy):
    #: Spells the math ops that the target lacks.
    expand: Callable[[Expr], Expr]
    #: The most that one kernel can be given, and the bytes beyond which a buffer counts as several.
    most_buffers: float = math.inf
    buffer_bytes: float = math.inf
    fewest_tasks = 64
    longest_lone_row = 1 << 17
    longest_streamed_side = 256
    fewest_packed_rows = 0
    widens_left_operand = False
    reads_through_padding = True
    operand_alignment = block.ALIGNMENT
    cache_line_bytes = 128
    flops_per_byte = 100

    def __post_init__(self) -> None:
        self.lowerings = {
            ttir.Sort: partial(sorts.sort, order=ordering.order),
            host.FirstSorted: partial(sorts.first_sorted, order=ordering.order),
            host.AtRank: partial(sorts.at_rank, find=ordering.at_rank),
            ttir.Cumsum: ordering.running_total,
            ttir.Cumprod: ordering.running_total,
            ttir.Scatter: procedures.scatter,
            host.Assert: procedures.assertion,
        }

    def panel_width(self, columns: int, sum_type: DType) -> int:
        return 0

    def winograd(self, height: int, width: int, inputs: int, outputs: int) -> Winograd | None:
        return None

    def sum_run(self, results: int, terms: int) -> int | None:
        return _RUN if terms >= _FEWEST_RUNS * _RUN and results <= _FEW_RESULTS else None

    def can_fuse(self, group: Group) -> bool:
        reads = {x for stage in group.stages for x in stage.reads} - {stage.result.storage for stage in group.stages}
        sizes = (typical(x.size) * x.dtype.bytes for x in (*reads, group.stages[-1].result.storage))
        if not _keeps_checks(group.stages) or sum(1 + size // self.buffer_bytes for size in sizes) >= self.most_buffers:
            return False
        formula = formula_of(FusedKernel([], group.stages, len(group.rows)))
        plain = sum(typical(stage.points) for stage in group.stages if stage.combiner)
        is_small = sum(1 for _ in walk(formula.body)) <= _LARGEST_FORMULA
        return is_small and _work(formula) <= plain * _MOST_REPEATS + _LITTLE_WORK

    def arrange(self, groups: Sequence[Group | Call], flow: Flow) -> list[Group | Call]:
        def reads(each: Group | Call) -> set[Storage]:
            return {x for step in (each.stages if isinstance(each, Group) else [each]) for x in step.reads}

        readers = Counter([*(x for each in groups for x in reads(each)), *(x.storage for x in flow.results)])
        maps, arranged = dict[Storage, Group](), list[Group | Call]()
        for each in groups:
            if isinstance(each, Group):
                each = _with_long_loops(each)
                taken = [maps[x] for x in _cheap_operands(each) if x in maps and readers[x] == 1]
                producers = {x.stages[0].result.storage: x.stages[0] for x in taken}
                each = Group([replace(x, body=with_producers(x.body, producers)) for x in each.stages], each.rows)
                arranged = [x for x in arranged if not any(x is other for other in taken)] if taken else arranged
                first, *others = each.stages
                if not (others or first.combiner or first.pinned or any(x.op == CHECK for x in walk(first.body))):
                    maps[first.result.storage] = each
            arranged.append(each)
        return arranged
