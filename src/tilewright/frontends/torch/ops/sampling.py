"""Sampling at given coordinates, and its gradients."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.dtypes import BOOL, I32, I64
from tilewright.frontends.torch.ops.resampling import cubic_slopes, cubic_weights
from tilewright.frontends.torch.ops.scatter import scatter_at
from tilewright.frontends.torch.table import Call, aten, lowers
from tilewright.ir import ttir
from tilewright.ir.formulas import clamp, floor, isnan, round_to_even
from tilewright.ir.parameters.sizes import most
from tilewright.ir.tensor import Operand, Tensor, apply, concat, full, where

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class _Neighbour(NamedTuple):
    """Along one dimension, a pixel that each point reads."""

    pixel: Tensor
    weight: Operand
    #: Of the weight, by the grid's coordinate.
    slope: Operand


def _fold_inside(position: Tensor, size: int, padding: int, aligns_corners: bool) -> tuple[Tensor, Tensor]:
    """The position, and its derivative by the one given. On a border that is 0, as in eager."""
    slope = full((), 1, position.dtype)
    if padding == _ZEROS:
        return position, slope
    if padding == _REFLECTION and size != 1:
        edge, span = (0, size - 1) if aligns_corners else (-0.5, size)
        travelled = abs(position - edge) % (2 * span)
        slope = where((position < edge) ^ (travelled > span), -slope, slope)
        position = where(travelled > span, 2 * span - travelled, travelled) + edge
    inside = clamp(where(isnan(position), 0, position), 0, size - 1)
    return inside, where((position > 0) & (position < size - 1), slope, 0)


def _neighbours(grid: Tensor, size: int, mode: int, padding: int, aligns: bool) -> list[_Neighbour]:
    position = (grid + 1) * 0.5 * (size - 1) if aligns else (grid + 1) * 0.5 * size - 0.5
    scale = full((), size - aligns, grid.dtype) * 0.5
    if mode == _BICUBIC:
        left = floor(position)
        taps = zip(range(-1, 3), cubic_weights(position - left), cubic_slopes(position - left), strict=True)
        return [
            _Neighbour(_fold_inside(left + tap, size, padding, aligns)[0], weight, slope * scale)
            for tap, weight, slope in taps
        ]
    position, slope = _fold_inside(position, size, padding, aligns)
    if mode == _NEAREST:
        return [_Neighbour(round_to_even(position), 1.0, 0.0)]
    left = floor(position)
    before = _Neighbour(left, 1 - (position - left), slope * -scale)
    return [before, _Neighbour(left + 1, position - left, slope * scale)]


class _Sampler:
    """It sees each image as one row of pixels, and each grid as one row of points."""

    def __init__(self, x: Tensor, grid: Tensor, mode: int, padding: int, aligns_corners: bool) -> None:
        (batch, channels, *self._sizes), points = x.shape, math.prod(grid.shape[1:-1])
        self.planes, self.shape = x.widen().reshape(batch, channels, math.prod(self._sizes)), (batch, channels, points)
        self._offsets = I32 if most(self.planes.shape[2]) <= I32.highest else I64
        # The grid lists each point's coordinates from the last dimension backwards.
        coordinates = grid.to(self.planes.dtype).reshape(batch, 1, points, len(self._sizes)).flip(-1)
        along = (coordinates.slice(-1, dim, dim + 1).reshape(batch, 1, points) for dim in range(len(self._sizes)))
        pairs = zip(along, self._sizes, strict=True)
        self._axes = [_neighbours(coordinate, size, mode, padding, aligns_corners) for coordinate, size in pairs]

    def corners(self) -> Iterator[tuple[tuple[_Neighbour, ...], Tensor, Tensor]]:
        """Each with its offset in a plane, and whether it is inside that."""
        for corner in itertools.product(*self._axes):
            offset, inside = full((), 0, self._offsets), full((), True, BOOL)
            for each, size in zip(corner, self._sizes, strict=True):
                valid = (each.pixel >= 0) & (each.pixel < size)
                offset, inside = offset * size + where(valid, each.pixel, 0).to(offset.dtype), inside & valid
            yield corner, offset.expand(*self.shape), inside

    def read(self, offset: Tensor, inside: Tensor) -> Tensor:
        return where(inside, apply(ttir.Gather, self.planes, offset, dim=2), 0)

    def weight(self, corner: tuple[_Neighbour, ...], derived: int | None = None) -> Tensor:
        """With ``derived``, its derivative by the coordinate for that dimension."""
        factors = (each.slope if dim == derived else each.weight for dim, each in enumerate(corner))
        return math.prod(factors, start=full((), 1, self.planes.dtype))  # type: ignore[return-value]


@lowers(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(call: Call, x: Tensor, grid: Tensor, mode: int, padding: int, aligns_corners: bool) -> Tensor:
    sampler = _Sampler(x, grid, mode, padding, aligns_corners)
    total = full((), 0, sampler.planes.dtype)
    for corner, offset, inside in sampler.corners():
        total += sampler.read(offset, inside) * sampler.weight(corner)
    return total.reshape(*call.shape)


@lowers(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def grid_sample_backward(
    call: Call, grad: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, aligns_corners: bool, _wanted: object
) -> list[Tensor | None]:
    sampler = _Sampler(x, grid, mode, padding, aligns_corners)
    grad = grad.widen().reshape(*sampler.shape)
    of_x, of_grid = full(sampler.planes.shape, 0, grad.dtype), [full((), 0, grad.dtype)] * grid.shape[-1]
    for corner, offset, inside in sampler.corners():
        of_x = scatter_at(of_x, 2, offset, where(inside, grad * sampler.weight(corner), 0), "sum")
        pull = (grad * sampler.read(offset, inside)).sum(1, keep=True)
        of_grid = [total + pull * sampler.weight(corner, dim) for dim, total in enumerate(of_grid)]
    joined = concat([each.reshape(*grid.shape[:-1], 1) for each in reversed(of_grid)], grid.rank - 1)
    return [call.results[0] and of_x.reshape(*x.shape), joined]
