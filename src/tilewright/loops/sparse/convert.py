"""From any encoding to any other: the entries are listed, sorted if they must be, and packed level by level."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate
from operator import or_

from tilewright.dtypes import I32, INDEX
from tilewright.loops.affine import ZERO, Affine
from tilewright.loops.expr import Array, Expr, constant, select
from tilewright.loops.lower.procedure import Procedure, State
from tilewright.loops.lower.table import NestBuilder
from tilewright.loops.nest import new_array
from tilewright.loops.spans import Span
from tilewright.loops.sparse.checks import disorder, part_of, require_that
from tilewright.loops.sparse.formula import FALSE, TRUE
from tilewright.loops.sparse.stored import Sorted, SparseArray, index, index_at, sparse_procedure, tasks_for
from tilewright.runtime.encoding import COMPRESSED, DENSE, POSITIONS, SINGLETON, Level
from tilewright.runtime.status import Status

_DIGIT_BITS, _BUCKETS_PER_ENTRY = 11, 4


def counting_sort(
    code: Procedure,
    count: Expr,
    counts: Array,
    buckets: int,
    key: Callable[[Expr], Expr],
    move: Callable[[Expr, Expr], None],
) -> None:
    """Moves each item to its place in the order of the keys. Those with equal keys keep their order."""

    def take(item: Expr) -> Expr:
        taken = code.get(counts, own := code.known(key(item).to(INDEX)))
        code.put(counts, own, taken + 1)
        return taken.to(INDEX)

    def start(bucket: Expr, before: Expr) -> State:
        own = code.get(counts, bucket)
        code.put(counts, bucket, before)
        return [before + own]

    fill(code, counts, index(0), index(buckets), index(0))
    code.between(index(0), count, lambda item: [take(item)][:0])
    code.between(index(0), index(buckets), start, constant(0, counts.dtype))
    code.between(index(0), count, lambda item: move(item, take(item)))


def fill(code: Procedure, array: Array, first: Expr, end: Expr, value: Expr) -> None:
    code.between(first, end, lambda place: code.put(array, place, value))


def require_room(code: Procedure, b: NestBuilder, target: SparseArray, entries: Expr) -> None:
    require_that(code, entries <= target.entries, Status.FULL)
    for (role, _), part in zip(target.encoding.roles, target.parts, strict=True):
        if role == POSITIONS and part.dtype.bits < 32:
            message = f"{b.place}: a sparse result has too many entries for positions of {part.dtype.bits} bits"
            require_that(code, entries <= part.dtype.highest, message)


def _coordinate(level: Level, dims: dict[int, Expr]) -> Expr:
    own = dims[level.dim]
    return own % level.block if level.is_within else own / level.block if level.block else own


class _Conversion:
    def __init__(self, source: SparseArray, target: SparseArray) -> None:
        self._source, self._target, self._levels = source, target, target.encoding.canonical.levels
        room, self._sizes = source.values.size, [level.size(source.shape) for level in self._levels]
        self._keys, self._values = [new_array((room,), I32) for _ in self._levels], source.values
        whole = max(1 << _DIGIT_BITS, _BUCKETS_PER_ENTRY * source.usual_entries)
        #: A level that is about as long as the list is sorted in one pass, and a longer one a digit at a time.
        self._buckets = [size if size <= whole else 1 << _DIGIT_BITS for size in self._sizes]
        self._order, self._counts = new_array((2 * room,), I32), new_array((max(self._buckets),), I32)
        self.results = [*target.parts, *self._keys, self._order, self._counts]

    def _list(self, code: Procedure, number: int, parent: Expr, dims: dict[int, Expr]) -> None:
        """Each value's coordinates in the target's levels, at the value's own position."""
        source = self._source
        if number == len(source.encoding.levels):
            for level, keys in zip(self._levels, self._keys, strict=True):
                code.put(keys, parent, _coordinate(level, dims))
            code.put(self._order, parent, parent)
            return
        level, size = source.encoding.levels[number], source.encoding.levels[number].size(source.shape)

        def go(place: Expr) -> None:
            own = place - parent * size if level.kind == DENSE else index_at(source.coordinates(number), place)
            own = own * level.block if level.block and not level.is_within else own
            self._list(
                code,
                number + 1,
                place,
                dims | {level.dim: code.known(dims[level.dim] + own if level.dim in dims else own)},
            )

        if level.kind == SINGLETON:
            go(parent)
        elif level.kind == DENSE:
            code.between(parent * size, parent * size + size, go)
        else:
            code.between(index_at(source.positions(number), parent), index_at(source.positions(number), parent + 1), go)

    def _is_unsorted(self, code: Procedure, count: Expr, half: Expr, keys: Sequence[Array]) -> Expr:
        def falls(place: Expr) -> Expr:
            own, before = (code.get(self._order, half + place - back) for back in (0, 1))
            pairs = [(code.get(each, own), code.get(each, before)) for each in keys]
            return reduce(lambda later, pair: (pair[0] < pair[1]) | (pair[0].eq(pair[1]) & later), pairs[::-1], FALSE)

        return code.as_long_as(
            lambda at, found: (at < count) & ~found, lambda at, _: [at + 1, falls(at)], index(1), FALSE
        )[1]

    def _sort(self, code: Procedure, count: Expr) -> Expr:
        """The order is in one half of its array or the other. This gives where that starts."""

        def by_level(number: int, half: Expr) -> State:
            size, buckets = self._sizes[number], self._buckets[number]
            for shift in [0] if size == buckets else range(0, size.bit_length(), _DIGIT_BITS):

                def key(item: Expr, half: Expr = half, shift: int = shift) -> Expr:
                    own = code.get(self._keys[number], code.get(self._order, half + item))
                    return own if size == buckets else (own >> shift) & (buckets - 1)

                def move(item: Expr, place: Expr, half: Expr = half) -> None:
                    code.put(self._order, count - half + place, code.get(self._order, half + item))

                counting_sort(code, count, self._counts, buckets, key, move)
                half = code.known(count - half)
            return [half]

        def by_levels(half: Expr) -> State:
            for number in reversed(range(len(self._levels))):
                is_needed = self._is_unsorted(code, count, half, self._keys[number : number + 1])
                (half,) = code.when(is_needed, partial(by_level, number), half)
            return [half]

        return code.when(self._is_unsorted(code, count, index(0), self._keys), by_levels, index(0))[0]

    def _append(self, code: Procedure, half: Expr, place: Expr, written: Expr, *state: Expr) -> State:
        """The state has each compressed level's entries so far, and how many of its positions are written."""
        target, levels, following, parent = self._target, self._levels, list[Expr](), index(0)
        item, before = code.get(self._order, half + place), code.get(self._order, half + (place - 1).maximum(0))
        keys, counters = [code.get(each, item) for each in self._keys], iter(state)
        changes = (key.ne(code.get(each, before)) for key, each in zip(keys, self._keys, strict=True))
        is_new = list(accumulate(changes, or_, initial=place.eq(0)))[1:]
        for number, (level, key) in enumerate(zip(levels, keys, strict=True)):
            if level.kind == DENSE:
                parent = parent * self._sizes[number] + key.to(INDEX)
                continue
            if level.kind == COMPRESSED:
                used, filled = next(counters), next(counters)
                fill(code, target.positions(number), filled, parent + 1, used)
                used += is_new[next(n for n in range(number, len(levels)) if levels[n].is_unique)].to(INDEX)
                following += [used, parent + 1]
                parent = code.known(used.minimum(target.entries) - 1)
            code.put(target.coordinates(number), parent, key)
        if levels[-1].kind == DENSE:
            fill(code, target.values, written, parent, constant(0, target.values.dtype))
        value, old = self._values.at_offset(ZERO, item).widen(), code.get(target.values, parent).widen()
        code.put(target.values, parent, select(is_new[-1], value, old | value if self._source.is_bool else old + value))
        return [parent + 1, *following]

    def build(self, code: Procedure, b: NestBuilder) -> None:
        target, count = self._target, code.known(self._source.counts()[-1])
        self._list(code, 0, index(0), {})
        half, state = self._sort(code, count), [index(0)] * (2 * sum(x.kind == COMPRESSED for x in self._levels))
        written, *state = code.between(index(0), count, partial(self._append, code, half), index(0), *state)
        counters, parents = iter(state), index(1)
        for number, level in enumerate(self._levels):
            if level.kind == COMPRESSED:
                used, filled = next(counters), next(counters)
                fill(code, target.positions(number), filled, parents + 1, used)
                require_room(code, b, target, used)
                parents = used.minimum(target.entries)
            parents = parents * self._sizes[number] if level.kind == DENSE else parents
        fill(code, target.values, written, parents, constant(0, target.values.dtype))


