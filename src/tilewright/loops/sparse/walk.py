"""Loops over the entries of several sparse operands at once.

Each operand has a flag for whether it has anything at the coordinates so far. The lattice of those flags says when a
loop is over and when its body counts, so one loop serves every case of a union, and code grows only with the formula.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from tilewright.dtypes import BOOL, INDEX, Size
from tilewright.loops.affine import ZERO, Affine, flatten, variable
from tilewright.loops.expr import Array, Expr, loads, rewrite, select, substitute
from tilewright.loops.lower.procedure import ANY, Procedure, State
from tilewright.loops.sparse.formula import ENTRY, FALSE, TRUE, Formula, Operand, flag, given, is_needed
from tilewright.loops.sparse.stored import index, index_at
from tilewright.loops.sparse.terms import Terms, gathered, in_vectors
from tilewright.loops.vector_code import LANE
from tilewright.runtime.encoding import COMPRESSED, DENSE, Level

_FIRST_POSITION = 500


class Cursor(NamedTuple):
    """Where the loops stand in one operand."""

    #: How many of its levels are behind it, and in which loop it last moved.
    level: int = 0
    depth: int = 0
    #: Its position at the level before; and where that repeats a coordinate, the end of the run. If absent, 0.
    first: Expr = index(0)
    end: Expr = index(1)
    present: Expr = TRUE


class Share(NamedTuple):
    """A task's part of the outermost loop."""

    number: Expr
    of: Size | Expr


@dataclass(frozen=True)
class Place:
    indices: Mapping[int, Affine]
    cursors: tuple[Cursor, ...]
    #: Whatever is to be worked out at each point, as far as it can be yet.
    terms: Sequence[Expr]


Ranges = Mapping[int, State]
Body = Callable[..., State | None]


def position_of(number: int) -> int:
    """The variable for that operand's position."""
    return number + _FIRST_POSITION


def value_offset(formula: Formula, number: int) -> Affine:
    """Where that operand's value is, with a variable for its position."""
    operand = formula.operands[number]
    array, first = operand.array, operand.array.encoding.last + 1
    sizes = tuple(level.size(array.shape) for level in array.encoding.levels[first:])
    return variable(position_of(number), ANY) * math.prod(sizes) + flatten(tuple(operand.at_levels[first:]), sizes)


def with_values(formula: Formula, expr: Expr) -> Expr:
    """With each operand's entry as a load. One that the lattice needs is taken to be there."""

    def load(each: Expr) -> Expr:
        if each.op != ENTRY:
            return each
        value = formula.operands[each.data].array.values.at_offset(value_offset(formula, each.data))
        return select(flag(each.data), value.ne(0) if each.dtype is BOOL else value, 0)

    needed = {number: TRUE for number in range(len(formula.operands)) if is_needed(formula.lattice, number)}
    return given(rewrite(expr, load), needed)


def first_where(code: Procedure, first: Expr, end: Expr, holds: Callable[[Expr], Expr]) -> Expr:
    """A binary search, for a condition that holds from some place on. If there is none, it gives the end."""

    def halve(low: Expr, high: Expr) -> State:
        is_past = holds(middle := (low + high) >> 1)
        return select(is_past, low, middle + 1), select(is_past, middle, high)

    return code.as_long_as(lambda low, high: low < high, halve, first, end)[0]


def share_of(
    code: Procedure, share: Share | None, first: Expr, end: Expr, below: Sequence[Callable[[Expr], Expr]]
) -> tuple[Expr, Expr]:
    """Of a range, so that each task has as many entries. ``below`` gives those that come before a place."""
    if not share or share.of == 1:
        return first, end

    def cost(at: Expr) -> Expr:
        return reduce(lambda total, each: total + each(at), below, at)

    def bound(number: Expr) -> Expr:
        wanted = code.known(cost(first) + (cost(end) - cost(first)) * number / share.of)
        return first_where(code, first, end, lambda at: cost(at) >= wanted) if below else wanted

    return bound(share.number), bound(share.number + 1)


def _lower_bound(code: Procedure, coordinates: Array, first: Expr, end: Expr, wanted: Expr) -> Expr:
    return first_where(code, first, end, lambda at: index_at(coordinates, at) >= wanted)


def _both(a: Expr, b: Expr) -> Expr:
    return given(a & b, {})


