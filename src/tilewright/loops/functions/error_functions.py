"""erf and erfc."""

import math

from tilewright.dtypes import F32, F64
from tilewright.loops.expr import Expr, select
from tilewright.loops.functions.coefficients import ERF_FAR, ERF_NEAR, ERF_TAIL, ERFC, EXP2
from tilewright.loops.functions.exponentials import exp_near_zero, expm1_of_rest, nearest_exponent, scale
from tilewright.loops.functions.floats import (
    copysign,
    exact_product,
    fma,
    format_of,
    polynomial,
    power_of_two,
    scale_normal,
)

_ERF_IS_ONE = {F32: 4, F64: 6}
_ERFC_IS_ZERO = {F32: 10.1, F64: 27.3}


def erf(x: Expr) -> Expr:
    size, rounder = abs(x), format_of(x).rounder
    near = fma(size, polynomial(x * x, ERF_NEAR[x.dtype]), size)
    log2_of_tail = polynomial(size.minimum(_ERF_IS_ONE[x.dtype]) - 1, ERF_FAR[x.dtype])
    shifted = log2_of_tail + rounder
    tail = scale_normal(exp_near_zero((log2_of_tail - (shifted - rounder)) * math.log(2)), shifted)
    return copysign(select(size >= 1, 1 - tail, near), x)


def as_one_plus_erf(expr: Expr) -> Expr | None:
    """A cheaper formula, if it is GELU's gate in f32."""
    if expr.op != "arith.addf" or expr.dtype is not F32 or (one := expr.like(1)) not in expr.args:
        return None
    return _one_plus_erf(*other.args) if (other := expr.args[expr.args[0] is one]).op == "math.erf" else None


def _one_plus_erf(x: Expr) -> Expr:
    """The sum hides an error that would be large beside a small erf, so one polynomial serves for every x."""
    size, rounder = abs(x).minimum(_ERF_IS_ONE[F32]), format_of(x).rounder + format_of(x).bias
    slope = polynomial(size, ERF_TAIL[F32])
    shifted = fma(size, slope, rounder)
    tail = polynomial(fma(size, slope, rounder - shifted), (1, *EXP2[F32])) * power_of_two(shifted)
    return 1 + copysign(1 - tail, x)


def erfc(x: Expr) -> Expr:
    """``exp(-x²) (1 + p) / (1 + 2x)``. Each factor near 1 is held as its excess over 1, which rounds more finely."""
    vanishes = abs(x) > _ERFC_IS_ZERO[x.dtype]
    size = select(vanishes, 0, abs(x))  # as in `exp`
    exponent, exponent_low = exact_product(size, -size)
    n, shifted = nearest_exponent(exponent, 2 * format_of(x).bias)
    high, low = expm1_of_rest(exponent, n, exponent_low)
    t = size / (size + 3)
    p = t * polynomial(t - 0.5, ERFC[x.dtype])
    divisor = fma(size, 2, 1)
    inverse = 1 / divisor
    inverse_error = fma(inverse, fma(size, -2, divisor - 1), fma(inverse, -divisor, 1))
    grown = high + low
    excess = high + (fma(p, grown, p) + fma(inverse_error, grown + 1 + p, low))
    tail = select(vanishes, 0, scale(fma(inverse, excess, inverse), shifted))
    return select(x < 0, 2 - tail, tail)
