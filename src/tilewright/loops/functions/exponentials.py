"""exp, exp2, expm1 and tanh. Each writes its argument as n ln 2 + r, and takes exp(r) from a polynomial."""

import math

from tilewright.dtypes import F32, F64
from tilewright.loops.expr import Expr, select
from tilewright.loops.functions.coefficients import EXP, TANH
from tilewright.loops.functions.floats import (
    bits_of,
    copysign,
    fma,
    format_of,
    polynomial,
    power_of_two,
    scale_normal,
)

#: exp is zero below the first, and infinite at the second.
EXP_RANGE = {F32: (-103.98, 89), F64: (-745.14, 710)}
#: Beyond this, exp(-x) is lost beside 1.
_NEGLIGIBLE = {F32: 20, F64: 40}


def nearest_exponent(x: Expr, bias: int) -> tuple[Expr, Expr]:
    """n, and a float whose low bits are n plus the bias."""
    rounder = format_of(x).rounder + bias
    shifted = fma(x, math.log2(math.e), rounder)
    return shifted - rounder, shifted


def _rest(x: Expr, n: Expr) -> Expr:
    high, low = format_of(x).ln2
    return fma(n, -low, fma(n, -high, x))


def exp_near_zero(r: Expr) -> Expr:
    return polynomial(r, (1, 1, *EXP[r.dtype]))


def expm1_of_rest(x: Expr, n: Expr, correction: Expr | None = None) -> tuple[Expr, Expr]:
    """``expm1(x + correction - n ln 2)``, as an exact part and a smaller one."""
    ln2_high, ln2_low = format_of(x).ln2
    high, low = fma(n, -ln2_high, x), n * -ln2_low if correction is None else fma(n, -ln2_low, correction)
    r = high + low
    return high, fma(r * r, polynomial(r, EXP[x.dtype]), low)


def scale(x: Expr, shifted: Expr) -> Expr:
    """``x * 2**n``, where ``shifted`` has twice the type's bias. In two steps, it overflows and fades as it should."""
    bits, width = bits_of(shifted), format_of(x).mantissa_bits
    half = bits >> 1
    return x * (half << width).bitcast(x.dtype) * (bits - half << width).bitcast(x.dtype)


def exp(x: Expr) -> Expr:
    lowest, highest = EXP_RANGE[x.dtype]
    # Where the result is zero, 0 stands in for x: a product that underflows takes a hundred cycles on some cores.
    vanishes = x < lowest
    x = select(vanishes, 0, x.minimum(highest))
    n, shifted = nearest_exponent(x, 2 * format_of(x).bias)
    return select(vanishes, 0, scale(exp_near_zero(_rest(x, n)), shifted))


def exp2(x: Expr) -> Expr:
    form = format_of(x)
    vanishes, rounder = x <= -form.bias - form.mantissa_bits, form.rounder + 2 * form.bias
    bounded = select(vanishes, 0, x.minimum(form.bias + 1))
    shifted = bounded + rounder
    r = bounded - (shifted - rounder)
    # Of a whole number, r is 0 or NaN.
    power = r + 1 if x.op == "math.floor" else exp_near_zero(r * math.log(2))
    return select(vanishes, 0, scale(power, shifted))


def normal_exp(x: Expr) -> Expr:
    """For f32. Zero below about 2**-126, and otherwise the same as `exp`, in fewer instructions."""
    x = x.maximum(-87.5).minimum(89)
    n, shifted = nearest_exponent(x, 126)  # for 2**(n - 1), since 2**128 would be infinite
    return polynomial(_rest(x, n), [2 * each for each in (1, 1, *EXP[F32])]) * power_of_two(shifted)


def expm1(x: Expr) -> Expr:
    form, bounded = format_of(x), x.maximum(-_NEGLIGIBLE[x.dtype]).minimum(EXP_RANGE[x.dtype][1])
    n, shifted = nearest_exponent(bounded, form.bias - 1)  # for half of the result, since 2**n may be infinite
    (high, low), power = expm1_of_rest(bounded, n), power_of_two(shifted)
    half = fma(power, low, fma(power, high, power - 0.5))
    return select(abs(x) < 2.0 ** -(form.mantissa_bits + 2), x, half + half)


def tanh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    near = fma(size * square, polynomial(square, TANH[x.dtype]), size)
    twice = (size * 2).minimum(_NEGLIGIBLE[x.dtype])
    n, shifted = nearest_exponent(twice, 0)
    far = 1 - 2 / (scale_normal(exp_near_zero(_rest(twice, n)), shifted) + 1)
    return copysign(select(size >= 0.625, far, near), x)
