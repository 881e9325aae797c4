"""Ops that make or rearrange elements. Most are views: fusion folds them into the indices of whatever reads them."""

from collections.abc import Sequence
from itertools import accumulate

from tilewright.dtypes import I64, Number, Shape
from tilewright.ir import shapes, ttir
from tilewright.loops.expr import Array, Expr, constant, guard, position
from tilewright.loops.lower.table import Indices, NestBuilder, lowers
from tilewright.runtime.arrays import Array as Values

_WIDEST_CONCAT = 16  # more inputs than this are joined in rounds, to bound a kernel's size


@lowers(ttir.Full)
def full(b: NestBuilder, *, shape: Shape, fill_value: Number) -> Array:
    return b.map(b.shape, lambda _: constant(fill_value, b.dtype))


@lowers(ttir.Constant)
def dense(b: NestBuilder, *, value: Values) -> Array:
    return full(b, shape=b.shape, fill_value=value.item()) if value.size == 1 else b.constant(value).reshape(*b.shape)


@lowers(ttir.Arange)
def arange(b: NestBuilder, *, start: int, end: int, step: int, arange_dimension: int) -> Array:
    def element(i: Indices) -> Expr:
        count = position(i[arange_dimension]).to(I64)
        count = count if step == 1 else count * step
        return (count + start if start else count).to(b.dtype)

    return b.map(b.shape, element)


@lowers(ttir.Reshape)
def reshape(b: NestBuilder, x: Array, *, shape: Shape) -> Array:
    return x.reshape(*shape)


@lowers(ttir.Broadcast)
def broadcast(b: NestBuilder, x: Array, *, broadcast_dimensions: Shape) -> Array:
    return b.map(b.shape, lambda i: x.broadcast_at(*i))


@lowers(ttir.Permute)
def permute(b: NestBuilder, x: Array, *, permutation: Sequence[int]) -> Array:
    shape = tuple(x.shape[dim] for dim in permutation)
    return b.map(shape, lambda i: x.at(*(i[permutation.index(dim)] for dim in range(len(i)))))


@lowers(ttir.Reverse)
def reverse(b: NestBuilder, x: Array, *, dimensions: Sequence[int]) -> Array:
    flipped = shapes.axes(dimensions, len(x.shape))
    return b.map(b.shape, lambda i: x.at(*(n * -1 + (x.shape[d] - 1) if d in flipped else n for d, n in enumerate(i))))


@lowers(ttir.SliceStatic)
def slice_static(b: NestBuilder, x: Array, *, begins: Shape, ends: Shape, step: Shape) -> Array:
    starts = [begin + size * (begin < 0) for begin, size in zip(begins, x.shape, strict=True)]
    return b.map(b.shape, lambda i: x.at(*(n * k + start for n, k, start in zip(i, step, starts, strict=True))))


def padded_at(x: Array, indices: Indices, outside: Number) -> Expr:
    """The element at indices that may lie outside the array."""
    value, filler = x.at(*indices), constant(outside, x.dtype)
    for index, size in reversed(list(zip(indices, x.shape, strict=True))):
        value = guard(index, guard(size - 1 - index, value, filler), filler)
    return value if x.size else filler


@lowers(ttir.Pad)
def pad(b: NestBuilder, x: Array, *, padding: Sequence[int], value: Number) -> Array:
    if not any(padding):
        return x
    shape = shapes.pad(x.shape, padding=padding)
    return b.map(shape, lambda i: padded_at(x, tuple(n - low for n, low in zip(i, padding[::2], strict=True)), value))


@lowers(ttir.Concat)
def concat(b: NestBuilder, *parts: Array, dim: int) -> Array:
    filled = [part for part in parts if part.size]
    if len(filled) > _WIDEST_CONCAT:
        rounds = (filled[first : first + _WIDEST_CONCAT] for first in range(0, len(filled), _WIDEST_CONCAT))
        return concat(b, *(concat(b, *each, dim=dim) for each in rounds), dim=dim)
    dim = shapes.axis(dim, len(b.shape))
    starts = [0, *accumulate(part.shape[dim] for part in filled)]

    def choose(i: Indices, first: int, stop: int) -> Expr:
        if stop == first + 1:
            return filled[first].at(*i[:dim], i[dim] - starts[first], *i[dim + 1 :])
        middle = (first + stop) // 2
        return guard(i[dim] - starts[middle], choose(i, middle, stop), choose(i, first, middle))

    return b.map(shapes.with_size(b.shape, dim, starts[-1]), lambda i: choose(i, 0, len(filled)))
