"""Sorting, and selection with no full sort. All of it is stable, and works on integer keys in the rows of a matrix."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.dtypes import I32, I64, INDEX, SIGNED_BY_BITS, U32, U64, Size
from tilewright.ir import host, shapes, ttir
from tilewright.ir.parameters.sizes import is_symbolic, larger
from tilewright.loops.affine import ZERO, Affine, flatten, unflatten
from tilewright.loops.expr import Array, Expr, constant, guard, position, select
from tilewright.loops.lower.indexing import checked
from tilewright.loops.lower.procedure import Procedure, State, procedure, working_type
from tilewright.loops.lower.table import Indices, NestBuilder, lowers
from tilewright.loops.nest import new_array
from tilewright.loops.sizes import at_least, ceildiv
from tilewright.loops.spans import Span
from tilewright.loops.vector_code import LANE, lanes_in

#: The key at a row and a place in it, and so much further on if that is given as data.
Keys = Callable[[Affine, Affine, Expr | None], Expr]
#: For rows of keys: the places in each, in order.
Order = Callable[[NestBuilder, Array], Array]
_SHORT_BYTES = 512  # of a row's keys, up to which comparing all pairs is quickest
_DIGIT_BITS, _DIGITS = 8, 256
_SMALLEST_BLOCK, _USUAL_BLOCK = 8, 32


def sort_key(x: Expr) -> Expr:
    """A signed integer of 32 or 64 bits in the same order, with NaN largest and the two zeros equal."""
    x = x.to(working_type(x.dtype))
    if x.dtype.bits < I32.bits:
        return x.to(I32)
    signed = SIGNED_BY_BITS[x.dtype.bits]
    if not x.dtype.is_float:
        return x if x.dtype.kind == "signed" else x.bitcast(signed) ^ signed.lowest
    magnitude = abs(x).bitcast(signed)
    return select(x.ne(x), signed.highest, select(x < 0, -magnitude, magnitude))


def _digit(code: Procedure, key: Expr, number: Affine) -> Affine:
    """Counted from the lowest."""
    unsigned = (key ^ key.dtype.lowest).bitcast(U32 if key.dtype is I32 else U64)
    return code.place(unsigned >> position(number * _DIGIT_BITS).to(unsigned.dtype) & _DIGITS - 1, _DIGITS)


def _count(code: Procedure, counts: Array, at: Affine) -> Expr:
    """Adds one, and gives what was there."""
    code.write(counts, at, (before := code.read(counts, at)) + 1)
    return before


def _clear(code: Procedure, counts: Array) -> None:
    code.vectors(Span.whole(counts.size), I32, lambda at: code.write(counts, at, constant(0, I32)))


def _by_pairs(code: Procedure, keys: Array, row: Affine, order: Array) -> None:
    """An element's place is the number of those that come before it, which is counted for a vector at a time."""
    size = keys.shape[1]
    ranks = code.local(size, keys.dtype)

    def rank(own: Affine) -> None:
        key, number = keys.at(row, own), position(own).to(keys.dtype)
        first, past = (
            own.substitute({LANE: ZERO}),
            position(own.substitute({LANE: ZERO}) + max(lanes_in(own), 1)).minimum(size),
        )

        def tally(start: Affine, stop: Expr, precedes: Callable[[Affine], Expr], count: Expr) -> Expr:
            steps = stop - position(start)
            return code.repeat(steps, lambda n, x: [x + precedes(start + n).to(keys.dtype)], count, most=size)[0]

        def among_its_own(other: Affine) -> Expr:
            rival = keys.at(row, other)
            return (rival < key) | (rival.eq(key) & (position(other).to(keys.dtype) < number))

        count = tally(ZERO, position(first), lambda other: keys.at(row, other) <= key, key ^ key)
        count = tally(first, past, among_its_own, count)
        count = tally(code.place(past, size + 1), constant(size, INDEX), lambda other: keys.at(row, other) < key, count)
        code.write(ranks, own, count)

    def put(own: Affine) -> None:
        code.write(order, row * size + code.place(code.read(ranks, own), size), position(own).to(I32))

    code.vectors(Span.whole(size), keys.dtype, rank)
    code.repeat(size, put)


