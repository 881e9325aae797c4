"""The ``math`` ops. A half is computed in f32, and rounded once."""

import math
import operator
from collections.abc import Callable
from functools import partial

import ml_dtypes

from tilewright.dtypes import BOOL, F64
from tilewright.frontends import special
from tilewright.frontends.linalg.arith import (
    SIGNLESS,
    Formula,
    Function,
    as_signed,
    by_formula,
    on_integers,
    require_one_shape,
)
from tilewright.frontends.mlir.attributes import FLOATS, require_kind
from tilewright.frontends.mlir.table import Source, reads
from tilewright.frontends.stablehlo import bits
from tilewright.frontends.stablehlo import elementwise as stablehlo
from tilewright.ir import formulas as f
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor, apply, where


def _in_f64(function: Function) -> Function:
    return lambda *operands: (
        function(*(x.to(F64) for x in operands)).to(operands[0].dtype.widened).to(operands[0].dtype)
    )


def _logarithm(base: int, x: Tensor) -> Tensor:
    """It is exact at the powers of the base."""
    value = f.log(x) / math.log(base)
    whole = f.round_to_even(value)
    return where(f.power(base, whole).eq(x) & (abs(value - whole) < 1e-12), whole, value)


def _two_sum(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The rounded sum, and its error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _sum_to_odd(a: Tensor, b: Tensor) -> Tensor:
    """An inexact sum ends in a 1, so that rounding it again is as good as rounding once."""
    total, error = _two_sum(a, b)
    pattern = f.bits_of(total)
    odd = where((error < 0).eq(total < 0), pattern, pattern - 1) | 1
    return where(abs(error) > 0, f.bitcast(odd, F64), total)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of 26 bits each, so that their products are exact."""
    high = f.bitcast((f.bits_of(x) + (1 << 26)) & -(1 << 27), F64)
    return high, x - high


def _fused_multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    if a.dtype is not F64:
        return _sum_to_odd(a.to(F64) * b.to(F64), c.to(F64)).to(a.dtype.widened).to(a.dtype)
    product, (a_high, a_low), (b_high, b_low) = a * b, _halves(a), _halves(b)
    lost = (((a_high * b_high - product) + a_high * b_low) + a_low * b_high) + a_low * b_low
    total, error = _two_sum(product, c)
    rest = _sum_to_odd(error, lost)
    return where(
        f.isfinite(rest) & rest.ne(0), total + rest, where(f.isinf(c) & f.isfinite(a) & f.isfinite(b), c, total)
    )


def _count(function: Callable[[Tensor], Tensor], of_bool: Callable[[Tensor], Tensor]) -> Function:
    return lambda x: of_bool(x) if x.dtype is BOOL else function(x)


_IN_TTIR = (
    "Acos Asin Asinh Atan Cbrt Ceil Cos Erf Erfc Exp Expm1 Floor Log Log1P Rsqrt Sin Sqrt Tan Tanh Trunc Isfinite"
)
_OF_ONE_FLOAT: dict[str, Function] = {
    **{name.lower(): partial(apply, getattr(ttir, name)) for name in _IN_TTIR.split()},
    **{name: _in_f64(getattr(special, name)) for name in ("acosh", "atanh", "cosh", "sinh")},
    "absf": operator.abs,
    "exp2": lambda x: f.power(2, x),
    "log2": _in_f64(partial(_logarithm, 2)),
    "log10": _in_f64(partial(_logarithm, 10)),
    "round": stablehlo.UNARY["round_nearest_afz"][1],
    "roundeven": f.round_to_even,
    "sincos": lambda x: [f.sin(x), f.cos(x)],
    "isinf": f.isinf,
    "isnan": f.isnan,
    "isnormal": lambda x: f.isfinite(x) & (abs(x) >= float(ml_dtypes.finfo(x.dtype.numpy).smallest_normal)),
}
_FORMULAS = {
    **{name: Formula(1, FLOATS, function) for name, function in _OF_ONE_FLOAT.items()},
    "atan2": Formula(2, FLOATS, partial(apply, ttir.Atan2)),
    "copysign": Formula(2, FLOATS, f.copysign),
    "powf": Formula(2, FLOATS, f.power),
    "fma": Formula(3, FLOATS, _fused_multiply_add),
    "clampf": Formula(3, FLOATS, lambda x, low, high: stablehlo.maximum(stablehlo.minimum(x, high), low)),
    "absi": Formula(1, SIGNLESS, on_integers(as_signed, operator.abs)),
    "ipowi": Formula(2, SIGNLESS, on_integers(as_signed, f.power)),
    "ctpop": Formula(1, SIGNLESS, _count(bits.popcount, lambda x: x)),
    "ctlz": Formula(1, SIGNLESS, _count(bits.leading_zeros, operator.invert)),
    "cttz": Formula(1, SIGNLESS, _count(lambda x: bits.popcount(~x & (x - 1)), operator.invert)),
}
for _name, _formula in _FORMULAS.items():
    reads(f"math.{_name}")(partial(by_formula, _formula))


@reads("math.fpowi")
def integer_power(source: Source, base: Tensor, exponent: Tensor) -> Tensor:
    require_kind(FLOATS, base)
    require_kind(SIGNLESS, exponent)
    require_one_shape(source, (base, exponent))
    exponent = as_signed(exponent)
    size = f.power(abs(base).to(F64), exponent.to(F64)).to(base.dtype)  # an f64 may not tell odd exponents from even
    return where((exponent & 1).ne(0), f.copysign(size, base), size)
