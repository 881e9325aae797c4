"""Payne and Hanek's reduction of a huge angle: only a few words of 2/π bear on its last quarter turns."""

import math
from functools import cache
from itertools import pairwise

from tilewright.dtypes import I32, I64, U32, U64
from tilewright.loops.expr import Expr, constant, select
from tilewright.loops.functions.floats import bits_of, format_of

_PRECISION = 1400  # bits
#: The table starts with so many bits of zeros, for the smallest angles.
_LEAD = 64


def _arctangent_of_inverse(n: int) -> int:
    return sum((-1) ** k * ((1 << _PRECISION) // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(_PRECISION // 4))


@cache
def _word(number: int) -> int:
    """Of 2/π, with π from Machin's formula."""
    pi = 16 * _arctangent_of_inverse(5) - 4 * _arctangent_of_inverse(239)
    return (2 << _PRECISION + 32 * (number + 1)) // (pi << _LEAD) % (1 << 32)


def reduce_huge(size: Expr) -> tuple[Expr, Expr]:
    """A float with the number of quarter turns in its low bits, and the rest."""
    form, bits = format_of(size), bits_of(size)
    mantissa = (bits & (1 << form.mantissa_bits) - 1 | 1 << form.mantissa_bits).to(U64)
    # The bits before this one give only whole turns.
    first = ((bits >> form.mantissa_bits).to(I32) - (form.bias + form.mantissa_bits + 2 - _LEAD)).maximum(0)
    count, last = size.dtype.bits // 32 + 2, (form.bias + _LEAD - form.mantissa_bits) // 32
    words = [constant(_word(last + offset), U32) for offset in range(count + 1)]
    for start in range(last):
        words = [select((first >> 5).eq(start), constant(_word(start + n), U32), x) for n, x in enumerate(words)]
    shift = (first & 31).to(U32)
    window = [(high << shift | low >> 1 >> 31 - shift).to(U64) for high, low in pairwise(words)]
    # The top 64 bits of the product, modulo a whole turn.
    turns = constant(0, U64)
    for rank, half in enumerate([mantissa & (1 << 32) - 1, mantissa >> 32][: size.dtype.bits // 32]):
        for position, word in enumerate(window):
            if -32 <= (place := 32 * (1 + rank - position)) < 64:
                turns = turns + (half * word << place if place >= 0 else half * word >> -place)
    quarters = ((turns + (1 << 61)) >> 62).to(I32).to(size.dtype)
    rest = (turns << 2).bitcast(I64).to(size.dtype) * (math.pi * 2.0**-65)
    return quarters + form.rounder, select(size < math.inf, rest, math.nan)
