"""pow, cbrt and the remainder."""

import math

from tilewright.dtypes import F32, F64
from tilewright.loops.expr import CONSTANT, Expr, call, rarely, select
from tilewright.loops.functions.coefficients import CBRT
from tilewright.loops.functions.exponentials import EXP_RANGE, exp2, expm1_of_rest, nearest_exponent, scale
from tilewright.loops.functions.floats import (
    bits_of,
    copysign,
    exact_product,
    exact_sum,
    fma,
    format_of,
    polynomial,
    scale_normal,
    split,
)
from tilewright.loops.functions.logarithms import precise_log

_MOST_FACTORS = 64


def _is_integer(x: Expr) -> Expr:
    return call("math.trunc", x).eq(x)


def _power_of_size(size: Expr, y: Expr) -> Expr:
    """The error before the last rounding is under half a place, so a result that the type can hold is exact."""
    logarithm, logarithm_low = precise_log(size)
    logarithm = select((size > 0) & (size < math.inf), logarithm, select(size.eq(0), -math.inf, size))
    product, low = exact_product(y, logarithm)
    lowest, highest = EXP_RANGE[y.dtype]
    vanishes, overflows = product < lowest, product > highest
    product = select(vanishes, 0, product)  # as in `exp`
    n, shifted = nearest_exponent(product, 2 * format_of(y).bias)
    high, low = expm1_of_rest(product, n, fma(y, logarithm_low, low))
    total, total_low = exact_sum(y.like(1), high)
    return select(vanishes, 0, select(overflows, math.inf, scale(total + (total_low + low), shifted)))


def power(x: Expr, y: Expr) -> Expr:
    size, whole = abs(x), _is_integer(y)
    result = select(y.eq(0) | size.eq(1), 1, _power_of_size(size, y))
    result = copysign(result, select(whole & ~_is_integer(y * 0.5), x, 0))
    return select(x < 0, select(whole | x.eq(-math.inf), result, math.nan), result)


def _repeated_product(x: Expr, count: int) -> Expr:
    if count == 1:
        return x
    root = _repeated_product(x, count // 2)
    return root * root * x if count % 2 else root * root


def constant_power(x: Expr, y: Expr) -> Expr | None:
    """A cheaper form for some constant operands. It too is exact where the type can hold the result."""
    if x is x.like(2):
        return exp2(y)
    if y.op != CONSTANT:
        return None
    if y.data == 0:
        return x.like(1)
    if y.data == 0.5:
        return select(x.eq(-math.inf), math.inf, call("math.sqrt", x) + 0)  # the sum turns -0 into 0
    if y.data in (-1, 1, 2):
        return 1 / x if y.data < 0 else _repeated_product(x, int(y.data))
    if x.dtype is F32 and abs(y.data) <= _MOST_FACTORS and y.data % 1 == 0:
        product = _repeated_product(x.to(F64), int(abs(y.data)))
        return (1 / product if y.data < 0 else product).to(F32)
    return None


def cbrt(x: Expr) -> Expr:
    """With x as ``m * 2**(3k + j)``, a rough root of ``m * 2**j`` is refined by one step of Halley's method."""
    size, rounder = abs(x), format_of(x).rounder
    n, m = split(size)
    shifted = fma(n, 1 / 3, rounder)
    j = fma(shifted - rounder, -3, n)
    up, down = 2 ** (1 / 3), 2 ** (-1 / 3)
    root = polynomial(m - 1, CBRT[x.dtype]) * polynomial(j, (1, (up - down) / 2, (up + down) / 2 - 1))
    reduced = scale_normal(m, j + rounder)
    excess = fma(root * root, root, -reduced)
    root = root - root * excess / fma(reduced, 3, excess + excess)
    return select((size > 0) & (size < math.inf), copysign(scale_normal(root, shifted), x), x)


def _near_remainder(size: Expr, divisor: Expr) -> Expr:
    """While floats can count that far, the rounded quotient is right or one too large."""
    rest = fma(call("math.trunc", size / divisor), -divisor, size)
    return select(size < divisor, size, select(rest < 0, rest + divisor, rest))


def remainder(x: Expr, y: Expr, *, has_library: bool = True) -> Expr:
    """Exact. With no library for a huge quotient, multiples of the divisor are taken away, from the largest down."""
    size, divisor, form = abs(x), abs(y), format_of(x)
    if has_library:
        return rarely(
            size / divisor >= 2.0 ** (form.mantissa_bits + 1), x % y, copysign(_near_remainder(size, divisor), x)
        )
    unit = split(divisor)[1] * 2.0 ** (2 - form.mantissa_bits)
    for _ in range((2 * form.bias + form.mantissa_bits) // (form.mantissa_bits - 3) + 1):
        multiple = unit * (bits_of(size) & bits_of(x.like(math.inf))).bitcast(x.dtype)
        size = _near_remainder(size, select(multiple > divisor, multiple, divisor))
    return select(y.eq(0), math.nan, copysign(size, x))
