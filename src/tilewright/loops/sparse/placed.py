"""Kernels whose every result has its place beforehand: a dense tensor, or the values for an operand's own entries.

The loops are those of the result, then those of the reduction, whose sums stay in registers. A *free* loop is one that
no operand's entries depend on. One of those is taken a tile of vectors at a time, just outside the reduction.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilewright.dtypes import BOOL, F32, F64, U8, Size
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.loops.affine import ZERO, Affine, flatten, variable, variables
from tilewright.loops.expr import LOAD, Array, Expr, arithmetic_op, call, loads, replaced, rewrite, substitute, walk
from tilewright.loops.lower.procedure import Procedure, State, working_type
from tilewright.loops.lower.table import NestBuilder
from tilewright.loops.nest import new_array
from tilewright.loops.scopes import Values
from tilewright.loops.sizes import ceildiv, typical
from tilewright.loops.spans import Span, each_step, each_tile
from tilewright.loops.sparse.convert import by_length
from tilewright.loops.sparse.formula import FOLD, Fold, Formula, folded, is_needed, total_of
from tilewright.loops.sparse.knobs import Knobs
from tilewright.loops.sparse.order import Order, choose_order, in_that_order, is_loose, once, visits_all
from tilewright.loops.sparse.stored import index, sparse_procedure, tasks_for
from tilewright.loops.sparse.terms import accumulated, fold_range, has_fold, spread
from tilewright.loops.sparse.walk import Place, Share, Walker, value_offset, with_values
from tilewright.loops.vector_code import LANE
from tilewright.runtime.encoding import COMPRESSED, DENSE

SERIAL, OUTER, INNER, BOTH = range(4)
_MOST_VECTORS, _PARTIAL_SUMS, _LONG_ROW, _MUCH_REUSE, _AHEAD = 8, 8, 16, 32, 8


def _vector_loop(formula: Formula) -> int | None:
    """The result's last, if it is free. Otherwise the longest, for which the result is transposed."""
    free = formula.kept - {*formula.sparse_loops}
    last = [loop for each in formula.indices[-1:] for loop in each.variables & free if each.stride(loop) == 1]
    longest = max(free, key=lambda loop: typical(formula.extents[loop]), default=None)
    is_whole = longest is not None and any(each.variables == {longest} for each in formula.indices)
    return last[0] if last else longest if is_whole else None


