"""log, log1p and asinh. Each writes its argument as m 2**n with m near 1, and takes log(m) from a polynomial."""

import math
from fractions import Fraction

from tilewright.loops.expr import Expr, call, select
from tilewright.loops.functions.coefficients import LOG, PRECISE_LOG
from tilewright.loops.functions.floats import (
    copysign,
    exact_product,
    exact_sum,
    fma,
    format_of,
    parts,
    polynomial,
    split,
    split_normal,
)


def _log_of_parts(n: Expr, m: Expr, correction: Expr | None = None) -> Expr:
    f, (high, low) = m - 1, format_of(m).ln2
    small = n * low if correction is None else fma(n, low, correction)
    return fma(n, high, f + fma(f * f, polynomial(f, LOG[m.dtype]), small))


def _log_of_one_plus(x: Expr, doublings: Expr | int = 0) -> Expr:
    total = x + 1
    return _log_of_parts(*split_normal(total, doublings), (x - (total - 1)) / total)


def log(x: Expr) -> Expr:
    special = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), _log_of_parts(*split(x)), special)


def log1p(x: Expr) -> Expr:
    special = select(x.eq(-1), -math.inf, select(x < -1, math.nan, x))
    return select((x > -1) & (x < math.inf) & x.ne(0), _log_of_one_plus(x), special)


def asinh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    huge = size > 2.0 ** (format_of(x).mantissa_bits + 3)  # there it is log(2x), and the square may overflow
    excess = select(huge, size, size + square / (1 + call("math.sqrt", square + 1)))
    return select(size < math.inf, copysign(_log_of_one_plus(excess, select(huge, x.like(1), 0)), x), x)


def precise_log(x: Expr) -> tuple[Expr, Expr]:
    """The logarithm of a positive, finite x, and its error: some ten more bits. It needs a fused multiply-add.

    With u = 2 (m - 1) / (m + 1), log(m) is u + u³ (1/12 + u² P(u²)). A name that ends in ``_low`` is a rounding error.
    """
    n, m = split(x)
    f, inverse = m - 1, 1 / fma(m, 0.5, 0.5)
    u = f * inverse
    u_low = fma(u, f * -0.5, f - u) * inverse
    square, square_low = exact_product(u, u)
    cube, cube_low = exact_product(square, u)
    (twelfth, twelfth_low), higher = parts(Fraction(1, 12), x.dtype, 2), polynomial(square, PRECISE_LOG[x.dtype])
    factor = fma(square, higher, twelfth)
    factor_low = fma(square, higher, twelfth - factor) + twelfth_low
    series = fma(cube, factor, u)
    low = fma(fma(square_low, u, cube_low), factor, fma(cube, factor, u - series))
    low = low + fma(cube, factor_low, u_low * polynomial(square, (1, 1 / 4, 1 / 16)))
    ln2_high, ln2_low = format_of(x).ln2
    total, total_low = exact_sum(n * ln2_high, series)
    return exact_sum(total, fma(n, ln2_low, total_low + low))
