"""A sum of terms, which may be products, in one fixed-point accumulator that is rounded once.

Fixed-point terms are added exactly. For floats the accumulator's point follows the largest term so far, and a term
keeps only the bits that fall within a window below that.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

from tilewright.targets.verilog.arithmetic.numbers import (
    Number,
    Rounded,
    Value,
    aligned,
    convert,
    join,
    product,
    rounded,
    unpack,
)
from tilewright.targets.verilog.arithmetic.operators import exact_product
from tilewright.targets.verilog.formats import Fixed, RealFormat
from tilewright.targets.verilog.logic.bits import Bits, any_of, concat, index_bits, mux, port, split, tree
from tilewright.targets.verilog.logic.integers import Int

#: The factors of each term.
Terms = Sequence[Sequence[Value]]


def _numbers(terms: Terms) -> list[Number]:
    return [
        reduce(product, (unpack(x, f"{name}{n}") for x, name in zip(term, "ab", strict=False)))
        for n, term in enumerate(terms)
    ]


def _leading_zeros(format: RealFormat) -> int:
    """Those that a factor may have. With f32's exponents, subnormals are too rare to be worth the area."""
    return format.width if isinstance(format, Fixed) else format.mantissa * (format.exponent < 8)


def _shifted(x: Bits, distance: Bits) -> Bits:
    """The shifter has only the stages that can leave a bit."""
    stages = min(x.width.bit_length(), distance.width)
    return x >> (distance[:stages] | distance[stages:].any().times(stages))


@dataclass(frozen=True)
class Accumulator:
    #: The formats of each kind of term's factors, and how many terms there are in all.
    kinds: tuple[tuple[RealFormat, ...], ...]
    count: int
    #: All that the window drops comes to less than one part in 2 to this power, of the largest term.
    precision: int

    @cached_property
    def _examples(self) -> Terms:
        return [[Value(port("x", each.width), each) for each in kind] for kind in self.kinds]

    @cached_property
    def _exact(self) -> Fixed | None:
        if not all(isinstance(each, Fixed) for kind in self.kinds for each in kind):
            return None
        common: Any = join(*(reduce(exact_product, term).format for term in self._examples))
        return Fixed(common.integer + index_bits(self.count), common.fraction)

    @cached_property
    def _window(self) -> int:
        zeros = max(sum(map(_leading_zeros, kind)) for kind in self.kinds)
        return self.precision + 1 + index_bits(self.count) + zeros

    @cached_property
    def _scale(self) -> Int:
        """Has the offset and the width of the largest term's exponent. A zero counts as having the least."""
        tops = [each.top for each in _numbers(self._examples)]
        offset, most = (
            min(each.offset for each in tops) - (not all(x.bits.width for x in tops)),
            max(each.most for each in tops),
        )
        return replace(tops[0].rebased(offset, most), least=offset, most=most)

    @property
    def _widths(self) -> tuple[int, ...]:
        """Of whether it has met +inf and -inf (NaN counts as both), of its scale, and of its total."""
        return 1, 1, self._scale.bits.width, self._window + index_bits(self.count) + 1

    @property
    def width(self) -> int:
        return self._exact.width if self._exact else sum(self._widths)

    def total(self, terms: Terms) -> Bits:
        if exact := self._exact:
            return tree(operator.add, [aligned(reduce(exact_product, term), exact) for term in terms])
        numbers, scale = _numbers(terms), self._scale
        tops = [
            mux(x.is_zero, 0, x.top.rebased(scale.offset, scale.most).bits).named(f"top_{n}")
            for n, x in enumerate(numbers)
        ]
        largest = tree(lambda a, b: mux(a < b, b, a), tops).named("largest")
        width, parts = self._window + index_bits(len(terms)) + 1, []
        for n, (x, top) in enumerate(zip(numbers, tops, strict=True)):
            distance = (largest - top).named(f"distance_{n}")
            size = _shifted(x.significand.top(self._window), distance).named(f"aligned_{n}")
            parts.append(concat(x.sign, size ^ x.sign.times(size.width)).signed(width))
        carries = tree(operator.add, [x.sign.unsigned(index_bits(len(terms) + 1)) for x in numbers])
        total = (tree(operator.add, parts) + carries.unsigned(width)).named("total")
        specials = (any_of(x.is_nan | x.is_infinite & x.sign.eq(sign) for x in numbers) for sign in (0, 1))
        return concat(*specials, largest, total.signed(self._widths[-1]))

    def merge(self, a: Bits, b: Bits) -> Bits:
        if self._exact:
            return a + b
        (*first, a_scale, a_total), (*second, b_scale, b_total) = split(a, *self._widths), split(b, *self._widths)
        swaps = (a_scale < b_scale).named("swaps")
        distance, small = (
            mux(swaps, b_scale - a_scale, a_scale - b_scale).named("distance"),
            mux(swaps, a_total, b_total).named("smaller"),
        )
        signs = small[-1].times(small.width)
        total = mux(swaps, b_total, a_total) + (_shifted(small ^ signs, distance) ^ signs).named("aligned")
        return concat(*map(operator.or_, first, second), mux(swaps, b_scale, a_scale), total)

    def result(self, state: Bits, out: RealFormat) -> Rounded:
        if self._exact:
            return convert(Value(state, self._exact), out)
        plus, minus, scale, total = split(state, *self._widths)
        size, exponent = (
            total.negated_if(total[-1]).named("size"),
            replace(self._scale, bits=scale) - (self._window - 1),
        )
        return rounded(
            Number(mux(plus | minus, minus, total[-1]), size, exponent, total.eq(0), plus | minus, plus & minus), out
        )
