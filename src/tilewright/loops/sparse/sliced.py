"""A weight matrix laid out so that a reduction along its rows has one row in each lane.

Neighbouring rows are sorted by length, and cut into *slices* of a vector's lanes. A slice holds as many entries of
each row as its shortest has, side by side. Nothing is padded: what is left of the longer rows is a matrix of its own.
Where a slice's rows and columns follow one another, as in a band, it keeps only the first of each, and gathers nothing.
"""

from dataclasses import replace
from functools import partial, reduce
from operator import and_, or_
from typing import NamedTuple

from tilewright.dtypes import I32, I64, INDEX, U64
from tilewright.loops.affine import ZERO, Affine, variable
from tilewright.loops.expr import Array, Expr, select, substitute
from tilewright.loops.lower.procedure import Procedure, State
from tilewright.loops.lower.table import NestBuilder
from tilewright.loops.nest import new_array
from tilewright.loops.sizes import ceildiv
from tilewright.loops.sparse.convert import counting_sort
from tilewright.loops.sparse.formula import Formula
from tilewright.loops.sparse.stored import SparseArray, index, index_at, sparse_procedure, tasks_for
from tilewright.loops.sparse.terms import Terms, accumulated, gathered, spread
from tilewright.loops.sparse.walk import Share, position_of, share_of
from tilewright.loops.vector_code import LANE
from tilewright.runtime.encoding import COMPRESSED, Encoding

_WINDOW, _LONGEST = 4096, 255  # rows that are sorted together, and the length beyond which they count as equal
_SHARING = 4  # threads that share a window write the same cache lines, so it takes more work to pay for one


class Sliced(NamedTuple):
    lanes: int
    #: For each slice and for the end: how many vectors of values come before it, and how many of the ``firsts``.
    steps: Array
    starts: Array
    #: For each slice, its rows and then the columns of each step: the first lane's in a band, and otherwise all.
    firsts: Array
    #: Several indices share a word, since a gather is as slow as its loads are many.
    words: Array
    values: Array
    rest: SparseArray

    @property
    def packed(self) -> int:
        """The indices in a word."""
        return _packed(self.rest, self.lanes)


def _packed(x: SparseArray, lanes: int) -> int:
    return min(4 if max(x.shape) <= 1 << 16 else 2, lanes)


