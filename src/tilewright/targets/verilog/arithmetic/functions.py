"""The hardware for a function of one variable: a table of its results, or of polynomials."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Self

import numpy as np

from tilewright.targets.verilog.arithmetic.approximation import INFINITE, NAN, Approximation, Group, leading_exponents
from tilewright.targets.verilog.arithmetic.numbers import Number, Rounded, Value, normal, rounded, unpack
from tilewright.targets.verilog.logic.bits import FALSE, Bits, concat, index_bits, lookup, mux, split
from tilewright.targets.verilog.logic.integers import Int

#: Up to this width, each input has an entry of its own.
WIDEST_DIRECT = 8


def _columns(name: str, rows: Sequence[Sequence[int]], index: Bits) -> list[Int]:
    """One table, whose words hold a row each."""
    lows, highs = [*map(min, zip(*rows, strict=True))], [*map(max, zip(*rows, strict=True))]
    widths = [(high - low).bit_length() for low, high in zip(lows, highs, strict=True)]
    words = [reduce(lambda word, n: word << widths[n] | row[n] - lows[n], range(len(row)), 0) for row in rows]
    fields = split(lookup(name, words, sum(widths), index), *widths)
    return [Int(bits, low, low, high) for bits, low, high in zip(fields, lows, highs, strict=True)]


def _signed_width(least: int, most: int) -> int:
    return max(most, ~least, 0).bit_length() + 1


@dataclass(frozen=True, eq=False)
class FunctionUnit:
    approximation: Approximation
    #: None for a direct table.
    groups: Sequence[Group] | None

    @classmethod
    def fitted(cls, approximation: Approximation) -> Self:
        return cls(approximation, None if approximation.source.width <= WIDEST_DIRECT else list(approximation.groups()))

    @property
    def entries(self) -> int:
        return (
            sum(map(len, {each.segments for each in self.groups}))
            if self.groups
            else 1 << self.approximation.source.width
        )

    @property
    def method(self) -> str:
        kind = f"{self.entries:,} polynomials of degree {self.approximation.degree}"
        return kind if self.groups else f"a table of {self.entries} results"

    def _direct(self, x: Bits) -> Rounded:
        how = self.approximation
        truth = how.function(how.source.decode(np.arange(1 << x.width, dtype=np.uint64)))
        beyond = lookup("is_beyond", how.out.overflows(truth).astype(int).tolist(), 1, x)
        return Rounded(lookup("results", how.out.encode(truth).tolist(), how.out.width, x), beyond)

    def _group_of(self, x: Number) -> tuple[Bits, list[Group]]:
        """Its number, and the groups as they are numbered."""
        assert self.groups
        count, first = len(self.groups) // 2, leading_exponents(self.approximation.source).start
        width = index_bits(count)
        place = mux(x.is_nan, 2, mux(x.is_infinite, 1, mux(x.is_zero, 0, (x.top - first + 3).low_bits(width))))
        pairs = zip(self.groups[:count], self.groups[count:], strict=True)
        return concat(place, x.sign).named("group"), [group for pair in pairs for group in pair]

    def __call__(self, value: Value) -> Rounded:
        if self.groups is None:
            return self._direct(value.bits)
        how, x = self.approximation, normal(unpack(value, "x"))
        number, groups = self._group_of(x)
        runs = sorted(dict.fromkeys(each.segments for each in groups), key=len, reverse=True)  # so each is aligned
        starts = dict(zip(runs, accumulate(map(len, runs), initial=0), strict=False))
        start, depth, scale = _columns("groups", [(starts[x.segments], x.depth, x.scale) for x in groups], number)
        fraction, width = x.significand[:-1], index_bits(self.entries)
        moved = (fraction.unsigned(fraction.width + depth.most) << depth.low_bits(depth.most.bit_length())).named(
            "moved"
        )
        index = (start.low_bits(width) | moved[fraction.width :].unsigned(width)).named("segment")
        place = concat(FALSE, moved[: fraction.width].top(how.place_bits)).named("place")
        rows = [
            (x.kind, x.is_negative, x.scale, *x.coefficients, *[0] * (how.degree + 1 - len(x.coefficients)))
            for run in runs
            for x in run
        ]
        kind, sign, own_scale, *coefficients = _columns("segments", [tuple(map(int, row)) for row in rows], index)
        least, most = coefficients[-1].least, coefficients[-1].most
        total = coefficients.pop().low_bits(_signed_width(least, most))
        for power, each in reversed(list(enumerate(coefficients))):
            wide = total.width + place.width
            step = (total.signed(wide) * place.signed(wide)).named(f"product_{power}")[how.place_bits : -1]
            least, most = each.least + min(least, 0), each.most + max(most, 0)
            width = _signed_width(least, most)
            total = (each.low_bits(width) + step.signed(width)).named(f"sum_{power}")
        size, kinds = total.negated_if(total[-1]).named("size"), kind.low_bits(2)
        result = Number(
            sign.low_bits(1) ^ total[-1], size, scale + own_scale, total.eq(0), kinds.eq(INFINITE), kinds.eq(NAN)
        )
        return rounded(result, how.out)
