"""What the functions share: the layout of a float, polynomials, and sums and products that keep their error.

Exponents move between floats and integers by adding a large constant, and shifts are unsigned, since AVX2 can neither
convert a 64-bit integer nor shift its sign in.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from tilewright.dtypes import F32, F64, I32, I64, U32, U64, DType
from tilewright.loops.expr import Expr, Operand, call, select

_LN2 = Fraction("0.69314718055994530941723212145817656807550013436026")
HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747")


class Format(NamedTuple):
    unsigned: DType
    signed: DType
    mantissa_bits: int
    bias: int
    #: How many bits of ln 2 can be multiplied by any exponent exactly.
    ln2_bits: int

    @property
    def rounder(self) -> float:
        """Adding this leaves the nearest integer in the low bits."""
        return 1.5 * 2.0**self.mantissa_bits

    @property
    def ln2(self) -> tuple[float, float]:
        high = Fraction(round(_LN2 * 2**self.ln2_bits), 2**self.ln2_bits)
        return float(high), float(_LN2 - high)


_FORMATS = {F32: Format(U32, I32, 23, 127, 12), F64: Format(U64, I64, 52, 1023, 40)}
_LONGEST_CHAIN = 9


def format_of(x: Expr) -> Format:
    return _FORMATS[x.dtype]


def parts(number: Fraction, dtype: DType, count: int) -> list[float]:
    """Floats whose sum is nearest to the number, from the largest down."""
    found: list[float] = []
    for _ in range(count):
        found.append(dtype.convert(float(number - sum(map(Fraction, found)))))
    return found


def fma(a: Expr, b: Operand, c: Operand) -> Expr:
    """Rounds twice on a CPU with no fused multiply-add."""
    return call("math.fma", a, b, c)


def copysign(size: Expr, sign: Expr) -> Expr:
    return call("math.copysign", size, sign)


def bits_of(x: Expr) -> Expr:
    return x.bitcast(format_of(x).unsigned)


def has_sign_bit(x: Expr) -> Expr:
    return x.bitcast(format_of(x).signed) < 0


def times_sign(x: Expr, sign: Expr) -> Expr:
    return (bits_of(x) ^ (bits_of(sign) & bits_of(x.like(-0.0)))).bitcast(x.dtype)


def polynomial(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    """By Horner's rule. A long one would wait on each step, so its higher terms go by Estrin's scheme."""
    terms = [x.like(each) for each in coefficients]
    if len(terms) > _LONGEST_CHAIN:
        higher, power = terms[2:], x
        while len(higher) > 2:
            pairs = [polynomial(power, higher[k : k + 2]) for k in range(0, len(higher), 2)]
            higher, power = pairs, power * power
        terms = [*terms[:2], polynomial(power, higher)]
    total = terms.pop()
    for term in reversed(terms):
        total = fma(total, x, term)
    return total


def exact_sum(large: Expr, small: Expr) -> tuple[Expr, Expr]:
    """The rounded sum and its error. ``large`` must be a multiple of ``small``'s last place."""
    total = large + small
    return total, (large - total) + small


def exact_product(a: Expr, b: Operand) -> tuple[Expr, Expr]:
    """The rounded product and its error. It needs a fused multiply-add."""
    product = a * b
    return product, fma(a, b, -product)


def power_of_two(shifted: Expr) -> Expr:
    """The one whose exponent field is the low bits of a sum with the rounder."""
    return (bits_of(shifted) << format_of(shifted).mantissa_bits).bitcast(shifted.dtype)


def scale_normal(x: Expr, shifted: Expr) -> Expr:
    """``x * 2**n``, where ``shifted`` is n plus the rounder, and the result is a normal number."""
    return (bits_of(x) + (bits_of(shifted) << format_of(x).mantissa_bits)).bitcast(x.dtype)


def split_normal(x: Expr, offset: Operand = 0) -> tuple[Expr, Expr]:
    """``n + offset`` and m, such that a positive, normal x is ``m * 2**n`` with m between √½ and √2."""
    form, least = format_of(x), bits_of(x.like(math.sqrt(0.5)))
    moved, whole = bits_of(x) + (bits_of(x.like(1)) - least), x.like(2.0**form.mantissa_bits)
    field = (moved >> form.mantissa_bits | bits_of(whole)).bitcast(x.dtype)
    mantissa = ((moved & (1 << form.mantissa_bits) - 1) + least).bitcast(x.dtype)
    return field - (whole + form.bias - offset), mantissa


def split(x: Expr) -> tuple[Expr, Expr]:
    """As `split_normal`, for denormals too."""
    form = format_of(x)
    denormal = x < 2.0 ** (1 - form.bias)
    scaled = (bits_of(x) | bits_of(x.like(1))).bitcast(x.dtype) - 1  # a product might take the denormal as zero
    return split_normal(select(denormal, scaled, x), select(denormal, x.like(1 - form.bias), 0))


def copysign_by_bits(size: Expr, sign: Expr) -> Expr:
    return times_sign(abs(size), sign)


def fma_by_halves(a: Expr, b: Expr, c: Expr) -> Expr:
    """Dekker's product, for hardware that may round twice. It is exact where ``c`` cancels the rounded product."""

    def halves(x: Expr) -> tuple[Expr, Expr]:
        high = (bits_of(x) & -1 << (format_of(x).mantissa_bits + 2) // 2).bitcast(x.dtype)
        return high, x - high

    product, (a_high, a_low), (b_high, b_low) = a * b, halves(a), halves(b)
    error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    return product + c + select(abs(product) < math.inf, error, 0)
