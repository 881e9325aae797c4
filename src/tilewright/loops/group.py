"""Epilogue and row fusion: nests that can run tile by tile together become the stages of one kernel.

The stages share their leading dimensions, the *rows*. A stage reads an earlier one only within its own row, so a
tile of rows needs only a tile of each intermediate. That one rule fuses a product with its bias and activation, the
passes of a norm, and all of attention, whose scores then exist a few rows at a time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
from operator import mul

from tilewright.dtypes import Shape, Size
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.loops.affine import Affine, flatten, variables
from tilewright.loops.expr import GUARD, LOAD, Expr, Storage
from tilewright.loops.nest import Call, Flow, Nest, contraction, weight_only
from tilewright.loops.normalize import normalize
from tilewright.loops.policy import LoopPolicy
from tilewright.loops.sizes import at_least, divides, exactly, modest, typical

_MOST_STAGES = 16
_LONG_ROW = 1 << 18
_MUCH_WORK = 1 << 17


@dataclass
class Group:
    stages: list[Nest]
    rows: Shape


def within_row(offset: Affine, rows: Shape, size: int) -> Affine:
    """An offset into an array of that size, counted from the start of the current row."""
    return offset - flatten(variables(rows), rows) * (size // math.prod(rows))


def _guarded_loads(body: Expr) -> Iterator[tuple[Expr, tuple[Affine, ...]]]:
    """Each load, with the margins that are not negative wherever it runs."""
    pending: list[tuple[Expr, tuple[Affine, ...]]] = [(body, ())]
    seen = set()
    while pending:
        expr, margins = item = pending.pop()
        if item in seen:
            continue
        seen.add(item)
        if expr.op == GUARD:
            pending += [(expr.args[0], (*margins, expr.data)), (expr.args[1], (*margins, -1 - expr.data))]
            continue
        pending += [(arg, margins) for arg in expr.args]
        if expr.op == LOAD:
            yield item


def _is_within(offset: Affine, size: Size, margins: tuple[Affine, ...]) -> bool:
    known = (Affine(), *margins)
    is_above = any(at_least((offset - each).bounds[0]) for each in known)
    return is_above and any(at_least(size - 1, (offset + each).bounds[1]) for each in known)


def _leaves_threads_idle(rows: Size, stages: list[Nest], policy: LoopPolicy) -> bool:
    """Rows whose number comes at run time may be few, which matters only if each is long."""
    longest = _LONG_ROW if is_symbolic(rows) else policy.longest_lone_row
    is_long = sum(typical(stage.points) for stage in stages) > typical(rows) * longest
    return modest(rows) < policy.fewest_tasks and is_long


def _is_worth_sharing(producer: Nest, rows: Size) -> bool:
    """Whether it is much work, and would have more rows by itself."""
    return typical(producer.points) >= _MUCH_WORK and typical(producer.result.size) > typical(rows)


def _cuts(shape: Shape) -> set[int]:
    return set(accumulate(shape, mul))


def _cut_at(nest: Nest, cuts: set[int]) -> Nest | None:
    """The nest with its loops split so that leading dimensions multiply to each cut, if they can be."""
    ends = sorted({1} | cuts | _cuts(nest.shape), key=typical)
    if ends[-1] != nest.result.size or not all(starmap(divides, pairwise(ends))):
        return None
    shape = tuple(end // start for start, end in pairwise(ends))
    return None if contraction(nest) and shape[-1] != nest.shape[-1] else nest.reshaped(shape)


def _needs_panels(nest: Nest, static: set[Storage], policy: LoopPolicy) -> bool:
    """Whether it is a contraction that must be tiled by columns as well as by rows."""
    found = contraction(nest)
    if found is None:
        return False
    # Weights are worth keeping in the cache a panel at a time, unless there is a small set for each batch or head.
    weights = found.right.data.array.storage in static and not found.rows.start
    return weights or min(typical(nest.shape[-1]), typical(math.prod(nest.reduction))) > policy.longest_streamed_side


def _is_one_tiling(stages: list[Nest], rows: Shape, static: set[Storage], policy: LoopPolicy) -> bool:
    products = [(stage, found) for stage in stages if (found := contraction(stage))]
    if not any(stage.shape == rows or _needs_panels(stage, static, policy) for stage, _ in products):
        return True
    alike = len({found.rows for _, found in products}) == 1 and len(products) == sum(bool(s.combiner) for s in stages)
    return alike and all(stage.shape == rows for stage in stages)


def _joined(group: Group, producer: Nest, static: set[Storage], policy: LoopPolicy) -> Group | None:
    storage = producer.result.storage
    if any((found := contraction(stage)) and found.right.data.array.storage is storage for stage in group.stages):
        return None
    uses = [use for stage in group.stages for use in _guarded_loads(stage.body) if use[0].data.array.storage is storage]
    if any(load.args for load, _ in uses):
        return None
    for depth in range(len(group.rows), -1, -1):
        rows = group.rows[:depth]
        count = math.prod(rows)
        is_costly = depth < len(group.rows) or group.stages[-1].packed_dims or _is_worth_sharing(producer, count)
        if is_costly and _leaves_threads_idle(count, [producer, *group.stages], policy):
            break
        if (each := exactly(storage.size, count)) is None or not all(
            _is_within(within_row(load.data.offset, rows, storage.size), each, margins) for load, margins in uses
        ):
            continue
        cuts = _cuts(rows) | {cut for cut in _cuts(producer.shape) if divides(cut, count)}
        stages = [cut for stage in (producer, *group.stages) if (cut := _cut_at(stage, cuts))]
        if len(stages) <= len(group.stages):
            continue
        rows, *others = {stage.shape[: len(cuts)] for stage in stages}
        if not others and math.prod(rows) == count and _is_one_tiling(stages, rows, static, policy):
            return joined if policy.can_fuse(joined := Group(stages, rows)) else None
    return None


def with_one_row_dimension(group: Group) -> Group:
    """Merges a contraction's row dimensions, so that a register tile can run across the edge of an image."""
    found = next(filter(None, (contraction(stage) for stage in group.stages if stage.shape == group.rows)), None)
    if found is None or len(found.rows) < 2:
        return group
    shape = (*group.rows[: found.rows.start], math.prod(group.rows[found.rows.start : -1]), group.rows[-1])
    return Group([stage.reshaped(shape) for stage in group.stages], shape)


def group(flow: Flow, weights: set[Storage], policy: LoopPolicy, *, may_join: bool) -> list[Group | Call]:
    """From the last nest back, each joins the kernel of its readers if they are all in one."""
    static = weight_only(flow, weights)
    found: list[Group | Call] = []
    readers: dict[Storage, set[int]] = {}
    results = {result.storage for result in flow.results}
    for step in reversed(flow.steps):
        home, joined = len(found), None
        if isinstance(step, Nest):
            nest, storage = step if step.packed_dims else normalize(step), step.result.storage
            only, *others = readers.get(storage) or [0]
            reader = None if others or nest.pinned or storage in results else found[only]
            if may_join and isinstance(reader, Group) and len(reader.stages) < _MOST_STAGES:
                same_time = (storage in static) == (reader.stages[-1].result.storage in static)
                joined = _joined(reader, nest, static, policy) if same_time else None
            if joined:
                home, found[only] = only, joined
            else:
                # A matrix that has no layout yet has no rows, so its copy shares only the batch.
                found.append(Group([nest], nest.shape[: len(nest.shape) - nest.packed_dims]))
        else:
            found.append(step)
        for storage in step.reads:
            readers.setdefault(storage, set()).add(home)
    return policy.arrange(found[::-1], flow)
