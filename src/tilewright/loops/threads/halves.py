"""Conversions between f32 and the 16-bit floats, in integer arithmetic. They round to the nearest, and ties to even."""

from xdsl.dialects.builtin import f32, i1, i32
from xdsl.ir import SSAValue

from tilewright.dtypes import F32
from tilewright.loops.threads.sums import Sum
from tilewright.loops.threads.words import Words

#: The difference of the two biases, as an f32's exponent.
_REBIAS = 112 << 23
# The bits of f32s: infinity; 65,520, from which an f16 is infinite; the least normal f16; and a half.
_INFINITY, _TOO_LARGE, _LEAST_NORMAL, _HALF = 0x7F800000, 0x477FF000, 113 << 23, 126 << 23


def _bits(words: Words, x: SSAValue) -> Sum:
    return words.known(words.reinterpreted(x, i32))


def _with_rounding(words: Words, bits: Sum, dropped: int) -> Sum:
    return bits + ((1 << dropped - 1) - 1) + words.bits("andi", words.bits("shrui", bits, dropped), 1)


def to_bfloat(words: Words, x: SSAValue) -> Sum:
    """In the high half of the word."""
    is_nan = words.apply("cmpf", i1, x, x, predicate="uno")
    return words.select(is_nan, Sum((), 0x7FC00000), _with_rounding(words, _bits(words, x), 16))


def to_half(words: Words, x: SSAValue) -> Sum:
    """Adding a half to a tiny number leaves the denormal in the low bits."""
    size = words.bits("andi", bits := _bits(words, x), 0x7FFFFFFF)
    tiny = words.apply("addf", f32, words.reinterpreted(words.word(size), f32), words.constant(0.5, F32))
    found = words.bits("shrui", _with_rounding(words, size, 13) - _REBIAS, 13)
    found = words.select(words.compare("slt", size, Sum((), _LEAST_NORMAL)), _bits(words, tiny) - _HALF, found)
    for least, result in (_TOO_LARGE, 0x7C00), (_INFINITY + 1, 0x7E00):
        found = words.select(words.compare("sge", size, Sum((), least)), Sum((), result), found)
    return words.bits("ori", found, words.bits("andi", words.bits("shrui", bits, 16), 0x8000))


def from_half(words: Words, bits: Sum) -> SSAValue:
    size = words.bits("andi", bits, 0x7FFF)
    tiny = words.apply("mulf", f32, words.apply("uitofp", f32, words.word(size)), words.constant(2.0**-24, F32))
    bias = words.select(words.compare("sge", size, Sum((), 0x7C00)), Sum((), 2 * _REBIAS), Sum((), _REBIAS))
    found = words.select(words.compare("slt", size, Sum((), 0x400)), _bits(words, tiny), size * (1 << 13) + bias)
    return words.reinterpreted(words.word(words.bits("ori", found, words.bits("andi", bits, 0x8000) * (1 << 16))), f32)
