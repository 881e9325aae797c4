"""Kernels that find out where their result has entries. Each task but the last first counts its own.

If the result's loops all come before the reduction's, entries are appended as they come. If only its last loop lies
within a reduction, as in a product of two matrices, a *workspace* gathers each row. Otherwise every term is listed, and
a conversion sorts the list and adds it up.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tilewright.dtypes import I32, I64, INDEX, Size
from tilewright.ir.parameters.sizes import is_symbolic, smaller
from tilewright.loops.affine import ZERO, flatten, variable
from tilewright.loops.code import THREADS
from tilewright.loops.expr import PARAMETER, Expr, constant, make, replaced, select
from tilewright.loops.lower.procedure import Procedure, State, working_type
from tilewright.loops.lower.table import NestBuilder
from tilewright.loops.nest import new_array
from tilewright.loops.sizes import typical
from tilewright.loops.spans import Span
from tilewright.loops.sparse.convert import convert, counting_sort, require_room
from tilewright.loops.sparse.formula import FALSE, Fold, Formula, folded, total_of, variable_of, variables_in
from tilewright.loops.sparse.knobs import Knobs
from tilewright.loops.sparse.layout import in_that_order
from tilewright.loops.sparse.operands import cycles, prepared_term
from tilewright.loops.sparse.order import CONVERSION, Order, choose_order, is_modest, visits_all
from tilewright.loops.sparse.stored import MOST_TASKS, SparseArray, index, index_at, sparse_procedure, tasks_for
from tilewright.loops.sparse.terms import accumulated, across_lanes, spread
from tilewright.loops.sparse.walk import Place, Share, Walker, with_values
from tilewright.loops.vector_code import LANE
from tilewright.runtime.encoding import DENSE, Encoding

DIRECT, WORKSPACE, LISTED = range(3)
_LANES, _MOST_RANKED, _DIGIT_BITS = 8, 192, 8


class _Workspace:
    """A row as a dense array, and the list of the columns that it has."""

    def __init__(self, code: Procedure, formula: Formula, size: int, *, has_values: bool) -> None:
        self._code, self._formula, self._size, self._has_values = code, formula, size, has_values
        self._marks, self._columns = code.local(size, I32), code.local(2 * size + _LANES, I32)
        self._sums = code.local(size, working_type(formula.term.dtype))
        code.vectors(Span.whole(size), I32, lambda at: code.write(self._marks, at, constant(-1, I32)))
        if has_values:
            start = formula.start.to(self._sums.dtype)
            code.vectors(Span.whole(size), I32, lambda at: code.write(self._sums, at, start))

    def add(self, row: Expr, column: Expr, term: Expr, count: Expr) -> Expr:
        """``row`` is a number that no earlier row had. It has no branch, since none could be foreseen."""
        code, combiner = self._code, self._formula.combiner
        assert combiner
        is_new = code.get(self._marks, column).ne(row.to(I32))
        code.put(self._marks, column, row)
        if self._has_values:
            code.put(self._columns, count, column)
            code.put(self._sums, column, accumulated(combiner, code.get(self._sums, column), term))
        return count + is_new.to(INDEX)

    def _sort(self, count: Expr) -> None:
        code, columns, buckets = self._code, self._columns, 1 << _DIGIT_BITS
        counts, digits = code.local(buckets, I32), -(-self._size.bit_length() // (2 * _DIGIT_BITS)) * 2
        for digit in range(digits):
            source, target = (self._size * ((digit + step) % 2) for step in (0, 1))

            def key(item: Expr, source: int = source, shift: int = digit * _DIGIT_BITS) -> Expr:
                return (code.get(columns, item + source) >> shift) & (buckets - 1)

            def move(item: Expr, place: Expr, source: int = source, target: int = target) -> None:
                code.put(columns, place + target, code.get(columns, item + source))

            counting_sort(code, count, counts, buckets, key, move)

    def empty(self, count: Expr, write: Callable[[Expr, Expr, Expr], None], *, in_order: bool) -> None:
        """Calls ``write(place, column, sum)``. In a short row, a column's place is the number of smaller ones."""
        code, columns = self._code, self._columns

        def rank(column: Expr) -> Expr:
            def smaller_ones(number: Expr, total: Expr) -> State:
                return [
                    total + (code.read(columns, code.place(number * _LANES) + variable(LANE, _LANES)) < column).to(I32)
                ]

            sums = code.between(
                index(0), (count + _LANES - 1) / _LANES, smaller_ones, spread(code, constant(0, I32), _LANES)
            )
            return across_lanes(code, "arith.addi", sums).to(INDEX)

        def take(is_ranked: bool, place: Expr) -> None:
            column = code.get(columns, place)
            write(rank(column) if is_ranked else place, column, code.get(self._sums, column))
            code.put(self._sums, column, self._formula.start)

        def short() -> None:
            code.write(columns, code.place(count) + variable(LANE, _LANES), constant(I32.highest, I32))
            code.between(index(0), count, partial(take, True))

        def long() -> None:
            if in_order:
                self._sort(count)
            code.between(index(0), count, partial(take, False))

        code.choose(count <= _MOST_RANKED, short, long) if in_order else long()


