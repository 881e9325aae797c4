"""Interpolation to another size. Along each dimension in turn, an output is a weighted sum of a few inputs.

Eager computes source positions in f32 unless the data is f64. The tables here do the same, since rounding decides
which pixel is nearest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from tilewright.dtypes import F32, I64, DType, Shape
from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.ops.indexing import take
from tilewright.frontends.torch.symbols import example_of
from tilewright.frontends.torch.table import Call, lowers, named
from tilewright.ir import ttir
from tilewright.ir.formulas import clamp, floor
from tilewright.ir.parameters.sizes import is_symbolic, larger
from tilewright.ir.shapes import with_size
from tilewright.ir.tensor import Tensor, apply, arange, constant, full, maximum, minimum, repeated, where

Table = NDArray[Any]
_Distance = TypeVar("_Distance", Tensor, Table)
_A = -0.75  # the free parameter of Keys's kernel, as eager's bicubic has it
_SMALL_IMAGE = 128  # the sum of height and width up to which eager uses its channels-last kernel


@dataclass(frozen=True)
class Taps:
    """Two tables with a row for each output: which inputs it reads, and their weights. They depend only on shapes."""

    index: NDArray[np.int64]
    weights: NDArray[Any]

    def _weigh(self, values: Tensor, dim: int, tap: int) -> Tensor:
        column = self.weights[:, tap]
        weights = constant(column.astype(values.dtype.numpy)).along(dim, values.rank)
        # A tap that only fills its row must not turn an infinity into NaN.
        return values * weights if column.all() else where(weights.eq(0), 0, values * weights)

    def _column(self, tap: int) -> Tensor:
        return constant(np.ascontiguousarray(self.index[:, tap]))

    def apply(self, x: Tensor, dim: int) -> Tensor:
        first, *rest = (self._weigh(take(x, dim, self._column(tap)), dim, tap) for tap in range(self.index.shape[1]))
        return sum(rest, first)

    def transposed(self, grad: Tensor, dim: int, size: int) -> Tensor:
        """The gradient of `apply`, for an input of ``size`` along the dimension."""
        total = full(with_size(grad.shape, dim, size), 0, grad.dtype)
        for tap in range(self.index.shape[1]):
            index = self._column(tap).along(dim, grad.rank).expand(*grad.shape)
            weighed = self._weigh(grad, dim, tap)
            total = apply(ttir.Scatter, total, index, weighed, dim=dim % grad.rank, scatter_reduce_type="sum")
        return total


def window_taps(starts: NDArray[np.int64], ends: NDArray[np.int64], divisors: NDArray[Any]) -> Taps:
    """Each output is the sum of a window, over its divisor. A short window repeats its last index, with no weight."""
    index = starts[:, None] + np.arange((ends - starts).max())
    return Taps(np.minimum(index, ends[:, None] - 1), (index < ends[:, None]) / divisors[:, None])


@dataclass(frozen=True)
class ResizeAxis:
    """One dimension of a resize."""

    size: int
    count: int
    factor: float | None
    aligns_corners: bool
    dtype: DType

    @property
    def step(self) -> Any:
        """The distance in the input between two outputs."""
        real = self.dtype.numpy.type
        if self.aligns_corners:
            return real(self.size - 1) / real(self.count - 1) if self.count > 1 else real(0)
        return real(1 / self.factor) if self.factor else real(self.size) / real(self.count)

    def positions(self, shift: float) -> Table:
        positions: Table = (np.arange(self.count, dtype=self.dtype.numpy) + shift) * self.step
        return positions

    def sources(self) -> Table:
        return self.positions(0) if self.aligns_corners else self.positions(0.5) - 0.5

    def taps(self, index: Table, weights: Table) -> Taps:
        return Taps(np.clip(index, 0, self.size - 1).astype(np.int64), weights)


def _cubic_near(d: _Distance, a: float) -> _Distance:
    """Keys's cubic convolution kernel, for distances up to 1."""
    return ((a + 2) * d - (a + 3)) * d * d + 1