def _by_digits(code: Procedure, keys: Array, row: Affine, order: Array) -> None:
    """A radix sort, from one half of a buffer to the other. A digit that all the keys share takes no pass."""
    size, passes = keys.shape[1], keys.dtype.bits // _DIGIT_BITS
    held, places, counts = (
        code.local(2 * size, keys.dtype),
        code.local(2 * size, I32),
        code.local(passes * _DIGITS, I32),
    )

    def take(at: Affine) -> None:
        code.write(held, at, key := keys.at(row, at))
        code.write(places, at, position(at).to(I32))
        for number in range(passes):
            _count(code, counts, _digit(code, key, Affine(number)) + number * _DIGITS)

    def one_pass(number: Affine, half: Expr) -> State:
        source, first = code.place(half, 2) * size, number * _DIGITS

        def start(digit: Affine, total: Expr) -> State:
            count = code.read(counts, first + digit)
            code.write(counts, first + digit, total)
            return [total + count]

        def move(at: Affine) -> None:
            key, place = code.read(held, source + at), code.read(places, source + at)
            target = code.place(_count(code, counts, first + _digit(code, key, number)), size) + size - source
            code.write(held, target, key)
            code.write(places, target, place)

        differs = code.read(counts, first + _digit(code, keys.at(row, ZERO), number)).ne(size)
        code.choose(differs, lambda: (code.repeat(_DIGITS, start, constant(0, I32)), code.repeat(size, move)))
        return [select(differs, 1 - half, half)]

    _clear(code, counts)
    code.repeat(size, take)
    last = code.place(code.repeat(passes, one_pass, constant(0, INDEX))[0], 2) * size
    code.vectors(Span.whole(size), I32, lambda at: code.write(order, row * size + at, code.read(places, last + at)))


def _order(b: NestBuilder, keys: Array) -> Array:
    (rows, size), order, short = keys.shape, new_array(keys.shape, I32), _SHORT_BYTES // keys.dtype.bytes
    with procedure(b, "sort", [rows], [keys.storage], order) as (code, (row,)):
        pairs, digits = (partial(way, code, keys, row, order) for way in (_by_pairs, _by_digits))
        if at_least(short, size) or at_least(size, short):
            (pairs if at_least(short, size) else digits)()
        else:
            code.choose(constant(size, INDEX) <= short, pairs, digits)
    return order


def _stored(b: NestBuilder, key: Keys, rows: Size, size: Size) -> Array:
    return b.map((rows, size), lambda i: key(i[0], i[1], None))


def _keys_in(keys: Array) -> Keys:
    return lambda row, at, further: keys.at_offset(row * keys.shape[1] + at, further)