class Walker:
    def __init__(self, code: Procedure, formula: Formula, lanes: int = 1) -> None:
        """``lanes`` is for the dense reductions within a term."""
        self.code, self._formula, self._operands, self.terms = code, formula, formula.operands, Terms(code, lanes)
        self._lattice, self._lanes = formula.lattice, lanes

    def start(self, terms: Sequence[Expr], indices: Mapping[int, Affine] | None = None) -> Place:
        place = Place({}, tuple(Cursor() for _ in self._operands), [in_vectors(each, self._lanes) for each in terms])
        return self._entered(place, indices or {}, {})

    def _positions(self, place: Place) -> dict[int, Affine]:
        pairs = enumerate(zip(self._operands, place.cursors, strict=True))
        return {position_of(n): self.code.place(at.first) for n, (x, at) in pairs if at.level == len(x.loops)}

    def offset(self, place: Place, offset: Affine) -> Affine:
        return offset.substitute({**place.indices, **self._positions(place)})

    def _holds(self, place: Place, others: Mapping[int, Expr] | None = None) -> Expr:
        flags = {number: cursor.present for number, cursor in enumerate(place.cursors)}
        return given(self._lattice, flags | dict(others or {}))

    def _range(self, operand: Operand, cursor: Cursor) -> tuple[Expr, Expr]:
        """Of positions, at its next level."""
        if operand.array.encoding.levels[cursor.level].kind != COMPRESSED:
            return cursor.first, cursor.end
        first, end = (index_at(operand.array.positions(cursor.level), cursor.first + step) for step in (0, 1))
        return self.code.known(first), self.code.known(given(select(cursor.present, end, first), {}))

    def _found(self, operand: Operand, cursor: Cursor, at: Expr, has: Expr, end: Expr, depth: int) -> Cursor:
        """It moves to ``at``, if it has the coordinate there. ``end`` is that of its range."""
        code, coordinates, past = self.code, operand.array.coordinates(cursor.level), at + 1
        if not operand.array.encoding.levels[cursor.level].is_unique:
            own = code.known(index_at(coordinates, safe := given(select(has, at, 0), {})))
            (past,) = code.as_long_as(
                lambda p: _both(has, (p < end) & index_at(coordinates, select(p < end, p, safe)).eq(own)),
                lambda p: [p + 1],
                past,
            )
        first, past = (code.known(given(select(has, each, 0), {})) for each in (at, past))
        return Cursor(cursor.level + 1, depth, first, past, code.known(has))

    def _located(self, operand: Operand, cursor: Cursor, indices: Mapping[int, Affine]) -> Cursor:
        """It goes down the levels whose coordinates are known, and searches those that are not dense."""
        code, loops, depth = self.code, operand.loops, len(indices)
        while cursor.level < len(loops) and (loops[cursor.level] is None or loops[cursor.level] in indices):
            level = operand.array.encoding.levels[cursor.level]
            wanted = index(operand.at_levels[cursor.level].substitute(indices))
            if level.kind == DENSE:
                at = code.known(cursor.first * level.size(operand.array.shape) + wanted if cursor.level else wanted)
                cursor = Cursor(cursor.level + 1, depth, at, at + 1, cursor.present)
                continue
            (first, end), coordinates = self._range(operand, cursor), operand.array.coordinates(cursor.level)
            at = _lower_bound(code, coordinates, first, end, wanted)
            has = (at < end) & index_at(coordinates, select(at < end, at, 0)).eq(wanted)
            cursor = self._found(operand, cursor, at, has, end, depth)
        return cursor

    def _entered(self, place: Place, new: Mapping[int, Affine], moved: Mapping[int, Cursor]) -> Place:
        indices = {**place.indices, **new}
        cursors = (moved.get(number, cursor) for number, cursor in enumerate(place.cursors))
        located = tuple(self._located(x, cursor, indices) for x, cursor in zip(self._operands, cursors, strict=True))
        return Place(indices, located, [substitute(term, new) for term in place.terms])

    def terms_at(self, place: Place) -> list[Expr]:
        """With all that can be known of them there worked out."""
        positions = self._positions(place)
        flags = {n: cursor.present for n, cursor in enumerate(place.cursors) if position_of(n) in positions}
        return self.terms.settled([given(substitute(term, positions), flags) for term in place.terms], keeps_top=True)

    def guarded(self, place: Place, body: Body, *state: Expr) -> State:
        """Runs the body, unless the lattice rules the place out."""
        pairs = enumerate(place.cursors)
        cursors = tuple(each._replace(present=TRUE) if is_needed(self._lattice, n) else each for n, each in pairs)

        def run(*state: Expr) -> State | None:
            return body(Place(place.indices, cursors, self.terms_at(place)), *state)

        return self.code.when(self._holds(place), run, *state)

    def _next_at(self, place: Place, loop: int) -> list[int]:
        """The operands whose next level is that loop's."""
        pairs = enumerate(zip(self._operands, place.cursors, strict=True))
        return [number for number, (x, cursor) in pairs if x.loops[cursor.level : cursor.level + 1] == [loop]]

    def drivers(self, place: Place, loop: int) -> list[int]:
        """Those whose coordinates it runs through. One that would start again for each outer point is searched."""
        found = [n for n in self._next_at(place, loop) if self._level(place, n).kind != DENSE]
        deepest = max((place.cursors[n].depth for n in found if is_needed(self._lattice, n)), default=0)
        return [number for number in found if place.cursors[number].depth >= deepest]

    def _level(self, place: Place, number: int) -> Level:
        return self._operands[number].array.encoding.levels[place.cursors[number].level]

    def lone_driver(self, place: Place, loop: int) -> int | None:
        """The operand whose entries are the loop's iterations, one by one."""
        if len(drivers := self.drivers(place, loop)) != 1 or not is_needed(self._lattice, number := drivers[0]):
            return None
        encoding = self._operands[number].array.encoding
        return number if self._level(place, number).is_unique or encoding != encoding.canonical else None

    def over(
        self,
        place: Place,
        loops: Sequence[int],
        body: Body,
        *state: Expr,
        share: Share | None = None,
        all_points: bool = False,
    ) -> State:
        """Runs ``body(place, *state)``, which gives the next state, at each point of the loops that counts.

        With ``all_points``, for dense loops, it runs at the others too.
        """

        def inner(place: Place, *state: Expr) -> State:
            return self.over(place, loops[1:], body, *state, all_points=all_points)

        def loop(place: Place, *state: Expr) -> State:
            if (number := self.lone_driver(place, loops[0])) is not None:
                return self._entries(place, loops[0], number, inner, state, share)
            how = self._merge if self.drivers(place, loops[0]) else self._dense
            return how(place, loops[0], inner, state, share)

        following: Body = loop if loops else body
        return (following(place, *state) or ()) if all_points else self.guarded(place, following, *state)

    def _entries_below(self, number: int, level: int) -> list[Callable[[Expr], Expr]]:
        array = self._operands[number].array
        is_first = not level and [x.kind for x in array.encoding.levels[1:2]] == [COMPRESSED]
        return [lambda at: index_at(array.positions(1), at)] * is_first

    def _bound(self, place: Place, loop: int, coordinate: Expr, moved: Mapping[int, Cursor]) -> Place:
        return self._entered(place, {loop: self.code.place(coordinate, self._formula.extents[loop])}, moved)

    def _dense(self, place: Place, loop: int, body: Body, state: State, share: Share | None) -> State:
        below = [each for n in self._next_at(place, loop) for each in self._entries_below(n, place.cursors[n].level)]
        first, end = share_of(self.code, share, index(0), index(self._formula.extents[loop]), below)
        return self.code.between(first, end, lambda at, *state: body(self._bound(place, loop, at, {}), *state), *state)

    def at_entry(self, place: Place, loop: int, number: int, at: Expr) -> Place:
        level = place.cursors[number].level
        moved = Cursor(level + 1, len(place.indices) + 1, at, at + 1)
        return self._bound(place, loop, index_at(self._operands[number].array.coordinates(level), at), {number: moved})

    def entries_of(self, place: Place, number: int) -> tuple[Expr, Expr]:
        return self._range(self._operands[number], place.cursors[number])

    def _entries(self, place: Place, loop: int, number: int, body: Body, state: State, share: Share | None) -> State:
        def step(at: Expr, *state: Expr) -> State | None:
            return body(self.at_entry(place, loop, number, at), *state)

        cursor, (first, end) = place.cursors[number], self.entries_of(place, number)
        if self._level(place, number).kind != COMPRESSED and cursor.end is cursor.first + 1:
            return step(first, *state) or ()
        return self.code.between(
            *share_of(self.code, share, first, end, self._entries_below(number, cursor.level)), step, *state
        )

    def _merged_part(
        self, place: Place, loop: int, ranges: Ranges, share: Share, is_dense: Expr
    ) -> tuple[Ranges, State]:
        """A task takes a span of coordinates, in which the first operand has its share of entries."""
        code, extent = self.code, index(self._formula.extents[loop])
        coordinates = {number: self._coordinates(place, number) for number in ranges}
        if is_dense is TRUE:
            span = share_of(self.code, share, index(0), extent, ())
        else:
            number, (first, end) = next(iter(ranges.items()))
            cuts = share_of(self.code, share, first, end, ())
            low, high = (
                select(at < end, index_at(coordinates[number], select(at < end, at, 0)), extent) for at in cuts
            )
            span = code.known(select(share.number > 0, low, 0)), code.known(high)
        return {
            n: [_lower_bound(code, coordinates[n], own[0], own[1], at) for at in span] for n, own in ranges.items()
        }, span

    def _merge(self, place: Place, loop: int, body: Body, state: State, share: Share | None) -> State:
        """The state is the next coordinate, each operand's position, and then the body's own."""
        code, drivers, extent = self.code, self.drivers(place, loop), index(self._formula.extents[loop])
        ranges: Ranges = {number: self.entries_of(place, number) for number in drivers}
        is_dense, (low, high) = code.known(self._holds(place, dict.fromkeys(drivers, FALSE))), (index(0), extent)
        if share and share.of != 1:
            ranges, (low, high) = self._merged_part(place, loop, ranges, share, is_dense)

        def left(positions: State) -> dict[int, Expr]:
            return {number: at < ranges[number][1] for number, at in zip(drivers, positions, strict=False)}

        def goes_on(following: Expr, *carried: Expr) -> Expr:
            holds = self._holds(place, left(carried))
            return holds if is_dense is FALSE else _both(holds, following < high)

        def step(has_all: bool, following: Expr, *carried: Expr) -> State:
            ats, own, cursors = dict(zip(drivers, carried, strict=False)), dict[int, Expr](), place.cursors
            for n, is_left in (dict.fromkeys(drivers, TRUE) if has_all else left(carried)).items():
                own[n] = given(
                    select(is_left, index_at(self._coordinates(place, n), select(is_left, ats[n], 0)), extent), {}
                )
            least = code.known(given(select(is_dense, following, reduce(Expr.minimum, own.values())), {}))
            has = {n: own[n].eq(least) for n in drivers}
            if has_all and is_dense is FALSE:  # the next positions need not wait for the least
                has = {n: reduce(_both, (own[n] <= own[k] for k in drivers if k != n), TRUE) for n in drivers}
            depth = len(place.indices) + 1
            moved = {
                n: self._found(self._operands[n], cursors[n], at, has[n], ranges[n][1], depth) for n, at in ats.items()
            }
            after = body(self._bound(place, loop, least, moved), *carried[len(drivers) :]) or ()
            onward = (
                at + has[n].to(INDEX) if self._level(place, n).is_unique else moved[n].end.maximum(at)
                for n, at in ats.items()
            )
            return least + 1, *onward, *after

        state = low, *(first for first, _ in ranges.values()), *state
        needs_all = all(is_needed(self._lattice, number) for number in drivers)
        if needs_all or len(place.indices) + 1 == len(
            self._formula.extents
        ):  # until one runs out, no load needs a test
            state = code.as_long_as(lambda _, *at: reduce(_both, left(at).values()), partial(step, True), *state)
        return (state if needs_all else code.as_long_as(goes_on, partial(step, False), *state))[1 + len(drivers) :]

    def _coordinates(self, place: Place, number: int) -> Array:
        return self._operands[number].array.coordinates(place.cursors[number].level)

    def vector_of_entries(self, place: Place, loop: int, number: int, at: Expr, lanes: int) -> Expr:
        """The one term, for so many entries from ``at`` on. What depends on their coordinates is gathered."""
        code, coordinates = self.code, self._coordinates(place, number)
        own = [code.place(index_at(coordinates, at + lane), self._formula.extents[loop]) for lane in range(lanes)]

        positions = {position_of(number): code.place(at) + variable(LANE, lanes)}
        term = substitute(gathered(place.terms[0], [{loop: each} for each in own]), positions)
        return self.terms.settled([term], keeps_top=True)[0]

    def prefetch(self, place: Place, loop: int, number: int, at: Expr) -> None:
        """What the terms will read for the entry at that position, which may lie past the last."""
        code, array, level = self.code, self._operands[number].array, place.cursors[number].level
        last = array.counts()[level + 1] - 1
        coordinate = code.place(index_at(array.coordinates(level), at.minimum(last)), self._formula.extents[loop])
        lines: dict[tuple[Array, object, int], Affine] = {}
        for load in (load for term in place.terms for load in loads(term) if loop in load.data.offset.variables):
            offset = load.data.offset.substitute({loop: coordinate, LANE: ZERO})
            if offset.variables and min(offset.variables) > LANE:
                lines.setdefault((load.data.array, offset.terms, offset.constant * load.dtype.bytes // 64), offset)
        for (own, *_), offset in lines.items():
            code.prefetch(own, offset, 1)
