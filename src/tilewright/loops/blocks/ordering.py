"""Sorts and scans as nests, in which no element waits for another."""

import math

from tilewright.dtypes import F64, I32, INDEX, Size
from tilewright.ir import ttir
from tilewright.ir.parameters.sizes import ceiling
from tilewright.loops.affine import Affine
from tilewright.loops.expr import Array, Expr, arithmetic_op, call, constant, guard, position, select
from tilewright.loops.lower.procedure import working_type
from tilewright.loops.lower.scans import around
from tilewright.loops.lower.table import Indices, NestBuilder
from tilewright.loops.nest import identity
from tilewright.loops.sizes import ceildiv

_SORTED_RUN, _SCANNED_RUN = 256, 32


def _sorted_runs(b: NestBuilder, keys: Array, run: Size) -> Array:
    """A key's rank in its run is the number of those that come before it. The places are found from the ranks."""
    (rows, size), zero = keys.shape, constant(0, I32)
    shape = rows, 1 if run == size else ceildiv(size, run), run

    def precedes(i: Indices, r: Indices) -> Expr:
        own, other = (i[1] * run + each for each in (i[2], r[0]))
        key, rival = keys.at(i[0], own), keys.at(i[0], other)
        is_before = guard(i[2] - r[0] - 1, rival <= key, rival < key)
        return guard(size - 1 - own, guard(size - 1 - other, is_before.to(I32), zero), position(i[2]).to(I32))

    def place(i: Indices, r: Indices) -> Expr:
        is_it = ranks.at(*i[:2], r[0]).eq(position(i[2]).to(I32))
        return select(is_it, position(i[1] * run + r[0]).to(I32), 0)

    ranks = b.reduce(shape, (run,), "add", precedes)
    places = b.reduce(shape, (run,), "max", place).reshape(rows, math.prod(shape[1:]))
    return b.map((rows, size), lambda i: places.at(*i))


def _merged(b: NestBuilder, keys: Array, places: Array, run: int) -> Array:
    """Each result finds, by a binary search, how many of those before it come from the first run of its pair."""
    size = keys.shape[1]
    ordered = b.map(keys.shape, lambda i: keys.at_offset(i[0] * size, places.at(*i)))

    def source(i: Indices) -> Expr:
        def key(at: Expr) -> Expr:
            return ordered.at_offset(i[0] * size, at.maximum(0).minimum(size - 1))

        start, rank, end = position(i[1] // (2 * run) * (2 * run)), position(i[1] % (2 * run)), constant(size, INDEX)
        middle = (start + run).minimum(end)
        firsts, seconds = middle - start, (middle + run).minimum(end) - middle
        taken, most = (rank - seconds).maximum(0), rank.minimum(firsts)
        for step in (1 << power for power in reversed(range(run.bit_length()))):
            more = taken + step
            taken = select((more <= most) & (key(start + more - 1) <= key(middle + rank - more)), more, taken)
        first, second = start + taken, middle + rank - taken
        return select((taken < firsts) & ((rank - taken >= seconds) | (key(first) <= key(second))), first, second)

    return b.map(keys.shape, lambda i: places.at_offset(i[0] * size, source(i)))


def order(b: NestBuilder, keys: Array) -> Array:
    """A stable merge sort. For each row, the places of its keys in order."""
    longest = ceiling(keys.shape[1])
    places = _sorted_runs(b, keys, keys.shape[1] if longest <= _SORTED_RUN else _SORTED_RUN)
    for power in range(((longest - 1) // _SORTED_RUN).bit_length()):
        places = _merged(b, keys, places, _SORTED_RUN << power)
    return places


def at_rank(b: NestBuilder, keys: Array, ranks: Array) -> Array:
    places = order(b, keys)
    return b.map(ranks.shape, lambda i: places.at_offset(i[0] * keys.shape[1], ranks.at(*i)))


def _scanned(b: NestBuilder, x: Array, how: str, longest: int) -> Array:
    """Along the middle of three dimensions: within short runs, and then over the runs' totals, in f64."""
    (outer, size, inner), combiner = x.shape, arithmetic_op(how, x.dtype)
    nothing, is_short = constant(identity(combiner, x.dtype), x.dtype), longest <= _SCANNED_RUN
    runs, run = (1, size) if is_short else (ceildiv(size, _SCANNED_RUN), _SCANNED_RUN)

    def term(row: Affine, at: Affine, column: Affine) -> Expr:
        return guard(size - 1 - at, x.at(row, at, column), nothing)

    def earlier(i: Indices, r: Indices) -> Expr:
        return guard(i[2] - r[0], term(i[0], i[1] * run + r[0], i[3]), nothing)

    within = b.reduce((outer, runs, run, inner), (run,), how, earlier)
    if is_short:
        return within.reshape(*x.shape)
    totals = b.reduce((outer, runs, inner), (run,), how, lambda i, r: term(i[0], i[1] * run + r[0], i[2]))
    totals = b.cast(totals, F64) if x.dtype.is_float else totals
    before = _scanned(b, totals, how, ceildiv(longest, run))

    def joined(i: Indices) -> Expr:
        carried = guard(i[1] - 1, before.at(i[0], i[1] - 1, i[3]), constant(nothing.data, before.dtype))
        return call(combiner, carried, within.at(*i).to(before.dtype)).to(x.dtype)

    padded = b.map(within.shape, joined).reshape(outer, runs * run, inner)
    return b.map(x.shape, lambda i: padded.at(*i))


def running_total(b: NestBuilder, x: Array, *, dim: int) -> Array:
    """Floats are multiplied in f64, since a part of a product may leave the range that the whole stays in."""
    is_sum, x = isinstance(b.op, ttir.Cumsum), around(x, dim)
    x = b.cast(x, F64 if x.dtype.is_float and not is_sum else working_type(x.dtype))
    return b.cast(_scanned(b, x, "add" if is_sum else "mul", ceiling(x.shape[1])), b.dtype).reshape(*b.shape)