@dataclass(frozen=True)
class _Loops:
    """One task's. With no result it only counts."""

    code: Procedure
    formula: Formula
    order: Order
    method: int
    encoding: Encoding
    result: SparseArray | None

    def _write(self, place: Place, at: Expr, last: Expr | None, total: Expr) -> None:
        if result := self.result:
            levels, formula = self.encoding.levels, self.formula
            for number, level in enumerate(levels):
                if level.kind != DENSE:
                    own = (
                        last
                        if last and level is levels[-1]
                        else index(formula.indices[level.dim].substitute(place.indices))
                    )
                    self.code.put(result.coordinates(number), at, own)
            value = replaced(formula.epilogue, total_of(formula.term.dtype), total.to(formula.term.dtype))
            self.code.put(result.values, at, total if self.method == LISTED else value)

    def _append(self, place: Place, found: Expr, total: Expr, used: Expr) -> State:
        if self.result:
            self.code.when(found & (used < self.result.entries), lambda: self._write(place, used, None, total))
        return [used + found.to(INDEX)]

    def run(self, walker: Walker, terms: list[Expr], share: Share, used: Expr) -> Expr:
        code, formula, order, levels = self.code, self.formula, self.order, self.encoding.levels
        kept = [loop for loop in order if loop in formula.kept]
        last = variable_of(formula.indices[levels[-1].dim])
        rows = () if self.method == LISTED else tuple(loop for loop in kept if loop != last)
        has_rows, inner_share = levels[0].kind == DENSE, None if rows else share
        if self.method == WORKSPACE:
            space = _Workspace(code, formula, formula.shape[levels[-1].dim], has_values=bool(self.result))

        def add(place: Place, found: Expr, total: Expr) -> State:
            term, has = place.terms
            return [found | has, accumulated(formula.combiner, total, term) if formula.combiner else term]

        def entry(place: Place, used: Expr) -> State:
            if len(kept) == len(order) or self.method == LISTED:
                return self._append(place, place.terms[1], place.terms[0], used)
            found, total = walker.over(place, order[len(kept) :], add, FALSE, formula.start)
            return self._append(place, found, total, used)

        def gathered(place: Place, used: Expr, number: Expr) -> Expr:
            def insert(place: Place, count: Expr) -> State:
                assert last is not None
                column = index(place.indices[last])
                return code.when(
                    place.terms[1], lambda count: [space.add(number, column, place.terms[0], count)], count
                )

            (count,) = walker.over(place, order[len(rows) :], insert, index(0))
            if self.result:
                empty = partial(space.empty, count, lambda at, *own: self._write(place, used + at, *own))
                code.when(used + count <= self.result.entries, partial(empty, in_order=levels[-1].is_ordered))
            return used + count

        def row(place: Place, used: Expr, number: Expr) -> State:
            if self.method == WORKSPACE:
                used = gathered(place, used, number)
            else:
                (used,) = walker.over(
                    place,
                    order[len(rows) : len(order) if self.method == LISTED else len(kept)],
                    entry,
                    used,
                    share=inner_share,
                )
            if self.result and has_rows and rows:
                shape = tuple(formula.shape[level.dim] for level in levels[:-1])
                at = flatten(tuple(formula.indices[level.dim] for level in levels[:-1]), shape).substitute(
                    place.indices
                )
                code.put(self.result.positions(len(levels) - 1), index(at) + 1, used)
            return used, number + 1

        return walker.over(walker.start(terms), rows, row, used, index(0), share=share, all_points=has_rows)[0]


