"""Arithmetic, comparisons and selection, element by element."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.dtypes import BOOL
from tilewright.frontends import special
from tilewright.frontends.torch.ops.promotion import as_type, promote
from tilewright.frontends.torch.table import Call, aten, lowers, lowers_each, named, prims
from tilewright.ir import formulas as f
from tilewright.ir import ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.tensor import Operand, Tensor, apply, maximum, minimum, where

Formula = Callable[..., Tensor]


def _logarithm(base: int, x: Tensor) -> Tensor:
    """Exact at the powers of the base, since its floor is often taken."""
    estimate = f.log(x) / math.log(base)
    nearest = f.floor(estimate + 0.5)
    is_power = f.power(base, nearest).eq(x)
    if base != 2:  # a denormal can be far from the power that rounds to it
        is_power &= x >= float(np.finfo(x.dtype.numpy).smallest_normal)
    return where(is_power, nearest, estimate)


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    return f.copysign(abs(a) % abs(b), a) if a.dtype.is_float else a - a / b * b


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.widen(), b.widen()
    rest = _fmod(a, b)
    below = (rest.ne(0) & ((rest < 0) ^ (b < 0))).to(a.dtype)
    if not a.dtype.is_float:
        return a / b - below
    # floor(a / b) is one too large where the quotient rounds up to an integer.
    quotient = f.round_to_even((a - rest) / b - below)
    return where(b.eq(0), a / b, where(quotient.eq(0), f.copysign(quotient, a / b), quotient))


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    large, small = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    ratio = where(large.eq(0), 0, small / large)
    return where(f.isinf(a) | f.isinf(b), math.inf, large * f.sqrt(1 + ratio * ratio))


def _rounding(function: Formula) -> Formula:
    return lambda x: function(x) if x.dtype.is_float else x


#: The ops that TTIR has under the same name.
_SAME_NAME = """acos asin asinh atan atan2 cbrt cos erf erfc exp expm1 log log1p maximum minimum neg reciprocal relu
    remainder rsqrt sigmoid silu sin sqrt tan tanh"""
ONE_OP: dict[Any, type[TableOp]] = {
    **{name: ttir.BY_NAME[name] for name in _SAME_NAME.split()},
    **{f"arc{name}": ttir.BY_NAME[f"a{name}"] for name in ("cos", "sin", "sinh", "tan", "tan2")},
    "negative _neg_view _neg_view_copy": ttir.Neg,
    "bitwise_left_shift __lshift__ shift_left": ttir.LogicalLeftShift,
    aten.max.other: ttir.Maximum,
    aten.min.other: ttir.Minimum,
}
FORMULAS: dict[str, Formula] = {
    "abs absolute": lambda x: x if x.dtype.kind in ("bool", "unsigned") else abs(x),
    "acosh": special.acosh,
    "angle": lambda x: where(f.isnan(x), x, (x < 0).to(x.dtype) * math.pi),
    "atanh": special.atanh,
    "bitwise_and __and__": lambda a, b: a & b,
    "bitwise_not": lambda x: ~x,
    "bitwise_or __or__": lambda a, b: a | b,
    "bitwise_xor __xor__": lambda a, b: a ^ b,
    "bitwise_right_shift __rshift__ shift_right_arithmetic": lambda a, b: apply(
        ttir.RightShift if a.dtype.kind == "signed" else ttir.LogicalRightShift, a, b
    ),
    "ceil": _rounding(f.ceil),
    "copysign": f.copysign,
    "cosh": special.cosh,
    "erfinv erf_inv": special.erf_inv,
    "exp2": lambda x: f.power(2, x),
    "floor": _rounding(f.floor),
    "fmax": lambda a, b: where(f.isnan(a) | (b > a), b, a),
    "fmin": lambda a, b: where(f.isnan(a) | (b < a), b, a),
    "fmod": _fmod,
    "hypot": _hypot,
    "log10": partial(_logarithm, 10),
    "log2": partial(_logarithm, 2),
    "sign sgn": lambda x: x if x.dtype is BOOL else apply(ttir.Sign, x),
    "sinh": special.sinh,
    "square": lambda x: x * x,
    "trunc": _rounding(f.trunc),
}
PREDICATES: dict[str, Formula] = {
    "eq": lambda a, b: a.eq(b),
    "ne not_equal": lambda a, b: a.ne(b),
    "lt less": lambda a, b: a < b,
    "le less_equal": lambda a, b: a <= b,
    "gt greater": lambda a, b: a > b,
    "ge greater_equal": lambda a, b: a >= b,
    "isfinite": f.isfinite,
    "isinf": f.isinf,
    "isnan": f.isnan,
    "signbit": f.signbit,
    "logical_and": lambda a, b: a.to(BOOL) & b.to(BOOL),
    "logical_not": lambda x: ~x.to(BOOL),
    "logical_or": lambda a, b: a.to(BOOL) | b.to(BOOL),
    "logical_xor": lambda a, b: a.to(BOOL) ^ b.to(BOOL),
}
DIVISIONS: dict[str | None, Formula] = {
    None: operator.truediv,
    "floor": floor_divide,
    "trunc": lambda a, b: _rounding(f.trunc)(a / b),
}
# Eager computes these powers without pow(), which differs at zeros and infinities.
POWERS: dict[float, Formula] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: f.sqrt,
    -0.5: f.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def one_op(op: type[TableOp], call: Call, *operands: Operand) -> Tensor:
    return apply(op, *(as_type(operand, call.dtype) for operand in operands))


def formula(function: Formula, call: Call, *operands: Operand) -> Tensor:
    return function(*(as_type(operand, call.dtype).widen() for operand in operands))


def scaling(function: Formula, call: Call, a: Operand, b: Operand) -> Tensor:
    """Eager multiplies or divides a half type by a scalar without rounding the scalar, though it rounds one to add."""
    dtype = call.dtype
    exact = b.size != 1 or b.dtype is dtype if isinstance(b, Tensor) else not is_symbolic(b) and dtype.convert(b) == b
    a = as_type(a, dtype)
    return function(a, as_type(b, dtype)) if exact else function(a.widen(), as_type(b, dtype.widened))


def predicate(function: Formula, call: Call, *operands: Operand) -> Tensor:
    return function(*promote(*operands))


lowers_each(ONE_OP, one_op)
lowers_each(FORMULAS, formula)
lowers_each(PREDICATES, predicate)
lowers_each({"mul multiply": operator.mul, aten.floor_divide: floor_divide}, scaling)
lowers(aten.round.default, prims.round)(partial(formula, _rounding(f.round_to_even)))


def scaled_sum(op: type[TableOp], call: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    if alpha == 1:
        return one_op(op, call, a, b)
    return formula(lambda a, b, alpha: apply(op, a, b * alpha), call, a, b, alpha)


lowers_each({"add": ttir.Add, "sub subtract": ttir.Subtract}, scaled_sum)
lowers(aten.rsub)(lambda call, a, b, alpha=1: scaled_sum(ttir.Subtract, call, b, a, alpha))


@lowers(*named("div divide true_divide"))
def divide(call: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    return scaling(DIVISIONS[rounding_mode], call, a, b)


@lowers(*named("pow"))
def power(call: Call, base: Operand, exponent: Operand) -> Tensor:
    if not isinstance(exponent, Tensor) and exponent in POWERS:
        return formula(POWERS[exponent], call, base)
    if call.dtype is BOOL:
        return as_type(base, BOOL) | ~as_type(exponent, BOOL)
    return apply(ttir.Pow, as_type(base, call.dtype), as_type(exponent, call.dtype))


@lowers(aten.clamp, aten.clip, aten.clamp_min, aten.hardtanh)
def clamp(call: Call, x: Tensor, low: Operand | None, high: Operand | None = None) -> Tensor:
    x = x.to(call.dtype)
    x = x if low is None else maximum(x, as_type(low, call.dtype))
    return x if high is None else minimum(x, as_type(high, call.dtype))


@lowers(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar, prims.where)
def select(call: Call, condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
    return where(condition.to(BOOL), as_type(chosen, call.dtype), as_type(otherwise, call.dtype))


lowers(aten.clamp_max)(lambda call, x, high: clamp(call, x, None, high))
lowers(aten.masked_fill)(lambda call, x, mask, value: select(call, mask, value, x))


@lowers(aten._local_scalar_dense, *named("item"))
def item(call: Call, x: Tensor) -> Tensor:
    """The number stays a tensor, which the ops that take a number as data accept in its place."""
    return x.reshape()


@lowers(aten._assert_tensor_metadata)
def assert_metadata(call: Call, *_: Any, **__: Any) -> None:
    """Shapes and types are fixed, so the trace has checked them."""


@lowers(aten._assert_async)
def assert_nonzero(call: Call, x: Tensor, message: str = "Expected Tensor with single nonzero value") -> None:
    f.assert_all(x.to(BOOL), message or "Assertion is failed")