def convert(b: NestBuilder, source: SparseArray, target: SparseArray, only_if: Array | None = None) -> SparseArray:
    """Fills the target, whose entries are then in order. Those that repeat are added up."""
    conversion, tests = _Conversion(source, target), [only_if.at(ZERO).ne(0)] if only_if else []
    with sparse_procedure(b, "convert", [1], [source], tests, conversion.results) as (code, _):
        code.when(tests[0] if tests else TRUE, lambda: conversion.build(code, b))
    return replace(target, encoding=target.encoding.canonical, is_weight=source.is_weight, is_bool=source.is_bool)


def in_order(b: NestBuilder, x: SparseArray) -> SparseArray:
    """The same, sorted and with no repeats. Most are so already, and then nothing is copied."""
    copies, either = ([new_array(each.shape, each.dtype) for each in x.parts] for _ in range(2))
    convert(b, x, replace(x, parts=copies, checked=None), found := disorder(b, x))
    return replace(x, encoding=x.encoding.canonical, parts=either, sorted=Sorted(found, x.parts, copies))


def copy_indices(b: NestBuilder, source: SparseArray, target: SparseArray) -> list[Array]:
    """The target's positions and coordinates, for the same levels. They are the source's own where those will do."""
    pairs = list(zip(source.parts[:-1], target.parts, strict=False))
    if not source.sorted and all((x.size, x.dtype) == (y.size, y.dtype) for x, y in pairs):
        return list(source.parts[:-1])
    tasks, counts = tasks_for(source.entries // 2), source.counts()
    with sparse_procedure(b, "copy", [tasks], [source], [], list(target.parts[:-1])) as (code, (task,)):
        require_room(code, b, target, counts[source.encoding.last + 1])

        def copy(old: Array, new: Array, at: Affine) -> None:
            code.write(new, at, old.at_offset(at).to(new.dtype))

        for (role, level), (old, new) in zip(source.encoding.roles, pairs, strict=False):
            count = (counts[level] + 1 if role == POSITIONS else counts[level + 1]).minimum(new.size)
            first, end = part_of(count, task, tasks)
            span = Span(code.place(first), new.size + 64, length=code.place(end - first))
            code.vectors(span, new.dtype, partial(copy, old, new))
    return list(target.parts[:-1])
