"""Numbers between their formats: taken apart, shifted, and rounded to nearest even."""

from typing import NamedTuple

from tilewright.targets.verilog.formats import Fixed, Float, RealFormat
from tilewright.targets.verilog.logic.bits import FALSE, TRUE, Bits, concat, constant, index_bits, mux
from tilewright.targets.verilog.logic.integers import Int


class Value(NamedTuple):
    bits: Bits
    format: RealFormat


class Rounded(NamedTuple):
    bits: Bits
    #: For fixed point: whether the true value lies outside the format.
    saturated: Bits = FALSE


class Number(NamedTuple):
    """Unless it is special, it is its significand times 2 to its exponent. That may have leading zeros."""

    sign: Bits
    significand: Bits
    exponent: Int
    is_zero: Bits
    is_infinite: Bits = FALSE
    #: If this is set, the other two flags mean nothing.
    is_nan: Bits = FALSE

    @property
    def top(self) -> Int:
        """The exponent of the significand's highest bit."""
        return self.exponent + (self.significand.width - 1)


def unpack(value: Value, name: str) -> Number:
    bits, format = value
    if isinstance(format, Fixed):
        size = bits.negated_if(bits[-1]).named(f"{name}_size")
        return Number(bits[-1], size, Int.of(-format.fraction), bits.eq(0))
    fraction, field = bits[: format.mantissa], bits[format.mantissa : -1]
    is_normal, is_special = field.any().named(f"{name}_is_normal"), field.all().named(f"{name}_is_special")
    has_fraction, offset = fraction.any().named(f"{name}_has_fraction"), -format.bias - format.mantissa
    exponent = Int(concat(field[1:], field[0] | ~is_normal), offset, offset + 1, offset + (1 << field.width) - 1)
    significand = concat(is_normal, fraction).named(f"{name}_significand")
    return Number(
        bits[-1],
        significand,
        exponent.named(f"{name}_exponent"),
        ~is_normal & ~has_fraction,
        is_special,
        is_special & has_fraction,
    )


def product(a: Number, b: Number) -> Number:
    """Exact."""
    width = a.significand.width + b.significand.width
    significand = (a.significand.unsigned(width) * b.significand.unsigned(width)).named("product")
    is_nan = a.is_nan | b.is_nan | a.is_infinite & b.is_zero | b.is_infinite & a.is_zero
    return Number(
        a.sign ^ b.sign,
        significand,
        a.exponent + b.exponent,
        a.is_zero | b.is_zero,
        a.is_infinite | b.is_infinite,
        is_nan,
    )


def shifted_right(x: Bits, by: Bits) -> tuple[Bits, Bits]:
    """With whether any bit that was set has been lost."""
    stages, sticky = min(by.width, x.width.bit_length()), FALSE
    beyond = by[stages:].any()
    for stage in reversed(range(stages)):
        moves, count = by[stage] | beyond, 1 << stage
        sticky |= moves & x[:count].any()
        x = mux(moves, x[count:].unsigned(x.width), x).named(f"right_{count}")
    return x, sticky


def normalised(x: Bits, kept: int, most: int | None = None, room: Int | None = None) -> tuple[Bits, Bits, Int]:
    """Shifts out up to ``most`` leading zeros, but no more than ``room``.

    Gives so many of the highest bits, whether any below them is set, and the shift.
    """
    stages = index_bits((x.width - 1 if most is None else min(most, x.width - 1)) + 1)
    has_slack, limit = (TRUE, FALSE.times(stages)) if room is None else (~(room < 1 << stages), room.low_bits(stages))
    sticky, count = FALSE, []
    for stage in reversed(range(stages)):
        step = 1 << stage
        count.append(moves := (x.top(step).eq(0) & (has_slack | limit[stage])).named(f"shifts_{step}"))
        has_slack |= limit[stage] & ~moves
        x = mux(moves, x[:-step].top(x.width), x).named(f"left_{step}")
        dropped = max(x.width - kept - step + 1, 0)
        sticky, x = sticky | x[:dropped].any(), x[dropped:]
    return x.top(kept), sticky | x[: max(x.width - kept, 0)].any(), Int.of(concat(*count))


def normal(x: Number) -> Number:
    """With no leading zeros, unless it is zero."""
    significand, _, shift = normalised(x.significand, x.significand.width)
    return x._replace(significand=significand, exponent=x.exponent - shift)


def _rounds_up(kept: Bits, guard: Bits, sticky: Bits) -> Bits:
    return (guard & (sticky | kept[0])).named("rounds_up")