def laid_out(b: NestBuilder, formula: Formula, term: Expr, loop: int, width: int = 0) -> Expr:
    """Each dense operand that is read again and again is copied, if need be, so that the loop runs along its memory.

    With a ``width``, each tile of the loop has a panel of its own.
    """
    extent = formula.extents.get(loop) or next(
        dict(x.data.loops)[loop] for x in _folds(term) if loop in dict(x.data.loops)
    )
    own = {each.array.values.storage for each in formula.operands}
    entries = max((each.array.usual_entries for each in formula.operands), default=0)

    def copied(load: Expr) -> Expr:
        if load.op != LOAD or load.data.array.storage in own or loop not in (offset := load.data.offset).variables:
            return load
        sizes = {a.of: a.by for each in offset.sums() for a, _ in each.terms if isinstance(a.of, int) and a.of != loop}
        reuse = entries / max(typical(math.prod(sizes.values())), 1)
        has_panels = (
            width and not is_symbolic(extent) and extent % width == 0 and extent > width and reuse >= _MUCH_REUSE
        )
        if not sizes or reuse < 1 or (offset.stride(loop) == 1 and not has_panels):
            return load
        step, at = width if has_panels else extent, variable(loop, extent)
        shape = extent // step, *sizes.values(), step

        def element(i: Sequence[Affine]) -> Expr:
            return substitute(load, {loop: i[0] * step + i[-1], **dict(zip(sizes, i[1:], strict=False))})

        others = (variable(number, size) for number, size in sizes.items())
        return b.map(shape, element).at(at // step, *others, at % step)

    return rewrite(term, copied)


def _folds(term: Expr) -> list[Expr]:
    return [each for each in walk(term) if each.op == FOLD]


def prepared_term(b: NestBuilder, formula: Formula, looped: set[int]) -> Expr:
    """Ready for a `Walker`. Any reduction that is not ``looped`` over is folded within the term."""
    inner = tuple((loop, size) for loop, size in formula.extents.items() if loop not in looped | formula.kept)
    term = with_values(formula, formula.term)
    term = folded(term, Fold(formula.combiner, inner)) if formula.combiner else term
    for loop in {each.data.loops[-1][0] for each in _folds(term) if each.data.loops}:
        term = laid_out(b, formula, term, loop)
    return b.policy.with_math_spelled(term)


def cycles(formula: Formula, term: Expr, lanes: int) -> Size:
    """Roughly, for the whole kernel."""
    folded_points = sum(math.prod(size for _, size in each.data.loops) for each in _folds(term))
    free = math.prod(size for loop, size in formula.extents.items() if loop in formula.kept - {*formula.sparse_loops})
    entries = sum(each.array.entries + each.array.parts[0].size for each in formula.operands)
    is_dense = formula.lattice.data is True
    points = math.prod(formula.extents[loop] for loop in formula.sparse_loops) if is_dense else entries
    return points * (2 + (free + folded_points) // lanes)


@dataclass(frozen=True)
class _Nest:
    """One task's loops."""

    code: Procedure
    walker: Walker
    formula: Formula
    inner: Order
    #: The free loop, and how many lanes it has.
    vector: int | None
    lanes: int
    #: For the innermost sparse loop: its lanes, and how many entries ahead it fetches.
    entry_lanes: int
    ahead: int
    target: Array
    offset: Affine
    #: Whether it adds to what is there. If not, this is applied to each total.
    adds: bool
    epilogue: Expr

    @property
    def _combiner(self) -> str:
        return self.formula.combiner or arithmetic_op("add", self.formula.term.dtype.widened)

    def _add(self, place: Place, *totals: Expr) -> State:
        if not self.formula.combiner:
            return place.terms
        return [accumulated(self._combiner, *pair) for pair in zip(totals, place.terms, strict=True)]

    def _term_at(self, place: Place, loop: int, number: int, at: Expr, lanes: int) -> Expr:
        if lanes > 1:
            return self.walker.vector_of_entries(place, loop, number, at, lanes)
        return self.walker.terms_at(self.walker.at_entry(place, loop, number, at))[0]

    def _innermost(self, share: Share | None, place: Place, *totals: Expr) -> State:
        walker, loop = self.walker, self.inner[-1]
        number = walker.lone_driver(place, loop)
        if number is None or share or (self.entry_lanes == 1 and not self.ahead):
            return walker.over(place, [loop], self._add, *totals, share=share)
        first, end = walker.entries_of(place, number)
        if self.entry_lanes > 1:
            term = partial(self._term_at, place, loop, number)
            return [fold_range(self.code, first, end, self.entry_lanes, self._combiner, term, *totals)]

        def step(at: Expr, *totals: Expr) -> State:
            walker.prefetch(place, loop, number, at + self.ahead)
            return walker.guarded(walker.at_entry(place, loop, number, at), self._add, *totals)

        return self.code.between(first, end, step, *totals)

    def _totals(self, place: Place, lanes: Sequence[int], share: Share | None) -> State:
        start, inner = self.formula.start, self.inner
        is_long = start.dtype is F32 and self.vector is None and (len(inner) > 1 or not self.formula.kept)
        starts = [
            spread(self.code, start.to(F64) if is_long and self.formula.combiner else start, each) for each in lanes
        ]
        if not inner:
            totals = self.walker.over(
                place,
                [],
                lambda place, *_: [spread(self.code, x, n) for x, n in zip(place.terms, lanes, strict=True)],
                *[spread(self.code, start, n) for n in lanes],
            )
        else:
            body = partial(self._innermost, share if len(inner) == 1 else None)
            totals = self.walker.over(place, inner[:-1], body, *starts, share=share)
        return [each.to(start.dtype) for each in totals]

    def _write(self, place: Place, point: dict[int, Affine], total: Expr) -> None:
        offset = self.walker.offset(place, self.offset.substitute(point))
        if self.adds:
            value = call(self._combiner, self.code.read(self.target, offset).widen(), total.widen())
        else:
            value = substitute(substitute(self.epilogue, point), place.indices)
            value = replaced(value, total_of(total.dtype), self.code.known(total))
        self.code.write(self.target, offset, value.to(self.target.dtype))

    def row(self, span: Span, share: Share | None, place: Place) -> None:
        """All that lies within the result's loops."""

        def tile(first: Affine, size: int, _: Values) -> Values:
            widths = {start: min(self.lanes, size - start) for start in range(0, size, self.lanes)}
            points = [
                {} if self.vector is None else {self.vector: first + n + variable(LANE, x)} for n, x in widths.items()
            ]
            terms = [substitute(place.terms[0], point) for point in points]
            totals = self._totals(replace(place, terms=terms), [x * (x > 1) for x in widths.values()], share)
            for point, total in zip(points, totals, strict=True):
                self._write(place, point, total)
            return []

        each_step(self.code, span, span.size, tile, [], self.lanes)

    def entries(self, loop: int, place: Place) -> None:
        """For a result with an operand's own entries: the last loop, a vector of those at a time."""
        walker, code, lanes = self.walker, self.code, self.entry_lanes
        if (number := walker.lone_driver(place, loop)) is None:
            walker.over(place, [loop], partial(self.row, Span.whole(1), None))
            return
        first, end = walker.entries_of(place, number)

        def write(width: int, at: Expr) -> None:
            value = self._term_at(place, loop, number, at, width).to(self.target.dtype)
            code.write(self.target, code.place(at) + variable(LANE, width), value)

        count = code.known((end - first) / lanes)
        code.between(index(0), count, lambda n: write(lanes, first + n * lanes))
        code.between(first + count * lanes, end, partial(write, 1))


class _Kernel:
    def __init__(self, b: NestBuilder, formula: Formula, order: Order, knobs: Knobs, vector: int | None) -> None:
        self._b, self._formula, self._knobs, self.vector = b, formula, knobs, vector
        self._lanes = b.policy.vector_bytes // working_type(formula.term.dtype).bytes
        depth = max((turn + 1 for turn, loop in enumerate(order) if loop in formula.kept), default=0)
        free = [loop for loop in formula.extents if loop not in order and loop != vector]
        whole = [loop for loop in free if any(each.variables == {loop} for each in formula.indices)]
        #: The free loops are tasks, but for those within a block.
        self._outermost, self._outer = whole, (*order[:depth], *(x for x in free if x in formula.kept - {*whole}))
        self._inner = (*order[depth:], *(loop for loop in free if loop not in formula.kept and vector is not None))
        loose = {loop for each in formula.operands if is_loose(each.array) for loop in each.sparse_loops}
        self._repeated = [loop for loop in self._outer if loop in loose or loop not in formula.kept]
        self._term, self._sparse_depth = prepared_term(b, formula, {*self._outer, *self._inner}), depth
        self._work = cycles(formula, self._term, self._lanes)
        self.parallel = knobs("parallel", OUTER if vector is None else BOTH, range(2 if vector is None else 4))

    @property
    def adds(self) -> bool:
        """Whether it may come to one element of the result more than once."""
        return bool(self._repeated)

    @property
    def is_whole(self) -> bool:
        """Whether it writes each element just once."""
        return not self.adds and visits_all(self._formula, self._outer)

    @property
    def shares_rows(self) -> bool:
        """Whether tasks that divide its outermost loop write apart."""
        return bool(self._sparse_depth) and self._outer[0] not in self._repeated

    def _tile(self) -> int:
        """Of the free loop. As many vectors as the registers hold, or fewer if the operands then stay in the cache."""
        if self.vector is None:
            return 1
        extent, lanes = typical(self._formula.extents[self.vector]), self._lanes
        most, cache = min(_MOST_VECTORS, ceildiv(extent, lanes)), self._b.policy.cache_bytes
        rows = max(
            (typical(x.data.array.size) // extent for x in loads(self._term) if self.vector in x.data.offset.variables),
            default=0,
        )
        fitting = (n for n in (most, most // 2) if n and rows * n * self._b.policy.vector_bytes <= cache)
        return lanes * self._knobs("vectors", next(fitting, most), range(1, min(ceildiv(extent, lanes), 12) + 1))

    def _entry_lanes(self, loop: int | None) -> int:
        operands = self._formula.operands
        if self.vector is not None or len(operands) != 1 or operands[0].loops[-1:] != [loop] or has_fold(self._term):
            return 1
        if operands[0].array.encoding.entry_size(operands[0].array.shape) != 1 or loop is None:
            return 1
        rows = math.prod(typical(self._formula.extents[each]) for each in operands[0].loops[:-1] if each is not None)
        is_long = operands[0].array.usual_entries >= _LONG_ROW * rows
        return self._knobs("entry_lanes", self._lanes if is_long else 1, (1, 2, 4, 8, 16))

    def _ahead(self) -> int:
        """Rows that are picked from an operand too large for the caches are fetched early."""
        if self.vector is None or not self._inner:
            return 0
        largest = max(
            (
                typical(x.data.array.size) * x.dtype.bytes
                for x in loads(self._term)
                if self.vector in x.data.offset.variables
            ),
            default=0,
        )
        return self._knobs("prefetch", _AHEAD * (largest > 16 * self._b.policy.cache_bytes), (0, 4, 8, 16))

    def build(self, target: Array, offset: Affine, epilogue: Expr, *, is_own: bool = False, copies: int = 1) -> None:
        """With ``is_own``, it fills an operand's entries. With ``copies``, each task sums into one of its own."""
        b, formula, vector, tile = self._b, self._formula, self.vector, self._tile()
        term = self._term if vector is None else laid_out(b, formula, self._term, vector, tile)
        columns, is_by_rows = Span.whole(1 if vector is None else formula.extents[vector]), self.parallel & OUTER
        tiles = columns.count(tile) if self.parallel & INNER else 1
        others = [formula.extents[loop] for loop in self._outermost]
        is_shared = is_by_rows and self._sparse_depth and (self.shares_rows or is_own)
        parts = tasks_for(self._work // typical(tiles * math.prod(others))) if is_shared else copies
        last = self._outer[-1:] if is_own and not self._inner and len(self._outer) > 1 else self._inner[-1:]
        entry_lanes, ahead, is_whole = self._entry_lanes(*last or [None]), self._ahead(), self.is_whole and not is_own
        start = None if is_whole or is_own else b.map(target.shape, lambda _: formula.start.to(target.dtype))
        arrays, epilogue = [each.array for each in formula.operands], b.policy.with_math_spelled(epilogue)
        tasks = [*others, tiles, parts]
        with sparse_procedure(b, "kernel", tasks, arrays, [term, epilogue], [target], start) as (code, numbers):
            *outermost, column, part = numbers
            walker, share = Walker(code, formula, self._lanes if vector is None else 1), Share(index(part), parts)
            own = offset + part * (target.size // copies) * (copies > 1)
            lanes, adds = 1 if vector is None else self._lanes, self.adds and not is_own
            nest = _Nest(
                code, walker, formula, self._inner, vector, lanes, entry_lanes, ahead, target, own, adds, epilogue
            )
            place = walker.start([term], dict(zip(self._outermost, outermost, strict=True)))

            def row(place: Place) -> None:
                inner_share = None if self._sparse_depth else share
                if self.parallel & INNER or vector is None:
                    nest.row(columns.tile(code, tile, column), inner_share, place)
                else:
                    each_tile(code, columns, tile, lambda span: nest.row(span, inner_share, place))

            if is_own and entry_lanes > 1 and not self._inner:
                walker.over(place, self._outer[:-1], partial(nest.entries, self._outer[-1]), share=share)
            else:
                walker.over(place, self._outer, row, share=share if self._sparse_depth else None, all_points=is_whole)


def _reordered(b: NestBuilder, formula: Formula, order: Order, knobs: Knobs) -> Formula:
    """A weight with short rows of many lengths would spend its time on branches that were not foreseen."""
    if len(formula.operands) != 1 or not order or order[0] not in formula.kept or formula.kept & {*order[1:]}:
        return formula
    x = formula.operands[0].array
    is_csr = [level.kind for level in x.encoding.levels] == [DENSE, COMPRESSED] and len(order) == 2
    if not (x.is_weight and is_csr and is_needed(formula.lattice, 0)):
        return formula
    is_short = x.usual_entries < 2 * _LONG_ROW * x.positions(1).size
    wanted = knobs("reorder", int(is_short and len(formula.kept) == 1), (0, 1))
    return formula.with_arrays([once(b, x, "by length", lambda: by_length(b, x))]) if wanted else formula


def dense_result(b: NestBuilder, formula: Formula, knobs: Knobs) -> Array:
    free = math.prod(
        typical(size) for loop, size in formula.extents.items() if loop in formula.kept - {*formula.sparse_loops}
    )

    def write(order: Order) -> float:
        is_scattered = [loop in formula.kept for loop in order] != sorted(
            (x in formula.kept for x in order), reverse=True
        )
        return is_scattered * (2 + free / 4)

    order = choose_order(formula, formula.sparse_loops, write)
    formula = _reordered(b, in_that_order(b, formula, order, order), order, knobs)
    kernel, shape, total = (
        _Kernel(b, formula, order, knobs, _vector_loop(formula)),
        formula.shape,
        total_of(formula.term.dtype),
    )
    dims = sorted(range(len(shape)), key=lambda dim: kernel.vector in formula.indices[dim].variables)
    held = tuple(shape[dim] for dim in dims)
    offset = flatten(tuple(formula.indices[dim] for dim in dims), held)
    if kernel.is_whole and order[:1] != () and kernel.shares_rows and offset == flatten(formula.indices, shape):
        result = new_array(shape, U8 if formula.epilogue.dtype is BOOL else formula.epilogue.dtype)
        kernel.build(result, offset, substitute(formula.epilogue, dict(enumerate(formula.indices))))
        return result
    entries = sum(each.array.usual_entries for each in formula.operands)
    is_small = 4 * _PARTIAL_SUMS * typical(math.prod(shape)) <= entries * free and entries >= 1 << 14
    copies = _PARTIAL_SUMS if is_small and order and kernel.parallel & OUTER and not kernel.shares_rows else 1
    sums = new_array((copies, *held), working_type(total.dtype))
    kernel.build(sums, offset, total, copies=copies)
    if copies > 1:
        parts, combiner = sums, formula.combiner or arithmetic_op("add", sums.dtype)
        how = next(
            name for name in ("add", "max", "min", "or", "and") if arithmetic_op(name, total.dtype.widened) == combiner
        )
        sums = b.reduce((1, *held), (copies,), how, lambda i, r: parts.at(*r, *i[1:]))
    found = sums.at(ZERO, *(variables(shape)[dim] for dim in dims)).to(total.dtype)
    return b.map(shape, lambda _: replaced(formula.epilogue, total, found))


def own_values(
    b: NestBuilder, formula: Formula, number: int, is_loose_enough: bool, knobs: Knobs
) -> tuple[Formula, Array]:
    """The result's values, if its entries are just that operand's. The formula has the operands as they were read."""
    own = tuple(loop for loop in formula.operands[number].loops if loop is not None)
    order = tuple(dict.fromkeys((*own, *formula.sparse_loops)))
    formula = in_that_order(b, formula, order, own if is_loose_enough else (), kept=number)
    offset, dtype = value_offset(formula, number), formula.epilogue.dtype
    vector = next((loop for loop in formula.kept - {*order} if offset.stride(loop) == 1), None)
    values = new_array(formula.operands[number].array.values.shape, U8 if dtype is BOOL else dtype)
    kernel = _Kernel(b, formula, order, knobs, vector)
    kernel.build(values, offset, substitute(formula.epilogue, dict(enumerate(formula.indices))), is_own=True)
    return formula, values
