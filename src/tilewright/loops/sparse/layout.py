"""Gives each sparse operand an encoding that its loops can read: converted, sorted or as it is."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import starmap
from typing import TypeVar

from tilewright.loops.lower.table import NestBuilder
from tilewright.loops.sparse.convert import convert, in_order
from tilewright.loops.sparse.formula import Formula, Operand, is_linear, is_needed
from tilewright.loops.sparse.order import Order, follows, is_modest
from tilewright.loops.sparse.stored import SparseArray
from tilewright.runtime.encoding import COMPRESSED, DENSE, Encoding, Level

_T = TypeVar("_T")


def once(b: NestBuilder, x: SparseArray, what: Hashable, make: Callable[[], _T]) -> _T:
    """Kernels that want the same copy of a tensor share it."""
    if (key := (what, x.encoding, x.shape, *x.parts)) not in b.shared:
        b.shared[key] = make()
    return b.shared[key]  # type: ignore[no-any-return]


def _stored_as(b: NestBuilder, x: SparseArray, levels: Iterable[Level], entries: int) -> SparseArray:
    """With indices as narrow as they can be."""
    encoding = Encoding.narrowest(tuple(levels), x.shape).canonical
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
    for _ in formula.operands:  # so may sorting one
        formula = formula.with_arrays(list(starmap(readable, enumerate(formula.operands))))
    return formula