def _first(b: NestBuilder, key: Keys, rows: Size, size: Size, count: Size, order: Order) -> Array:
    """An array whose rows start with the places of so many of the smallest keys.

    Those all lie in as many blocks: the ones whose own smallest keys come first.
    """
    highest = (sample := key(ZERO, ZERO, None)).like(sample.dtype.highest)
    if is_symbolic(count) or at_least(max(_SHORT_BYTES // sample.dtype.bytes, 4 * _SMALLEST_BLOCK * count), size):
        return order(b, _stored(b, key, rows, size))
    width = _USUAL_BLOCK if is_symbolic(size) else max(1 << math.isqrt(size // count).bit_length(), _SMALLEST_BLOCK)
    blocks = larger(ceildiv(size, width), count)

    def in_block(i: Indices, r: Indices) -> Expr:
        return guard(size - 1 - (at := i[1] * width + r[0]), key(i[0], at, None), highest)

    def narrowed(keys: Array) -> Array:
        return order(b, keys) if is_symbolic(size) else _first(b, _keys_in(keys), rows, keys.shape[1], count, order)

    best = narrowed(b.reduce((rows, blocks), (width,), "min", in_block))
    numbers = b.map((rows, count), lambda i: best.at(*i))
    ascending = order(b, numbers)
    starts = b.map((rows, count), lambda i: numbers.at_offset(i[0] * count, ascending.at(*i)).to(I64) * width)

    def candidate(i: Indices) -> Expr:
        if size == blocks * width:
            return key(i[0], i[2], starts.at(*i[:2]))
        at = starts.at(*i[:2]) + position(i[2]).to(I64)
        return select(at < size, key(i[0], ZERO, at.minimum(size - 1)), highest)

    chosen = narrowed(b.map((rows, count, width), candidate).reshape(rows, count * width))
    return b.map(
        (rows, count), lambda i: starts.at_offset(i[0] * count, (n := chosen.at(*i)) / width) + (n % width).to(I64)
    )


def _at_rank(b: NestBuilder, keys: Array, ranks: Array) -> Array:
    """From the highest digit down, it keeps only the keys that have the wanted one's digit."""
    (rows, size), found = keys.shape, new_array(ranks.shape, I32)
    passes, zero = keys.dtype.bits // _DIGIT_BITS, constant(0, I32)
    with procedure(b, "select", [rows], [keys.storage, ranks.storage], found) as (code, (row,)):
        held, places, counts = code.local(size, keys.dtype), code.local(size, I32), code.local(_DIGITS, I32)

        def take(at: Affine) -> None:
            code.write(held, at, keys.at(row, at))
            code.write(places, at, position(at).to(I32))

        def one_pass(number: Affine, left: Expr, rank: Expr) -> State:
            def digit(key: Expr) -> Affine:
                return _digit(code, key, passes - 1 - number)

            def search(at: Affine, total: Expr, wanted: Expr, before: Expr) -> State:
                is_past = (total := total + code.read(counts, at)) <= rank
                return [total, wanted + is_past.to(I32), select(is_past, total, before)]

            def keep(at: Affine, kept: Expr) -> State:
                key, place = code.read(held, at), code.read(places, at)
                code.write(held, target := code.place(kept, size), key)
                code.write(places, target, place)
                return [kept + position(digit(key)).to(I32).eq(wanted).to(I32)]

            def tally(at: Affine) -> None:
                _count(code, counts, digit(code.read(held, at)))

            is_open = left > 1
            _clear(code, counts)
            code.repeat(left, tally, most=size)
            _, wanted, before = code.repeat(select(is_open, zero + _DIGITS, 0), search, zero, zero, zero, most=_DIGITS)
            (kept,) = code.repeat(select(is_open, left, 0), keep, zero, most=size)
            return [select(is_open, kept, left), rank - before]

        code.vectors(Span.whole(size), keys.dtype, take)
        _, rank = code.repeat(passes, one_pass, constant(size, I32), ranks.at(row))
        code.write(found, row, code.read(places, code.place(rank, size)))
    return found


class _Rows:
    """A tensor as rows along one of its dimensions."""

    def __init__(self, x: Array, dim: int, descending: bool) -> None:
        self._x, self._dim, self._descending = x, shapes.axis(dim, len(x.shape)), descending
        self._others = self._without(x.shape)
        self.count, self.size = math.prod(self._others), x.shape[self._dim]

    def _without(self, indices: tuple[Any, ...]) -> tuple[Any, ...]:
        return *indices[: self._dim], *indices[self._dim + 1 :]

    def indices(self, row: Affine, at: Affine) -> Indices:
        others = unflatten(row, self._others)
        return *others[: self._dim], at, *others[self._dim :]

    def element(self, row: Affine, at: Affine, further: Expr | None) -> Expr:
        x, i = self._x, self.indices(row, at)
        if further is None:
            return x.at(*i)
        return x.at_offset(flatten(i, x.shape), further.to(INDEX) * math.prod(x.shape[self._dim + 1 :]))

    def key(self, row: Affine, at: Affine, further: Expr | None) -> Expr:
        key = sort_key(self.element(row, at, further))
        return ~key if self._descending else key

    def results(self, b: NestBuilder, order: Array) -> tuple[Array, Array]:
        """The values and their places, in the op's shape."""

        def row(i: Indices) -> Affine:
            return flatten(self._without(i), self._others)

        def place(i: Indices) -> Expr:
            return order.at(row(i), i[self._dim])

        return b.map(b.shape, lambda i: self.element(row(i), ZERO, place(i))), b.map(b.shape, place)


@lowers(ttir.Sort)
def sort(
    b: NestBuilder, x: Array, *, dim: int, descending: bool, stable: bool, order: Order = _order
) -> tuple[Array, Array]:
    rows = _Rows(x, dim, descending)
    return rows.results(b, order(b, _stored(b, rows.key, rows.count, rows.size)))


@lowers(host.FirstSorted)
def first_sorted(
    b: NestBuilder, x: Array, *, dim: int, descending: bool, count: Size, order: Order = _order
) -> tuple[Array, Array]:
    rows = _Rows(x, dim, descending)
    return rows.results(b, _first(b, rows.key, rows.count, rows.size, count, order))


@lowers(host.AtRank)
def at_rank(
    b: NestBuilder, x: Array, ranks: Array, *, dim: int, descending: bool, find: Callable[..., Array] = _at_rank
) -> tuple[Array, Array]:
    rows = _Rows(x, dim, descending)

    def rank(i: Indices) -> Expr:
        given = ranks.at(*rows.indices(i[0], ZERO))
        return checked(b, given, rows.size, given.to(I32))

    found = find(b, _stored(b, rows.key, rows.count, rows.size), b.map((rows.count,), rank))
    return rows.results(b, found.reshape(rows.count, 1))