def in_slices(b: NestBuilder, x: SparseArray, lanes: int) -> Sliced:
    """For CSR. Empty rows are added to fill the last slice."""
    (first, second), (positions, coordinates, values) = x.encoding.levels, x.parts
    rows, count = x.shape[first.dim], ceildiv(x.shape[first.dim], lanes)
    encoding = Encoding((first._replace(kind=COMPRESSED), second), 32, 32)
    kept = [new_array(*each) for each in (((2,), I32), ((rows,), I32), ((rows + 1,), I32))]
    rest = replace(x, encoding=encoding, parts=[*kept, *(new_array(each.shape, each.dtype) for each in x.parts[1:])])
    steps, starts, packed = new_array((count + 1,), I32), new_array((count + 1,), I32), _packed(x, lanes)
    groups = x.entries // lanes + count
    firsts, words = new_array((groups,), I32), new_array((groups * lanes // packed,), I64)
    made = Sliced(lanes, steps, starts, firsts, words, new_array(values.shape, values.dtype), rest)
    with sparse_procedure(b, "slice", [1], [x], [], [*made[1:-1], *rest.parts]) as (code, _):
        order, taken, counts = (code.local(size, I32) for size in (_WINDOW, _WINDOW, _LONGEST + 1))

        def start(row: Expr) -> Expr:
            return index_at(positions, row.minimum(rows))

        def length(row: Expr) -> Expr:
            return start(row + 1) - start(row)

        def one_slice(top: Expr, number: Expr, steps: Expr, used: Expr) -> State:
            def row(lane: Expr | int) -> Expr:
                return code.get(order, number * lanes + lane).to(INDEX) + top

            own = [row(lane) for lane in range(lanes)]
            shortest, starts = code.known(reduce(Expr.minimum, map(length, own))), [*map(code.known, map(start, own))]

            least = code.known(reduce(Expr.minimum, own))  # stands for a row that was added

            def follow(step: Expr, so_far: Expr) -> State:
                columns = [index_at(coordinates, each + step) for each in starts]
                return [reduce(and_, (each.eq(columns[0] + n) for n, each in enumerate(columns)), so_far)]

            is_band = reduce(and_, (each.eq(own[0] + lane) for lane, each in enumerate(own)), own[-1] < rows)
            (is_band,) = code.between(index(0), shortest, follow, is_band)

            def note(step: Expr, indices: list[Expr]) -> None:
                def scattered() -> None:
                    for word, first in enumerate(range(0, lanes, packed)):
                        shifted = (each << n * (64 // packed) for n, each in enumerate(indices[first : first + packed]))
                        code.put(words, (group + step) * (lanes // packed) + word, reduce(or_, shifted))

                code.choose(is_band, lambda: code.put(firsts, used + step, indices[0]), scattered)

            def copy(step: Expr) -> None:
                note(step + 1, [index_at(coordinates, each + step) for each in starts])
                for lane, each in enumerate(starts):
                    code.put(made.values, (steps + step) * lanes + lane, values.at_offset(ZERO, each + step))

            group = steps + top / lanes + number - used
            note(index(0), [select(each < rows, each, least) for each in own])
            code.between(index(0), shortest, copy)
            for each in own:
                code.put(taken, each - top, shortest)
            after = steps + shortest, used + select(is_band, shortest + 1, 0)
            for array, value in zip((made.steps, made.starts), after, strict=True):
                code.put(array, top / lanes + number + 1, value)
            return after

        def leftover(top: Expr, number: Expr, listed: Expr, used: Expr) -> State:
            at, end = start(top + number) + code.get(taken, number).to(INDEX), start(top + number + 1)

            def entry(place: Expr) -> None:
                for old, new in zip(x.parts[1:], rest.parts[3:], strict=True):
                    code.put(new, used + place - at, old.at_offset(ZERO, place))

            def keep(listed: Expr, used: Expr) -> State:
                code.between(at, end, entry)
                code.put(rest.coordinates(0), listed, top + number)
                code.put(rest.positions(1), listed + 1, used + end - at)
                return listed + 1, used + end - at

            return code.when(at < end, keep, listed, used)

        def window(number: Expr, *state: Expr) -> State:
            size = (count * lanes - (top := code.known(number * _WINDOW))).minimum(_WINDOW)

            def key(row: Expr) -> Expr:
                return length(top + row).minimum(_LONGEST)

            counting_sort(code, size, counts, _LONGEST + 1, key, lambda row, place: code.put(order, place, row))
            sliced = code.between(index(0), size / lanes, partial(one_slice, top), *state[:2])
            return *sliced, *code.between(index(0), size, partial(leftover, top), *state[2:])

        for array in made.steps, made.starts, rest.positions(0), rest.positions(1):
            code.put(array, index(0), index(0))
        state = code.between(index(0), index(ceildiv(rows, _WINDOW)), window, *[index(0)] * 4)
        code.put(rest.positions(0), index(1), state[2])
    return made


def _one_slice(code: Procedure, formula: Formula, term: Expr, x: Sliced, sums: Array, number: Expr) -> None:
    (row, column), lanes, combiner = formula.operands[0].loops, x.lanes, formula.combiner
    assert row is not None and column is not None and combiner
    first, used = (code.known(index_at(each, number)) for each in (x.steps, x.starts))
    steps, terms = code.known(index_at(x.steps, number + 1) - first), Terms(code, 1)

    def total(width: int) -> tuple[list[Affine], Expr]:
        """The slice has so many indices for its rows, and for each step."""

        def indices(step: Expr) -> list[Affine]:
            if width == 1:
                return [code.place(index_at(x.firsts, used + step))]
            at, bits = (first + number - used + step) * (lanes // x.packed), 64 // x.packed
            words = (x.words.at_offset(ZERO, at + word).bitcast(U64) for word in range(lanes // x.packed))
            return [code.place(word >> shift & (1 << bits) - 1) for word in words for shift in range(0, 64, bits)]

        def add(step: Expr, total: Expr) -> State:
            lane = variable(LANE, lanes)
            points = [{row: one, column: other} for one, other in zip(rows, indices(step + 1), strict=True)]
            own = (
                gathered(term, points) if width > 1 else substitute(term, {n: at + lane for n, at in points[0].items()})
            )
            own = substitute(own, {position_of(0): code.place((first + step) * lanes) + lane})
            return [accumulated(combiner, total, *terms.settled([own], keeps_top=True))]

        rows = indices(index(0))
        return rows, code.between(index(0), steps, add, spread(code, formula.start, lanes))[0].to(sums.dtype)

    def band() -> None:
        rows, found = total(1)
        code.write(sums, rows[0] + variable(LANE, lanes), found)

    def scattered() -> None:
        rows, found = total(lanes)
        code.write(aside := code.local(lanes, sums.dtype), variable(LANE, lanes), found)
        for lane, at in enumerate(rows):
            code.write(sums, at, code.read(aside, Affine(lane)))

    code.choose(index_at(x.starts, number + 1) > used, band, scattered)


def sliced_sums(b: NestBuilder, formula: Formula, term: Expr, x: Sliced, sums: Array, *, is_parallel: bool) -> None:
    """Of the entries in the slices. The term reads their values."""
    count = x.steps.size - 1
    tasks = tasks_for((x.values.size + 2 * sums.size) // _SHARING) if is_parallel else 1
    reads = [term, *(each.at_offset(ZERO) for each in (x.steps, x.starts, x.firsts, x.words))]
    with sparse_procedure(b, "slices", [tasks], [], reads, [sums]) as (code, (task,)):
        before = [partial(index_at, x.steps)]
        first, end = share_of(code, Share(index(task), tasks), index(0), index(count), before)
        code.between(first, end, partial(_one_slice, code, formula, term, x, sums))