def _method(formula: Formula, order: Order, may_list: bool) -> int | None:
    within = [loop for turn, loop in enumerate(order) if loop in formula.kept and not formula.kept >= {*order[:turn]}]
    entries = sum(each.array.usual_entries for each in formula.operands)
    if len(within) == 1 and is_modest(typical(formula.extents[within[0]]) // 16, entries):
        return WORKSPACE
    return DIRECT if not within else LISTED if may_list and formula.combiner in ("arith.addf", "arith.addi") else None


def _dims(formula: Formula, order: Order, wanted: list[int]) -> list[int]:
    """The result's dimensions as the loops give them. One of size 1 has no loop, and goes where it is wanted."""
    looped = iter(sorted((dim for dim in wanted if formula.shape[dim] != 1), key=order.index))
    return [dim if formula.shape[dim] == 1 else next(looped) for dim in wanted]


def _has_entry(b: NestBuilder, formula: Formula, order: Order) -> Expr:
    """It is enough that one term of a dense reduction does."""
    condition = with_values(formula, formula.condition)
    inner = tuple(pair for pair in formula.extents.items() if pair[0] in variables_in(condition) - {*order})
    return b.policy.with_math_spelled(folded(condition, Fold("arith.ori", inner)))


def appended_result(b: NestBuilder, formula: Formula, target: SparseArray, may_list: bool, knobs: Knobs) -> SparseArray:
    """``may_list`` says that the target has whatever room turns out to be needed."""
    wanted, encoding = list(dict.fromkeys(level.dim for level in target.encoding.levels)), target.encoding

    def write(order: Order) -> float:
        costs = {DIRECT: 0, WORKSPACE: 2, LISTED: 2 * CONVERSION, None: math.inf}
        return costs[_method(formula, order, may_list)] + CONVERSION * (_dims(formula, order, wanted) != wanted)

    order = choose_order(formula, sorted({*formula.kept, *formula.sparse_loops}), write)
    method, dims = _method(formula, order, may_list), _dims(formula, order, wanted)
    assert method is not None
    if method == WORKSPACE:  # its last level is the workspace's
        dims.sort(key=lambda dim: dim == [loop for loop in order if loop in formula.kept][-1])
    kept = [loop for loop in order if loop in formula.kept]
    formula = in_that_order(
        b, formula, order, order[len(kept) - (method == WORKSPACE) :] if method != LISTED else order
    )
    rows = [loop for loop in kept if loop != dims[-1]]
    is_compressed = encoding.canonical.levels == Encoding.compressed(dims).levels and len(dims) > 1
    has_rows = method != LISTED and is_compressed and visits_all(formula, rows)
    own = (Encoding.compressed if has_rows else Encoding.coordinates)(dims, 32)
    is_final = method != LISTED and own.levels == encoding.canonical.levels
    may_be_loose = method == LISTED or (method == WORKSPACE and is_final and not encoding.levels[-1].is_ordered)
    dtype = working_type(formula.term.dtype) if method == LISTED else target.values.dtype
    own, room = own.loose if may_be_loose else own, target.entries * encoding.entry_size(target.shape)
    made = replace(target, encoding=own) if is_final else SparseArray.new(own, target.shape, dtype, room)
    terms = [prepared_term(b, formula, {*order}), _has_entry(b, formula, order)]
    work = 4 * cycles(formula, terms[0], _LANES) * (1 + 3 * (method != DIRECT))
    is_shared = knobs("parallel", 1, (0, 1)) and order and (method == LISTED or order[0] in formula.kept)
    tasks: Size = tasks_for(work) if is_shared else 1
    if method == WORKSPACE:  # each task clears one
        tasks = smaller(tasks, work // (4 * formula.shape[dims[-1]]) + 1)
    counts, arrays = new_array((MOST_TASKS,), I64), [each.array for each in formula.operands]
    sharing = index(tasks)
    if is_symbolic(made.entries):  # one thread may as well do it all as one task, and count nothing
        sharing = select(make(PARAMETER, (), INDEX, THREADS) > 1, sharing, 1)
    with sparse_procedure(b, "count", [tasks], arrays, terms[1:], [counts]) as (code, (task,)):

        def count() -> None:
            loops, walker = _Loops(code, formula, order, method, own, None), Walker(code, formula, _LANES)
            code.put(counts, number, loops.run(walker, [formula.start, terms[1]], Share(number, sharing), index(0)))

        code.when((number := index(task)) + 1 < sharing, count)
    with sparse_procedure(b, "kernel", [tasks], arrays, [*terms, counts.at(ZERO)], list(made.parts)) as (code, (task,)):

        def fill() -> None:
            loops, walker = _Loops(code, formula, order, method, own, made), Walker(code, formula, _LANES)
            (first,) = code.between(index(0), number, lambda n, total: [total + index_at(counts, n)], index(0))
            require_room(code, b, made, end := loops.run(walker, terms, Share(number, sharing), first))
            code.when(number.eq(0), lambda: code.put(made.parts[0], index(0), index(0)))
            if not (has_rows and rows):  # there is one run of entries
                code.when((number + 1).eq(sharing), lambda: code.put(made.parts[0], index(1), end))

        code.when((number := index(task)) < sharing, fill)
    knobs.note_procedure(b)
    return made if is_final else convert(b, replace(made, is_bool=target.is_bool), target)
