"""Elementwise ops, reductions, scans, and users' kernels."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from tilewright.dtypes import BF16, BOOL
from tilewright.graph.rewrite import kind_of
from tilewright.ir import host, shapes, ttir, ttnn
from tilewright.ir.definition import as_written
from tilewright.ir.tensor import Tensor
from tilewright.targets.tenstorrent.generic import generic
from tilewright.targets.tenstorrent.lower.lowerer import Lowerer, from_back, lowers, on_card


@lowers(*ttnn.UNARY)
def unary(b: Lowerer, out: Tensor, x: Tensor) -> SSAValue:
    op = kind_of(out)
    return b.make(ttnn.UNARY[op], [b.card(x, "bf16" if op is ttir.Erfc else None)], out)


@lowers(ttir.LeakyRelu)
def leaky_relu(b: Lowerer, out: Tensor, x: Tensor, *, parameter: float) -> SSAValue:
    return b.make(ttnn.LeakyRelu, [b.card(x)], out, negative_slope=as_written(parameter))


_SWAPPED = {op: op for op in (ttir.Add, ttir.Multiply, ttir.Maximum, ttir.Minimum, ttir.Eq, ttir.Ne)}
_SWAPPED |= {ttir.Lt: ttir.Gt, ttir.Gt: ttir.Lt, ttir.Le: ttir.Ge, ttir.Ge: ttir.Le}
_TAKE_A_NUMBER = {*_SWAPPED, ttir.Subtract, ttir.Div, ttir.Pow}
#: The largest Python number that ttnn documents for ``maximum``. Its ``minimum`` is the same code.
_BOUNDS, _LARGEST_BOUND = (ttir.Maximum, ttir.Minimum), 1 << 24


@lowers(*ttnn.BINARY)
def binary(b: Lowerer, out: Tensor, x: Tensor, y: Tensor) -> SSAValue:
    op = kind_of(out)
    is_too_large = op in _BOUNDS and not all(abs(b.number(each) or 0) <= _LARGEST_BOUND for each in (x, y))
    if op in _SWAPPED and b.number(x) is not None and not is_too_large:
        op, x, y = _SWAPPED[op], y, x
    number = b.number(y) if op in _TAKE_A_NUMBER and x.shape == out.shape and x.dtype.is_float else None
    if number is None or is_too_large:
        return b.make(ttnn.BINARY[op], [b.card(x), b.card(y)], out)
    return b.make(ttnn.BINARY[op], [b.card(x)], out, scalar=number)


@lowers(ttir.Where)
def where(b: Lowerer, out: Tensor, condition: Tensor, *choices: Tensor) -> SSAValue:
    format = b.format_of(out.dtype)
    numbers = [b.number(x) if x.size == 1 and x.rank <= condition.rank and x.dtype.is_float else None for x in choices]
    tensors = [b.card(x, format) if number is None else None for x, number in zip(choices, numbers, strict=True)]
    operands = [b.card(condition, format), *tensors]
    return b.make(ttnn.Where, operands, out, true_scalar=numbers[0], false_scalar=numbers[1])


@lowers(ttir.Typecast)
def typecast(b: Lowerer, out: Tensor, x: Tensor) -> SSAValue:
    """Floats and bools are all held alike, so most casts are nothing."""
    return b.card(x, "bf16" if out.dtype is BF16 else None, b.layout_of(x))


@lowers(host.TileKernel)
def tile_kernel(b: Lowerer, out: Tensor, *tensors: Tensor, meaning: str, **programs: Any) -> SSAValue:
    *wanted, given = generic(program := programs[b.chip.architecture]).held
    operands = [b.card(x, each.format, each.layout) for x, each in zip(tensors, wanted, strict=True)]
    return b.make(ttnn.GenericOp, operands, out, None, given, program=program, meaning=meaning)


_ON_BOOLS = {ttir.ReduceAnd: ttir.Min, ttir.ReduceOr: ttir.Max}


@lowers(*ttnn.REDUCTIONS, *_ON_BOOLS)
def reduction(b: Lowerer, out: Tensor, x: Tensor, *, keep_dim: bool, dim_arg: Sequence[int] | None) -> SSAValue:
    op, value = kind_of(out), b.card(x)
    if op in _ON_BOOLS and x.dtype is not BOOL:
        value = b.make(ttnn.BINARY[ttir.Ne], [value], out, on_card(x.shape), scalar=0.0)
    dims = [from_back(dim, x) for dim in shapes.axes(dim_arg, x.rank) if x.shape[dim] > 1]
    shape = shapes.reduction(on_card(x.shape), keep_dim=True, dim_arg=dims)
    op = ttnn.REDUCTIONS[_ON_BOOLS.get(op, op)]
    return b.make(op, [value], out, shape, dim=dims, keepdim=True, **b.compute_in_its_format)


@lowers(*ttnn.SCANS)
def scan(b: Lowerer, out: Tensor, x: Tensor, *, dim: int) -> SSAValue:
    return b.make(ttnn.SCANS[kind_of(out)], [b.card(x)], out, dim=from_back(dim, x))