def _cubic_far(d: _Distance, a: float) -> _Distance:
    return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a


def cubic_weights(t: _Distance) -> list[_Distance]:
    return [_cubic_far(t + 1, _A), _cubic_near(t, _A), _cubic_near(1 - t, _A), _cubic_far(2 - t, _A)]


def cubic_slopes(t: Tensor) -> list[Tensor]:
    """The derivatives of `cubic_weights`."""

    def near(d: Tensor) -> Tensor:
        return (3 * (_A + 2) * d - 2 * (_A + 3)) * d

    def far(d: Tensor) -> Tensor:
        return (3 * _A * d - 10 * _A) * d + 8 * _A

    return [far(t + 1), near(t), -near(1 - t), -far(2 - t)]


def _nearest(shift: float, axis: ResizeAxis) -> Taps:
    return axis.taps(np.floor(axis.positions(shift))[:, None], np.ones((axis.count, 1)))


def _linear(axis: ResizeAxis) -> Taps:
    if axis.size == axis.count:
        return axis.taps(np.arange(axis.count)[:, None], np.ones((axis.count, 1)))
    source = np.maximum(axis.sources(), 0)
    left = np.minimum(np.floor(source), axis.size - 1)
    t = np.clip(source - left, 0, 1)
    return axis.taps(left[:, None] + np.arange(2), np.stack([1 - t, t], 1))


def _cubic(axis: ResizeAxis) -> Taps:
    left = np.minimum(np.floor(axis.sources()), axis.size - 1)
    weights = cubic_weights(np.clip(axis.sources() - left, 0, 1))
    return axis.taps(left[:, None] + np.arange(-1, 3), np.stack(weights, 1))


def _antialiased(radius: int, kernel: Callable[[Table], Table], axis: ResizeAxis) -> Taps:
    """When shrinking, the kernel is stretched to cover every input."""
    if axis.size == axis.count:
        return _linear(axis)
    stretch, centres = max(axis.step, 1), axis.positions(0.5)[:, None]
    starts = np.maximum(np.trunc(centres - radius * stretch + 0.5), 0)
    ends = np.minimum(np.trunc(centres + radius * stretch + 0.5), axis.size)
    index = starts + np.arange(max(int((ends - starts).max()), 1), dtype=starts.dtype)
    distance = np.abs(index - centres + 0.5) / stretch
    weights = np.where((index < ends) & (distance < radius), kernel(distance), 0)
    totals = weights.sum(1, keepdims=True)
    return axis.taps(index, weights / np.where(totals == 0, 1, totals))


