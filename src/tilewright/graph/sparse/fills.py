"""What an elementwise op gives where its operands have no entries. This only decides which entries a result needs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.dtypes import BOOL, DType, Number
from tilewright.ir import ttir

_NUMPY = """Abs Sign Ceil Floor Trunc Isfinite Reciprocal Sqrt Cbrt Exp Expm1 Log Log1P Sin Cos Tan Tanh Add Subtract
Multiply Remainder Maximum Minimum Where Neg:negative Asin:arcsin Acos:arccos Atan:arctan Asinh:arcsinh Atan2:arctan2
Div:divide Pow:power Eq:equal Ne:not_equal Lt:less Le:less_equal Gt:greater Ge:greater_equal BitwiseNot:invert
BitwiseAnd:bitwise_and BitwiseOr:bitwise_or BitwiseXor:bitwise_xor LogicalNot:logical_not LogicalAnd:logical_and
LogicalOr:logical_or LogicalXor:logical_xor Typecast:asarray"""
_FORMULAS: dict[type, Callable[..., Any]] = {
    **{getattr(ttir, row.split(":")[0]): getattr(np, row.split(":")[-1].lower()) for row in _NUMPY.split()},
    ttir.Relu: lambda x: np.maximum(x, 0),
    ttir.Rsqrt: lambda x: 1 / np.sqrt(x),
    ttir.Sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    ttir.Silu: lambda x: x / (1 + np.exp(-x)),
    ttir.Gelu: lambda x: x * (1 + math.erf(x * math.sqrt(0.5))) / 2,
    ttir.Erf: math.erf,
    ttir.Erfc: math.erfc,
}
#: Each reduction that a sparse kernel can do, with the op that joins two of its terms.
JOINS = {
    ttir.Sum: ttir.Add,
    ttir.Max: ttir.Maximum,
    ttir.Min: ttir.Minimum,
    ttir.ReduceOr: ttir.LogicalOr,
    ttir.ReduceAnd: ttir.LogicalAnd,
}


def identity(reduction: type, dtype: DType) -> Number:
    low, high = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
    return {ttir.Max: low, ttir.Min: high, ttir.ReduceAnd: True}.get(reduction, False if dtype is BOOL else 0)


def fill_of(op: type, operands: Sequence[tuple[Number, DType]], dtype: DType) -> Number | None:
    """None if it is not known."""
    values: list[Any] = [np.array(value, each.widened.numpy) for value, each in operands]
    if op is ttir.BitcastConvert:
        return None if any(values[0].tobytes()) else 0
    if op not in _FORMULAS or (op in (ttir.Div, ttir.Remainder, ttir.Pow) and not dtype.is_float and values[1] <= 0):
        return None
    with np.errstate(all="ignore"):
        found: Number = np.asarray(_FORMULAS[op](*values)).astype(dtype.numpy).astype(dtype.widened.numpy).item()
    return found
