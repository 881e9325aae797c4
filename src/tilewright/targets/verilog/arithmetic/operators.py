"""The operators that round once, as IEEE 754 has it. Their operands and results may each have any format."""

from typing import Any

from tilewright.targets.verilog.arithmetic.numbers import (
    Number,
    Rounded,
    Value,
    aligned,
    convert,
    in_common,
    join,
    normal,
    product,
    rounded,
    shifted_right,
    unpack,
)
from tilewright.targets.verilog.formats import Fixed, Float, RealFormat
from tilewright.targets.verilog.logic.bits import FALSE, TRUE, Bits, concat, constant, mux
from tilewright.targets.verilog.logic.integers import choose


def are_fixed(*values: Value) -> bool:
    return all(isinstance(each.format, Fixed) for each in values)


def exact_product(a: Any, b: Any) -> Value:
    """Of fixed point."""
    format = Fixed(a.format.integer + b.format.integer, a.format.fraction + b.format.fraction)
    return Value((a.bits.signed(format.width) * b.bits.signed(format.width)).named("product"), format)


def negate(x: Any) -> Value:
    if isinstance(x.format, Float):
        return Value(concat(~x.bits[-1], x.bits[:-1]), x.format)
    return Value(-x.bits.signed(x.bits.width + 1), Fixed(x.format.integer + 1, x.format.fraction))


def absolute(x: Value) -> Value:
    opposite, format = negate(x)
    return Value(
        concat(FALSE, x.bits[:-1])
        if isinstance(format, Float)
        else mux(x.bits[-1], opposite, x.bits.signed(format.width)),
        format,
    )


def add(a: Value, b: Value, out: RealFormat) -> Rounded:
    if isinstance(common := join(a.format, b.format), Fixed):
        common = Fixed(common.integer + 1, common.fraction)
        return convert(Value((aligned(a, common) + aligned(b, common)).named("total"), common), out)
    a, b = in_common(a, b)
    swaps, subtracts = (a.bits[:-1] < b.bits[:-1]).named("swaps"), (a.bits[-1] ^ b.bits[-1]).named("subtracts")
    large = unpack(Value(mux(swaps, b.bits, a.bits).named("larger"), common), "larger")
    small = unpack(Value(concat(FALSE, mux(swaps, a.bits[:-1], b.bits[:-1]).named("smaller")), common), "smaller")
    width = max(common.precision, out.precision) + 2
    addend, sticky = shifted_right(
        small.significand.top(width), (large.exponent.bits - small.exponent.bits).named("distance")
    )
    addend = concat(FALSE, addend, sticky) ^ subtracts.times(width + 2)
    total = (concat(FALSE, large.significand.top(width + 1)) + addend + subtracts.unsigned(width + 2)).named("total")
    is_zero, is_nan = total.eq(0), large.is_nan | small.is_infinite & subtracts
    exponent = large.exponent - (width + 1 - common.precision)
    return rounded(
        Number(large.sign & ~(is_zero & subtracts), total, exponent, is_zero, large.is_infinite, is_nan), out
    )


def multiply(a: Value, b: Value, out: RealFormat) -> Rounded:
    if are_fixed(a, b):
        return convert(exact_product(a, b), out)
    # With more leading zeros than this, both were subnormal, and so is their product.
    most_zeros = out.precision if a.format == b.format == out else None
    return rounded(product(unpack(a, "a"), unpack(b, "b")), out, most_zeros)


def fused_multiply_add(a: Value, b: Value, c: Value, out: RealFormat) -> Rounded:
    """The addend slides along a window around the product. Beyond either end, the smaller only breaks a tie."""
    if are_fixed(a, b, c):
        return add(exact_product(a, b), c, out)
    x, y = product(unpack(a, "a"), unpack(b, "b")), unpack(c, "c")
    gap, below = out.precision + 2, max(out.precision + 2, y.significand.width + 1)
    width = y.significand.width + gap + x.significand.width + below
    distance = (x.exponent - y.exponent + (gap + x.significand.width)).named("distance")
    is_far = ((distance < 0) & ~y.is_zero | x.is_zero).named("addend_leads")
    addend, sticky = shifted_right(
        y.significand.top(width), mux(is_far, 0, distance.clamped(0, (1 << width.bit_length()) - 1))
    )
    subtracts, own = (x.sign ^ y.sign).named("subtracts"), x.significand.top(x.significand.width + below + 1)
    total = (own.unsigned(width + 3) + concat(addend, sticky).unsigned(width + 3).negated_if(subtracts)).named("total")
    size = total.negated_if(total[-1])[:-1].named("size")
    exponent = choose(is_far, y.exponent - (width - y.significand.width + 1), x.exponent - (below + 1))
    sign = mux(size.eq(0), x.sign & y.sign, x.sign ^ total[-1])
    sign = mux(x.is_infinite, x.sign, mux(y.is_infinite, y.sign, sign))
    is_nan = x.is_nan | y.is_nan | x.is_infinite & y.is_infinite & subtracts
    return rounded(Number(sign, size, exponent, size.eq(0), x.is_infinite | y.is_infinite, is_nan), out)


