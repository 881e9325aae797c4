"""64-bit integers as pairs of words. Most are indices that fit one word, and then cost no more than that."""

from typing import NamedTuple

from tilewright.loops.scopes import Values
from tilewright.loops.threads.sums import Sum, fits, wrapped
from tilewright.loops.threads.words import Truth, Words


class Long(NamedTuple):
    low: Sum
    #: None if it only repeats the low word's sign.
    upper: Sum | None = None

    @classmethod
    def of(cls, number: int) -> "Long":
        return cls(Sum((), wrapped(number)), None if fits(number, number) else Sum((), wrapped(number >> 32)))

    @property
    def is_natural(self) -> bool:
        return self.upper is None and self.low.is_natural


class Longs:
    def __init__(self, words: Words) -> None:
        self._words = words

    def high(self, x: Long) -> Sum:
        return self._words.bits("shrsi", x.low, 31) if x.upper is None else x.upper

    def joined(self, low: Sum, high: Sum) -> Long:
        is_short = high == Sum() and low.is_natural
        return Long(self._words.short(low), None if is_short else self._words.short(high))

    def add(self, a: Long, b: Long) -> Long:
        words, low = self._words, a.low + b.low
        if a.upper is b.upper is None and fits(*map(sum, zip(a.low.bounds, b.low.bounds, strict=True))):
            return Long(words.short(low))
        return self.joined(low, self.high(a) + self.high(b) + words.flag(words.compare("ult", low, a.low)))

    def subtract(self, a: Long, b: Long) -> Long:
        words, low = self._words, a.low - b.low
        if a.upper is b.upper is None and fits(a.low.bounds[0] - b.low.bounds[1], a.low.bounds[1] - b.low.bounds[0]):
            return Long(words.short(low))
        return self.joined(low, self.high(a) - self.high(b) - words.flag(words.compare("ult", a.low, b.low)))

    def multiply(self, a: Long, b: Long) -> Long:
        words, ends = self._words, [x * y for x in a.low.bounds for y in b.low.bounds]
        if a.upper is b.upper is None and fits(min(ends), max(ends)):
            return Long(words.times(a.low, b.low))
        crossed = words.times(a.low, self.high(b)) + words.times(self.high(a), b.low)
        return self.joined(words.times(a.low, b.low), words.bits("mulhi", a.low, b.low) + crossed)

    def compare(self, predicate: str, a: Long, b: Long) -> Truth:
        words = self._words
        if a.upper is b.upper is None:
            return words.compare(predicate, a.low, b.low)
        highs, lows = (self.high(a), self.high(b)), (a.low, b.low)
        if predicate in ("eq", "ne"):
            tests = (words.compare(predicate, *each) for each in (highs, lows))
            return words.logic("andi" if predicate == "eq" else "ori", *tests)
        is_tied = words.all([words.compare("eq", *highs), words.compare(f"u{predicate[1:]}", *lows)])
        return words.logic("ori", words.compare(f"{predicate[:2]}t", *highs), is_tied)

    def select(self, condition: Truth, a: Long, b: Long) -> Long:
        low = self._words.select(condition, a.low, b.low)
        if a.upper is b.upper is None:
            return Long(low)
        return self.joined(low, self._words.select(condition, self.high(a), self.high(b)))

    def negated_if(self, condition: Truth, x: Long) -> Long:
        return x if condition is False else self.select(condition, self.subtract(Long.of(0), x), x)

    def bits(self, function: str, a: Long, b: Long) -> Long:
        low = self._words.bits(function, a.low, b.low)
        if a.upper is b.upper is None:
            return Long(low)
        return self.joined(low, self._words.bits(function, self.high(a), self.high(b)))

    def shift(self, function: str, x: Long, by: Sum) -> Long:
        """The bits that cross are moved in two steps, since a word cannot be shifted by 32."""
        words, high = self._words, self.high(x)
        is_far, near = words.compare("sge", by, Sum((), 32)), words.bits("andi", by, 31)
        rest = Sum((), 31) - near
        if function == "shli":
            low, crossing = words.bits("shli", x.low, near), words.bits("shrui", words.bits("shrui", x.low, 1), rest)
            high = words.bits("ori", words.bits("shli", high, near), crossing)
            return self.joined(words.select(is_far, Sum(), low), words.select(is_far, low, high))
        low = words.bits("ori", words.bits("shrui", x.low, near), words.bits("shli", high * 2, rest))
        fill, high = words.bits(function, high, 31) if function == "shrsi" else Sum(), words.bits(function, high, near)
        return self.joined(words.select(is_far, high, low), words.select(is_far, fill, high))

    def divide(self, a: Long, b: Long) -> tuple[Long, Long]:
        """The unsigned quotient and remainder. In general it takes a step for each bit."""
        words, by = self._words, b.low.constant
        if a.is_natural and b.is_natural:
            quotient, rest = words.divide(a.low, b.low)
            return Long(quotient), Long(rest)
        if b.is_natural and not b.low.terms and by.bit_count() == 1:
            return self.shift("shrui", a, Sum((), by.bit_length() - 1)), Long(words.bits("andi", a.low, by - 1))

        def longs(values: Values) -> tuple[Long, Long]:
            sums = list(map(words.known, values))
            return Long(*sums[:2]), Long(*sums[2:])

        def flat(*values: Long) -> Values:
            return [words.word(each) for x in values for each in (x.low, self.high(x))]

        def step(_: Sum, carried: Values) -> Values:
            top, rest = longs(carried)
            overflows, bit = words.compare("slt", self.high(rest), Sum()), words.bits("shrui", self.high(top), 31)
            top, rest = (self.shift("shli", each, Sum((), 1)) for each in (top, rest))
            rest = Long(rest.low + bit, self.high(rest))
            goes = words.logic("ori", overflows, self.compare("uge", rest, b))
            return flat(
                Long(top.low + words.flag(goes), self.high(top)), self.select(goes, self.subtract(rest, b), rest)
            )

        return longs(words.loop(Sum((), 64), flat(a, Long.of(0)), step))
