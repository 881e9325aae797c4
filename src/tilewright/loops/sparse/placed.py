"""The loops of a kernel whose every result has its place beforehand.

They are those of the result, then those of the reduction, whose sums stay in registers. A *free* loop is one that no
operand's entries depend on. One of those is taken a tile of vectors at a time, just outside the reduction.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import NamedTuple

from tilewright.dtypes import F32, F64
from tilewright.loops.affine import Affine, variable
from tilewright.loops.code import lanes_of
from tilewright.loops.expr import Array, Expr, call, replaced, substitute
from tilewright.loops.lower.procedure import Procedure, State, working_type
from tilewright.loops.lower.table import NestBuilder
from tilewright.loops.scopes import Values
from tilewright.loops.sizes import ceildiv, typical
from tilewright.loops.spans import Span, each_step, each_tile
from tilewright.loops.sparse.formula import Formula, total_of
from tilewright.loops.sparse.knobs import Knobs
from tilewright.loops.sparse.layout import is_loose
from tilewright.loops.sparse.operands import cycles, laid_out, largest_operand, prepared_term
from tilewright.loops.sparse.order import Order, visits_all
from tilewright.loops.sparse.stored import index, sparse_procedure, tasks_for
from tilewright.loops.sparse.terms import accumulated, fold_range, has_fold, spread
from tilewright.loops.sparse.walk import Place, Share, Walker
from tilewright.loops.vector_code import LANE

#: The bits of the knob ``parallel``: the outermost loop is shared by entries, and the free loop by tiles.
OUTER, INNER = 1, 2
_MOST_VECTORS, _LONG_ROW, _AHEAD, _BEYOND_CACHE = 8, 16, 8, 16


class Destination(NamedTuple):
    array: Array
    offset: Affine
    #: Of each total. With None, the total is added to what is there.
    epilogue: Expr | None
    #: What the array starts as, if the kernel leaves any of it alone.
    start: Array | None = None
    #: How many times over it holds the result, so that each task can sum into its own.
    copies: int = 1


@dataclass(frozen=True)
class Placed:
    b: NestBuilder
    formula: Formula
    order: Order
    knobs: Knobs
    #: The free loop that is taken in vectors.
    vector: int | None
    #: Whether the result is the values for an operand's own entries, and not a dense tensor.
    is_own: bool = False
    #: By how much its operands' room is likely to exceed their entries.
    slack: int = 1

    @cached_property
    def lanes(self) -> int:
        return self.b.policy.vector_bytes // working_type(self.formula.term.dtype).bytes

    @cached_property
    def _depth(self) -> int:
        """How many loops of the order it takes to reach an element of the result."""
        return max((turn + 1 for turn, loop in enumerate(self.order) if loop in self.formula.kept), default=0)

    @cached_property
    def _free(self) -> list[int]:
        return [loop for loop in self.formula.extents if loop not in self.order and loop != self.vector]

    @cached_property
    def _outermost(self) -> list[int]:
        """The other free loops of the result, which are tasks, but for those within a block."""
        return [loop for loop in self._free if any(each.variables == {loop} for each in self.formula.indices)]

    @cached_property
    def outer(self) -> Order:
        return *self.order[: self._depth], *(x for x in self._free if x in self.formula.kept - {*self._outermost})

    @cached_property
    def inner(self) -> Order:
        """With no vector loop, a dense reduction is folded within the term."""
        dense = (loop for loop in self._free if loop not in self.formula.kept and self.vector is not None)
        return *self.order[self._depth :], *dense

    @cached_property
    def _repeated(self) -> list[int]:
        """The outer loops that may come to one element of the result more than once."""
        loose = {loop for each in self.formula.operands if is_loose(each.array) for loop in each.sparse_loops}
        return [loop for loop in self.outer if (loop in loose or loop not in self.formula.kept) and not self.is_own]

    @property
    def is_whole(self) -> bool:
        """Whether it writes each element of a dense result just once."""
        return not self.is_own and not self._repeated and visits_all(self.formula, self.outer)

    @property
    def shares_rows(self) -> bool:
        """Whether tasks that divide its outermost loop write apart."""
        return bool(self._depth) and self.outer[0] not in self._repeated

    @cached_property
    def parallel(self) -> int:
        every = OUTER if self.vector is None else OUTER | INNER
        return self.knobs("parallel", every, range(every + 1))

    @cached_property
    def _term(self) -> Expr:
        return prepared_term(self.b, self.formula, {*self.outer, *self.inner})

    @cached_property
    def tile(self) -> int:
        """Of the free loop. As many vectors as the registers hold, or fewer if the operands then stay in the cache."""
        if self.vector is None:
            return 1
        extent = typical(self.formula.extents[self.vector])
        vectors, column = ceildiv(extent, self.lanes), largest_operand(self.formula, self._term, self.vector) // extent
        most = min(vectors, _MOST_VECTORS)
        fitting = (n for n in (most, most // 2) if n and column * n * self.lanes <= self.b.policy.cache_bytes)
        return self.lanes * self.knobs("vectors", next(fitting, most), range(1, min(vectors, 12) + 1))

    @cached_property
    def last(self) -> int | None:
        """The innermost loop, if it is one that may be vectorized or run ahead of."""
        loops = self.outer[1:] if self.is_own and self.vector is None and not self.inner else self.inner
        return loops[-1] if loops and loops[-1] in self.order else None

    @cached_property
    def entry_lanes(self) -> int:
        if self.vector is not None or self.last is None or has_fold(self._term) or len(self.formula.operands) != 1:
            return 1
        array, loops = self.formula.operands[0].array, self.formula.operands[0].loops
        if loops[-1:] != [self.last] or array.encoding.entry_size(array.shape) != 1:
            return 1
        return self.knobs("entry_lanes", self.lanes if self._has_long_rows else 1, (1, 2, 4, 8, 16))

    @property
    def _has_long_rows(self) -> bool:
        rows = math.prod(typical(self.formula.extents[each]) for each in self.order[:-1])
        return any(each.array.usual_entries >= _LONG_ROW * rows for each in self.formula.operands)

    @cached_property
    def unroll(self) -> int:
        """Of the innermost loop, where a narrow tile has too few sums to keep the processor busy."""
        if self.vector is None or self.tile > 2 * self.lanes:
            return 1
        return self.knobs("unroll", 4 * self.lanes // self.tile if self._has_long_rows else 1, (1, 2, 4))

    @cached_property
    def ahead(self) -> int:
        """Rows that are picked from an operand too large for the caches are fetched so many entries early."""
        if self.last is None or (self.vector is None and not has_fold(self._term)):
            return 0
        is_far = largest_operand(self.formula, self._term, self.last) > _BEYOND_CACHE * self.b.policy.cache_bytes
        return self.knobs("prefetch", _AHEAD * is_far, (0, 4, 8, 16))

    def build(self, target: Destination) -> None:
        b, formula, vector, term = self.b, self.formula, self.vector, self._term
        columns = Span.whole(1 if vector is None else formula.extents[vector])
        term = term if vector is None else laid_out(b, formula, term, vector, columns.size, self.tile)
        others = [
            *(formula.extents[x] for x in self._outermost),
            columns.count(self.tile) if self.parallel & INNER else 1,
        ]
        work = cycles(formula, self._term, self.lanes) // max(typical(math.prod(others)) * self.slack, 1)
        parts = tasks_for(work) if self.parallel & OUTER and self.shares_rows else target.copies
        epilogue = target.epilogue and b.policy.with_math_spelled(target.epilogue)
        arrays, formulas = [each.array for each in formula.operands], [term, *filter(None, [epilogue])]
        with sparse_procedure(b, "kernel", [*others, parts], arrays, formulas, [target.array], target.start) as made:
            code, (*outermost, column, part) = made
            walker, share = Walker(code, formula, self.lanes if vector is None else 1), Share(index(part), parts)
            offset = target.offset + part * (target.array.size // target.copies) * (target.copies > 1)
            task = _Task(self, code, walker, target._replace(offset=offset, epilogue=epilogue))
            place = walker.start([term], dict(zip(self._outermost, outermost, strict=True)))

            def row(place: Place) -> None:
                each = partial(task.row, place, None if self._depth else share)
                each(columns.tile(code, self.tile, column)) if self.parallel & INNER else each_tile(
                    code, columns, self.tile, each
                )

            if self.is_own and self.last in self.outer:
                walker.over(place, self.outer[:-1], partial(task.own_entries, row), share=share)
            else:
                walker.over(place, self.outer, row, share=share if self._depth else None, all_points=self.is_whole)
        self.knobs.note_procedure(b)


@dataclass(frozen=True)
class _Task:
    kernel: Placed
    code: Procedure
    walker: Walker
    target: Destination

    def _term_at(self, place: Place, number: int, at: Expr, lanes: int) -> Expr:
        walker, loop = self.walker, self.kernel.last
        assert loop is not None
        if lanes > 1:
            return walker.vector_of_entries(place, loop, number, at, lanes)
        return walker.terms_at(walker.at_entry(place, loop, number, at))[0]

    def _fetching(self, place: Place, number: int, body: Callable[..., State | None], at: Expr, *state: Expr) -> State:
        walker, loop = self.walker, self.kernel.last
        assert loop is not None
        if self.kernel.ahead:
            walker.prefetch(place, loop, number, at + self.kernel.ahead)
        return walker.guarded(walker.at_entry(place, loop, number, at), body, *state)

    def _add(self, lanes: Sequence[int], place: Place, *totals: Expr) -> State:
        if not (combiner := self.kernel.formula.combiner):
            return [spread(self.code, *pair) for pair in zip(place.terms, lanes, strict=True)]
        return [accumulated(combiner, *pair) for pair in zip(totals, place.terms, strict=True)]

    def _unrolled(self, first: Expr, end: Expr, step: Callable[..., State], totals: State) -> State:
        """Each copy of the step has sums of its own, so that none waits for another."""
        code, copies, formula, size = self.code, self.kernel.unroll, self.kernel.formula, len(totals)
        if copies > 1:

            def steps(number: Expr, *sums: Expr) -> State:
                return [x for n in range(copies) for x in step(first + number * copies + n, *sums[n * size :][:size])]

            starts = [spread(code, formula.start.to(each.dtype), lanes_of(code.emit(each))) for each in totals]
            sums = code.between(
                index(0), count := code.known((end - first) / copies), steps, *totals, *starts * (copies - 1)
            )
            first, totals = (
                first + count * copies,
                [reduce(partial(call, formula.joiner), sums[n::size]) for n in range(size)],
            )
        return code.between(first, end, step, *totals)

    def _innermost(self, add: Callable[..., State], place: Place, *totals: Expr) -> State:
        kernel, walker = self.kernel, self.walker
        if kernel.last is None or (number := walker.lone_driver(place, kernel.last)) is None:
            return walker.over(place, kernel.inner[-1:], add, *totals)
        first, end = walker.entries_of(place, number)
        if kernel.entry_lanes == 1:
            return self._unrolled(first, end, partial(self._fetching, place, number, add), totals)
        term = partial(self._term_at, place, number)
        return [fold_range(self.code, first, end, kernel.entry_lanes, kernel.formula.joiner, term, *totals)]

    def _totals(self, place: Place, lanes: Sequence[int], share: Share | None) -> State:
        """A sum over more than one row is made in f64, which keeps it accurate."""
        formula, inner, add = self.kernel.formula, self.kernel.inner, partial(self._add, lanes)
        is_long = inner and self.kernel.vector is None and (len(inner) > 1 or not formula.kept)
        start = formula.start.to(F64) if is_long and formula.start.dtype is F32 else formula.start
        loops, body = (inner, add) if len(inner) < 1 + bool(share) else (inner[:-1], partial(self._innermost, add))
        totals = self.walker.over(place, loops, body, *(spread(self.code, start, each) for each in lanes), share=share)
        return [each.to(formula.start.dtype) for each in totals]

    def _write(self, place: Place, point: dict[int, Affine], total: Expr) -> None:
        array, offset, epilogue, *_ = self.target
        offset = self.walker.offset(place, offset.substitute(point))
        if epilogue is None:
            value = call(
                self.kernel.formula.joiner, self.code.read(array, offset).to(total.widen().dtype), total.widen()
            )
        else:
            value = substitute(substitute(epilogue, point), place.indices)
            value = replaced(value, total_of(total.dtype), self.code.known(total))
        self.code.write(array, offset, value.to(array.dtype))

    def row(self, place: Place, share: Share | None, columns: Span) -> None:
        """All that lies within the result's loops."""
        vector, lanes = self.kernel.vector, min(self.kernel.lanes, self.kernel.tile)

        def tile(first: Affine, size: int, _: Values) -> Values:
            widths = {start: min(lanes, size - start) for start in range(0, size, lanes)}
            points = [{} if vector is None else {vector: first + n + variable(LANE, x)} for n, x in widths.items()]
            terms = [substitute(place.terms[0], point) for point in points]
            totals = self._totals(replace(place, terms=terms), [x * (x > 1) for x in widths.values()], share)
            for point, total in zip(points, totals, strict=True):
                self._write(place, point, total)
            return []

        each_step(self.code, columns, columns.size, tile, [], lanes)

    def own_entries(self, row: Callable[[Place], None], place: Place) -> None:
        """The last loop of a result that has an operand's own entries."""
        walker, code, loop, lanes = self.walker, self.code, self.kernel.outer[-1], self.kernel.entry_lanes
        if (number := walker.lone_driver(place, loop)) is None:
            walker.over(place, [loop], row)
            return
        first, end = walker.entries_of(place, number)

        def vector(at: Expr) -> None:
            value = self._term_at(place, number, at, lanes).to(self.target.array.dtype)
            code.write(self.target.array, code.place(at) + variable(LANE, lanes), value)

        if lanes > 1:
            count = code.known((end - first) / lanes)
            code.between(index(0), count, lambda n: vector(first + n * lanes))
            first = first + count * lanes
        code.between(first, end, partial(self._fetching, place, number, row))