def _resample(x: Tensor, dim: int, taps: Taps) -> Tensor:
    (count, width), size = taps.index.shape, x.shape[dim]
    if width > 1 or not taps.weights.all():
        if not x.dtype.is_float:
            raise UnsupportedError("eager interpolates integers in fixed point")
        return taps.apply(x.widen(), dim)
    if count % size == 0 and (taps.index[:, 0] == np.arange(count) // (count // size)).all():
        return repeated(x, dim, count // size)
    return take(x, dim, constant(taps.index[:, 0]))


def _resample_by_formula(x: Tensor, dim: int, method: Callable[[ResizeAxis], Taps], axis: ResizeAxis) -> Tensor:
    """For sizes that vary, the program computes what the tables would hold."""
    size, count, real = axis.size, axis.count, axis.dtype
    place, last = arange(count).to(real), size - 1
    if axis.aligns_corners:
        source = place * (full((), last, real) / larger(count - 1, 1))
    else:
        step = full((), 1 / axis.factor, real) if axis.factor else full((), size, real) / count
        if method in (_NEAREST, _NEAREST_EXACT):
            return take(x, dim, minimum(((place if method is _NEAREST else place + 0.5) * step).to(I64), last))
        source = (place + 0.5) * step - 0.5
    if method is _linear:
        source = where(full((), size, I64).eq(count), place, maximum(source, 0))
    left = minimum(floor(source), last)
    t = clamp(source - left, 0, 1)
    terms = []
    for tap, weight in enumerate([1 - t, t]) if method is _linear else enumerate(cubic_weights(t), -1):
        values, weight = take(x.widen(), dim, clamp(left.to(I64) + tap, 0, last)), weight.along(dim, x.rank)
        terms.append(where(weight.eq(0), 0, values * weight))
    return sum(terms[1:], terms[0])


def _axes(source: Shape, result: Shape, settings: Sequence[Any], dtype: DType) -> list[ResizeAxis]:
    """The settings are ``align_corners``, if the op has it, then the factors, in a list or one by one."""
    aligns = isinstance(settings[0], bool) and settings[0]
    factors = settings[isinstance(settings[0], bool) :]
    if len(factors) == 1 and not isinstance(factors[0], float):
        factors = factors[0] or [None] * (len(source) - 2)
    real = dtype.widened if dtype.is_float else F32
    return [ResizeAxis(*each, aligns, real) for each in zip(source[2:], result[2:], factors, strict=True)]


def _rounds_factors(call: Call, x: Tensor) -> bool:
    """Whether eager's nearest kernel for this input ignores the factor of a size that stays the same or doubles."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.rank)
    example = call.node.all_input_nodes[0].meta["val"]
    sizes, strides = (tuple(map(example_of, each)) for each in (example.shape, example.stride()))
    fixed = torch.empty_strided(sizes, strides, device="meta")
    if layout is not None and x.shape[1] > 3 and fixed.is_contiguous(memory_format=layout):
        return True
    return x.rank == 4 and sum(call.shape[2:]) <= _SMALL_IMAGE


def upsample(method: Callable[[ResizeAxis], Taps], call: Call, x: Tensor, _size: object, *settings: Any) -> Tensor:
    has_formula = method in (_NEAREST, _NEAREST_EXACT) or (method in (_linear, _cubic) and x.dtype.is_float)
    for dim, axis in reversed(list(enumerate(_axes(x.shape, call.shape, settings, x.dtype), 2))):
        is_inexact = method is _NEAREST and axis.factor not in (None, 1, 2)
        if is_inexact and not (axis.count - axis.size and axis.count - 2 * axis.size) and _rounds_factors(call, x):
            axis = replace(axis, factor=None)
        if has_formula and is_symbolic((axis.size, axis.count)):
            x = _resample_by_formula(x, dim, method, axis)
        else:
            x = _resample(x, dim, method(replace(axis, size=int(axis.size), count=int(axis.count))))
    return x


def upsample_backward(method: Callable[[ResizeAxis], Taps], call: Call, grad: Tensor, *settings: Any) -> Tensor:
    for dim, axis in enumerate(_axes(call.shape, grad.shape, settings[2:], grad.dtype), 2):
        grad = method(axis).transposed(grad.widen(), dim, axis.size)
    return grad


_NEAREST, _NEAREST_EXACT = partial(_nearest, 0), partial(_nearest, 0.5)
METHODS: dict[str, Callable[[ResizeAxis], Taps]] = {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": _NEAREST,
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": _NEAREST_EXACT,
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": partial(_antialiased, 1, lambda d: 1 - d),
    "_upsample_bicubic2d_aa": partial(
        _antialiased, 2, lambda d: np.where(d < 1, _cubic_near(d, -0.5), _cubic_far(d, -0.5))
    ),
    "_upsample_lanczos2d_aa": partial(_antialiased, 3, lambda d: np.sinc(d) * np.sinc(d / 3)),
}
for _names, _method in METHODS.items():
    for _name in _names.split():
        lowers(*named(_name))(partial(upsample, _method))
        lowers(*named(f"{_name}_backward"))(partial(upsample_backward, _method))
