"""Pooling. Padding is a test on the indices, and is never stored."""

from collections.abc import Callable
from typing import Any

from tilewright.dtypes import I64, Number
from tilewright.ir import shapes, ttir
from tilewright.loops.expr import Array, Expr, constant, guard, position, select
from tilewright.loops.lower.movement import padded_at
from tilewright.loops.lower.table import Indices, NestBuilder, lowers


class _Windows:
    def __init__(self, b: NestBuilder, x: Array, settings: dict[str, Any]) -> None:
        self._b = b
        self.image = x.reshape(*shapes.image(x.shape, **settings))
        self.shape = shapes.pool(self.image.shape, **settings | {"flattened_compat_info": None})
        self.padding = shapes.paddings(settings["padding"], 2)
        self._kernel, self._stride, self._dilation = (
            shapes.per_dimension(settings[name], 2) for name in ("kernel", "stride", "dilation")
        )

    def _source(self, pixel: Indices, tap: Indices) -> Indices:
        return tuple(pixel[d] * self._stride[d] + tap[d] * self._dilation[d] - self.padding[d][0] for d in range(2))

    def reduce(self, how: str, term: Callable[[Indices, Indices], Expr]) -> Array:
        """Folds ``term(the result's indices, the image's indices)`` over each window."""
        return self._b.reduce(
            self.shape, self._kernel, how, lambda i, r: term(i, (i[0], *self._source(i[1:3], r), i[3]))
        )

    def fold(self, how: str, outside: Number) -> Array:
        return self.reduce(how, lambda _, source: padded_at(self.image, source, outside).widen())

    def inside(self, pixel: Indices, value: Expr, outside: Expr, with_padding: bool = False) -> Expr:
        for index, size, widths in zip(pixel, self.image.shape[1:3], self.padding, strict=True):
            low, high = widths if with_padding else (0, 0)
            value = guard(index + low, guard(size + high - 1 - index, value, outside), outside)
        return value

    def counts(self, with_padding: bool) -> Array:
        """How many elements each window covers."""
        one, zero = (constant(n, self.image.dtype.widened) for n in (1, 0))
        return self._b.reduce(
            self.shape[1:3], self._kernel, "add", lambda i, r: self.inside(self._source(i, r), one, zero, with_padding)
        )


@lowers(ttir.MaxPool2d)
def max_pool(b: NestBuilder, x: Array, **settings: Any) -> Array:
    return b.cast(_Windows(b, x, settings).fold("max", x.dtype.lowest), b.dtype).reshape(*b.shape)


@lowers(ttir.AvgPool2d)
def average_pool(b: NestBuilder, x: Array, *, count_include_pad: bool, **settings: Any) -> Array:
    windows = _Windows(b, x, settings)
    sums, counts = windows.fold("add", 0), windows.counts(count_include_pad)
    return b.map(windows.shape, lambda i: (sums.at(*i) / counts.at(*i[1:3]).maximum(1)).to(b.dtype)).reshape(*b.shape)


@lowers(ttir.MaxPool2dWithIndices)
def max_pool_with_indices(b: NestBuilder, x: Array, **settings: Any) -> tuple[Array, Array]:
    """As in torch, the index is that of the first maximum, or of the last NaN."""
    windows = _Windows(b, x, settings)
    largest, image = windows.fold("max", x.dtype.lowest), windows.image
    nowhere = constant(I64.highest, I64)

    def rank(i: Indices, source: Indices) -> Expr:
        value, offset = image.at(*source).widen(), position(source[1] * image.shape[2] + source[2]).to(I64)
        ranked = select(value.ne(value), -offset, select(value.eq(largest.at(*i)), offset, nowhere))
        return windows.inside(source[1:3], ranked, nowhere)

    first = windows.reduce("min", rank)
    indices = b.map(windows.shape, lambda i: abs(first.at(*i)))
    return b.cast(largest, b.dtype).reshape(*b.shape), indices.reshape(*b.shape)
