"""Elementwise ops, reductions and scans."""

import math
from collections.abc import Callable
from typing import Any

from tilewright.dtypes import BOOL, F32, I32, I64, Shape
from tilewright.errors import require
from tilewright.frontends.mlir.attributes import ANY_KIND, BITS, INTEGERS, require_kind
from tilewright.frontends.mlir.table import Source
from tilewright.frontends.ttir.table import as_declared, as_float, for_result, promote, require_indices, spells
from tilewright.ir import formulas as f
from tilewright.ir import shapes, ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.tensor import Tensor, apply, apply_all
from tilewright.ir.tensor import where as select

_ON_BITS = {ttir.BitwiseNot, ttir.BitwiseAnd, ttir.BitwiseOr, ttir.BitwiseXor}
_SHIFTS = {ttir.LogicalLeftShift, ttir.LogicalRightShift, ttir.RightShift}
_LOGICAL = {ttir.LogicalNot, ttir.LogicalAnd, ttir.LogicalOr, ttir.LogicalXor}
_ON_INTEGERS = {ttir.Abs, ttir.Neg, ttir.Sign, ttir.Relu, ttir.Relu6, ttir.Ceil, ttir.Floor, ttir.Trunc}
_ON_INTEGERS |= {ttir.Add, ttir.Subtract, ttir.Multiply, ttir.Div, ttir.Remainder, ttir.Pow, ttir.Maximum, ttir.Minimum}
_OWN_READERS = {ttir.Typecast, ttir.BitcastConvert, ttir.Where, ttir.LeakyRelu, ttir.Selu}
_OPS = {f"ttir.{name}": op for name, op in ttir.BY_NAME.items()} | {"ttir.power": ttir.Pow}


def _names(ops: set[type[TableOp]], operands: int = 1) -> list[str]:
    return sorted(op.name.removeprefix("ttir.") for op in ops - _OWN_READERS if len(op.OPERANDS) == operands)


def _shift(source: Source, op: type[TableOp], x: Tensor, count: Tensor) -> Tensor:
    """The bits that come in from the left depend on the width, so the count's type must not change that of ``x``."""
    for dtype in (x.dtype, count.dtype, source.dtype):
        require(dtype.kind in INTEGERS, f"does not take {dtype}")
    x = for_result(source, x) if op is ttir.LogicalLeftShift else x
    if count.dtype.bits > x.dtype.bits:
        count = select((count < 0) | (count > x.dtype.bits), x.dtype.bits, count)
    return apply(op, x, count.to(x.dtype)).to(source.dtype)


def _apply(source: Source, op: type[TableOp], *operands: Tensor, **settings: Any) -> Tensor:
    dtype = promote(*(x.dtype for x in operands), *[source.dtype] * (op not in ttir.PREDICATES))
    if op in _ON_BITS and dtype.is_float and all(x.dtype is dtype for x in operands):
        return f.bitcast(apply(op, *map(f.bits_of, operands)), dtype).to(source.dtype)
    if op in _ON_BITS:
        require(dtype.kind in BITS, f"does not take {dtype}")
    elif op in _LOGICAL:
        dtype = BOOL
    elif not dtype.is_float and op not in _ON_INTEGERS | ttir.PREDICATES:
        dtype = F32
    elif dtype is BOOL and op not in (ttir.Maximum, ttir.Minimum, ttir.Eq, ttir.Ne):
        dtype = I32
    return apply(op, *(x.to(dtype) for x in operands), **settings).to(source.dtype)


@spells(*_names(ttir.ELEMENTWISE))
def unary(source: Source, input: Tensor) -> Tensor:
    return _apply(source, _OPS[source.name], input)


@spells("power", older=True)
@spells(*_names(ttir.ELEMENTWISE, 2))
def binary(source: Source, lhs: Tensor, rhs: Tensor) -> Tensor:
    op = _OPS[source.name]
    return (_shift if op in _SHIFTS else _apply)(source, op, lhs, rhs)


@spells("where")
def where(source: Source, first: Tensor, second: Tensor, third: Tensor) -> Tensor:
    return apply(ttir.Where, first.to(BOOL), second.to(source.dtype), third.to(source.dtype))


@spells("typecast")
def typecast(source: Source, input: Tensor) -> Tensor:
    return input.to(source.dtype)


@spells("bitcast_convert")
def bitcast(source: Source, input: Tensor) -> Tensor:
    require(input.dtype.bits == source.dtype.bits, f"needs types of one width, not {input.dtype} and {source.dtype}")
    return f.bitcast(input, source.dtype)


@spells("leaky_relu")
def leaky_relu(source: Source, input: Tensor, *, parameter: float) -> Tensor:
    return _apply(source, ttir.LeakyRelu, input, parameter=parameter)


@spells("selu")
def selu(source: Source, input: Tensor, *, scale: float | None = None, alpha: float | None = None) -> Tensor:
    given = {key: value for key, value in {"scale": scale, "alpha": alpha}.items() if value is not None}
    return _apply(source, ttir.Selu, input, **given)


_FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "exp2": lambda x: f.power(2, as_float(x)),
    "frac": lambda x: x - f.trunc(x),
    "signbit": f.signbit,
    "square": lambda x: x * x,
}


@spells(*_FORMULAS)
def formula(source: Source, input: Tensor) -> Tensor:
    x = for_result(source, input.to(I32) if input.dtype is BOOL else input)
    return _FORMULAS[source.name.removeprefix("ttir.")](x).to(source.dtype)


@spells("clamp", older=True)
@spells("clamp_scalar")
def clamp_scalar(source: Source, input: Tensor, *, min: float, max: float) -> Tensor:
    input = for_result(source, input)

    def limit(value: float) -> float:
        return value if input.dtype.is_float else sorted((input.dtype.lowest, value, input.dtype.highest))[1]

    return f.clamp(input, limit(min), limit(max)).to(source.dtype)


@spells("clamp_tensor")
def clamp_tensor(source: Source, input: Tensor, min: Tensor, max: Tensor) -> Tensor:
    dtype = promote(input.dtype, min.dtype, max.dtype)
    return f.clamp(input.to(dtype), min.to(dtype), max.to(dtype)).to(source.dtype)


@spells("gelu_bw")
def gelu_backward(source: Source, lhs: Tensor, rhs: Tensor, *, approximate: str = "none") -> Tensor:
    """The gradient ``lhs`` times the slope of GELU at ``rhs``."""
    require(approximate in ("none", "tanh"), f"needs approximate to be none or tanh, not {approximate!r}")
    require(2 <= lhs.rank == rhs.rank <= 4, f"needs operands of one rank from 2 to 4, not {lhs.rank} and {rhs.rank}")
    x = as_float(rhs)
    if approximate == "none":
        slope = (1 + apply(ttir.Erf, x * math.sqrt(0.5))) * 0.5 + x * f.exp(x * x * -0.5) * math.tau**-0.5
    else:
        gain, cubic = math.sqrt(2 / math.pi), 0.044715
        gate = f.tanh((x + x * x * x * cubic) * gain)
        slope = (1 + gate + x * (1 - gate * gate) * (1 + x * x * (3 * cubic)) * gain) * 0.5
    gradient: Tensor = lhs.to(x.dtype) * slope
    return gradient.to(source.dtype)


@spells(*_names(ttir.REDUCTIONS))
def reduction(source: Source, input: Tensor, *, keep_dim: bool, dim_arg: Shape | None = None) -> Tensor:
    """With no ``dim_arg``, over every dimension."""
    op = _OPS[source.name]
    if op in ttir.PREDICATES:
        input = input.to(BOOL)
    elif op is not ttir.Argmax:
        dtype = promote(input.dtype, source.dtype)
        input = input.to(I32 if dtype is BOOL and op not in (ttir.Max, ttir.Min) else dtype)
    index_type = source.dtype if source.dtype.kind in INTEGERS else I64
    shapes.reduction(input.shape, keep_dim=keep_dim, dim_arg=dim_arg)
    dims, result_type = shapes.axes(dim_arg, input.rank), index_type if op is ttir.Argmax else None
    return apply(op, input, keep_dim=keep_dim, dim_arg=dims, dtype=result_type).to(source.dtype)


@spells("cumsum", "cumprod")
def scan(source: Source, input: Tensor, *, dim: int) -> Tensor:
    return apply(_OPS[source.name], for_result(source, input), dim=dim).to(source.dtype)


def sort_along(x: Tensor, dim: int, descending: bool, stable: bool = True) -> list[Tensor]:
    return apply_all(ttir.Sort, [x], x.dtype, I32, dim=dim, descending=descending, stable=stable)


def _with_indices(source: Source, values: Tensor, indices: Tensor) -> list[Tensor]:
    converted = as_declared(source, values, indices)
    require_kind(ANY_KIND, values, converted[0])
    require_indices(indices=converted[1])
    return converted


@spells("sort")
def sort(
    source: Source, input: Tensor, *, dim: int = -1, descending: bool = False, stable: bool = False
) -> list[Tensor]:
    return _with_indices(source, *sort_along(input, dim, descending, stable))


def top(x: Tensor, count: int, dim: int = -1, largest: bool = True) -> list[Tensor]:
    size = x.shape[shapes.axis(dim, x.rank)]
    require(1 <= count <= size, f"needs k from 1 to {size}, not {count}")
    return [each.slice(dim, 0, count) for each in sort_along(x, dim, largest)]


@spells("topk")
def topk(source: Source, input_tensor: Tensor, *, k: int, dim: int = -1, largest: bool = True) -> list[Tensor]:
    """Always sorted, and the first of equal values comes first."""
    return _with_indices(source, *top(input_tensor, k, dim, largest))