def _to_float(x: Number, format: Float, most_zeros: int | None) -> Bits:
    kept, field = format.precision + 1, x.top + format.bias
    if field.least >= 1:  # it stops at the subnormals on its way left
        significand, sticky, shift = normalised(x.significand, kept, most_zeros, field - 1)
        field -= shift
    else:
        significand, sticky, shift = normalised(x.significand, kept, most_zeros)
        field = (field - shift).named("exponent")
        significand, lost = shifted_right(significand, (-field + 1).clamped(0, (1 << kept.bit_length()) - 1))
        sticky |= lost
    is_normal, fraction = significand[-1], significand[1:-1]
    unrounded = concat(mux(is_normal, field.low_bits(format.exponent), 0), fraction)
    size = (unrounded + _rounds_up(fraction, significand[0], sticky).unsigned(unrounded.width)).named("rounded")
    is_special = (x.is_nan | x.is_infinite | is_normal & ~(field < (1 << format.exponent) - 1)).named("is_special")
    special = concat(constant(-1, format.exponent), x.is_nan.top(format.mantissa))
    return concat(x.sign & ~x.is_nan, mux(is_special, special, size))


def _saturated(value: Bits, is_negative: Bits, is_beyond: Bits) -> Bits:
    return mux(is_beyond, concat(is_negative, (~is_negative).times(value.width - 1)), value)


def _to_fixed(x: Number, format: Fixed) -> Rounded:
    wide = x.significand.top(x.significand.width + format.width + 1)
    by = (-x.exponent + (format.width - format.fraction)).clamped(0, wide.width)
    scaled, sticky = shifted_right(wide, by)
    size = scaled[1:][: format.width].unsigned(format.width + 1)
    size = (size + _rounds_up(size, scaled[0], sticky).unsigned(size.width)).named("rounded")
    is_large = scaled[format.width + 1 :].any() | size[-1] | size[-2] & (~x.sign | size[:-2].any())
    is_beyond = (is_large | x.is_infinite).named("saturates")
    return Rounded(mux(x.is_nan, 0, _saturated(size[:-1].negated_if(x.sign), x.sign, is_beyond)), is_beyond | x.is_nan)


def rounded(x: Number, format: RealFormat, most_zeros: int | None = None) -> Rounded:
    """``most_zeros`` bounds the leading zeros of any value that the format holds as a normal number."""
    return _to_fixed(x, format) if isinstance(format, Fixed) else Rounded(_to_float(x, format, most_zeros))


def aligned(value: Value, format: Fixed) -> Bits:
    """In a fixed-point format that has room for all its bits."""
    assert isinstance(value.format, Fixed)
    return value.bits.top(value.bits.width + format.fraction - value.format.fraction).signed(format.width)


def convert(value: Value, format: RealFormat, name: str = "x") -> Rounded:
    bits, old = value
    if isinstance(old, Fixed) and isinstance(format, Fixed):
        if (dropped := old.fraction - format.fraction) > 0:
            bits = bits.signed(max(bits.width, dropped) + 1)
            up = _rounds_up(bits[dropped:], bits[dropped - 1], bits[: dropped - 1].any())
            bits = (bits[dropped:] + up.unsigned(bits.width - dropped)).named("rounded")
        bits = bits.top(bits.width + max(-dropped, 0))
        high = bits[format.width - 1 :]
        is_beyond = (high.any() & ~high.all()).named("saturates") if high.width > 1 else FALSE
        return Rounded(_saturated(bits.signed(format.width), bits[-1], is_beyond), is_beyond)
    if isinstance(old, Float) and isinstance(format, Float) and old.exponent == format.exponent:
        if (dropped := old.mantissa - format.mantissa) <= 0:
            return Rounded(bits.top(format.width))
        size = bits[dropped:-1]
        size += _rounds_up(size, bits[dropped - 1], bits[: dropped - 1].any()).unsigned(size.width)
        return Rounded(mux(unpack(value, name).is_nan, format.nan, concat(bits[-1], size)))
    return rounded(unpack(value, name), format)


def join(*formats: RealFormat) -> RealFormat:
    """The narrowest format that holds all of their values."""
    if len(fixed := [each for each in formats if isinstance(each, Fixed)]) == len(formats):
        return Fixed(max(each.integer for each in fixed), max(each.fraction for each in fixed))
    floats = [each for each in formats if isinstance(each, Float)]
    floats += [Float(max(abs(x.integer), abs(x.fraction), 1).bit_length() + 2, x.width - 1) for x in fixed]
    return Float(max(each.exponent for each in floats), max(each.mantissa for each in floats))


def in_common(a: Value, b: Value) -> tuple[Value, Value]:
    format = join(a.format, b.format)
    return Value(convert(a, format, "a").bits, format), Value(convert(b, format, "b").bits, format)
