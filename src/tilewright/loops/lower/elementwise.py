"""Elementwise ops: a table of scalar formulas, and the one template that broadcasts them."""

import math
import operator
from collections.abc import Callable
from functools import partial

from xdsl.ir import Operation

from tilewright.dtypes import BOOL, BY_NAME
from tilewright.ir import host, ttir
from tilewright.loops.expr import WITHIN, Array, Expr, call, constant, make, position, select
from tilewright.loops.lower.table import Indices, NestBuilder, lowers


def _without_traps(a: Expr, b: Expr) -> Expr:
    """The divisor, or 1 where the processor would trap: for zero, and for the lowest integer over -1."""
    overflows = a.eq(a.dtype.lowest) & b.eq(-1) if a.dtype.kind == "signed" else constant(False, BOOL)
    return select(b.eq(0) | overflows, 1, b)


def _divide(a: Expr, b: Expr) -> Expr:
    return a / b if a.dtype.is_float else select(b.eq(0), -1, a / _without_traps(a, b))


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = a % b if a.dtype.is_float else select(b.eq(0), a, a % _without_traps(a, b))
    return select(rest.ne(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _power(base: Expr, exponent: Expr) -> Expr:
    if base.dtype.is_float:
        return call("math.powf", base, exponent)
    result, square = base.like(1), base
    for bit in range(base.dtype.bits - (base.dtype.kind == "signed")):
        result = select((exponent >> bit & 1).ne(0), result * square, result)
        square = square * square
    return select((exponent < 0) & abs(base).ne(1), 0, result)


def _shift(shift: Callable[[Expr, Expr], Expr], x: Expr, by: Expr) -> Expr:
    unsigned = BY_NAME[f"ui{x.dtype.bits}"]
    within = by.bitcast(unsigned) < x.dtype.bits
    return select(within, shift(x.bitcast(unsigned), select(within, by, 0).bitcast(unsigned)).bitcast(x.dtype), 0)


def _arithmetic_shift(x: Expr, by: Expr) -> Expr:
    if x.dtype.kind != "signed":
        return _shift(operator.rshift, x, by)
    return x >> select((by < 0) | (by >= x.dtype.bits), x.dtype.bits - 1, by)


def _math(name: str) -> Callable[..., Expr]:
    def formula(x: Expr, *others: Expr) -> Expr:
        if not x.dtype.is_float:
            raise ValueError(f"does not take {x.dtype}")
        return call(f"math.{name}", x, *others)

    return formula


def _rounding(name: str) -> Callable[[Expr], Expr]:
    return lambda x: call(f"math.{name}", x) if x.dtype.is_float else x


_exp, _erf, _sqrt = _math("exp"), _math("erf"), _math("sqrt")
_LIBRARY = "Acos Asin Asinh Atan Atan2 Cbrt Cos Erf Erfc Exp Expm1 Log Log1P Sin Sqrt Tan Tanh"

FORMULAS: dict[type[Operation], Callable[..., Expr]] = {
    **{getattr(ttir, name): _math(name.lower()) for name in _LIBRARY.split()},
    **{getattr(ttir, name): _rounding(name.lower()) for name in ("Ceil", "Floor", "Trunc")},
    ttir.Abs: abs,
    ttir.Neg: operator.neg,
    ttir.Sign: lambda x: select(x > 0, x.like(1), select(x < 0, x.like(-1), 0)),
    ttir.Reciprocal: lambda x: _divide(x.like(1), x),
    ttir.Rsqrt: lambda x: 1 / _sqrt(x),
    ttir.Isfinite: lambda x: abs(x) < math.inf if x.dtype.is_float else constant(True, BOOL),
    ttir.Relu: lambda x: x.maximum(0),
    ttir.Sigmoid: lambda x: 1 / (1 + _exp(-x)),
    ttir.Silu: lambda x: x / (1 + _exp(-x)),
    ttir.Gelu: lambda x: x * 0.5 * (1 + _erf(x * math.sqrt(0.5))),
    ttir.Add: operator.add,
    ttir.Subtract: operator.sub,
    ttir.Multiply: operator.mul,
    ttir.Div: _divide,
    ttir.Remainder: _remainder,
    ttir.Pow: _power,
    ttir.Maximum: Expr.maximum,
    ttir.Minimum: Expr.minimum,
    ttir.Eq: Expr.eq,
    ttir.Ne: Expr.ne,
    ttir.Lt: operator.lt,
    ttir.Le: operator.le,
    ttir.Gt: operator.gt,
    ttir.Ge: operator.ge,
    ttir.BitwiseNot: operator.invert,
    ttir.BitwiseAnd: operator.and_,
    ttir.BitwiseOr: operator.or_,
    ttir.BitwiseXor: operator.xor,
    ttir.LogicalNot: lambda x: ~x.to(BOOL),
    ttir.LogicalAnd: lambda a, b: a.to(BOOL) & b.to(BOOL),
    ttir.LogicalOr: lambda a, b: a.to(BOOL) | b.to(BOOL),
    ttir.LogicalXor: lambda a, b: a.to(BOOL) ^ b.to(BOOL),
    ttir.LogicalLeftShift: partial(_shift, operator.lshift),
    ttir.LogicalRightShift: partial(_shift, operator.rshift),
    ttir.RightShift: _arithmetic_shift,
}


@lowers(*FORMULAS)
def elementwise(b: NestBuilder, *operands: Array) -> Array:
    if len({operand.dtype for operand in operands}) > 1:
        raise ValueError(f"needs operands of one type, not {' and '.join(str(each.dtype) for each in operands)}")
    formula = FORMULAS[type(b.op)]
    return b.map(b.shape, lambda i: formula(*(operand.broadcast_at(*i).widen() for operand in operands)).to(b.dtype))


@lowers(ttir.Where)
def where(b: NestBuilder, condition: Array, *choices: Array) -> Array:
    return b.map(
        b.shape,
        lambda i: select(condition.broadcast_at(*i).to(BOOL), *(each.broadcast_at(*i).to(b.dtype) for each in choices)),
    )


@lowers(ttir.Typecast)
def typecast(b: NestBuilder, x: Array) -> Array:
    return b.cast(x, b.dtype)


@lowers(ttir.BitcastConvert)
def bitcast(b: NestBuilder, x: Array) -> Array:
    if x.dtype.bits != b.dtype.bits:
        raise ValueError(f"cannot reinterpret {x.dtype} as {b.dtype}")
    return b.map(b.shape, lambda i: x.at(*i).bitcast(b.dtype))


@lowers(host.Within)
def within(b: NestBuilder, x: Array, ends: Array, *, fill: float) -> Array:
    def element(i: Indices) -> Expr:
        args = position(i[-1]).to(ends.dtype), ends.broadcast_at(*i), x.broadcast_at(*i), constant(fill, x.dtype)
        return make(WITHIN, args, x.dtype)

    return b.map(b.shape, element)
