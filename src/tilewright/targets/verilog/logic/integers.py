"""Integers that know their range, so that exponents and addresses take only the bits that they need."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.loops.affine import DIV, VAR, Affine
from tilewright.targets.verilog.logic.bits import FALSE, TRUE, Bits, concat, constant, mux


@dataclass(frozen=True)
class Int:
    """Its value is ``offset`` plus the unsigned ``bits``, so adding a constant takes no logic."""

    bits: Bits
    offset: int
    least: int
    most: int

    @classmethod
    def of(cls, value: "Bits | Int | int", most: int | None = None) -> "Int":
        if isinstance(value, Bits) and value.value is None:
            return cls(value, 0, 0, (1 << value.width) - 1 if most is None else most)
        if isinstance(value, Int):
            return value
        number = value.data if isinstance(value, Bits) else value
        return cls(constant(0, 0), number, number, number)

    def __add__(self, other: "Int | int") -> "Int":
        b = Int.of(other)
        offset, most = self.offset + b.offset, self.most + b.most
        width = (most - offset).bit_length()
        return Int(self.bits.unsigned(width) + b.bits.unsigned(width), offset, self.least + b.least, most)

    def __neg__(self) -> "Int":
        return Int(~self.bits, -self.offset - (1 << self.bits.width) + 1, -self.most, -self.least)

    def __sub__(self, other: "Int | int") -> "Int":
        return self + -Int.of(other)

    def __mul__(self, factor: int) -> "Int":
        if factor < 0:
            return -self * -factor
        zeros = (factor & -factor).bit_length() - 1
        width = ((self.most - self.offset) * (factor >> zeros)).bit_length()
        bits = concat(self.bits.unsigned(width) * (factor >> zeros), constant(0, zeros * bool(width)))
        return Int(bits, self.offset * factor, self.least * factor, self.most * factor)

    def __divmod__(self, divisor: int) -> tuple["Int", "Int"]:
        offset = self.offset // divisor * divisor
        bits, zeros = self.rebased(offset).bits, divisor.bit_length() - 1
        if divisor == 1 << zeros or not divisor < 1 << bits.width:
            whole, rest = (bits[zeros:], bits[:zeros]) if divisor == 1 << zeros else (bits[:0], bits)
        else:
            whole, rest = bits // divisor, (bits % divisor)[: zeros + 1]
        quotient = Int(whole, offset // divisor, self.least // divisor, self.most // divisor)
        return quotient, Int(rest, 0, 0, min(divisor, 1 << rest.width) - 1)

    def low_bits(self, width: int) -> Bits:
        """Of its value, in two's complement."""
        return self.bits.unsigned(width) + self.offset

    def rebased(self, offset: int, most: int | None = None) -> "Int":
        """With another offset, which is not above its value. Its bits can hold ``most``."""
        width = ((self.most if most is None else most) - offset).bit_length()
        return replace(self, bits=(self - offset).low_bits(width), offset=offset)

    def __lt__(self, other: "Int | int") -> Bits:
        if isinstance(other, Int):
            offset, most = min(self.offset, other.offset), max(self.most, other.most)
            return self.rebased(offset, most).bits < other.rebased(offset, most).bits
        if self.most < other or self.least >= other:
            return TRUE if self.most < other else FALSE
        if self.bits.op == "xor" and self.bits.args[1] is self.bits.like(-1):  # it is a negation, which can be undone
            return ~(-self < 1 - other)
        return self.bits.eq(0) if other - self.offset == 1 else self.bits < other - self.offset

    def clamped(self, least: int, most: int) -> Bits:
        """As an unsigned number, for bounds that are not negative."""
        width = max(min(most, self.most), least).bit_length()
        return mux(self < least, least, mux(self < most + 1, self.low_bits(width), most))

    def named(self, name: str) -> "Int":
        return replace(self, bits=self.bits.named(name))


def choose(condition: Bits, a: Int, b: Int) -> Int:
    if condition.value is not None:
        return a if condition.value else b
    offset, most = min(a.offset, b.offset), max(a.most, b.most)
    bits = mux(condition, a.rebased(offset, most).bits, b.rebased(offset, most).bits)
    return Int(bits, offset, min(a.least, b.least), most)


def index_of(index: Affine, counters: Mapping[int, Int]) -> Int:
    total = Int.of(index.constant)
    for (kind, of, by), k in index.terms:
        total += (counters[of] if kind == VAR else divmod(index_of(of, counters), by)[kind != DIV]) * k
    return total
