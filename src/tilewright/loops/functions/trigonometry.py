"""sin, cos and tan, and their inverses. All count an angle in quarter turns, and take the rest from a polynomial."""

import math
from collections.abc import Callable, Sequence

from tilewright.dtypes import F32, F64
from tilewright.loops.expr import Expr, call, rarely, select
from tilewright.loops.functions.coefficients import ASIN, ATAN, COS, SIN, TAN
from tilewright.loops.functions.floats import (
    HALF_PI,
    bits_of,
    copysign,
    exact_product,
    exact_sum,
    fma,
    format_of,
    has_sign_bit,
    parts,
    polynomial,
    times_sign,
)
from tilewright.loops.functions.huge_angles import reduce_huge

#: Beyond this, three floats hold too little of π, and the C library takes over where there is one.
_LARGEST_ANGLE = {F32: 2.0**18, F64: 2.0**40}


def _reduce(size: Expr) -> tuple[Expr, Expr, Expr]:
    """A float with the number of quarter turns in its low bits, the rest, and the error of that."""
    first, second, third = parts(HALF_PI, size.dtype, 3)
    shifted = fma(size, 2 / math.pi, format_of(size).rounder)
    n = shifted - format_of(size).rounder
    product, product_low = exact_product(n, -second)
    r, low = exact_sum(fma(n, -first, size), product)
    return shifted, r, low + fma(n, -third, product_low)


def _bit_as_sign(shifted: Expr, bit: int) -> Expr:
    return (bits_of(shifted) << shifted.dtype.bits - 1 - bit).bitcast(shifted.dtype)


def _sine(shifted: Expr, r: Expr, low: Expr) -> Expr:
    square = r * r
    sine = r + fma(r * square, polynomial(square, SIN[r.dtype]), low)
    cosine = fma(fma(r, r, (r + r) * low), polynomial(square, COS[r.dtype]), 1)
    return times_sign(select(has_sign_bit(_bit_as_sign(shifted, 0)), cosine, sine), _bit_as_sign(shifted, 1))


def _reduce_any(size: Expr) -> tuple[Expr, ...]:
    is_huge = size > _LARGEST_ANGLE[size.dtype]
    pairs = zip((*reduce_huge(size), size.like(0)), _reduce(size), strict=True)
    return tuple(select(is_huge, far, near) for far, near in pairs)


def _periodic(op: str, formula: Callable[..., Expr]) -> Callable[..., Expr]:
    def function(x: Expr, *, has_library: bool = True) -> Expr:
        if not has_library:
            return formula(x, *_reduce_any(abs(x)))
        return rarely(abs(x) > _LARGEST_ANGLE[x.dtype], call(op, x), formula(x, *_reduce(abs(x))))

    return function


def _tangent(x: Expr, shifted: Expr, r: Expr, low: Expr) -> Expr:
    square = r * r
    tangent, error = exact_sum(r, fma(r * square, polynomial(square, TAN[x.dtype]), fma(square, low, low)))
    inverse = -1 / tangent
    inverse = fma(inverse, fma(inverse, error, fma(inverse, tangent, 1)), inverse)
    return times_sign(select(has_sign_bit(_bit_as_sign(shifted, 0)), inverse, tangent), x)


sin = _periodic("math.sin", lambda x, *reduced: times_sign(_sine(*reduced), x))
cos = _periodic("math.cos", lambda x, shifted, r, low: _sine(shifted + 1, r, low))
tan = _periodic("math.tan", _tangent)


def _angle(quarters: Expr, t: Expr, square: Expr, coefficients: Sequence[float]) -> Expr:
    """So many quarter turns, plus ``t + t * square * P(square)``."""
    high, low = parts(HALF_PI, t.dtype, 2)
    total, error = exact_sum(quarters * high, t)
    return total + fma(t * square, polynomial(square, coefficients), fma(quarters, low, error))


def _fold(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Above 1/2, acos(x) is 2 asin(√z) with z = (1 - x) / 2. Gives where that is used, 2√z, and z or else x²."""
    far, z = abs(x) > 0.5, fma(abs(x), -0.5, 0.5)
    return far, call("math.sqrt", z) * 2, select(far, z, x * x)


def asin(x: Expr) -> Expr:
    far, chord, square = _fold(x)
    return copysign(_angle(select(far, x.like(1), 0), select(far, -chord, abs(x)), square, ASIN[x.dtype]), x)


def acos(x: Expr) -> Expr:
    far, chord, square = _fold(x)
    quarters = select(far, select(x < 0, x.like(2), 0), 1)
    return _angle(quarters, select(far, copysign(chord, x), -x), square, ASIN[x.dtype])


def atan(x: Expr) -> Expr:
    steep = abs(x) > 1
    t = select(steep, -1 / abs(x), abs(x))
    return copysign(_angle(select(steep, x.like(1), 0), t, t * t, ATAN[x.dtype]), x)


def atan2(y: Expr, x: Expr) -> Expr:
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = select(steep, -run, rise) / select(steep, rise, run)
    ratio = select(rise.eq(run), select(run.eq(0), run, 1), ratio)  # for two zeros or two infinities
    quarters = select(steep, 1, select(has_sign_bit(x), x.like(2), 0))
    return copysign(_angle(quarters, times_sign(ratio, x), ratio * ratio, ATAN[x.dtype]), y)
