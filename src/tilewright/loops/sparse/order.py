"""Chooses the order of a formula's loops, and gives each operand an encoding that can be read in that order."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import permutations, starmap
from typing import TypeVar

from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.loops.lower.table import NestBuilder
from tilewright.loops.sizes import typical
from tilewright.loops.sparse.convert import convert, in_order
from tilewright.loops.sparse.formula import TRUE, Formula, Operand, is_linear, is_needed, measured
from tilewright.loops.sparse.stored import SparseArray
from tilewright.runtime.encoding import COMPRESSED, DENSE, Encoding, Level

_T = TypeVar("_T")
Order = tuple[int, ...]
#: What it costs to convert one entry, where visiting one costs 1.
CONVERSION = 30
_MOST_TRIED, _FEWEST_ROWS, _NARROW = 6, 1 << 16, 1 << 16
_ROWS_PER_ENTRY, _LIKELY_ROW = 16, 4


def is_modest(size: int, entries: int) -> bool:
    """Whether an array of that size is in proportion to the entries."""
    return size <= max(_FEWEST_ROWS, _ROWS_PER_ENTRY * entries)


def follows(operand: Operand, order: Order) -> bool:
    """Whether each sparse level is entered after those above it."""
    turns = [-1 if loop is None else order.index(loop) for loop in operand.loops]
    pairs = enumerate(zip(turns, operand.array.encoding.levels, strict=False))
    return all(turn == max(turns[: n + 1]) for n, (turn, level) in pairs if level.kind != DENSE and turn >= 0)


def _likely_entries(x: SparseArray) -> int:
    """An example may be nearly empty, and the order must also suit the calls that follow it."""
    shape = list(map(typical, x.shape))
    return max(x.usual_entries, min(_LIKELY_ROW * max(shape), math.prod(shape)) * is_symbolic(x.entries))


def _visits(formula: Formula, order: Order) -> list[float]:
    """About how often each loop's body runs, if each operand's entries are spread evenly."""
    counts = [1.0]
    for loop in order:
        extent = typical(formula.extents[loop])

        def fan(number: int, loop: int = loop, extent: int = extent) -> float:
            array, own = formula.operands[number].array, [x for x in order if x in formula.operands[number].loops]
            if loop not in own:
                return extent
            first = typical(formula.extents[own[0]])
            is_kept = follows(formula.operands[number], order) and not array.is_weight
            has_rows = array.encoding.levels[0].kind == DENSE if is_kept else is_modest(first, array.usual_entries)
            first = first if has_rows and len(own) > 1 else min(first, _likely_entries(array))  # empty rows count too
            return first if loop == own[0] else float((_likely_entries(array) / first) ** (1 / (len(own) - 1)))

        counts.append(counts[-1] * measured(formula.lattice, fan, extent))
    return counts


def choose_order(formula: Formula, loops: Sequence[int], write: Callable[[Order], float]) -> Order:
    """``write`` gives what each term costs to put in the result, in that order."""

    def cost(order: Order) -> float:
        visits, arrays = _visits(formula, order), (x.array for x in formula.operands if not follows(x, order))
        conversions = sum(_likely_entries(each) * (0.1 if each.is_weight else CONVERSION) for each in arrays)
        return sum(visits) + (visits[-1] + 1) * write(order) + conversions

    firsts = ([x for x in each.loops if x is not None] for each in formula.operands)
    likely = (tuple(dict.fromkeys((*first, *loops))) for first in ([], *firsts))
    return min(permutations(loops) if len(loops) <= _MOST_TRIED else likely, key=cost)


def once(b: NestBuilder, x: SparseArray, what: Hashable, make: Callable[[], _T]) -> _T:
    """Kernels that want the same copy of a tensor share it."""
    if (key := (what, x.encoding, x.shape, *x.parts)) not in b.shared:
        b.shared[key] = make()
    return b.shared[key]  # type: ignore[no-any-return]


def _stored_as(b: NestBuilder, x: SparseArray, levels: Iterable[Level], entries: int) -> SparseArray:
    """With indices as narrow as they can be."""
    own = tuple(levels)
    is_narrow = all(level.size(x.shape) <= _NARROW for level in own if level.kind != DENSE)
    encoding = Encoding(own, 32, 16 if is_narrow else 32).canonical
    if x.checked is None and x.encoding == encoding:
        return x
    return once(b, x, encoding, lambda: convert(b, x, SparseArray.new(encoding, x.shape, x.values.dtype, entries)))


def _compressed(x: SparseArray, levels: Sequence[Level]) -> list[Level]:
    """With a position for every row, unless there are far more rows than entries."""
    has_rows = len(levels) > 1 and is_modest(levels[0].size(x.shape), x.usual_entries)
    kinds = [DENSE if has_rows else COMPRESSED, *[COMPRESSED] * (len(levels) - 1)]
    return [Level(x.dim, kind, x.block, x.is_within) for x, kind in zip(levels, kinds, strict=True)]


def without_blocks(b: NestBuilder, formula: Formula, *, only_unlike: bool) -> Formula:
    """A loop can be cut into blocks only if all of its operands cut it alike."""

    def plain(operand: Operand, blocks: dict[int, set[int]]) -> SparseArray:
        x, levels = operand.array, operand.array.encoding.levels
        is_unlike = any(len(blocks[loop]) > 1 for each in operand.indices for loop in each.variables)
        if not any(level.block for level in levels) or (only_unlike and not is_unlike):
            return x
        dims = dict.fromkeys(level.dim for level in levels)
        return _stored_as(b, x, _compressed(x, [Level(dim, DENSE) for dim in dims]), x.values.size)

    for _ in formula.operands:
        blocks = formula.blocks()
        formula = formula.with_arrays([plain(each, blocks) for each in formula.operands])
    return formula


def is_loose(x: SparseArray) -> bool:
    return x.encoding != x.encoding.canonical


def _may_stay_loose(formula: Formula, number: int, unordered: Iterable[int]) -> bool:
    """Whether its entries can be taken one by one, as they come."""
    own, others = formula.operands[number].sparse_loops, formula.operands[:number] + formula.operands[number + 1 :]
    is_alone = {*own} <= {*unordered} - {loop for each in others for loop in each.sparse_loops}
    return is_alone and formula.is_sum and is_needed(formula.lattice, number) and is_linear(formula.term, number)


def in_that_order(
    b: NestBuilder, formula: Formula, order: Order, unordered: Iterable[int], kept: int | None = None
) -> Formula:
    """The result does not mind in what order the loops ``unordered`` run. The operand ``kept`` keeps its levels."""

    def relaid(operand: Operand) -> SparseArray:
        x, levels, last = operand.array, operand.array.encoding.levels, operand.array.encoding.last + 1
        pairs = zip(levels, operand.loops, strict=False)
        turns = {level: -1 if loop is None else order.index(loop) for level, loop in pairs}
        own = [*_compressed(x, sorted(turns, key=turns.__getitem__)), *levels[last:]] if last else levels
        return _stored_as(b, x, own, x.entries)

    def readable(number: int, operand: Operand) -> SparseArray:
        x, levels = operand.array, operand.array.encoding.levels
        if not is_loose(x) or (not x.is_weight and _may_stay_loose(formula, number, unordered)):
            return x
        has_runs = not all(level.is_unique for level in levels[: x.encoding.last])
        return relaid(operand) if has_runs and number != kept else once(b, x, "in order", lambda: in_order(b, x))

    # A conversion may make another level sparse, so the conversions come first.
    stays = [n == kept or (follows(x, order) and not x.array.is_weight) for n, x in enumerate(formula.operands)]
    formula = formula.with_arrays(
        x.array if stay else relaid(x) for x, stay in zip(formula.operands, stays, strict=True)
    )
    return formula.with_arrays(starmap(readable, enumerate(formula.operands)))


def visits_all(formula: Formula, loops: Iterable[int]) -> bool:
    """Whether each of the loops takes every value, once."""
    listed = {loop for x in formula.operands for loop in x.sparse_loops}
    return listed.isdisjoint(loops) or formula.lattice is TRUE