def _step(rest: Bits, trial: Bits, number: int) -> tuple[Bits, Bits]:
    """Of a restoring division: the next bit, and what is left."""
    difference = (rest.unsigned(rest.width + 1) - trial.unsigned(rest.width + 1)).named(f"trial_{number}")
    return ~difference[-1], mux(difference[-1], rest, difference[:-1]).named(f"rest_{number}")


def divide(a: Value, b: Value, out: RealFormat) -> Rounded:
    x, y = normal(unpack(a, "a")), normal(unpack(b, "b"))
    width, count, digits = max(x.significand.width, y.significand.width), out.precision + 2, list[Bits]()
    rest = concat(FALSE, x.significand.top(width))
    for number in range(count):
        digit, rest = _step(rest, y.significand.top(width), number)
        digits, rest = [*digits, digit], concat(rest[:-1], FALSE)
    is_nan = x.is_nan | y.is_nan | x.is_zero & y.is_zero | x.is_infinite & y.is_infinite
    quotient, is_zero = mux(y.is_infinite, 0, concat(*digits, rest.any())).named("quotient"), x.is_zero | y.is_infinite
    return rounded(
        Number(x.sign ^ y.sign, quotient, x.top - y.top - count, is_zero, x.is_infinite | y.is_zero, is_nan), out, 1
    )


def square_root(a: Value, out: RealFormat) -> Rounded:
    x, count = normal(unpack(a, "x")), out.precision + 1
    half, parity = divmod(x.top, 2)
    width = max(2 * count, x.significand.width + 1)
    radicand = mux(parity.low_bits(1), x.significand.top(width), concat(FALSE, x.significand.top(width - 1))).named(
        "radicand"
    )
    root = rest = constant(0, 0)
    for number in range(count):
        rest = concat(rest.unsigned(number + 1), radicand[width - 2 * number - 2 : width - 2 * number])
        digit, rest = _step(rest, concat(root, FALSE, TRUE), number)
        root = concat(root, digit)
    root = concat(root, rest.any() | radicand[: width - 2 * count].any()).named("root")
    return rounded(Number(x.sign, root, half - count, x.is_zero, x.is_infinite, x.is_nan | x.sign & ~x.is_zero), out, 0)


def _precedes(x: Bits, y: Bits, format: RealFormat) -> Bits:
    """For two that differ. It takes -0 as less than 0."""
    if isinstance(format, Fixed):
        return x.signed_less(y)
    return mux(x[-1] ^ y[-1], x[-1], (x[:-1] < y[:-1]) ^ x[-1])


def _order(a: Value, b: Value) -> tuple[Bits, Bits, Bits]:
    """Whether the first is less, whether they are equal, and whether either is NaN."""
    (x, format), (y, _) = in_common(a, b)
    if isinstance(format, Fixed):
        return _precedes(x, y, format), x.eq(y), FALSE
    first, second = unpack(Value(x, format), "a"), unpack(Value(y, format), "b")
    is_equal = (x.eq(y) | first.is_zero & second.is_zero).named("is_equal")
    is_less = (_precedes(x, y, format) & ~is_equal).named("is_less")
    return is_less, is_equal, (first.is_nan | second.is_nan).named("is_unordered")


def compare(a: Value, b: Value, predicate: str) -> Bits:
    """The predicates are those of ``arith.cmpf``."""
    less, equal, unordered = _order(a, b)
    holds = {"lt": less, "le": less | equal, "gt": ~less & ~equal, "ge": ~less, "eq": equal, "ne": ~equal}[
        predicate[1:]
    ]
    return holds & ~unordered if predicate[0] == "o" else holds | unordered


def extreme(a: Value, b: Value, *, is_maximum: bool) -> Bits:
    """In their joined format. It keeps NaN."""
    (x, format), (y, _) = pair = in_common(a, b)
    is_less = _precedes(x, y, format)
    first, second = (unpack(each, name).is_nan for each, name in zip(pair, "ab", strict=True))
    return mux(second | ~first & (is_less if is_maximum else ~is_less), y, x)
