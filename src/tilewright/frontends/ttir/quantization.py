"""Quantized tensors. They are held as their integers, and these ops apply the scale that their type names."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import F32, F64
from tilewright.errors import require
from tilewright.frontends.mlir.table import Source, quantization, storage_type
from tilewright.frontends.ttir.table import spells
from tilewright.ir.formulas import clamp, round_to_even
from tilewright.ir.tensor import Tensor, constant

_TYPE = re.compile(r"\s*\w+(?:<(-?\d+):(-?\d+)>)?:\w+(?::(-?\d+))?,\{?([^{}]*)\}?\s*")


class _Grid(NamedTuple):
    """A real number is ``(integer - zero) * scale``."""

    scale: Tensor
    zero: Tensor
    lowest: int
    highest: int
    axis: int | None

    def real(self, x: Tensor) -> Tensor:
        wide = F32 if x.dtype.bits < 32 else F64
        return (x.to(wide) - self.zero.to(wide)).to(F32) * self.scale

    def floats(self, x: Tensor, source: Source) -> Tensor:
        require(source.dtype.is_float, f"gives floats, not {source.dtype}")
        return self.real(x).to(source.dtype)

    def integers(self, x: Tensor, source: Source) -> Tensor:
        require(x.dtype.is_float, f"does not take {x.dtype}")
        wide = F32 if source.dtype.bits < 32 else F64
        nearest = round_to_even(x.to(F32) / self.scale).to(wide) + self.zero.to(wide)
        return clamp(nearest, self.lowest, self.highest).to(source.dtype)


def _along(values: Tensor, shape: tuple[int, ...], axis: int | None) -> Tensor:
    if axis is None:
        require(values.size == 1, f"needs an axis for {values.size} scales")
        return values.reshape()
    require(0 <= axis < len(shape), f"has no quantized axis {axis} at rank {len(shape)}")
    require(values.size == shape[axis], f"has {values.size} scales for an axis of size {shape[axis]}")
    return values.along(axis, len(shape))


def _grid(type: Any, side: str) -> _Grid:
    match = _TYPE.fullmatch(quantization(type) or "")
    if match is None:
        raise ValueError(f"needs its {side} to be quantized for the tensor or for one axis, not {type.element_type}")
    dtype, axis = storage_type(type), int(match[3]) if match[3] else None
    lowest, highest = int(match[1] or dtype.lowest), int(match[2] or dtype.highest)
    pairs = [each.partition(":") for each in match[4].split(",")]
    scales, zeros = [float(scale) for scale, _, _ in pairs], [int(zero or 0) for _, _, zero in pairs]
    for zero in zeros:
        require(lowest <= zero <= highest, f"has the zero point {zero}, outside the range of {dtype}")
    tables = constant(np.array(scales, np.float32)), constant(np.array(zeros, np.int64))
    scale, zero_point = (_along(each, type.get_shape(), axis) for each in tables)
    return _Grid(scale, zero_point, lowest, highest, axis)


def _with_operands(grid: _Grid, x: Tensor, operands: Sequence[Tensor], axis: int | None) -> _Grid:
    """The grid, with a scale and a zero point that are operands in the place of its type's."""
    scale, zero = operands
    return grid._replace(scale=_along(scale.to(F32), x.shape, axis), zero=_along(zero, x.shape, axis))


def _into(source: Source) -> _Grid:
    return _grid(source.op.results[0].type, "result")


def _out_of(source: Source) -> _Grid:
    return _grid(source.op.operands[0].type, "input")


def _both(source: Source) -> tuple[_Grid, _Grid]:
    before, after = _out_of(source), _into(source)
    require(before.axis == after.axis, "needs its input and its result both quantized for the tensor, or for one axis")
    return before, after


@spells("quantize")
def quantize(source: Source, input: Tensor) -> Tensor:
    """Rounds half to even, and saturates."""
    return _into(source).integers(input, source)


@spells("dequantize")
def dequantize(source: Source, input: Tensor) -> Tensor:
    return _out_of(source).floats(input, source)


@spells("requantize")
def requantize(source: Source, input: Tensor) -> Tensor:
    before, after = _both(source)
    return after.integers(before.real(input), source)


@spells("quantize_unrolled", operands="input scale zero_point")
def quantize_by(source: Source, input: Tensor, *grid: Tensor, axis: int | None = None) -> Tensor:
    return _with_operands(_into(source), input, grid, axis).integers(input, source)


@spells("dequantize_unrolled", operands="input scale zero_point")
def dequantize_by(source: Source, input: Tensor, *grid: Tensor, axis: int | None = None) -> Tensor:
    return _with_operands(_out_of(source), input, grid, axis).floats(input, source)


@spells("requantize_unrolled", operands="input in_scale in_zero_point out_scale out_zero_point")
def requantize_by(source: Source, input: Tensor, *grids: Tensor, axis: int | None = None) -> Tensor:
    before, after = _both(source)
    values = _with_operands(before, input, grids[:2], axis).real(input)
    return _with_operands(after, input, grids[2:], axis).integers(values, source)
