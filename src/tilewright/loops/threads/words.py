"""Builds ops of the thread dialect on 32-bit integers and truth values, and folds what is known."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, groupby
from typing import Any, TypeAlias

from xdsl.dialects.builtin import i1, i32
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from tilewright.dtypes import BOOL, I32, DType, Number
from tilewright.ir import thread
from tilewright.ir.definition import INT64, TEXT
from tilewright.ir.types import element_type, scalar_attribute
from tilewright.loops.scopes import ScopedBuilder, Values
from tilewright.loops.threads.sums import HIGHEST, LOWEST, Atom, Sum, fits, wrapped

Truth: TypeAlias = bool | SSAValue
_WORD = (1 << 32) - 1
_FOLDS: dict[str, Callable[[int, int], int]] = {
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": lambda a, b: a << (b & 31),
    "shrsi": lambda a, b: a >> (b & 31),
    "shrui": lambda a, b: (a & _WORD) >> (b & 31),
    "mulhi": lambda a, b: (a & _WORD) * (b & _WORD) >> 32,
    "minui": lambda a, b: min(a & _WORD, b & _WORD),
    "maxui": lambda a, b: max(a & _WORD, b & _WORD),
}
_MOST_TERMS = 10


def _settings(given: dict[str, Any]) -> dict[str, Attribute]:
    return {key: (TEXT if isinstance(x, str) else INT64).encode(x) for key, x in given.items() if x is not None}


def made_by(value: Any, function: str) -> Sequence[SSAValue]:
    """Its operands, if that function gave it."""
    is_it = isinstance(value, SSAValue) and type(value.owner) is thread.FUNCTIONS[function]
    return value.owner.operands if is_it else ()


class Words(ScopedBuilder):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._sums: dict[SSAValue, Sum] = {}
        self._words: dict[Sum, SSAValue] = {}
        self._serials = count()
        self._varying, self._assumed = set[SSAValue](), set[SSAValue]()

    def add(self, op: Operation, depth: int | None = None) -> Values:
        if isinstance(op, (thread.Id, thread.Load)) or not self._varying.isdisjoint(op.operands):
            self._varying.update(op.results)
        return super().add(op, depth)

    def apply(self, function: str, type: Attribute, *operands: SSAValue, predicate: str | None = None) -> SSAValue:
        return self.pure(thread.FUNCTIONS[function], operands, type, 0, **_settings({"predicate": predicate}))

    def effect(
        self, op: type[Operation], operands: Sequence[SSAValue], *types: Attribute, depth: Any = None, **settings: Any
    ) -> Values:
        return self.add(op.create(operands=operands, result_types=types, properties=_settings(settings)), depth)

    def constant(self, value: Number, dtype: DType) -> SSAValue:
        return self.pure(thread.Constant, (), element_type(dtype), value=scalar_attribute(value, dtype))

    @contextmanager
    def outside(self, depth: int) -> Iterator[None]:
        """What is built within goes before the loops that are open beyond that depth."""
        scopes, self.scopes = self.scopes, self.scopes[: depth + 1]
        try:
            yield
        finally:
            self.scopes = scopes

    def loop(self, turns: Sum, starts: Values, body: Callable[[Sum, Values], Values]) -> Values:
        types = [each.type for each in starts]
        with self.scope([i32, *types], guarded=False) as block:
            self._varying.update(block.args[1:])
            counter = self.known(block.args[0], 0, max(turns.bounds[1] - 1, 0))
            self.effect(thread.Yield, body(counter, list(block.args[1:])))
        operands = [self.word(turns), *starts]
        results = self.add(thread.Loop.create(operands=operands, result_types=types, regions=[Region(block)]))
        self._varying.update(results)
        return results

    def known(self, value: SSAValue, low: int = LOWEST, high: int = HIGHEST, factor: int = 1) -> Sum:
        """The value as a sum. The first that is said of it stands."""
        if value not in self._sums:
            low, high = (low, high) if fits(low, high) else (LOWEST, HIGHEST)
            order = self.depth(value), value in self._varying, next(self._serials)
            self._sums[value] = Sum((), low) if low == high else Sum(((Atom(value, low, high, factor, order), 1),))
        return self._sums[value]

    def assume(self, x: Sum, low: int, high: int, factor: int) -> Sum:
        """As a new term, of which more is known than its own terms show."""
        if x.terms and (value := self.word(x)) not in self._assumed:
            self._assumed.add(value)
            self._sums.pop(value, None)
        return self.known(value, low, high, factor) if x.terms else x

    def _scaled(self, value: SSAValue, scale: int) -> SSAValue:
        if scale & scale - 1:
            return self.apply("muli", i32, value, self.word(Sum((), scale)))
        return self.apply("shli", i32, value, self.word(Sum((), scale.bit_length() - 1))) if scale > 1 else value

    def _plus(self, total: SSAValue | None, value: SSAValue, scale: int) -> SSAValue:
        if total is None:
            return self._scaled(value, scale)
        return self.apply("addi" if scale > 0 else "subi", i32, total, self._scaled(value, abs(scale)))

    def word(self, x: Sum) -> SSAValue:
        """Each loop's terms are added apart, so that the outer sums are made only once."""
        if x not in self._words:
            total: Any = None
            if not x.terms:
                total = self.constant(x.constant, I32)
            elif x.constant:
                total = self.apply("addi", i32, self.word(x.variable), self.word(Sum((), x.constant)))
            for _, terms in groupby(() if total else x.terms, lambda term: term[0].order[0]):
                part: Any = None
                for atom, scale in terms:
                    part = self._plus(part, atom.value, scale)
                total = self._plus(total, part, 1)
            self._words[x] = total
            self._sums.setdefault(total, x)
        return self._words[x]

    def short(self, x: Sum) -> Sum:
        """A long sum of data would keep all its terms in registers."""
        return x if len(x.terms) <= _MOST_TERMS else self.assume(x, *x.bounds, x.factor)

    def _binary(self, function: str, a: Sum, b: Sum, *facts: int) -> Sum:
        return self.known(self.apply(function, i32, self.word(a), self.word(b)), *facts)

    def times(self, a: Sum, b: Sum) -> Sum:
        if not (a.terms and b.terms):
            return a * b.constant if a.terms else b * a.constant
        ends = [x * y for x in a.bounds for y in b.bounds]
        return self._binary("muli", a, b, min(ends), max(ends), min(a.factor * b.factor, 1 << 30))

    def extreme(self, function: str, a: Sum, b: Sum) -> Sum:
        """For ``minsi`` and ``maxsi``."""
        pick = min if function == "minsi" else max
        for low, high in (a, b), (b, a):
            if low.bounds[1] <= high.bounds[0]:
                return low if pick is min else high
        return self._binary(function, a, b, *map(pick, a.bounds, b.bounds))

    def bits(self, function: str, a: Sum, b: Sum | int) -> Sum:
        """For one of the functions that `_FOLDS` has."""
        b = Sum((), wrapped(b)) if isinstance(b, int) else b
        if not a.terms and function in ("andi", "ori", "xori") and b.terms:
            a, b = b, a
        by, (low, high) = None if b.terms else b.constant, a.bounds
        if by is not None and not a.terms:
            return Sum((), wrapped(_FOLDS[function](a.constant, by)))
        if by is not None and function == "shli":
            return a * (1 << (by & 31))
        if by == 0 and function != "maxui":
            return Sum() if function in ("andi", "mulhi", "minui") else a
        if by is not None and function in ("shrsi", "shrui"):
            low, high = (low, high) if low >= 0 or function == "shrsi" else (0, _WORD)
            return self._binary(function, a, b, low >> (by & 31), high >> (by & 31))
        if by is not None and function == "andi" and by > 0:
            is_whole = low >= 0 and high <= by and not by & by + 1
            return a if is_whole else self._binary(function, a, b, 0, by, by & -by)
        return self._binary(function, a, b)

    def _by_constant(self, x: Sum, by: int) -> Sum:
        """Granlund and Montgomery's method, for an x that is not negative."""
        shift = (by - 1).bit_length()
        if not by & by - 1:
            return self.bits("shrui", x, shift)
        quotient = self.bits("shrui", self.bits("mulhi", x, -(-(1 << 31 + shift) // by)), shift - 1)
        return self.assume(quotient, x.bounds[0] // by, x.bounds[1] // by, 1)

    def divide(self, a: Sum, b: Sum) -> tuple[Sum, Sum]:
        """The unsigned quotient and remainder. Neighbours that have the same quotient share it."""
        by = b.constant
        if b.terms or by <= 0 or not a.is_natural:
            if not b.terms and by > 0 and not by & by - 1:
                return self.bits("shrui", a, by.bit_length() - 1), self.bits("andi", a, by - 1)
            quotient = self._binary("divui", a, b, *([0, a.bounds[1]] * a.is_natural))
            rest = a - self.times(quotient, b)
            return quotient, self.assume(rest, 0, b.bounds[1], 1) if b.is_natural else rest
        whole = Sum(tuple((atom, k // by) for atom, k in a.terms if k % by == 0), a.constant // by)
        if (rest := a - whole * by).is_natural and rest.bounds[1] < by:
            return whole, rest
        factor = (a.variable + by).factor
        base = a - (extra := a.constant % factor)
        quotient = self._by_constant(base, by)
        if not by & by - 1:
            return quotient, self.bits("andi", base, by - factor) + extra
        return quotient, self.assume(base - quotient * by, 0, by - factor, factor) + extra

    def is_negative(self, x: Sum) -> Truth:
        """For one that has not wrapped. Neighbours that must agree share the test."""
        (low, high), step = x.reach, x.step
        if low >= 0 or high < 0:
            return high < 0
        limit, variable = -(x.constant // step) * step, x.variable
        if variable.terms[0][1] < 0 and (flipped := variable * -1).is_exact:
            return self._compared("sgt", flipped, Sum((), -limit))
        is_safe = variable.is_exact and fits(limit, limit)
        return self._compared("slt", variable, Sum((), limit)) if is_safe else self._compared("slt", x, Sum())

    def _compared(self, predicate: str, a: Sum, b: Sum) -> Truth:
        return self.apply("cmpi", i1, self.word(a), self.word(b), predicate=predicate)

    def compare(self, predicate: str, a: Sum, b: Sum) -> Truth:
        if predicate[0] == "u" and not (a.terms or b.terms):
            return bool(getattr(operator, predicate[1:])(a.constant & _WORD, b.constant & _WORD))
        if predicate[0] == "u" and not (a.is_natural and b.is_natural):
            return self._compared(predicate, a, b)
        if predicate in ("eq", "ne"):
            is_decided = not (a - b).terms or a.bounds[1] < b.bounds[0] or b.bounds[1] < a.bounds[0]
            return (a == b) == (predicate == "eq") if is_decided else self._compared(predicate, a, b)
        less, more, is_strict = *((a, b) if predicate[1] == "l" else (b, a)), predicate[2] == "t"
        (low, high), (least, most) = less.bounds, more.bounds
        if high + is_strict <= least or low + is_strict > most:
            return high + is_strict <= least
        if fits(low - most - 1, high - least) and (difference := less - more - (not is_strict)).is_exact:
            return self.is_negative(difference)
        return self._compared(f"s{predicate[1:]}", a, b)

    def truth(self, x: Truth) -> SSAValue:
        return self.constant(x, BOOL) if isinstance(x, bool) else x

    def logic(self, function: str, a: Truth, b: Truth) -> Truth:
        a, b = (b, a) if isinstance(a, bool) else (a, b)
        if isinstance(a, bool):
            return bool(_FOLDS[function](a, bool(b)))
        if isinstance(b, bool) and (function != "xori" or not b):
            return a if b == (function == "andi") else b
        return a if a is b and function != "xori" else self.apply(function, i1, a, self.truth(b))

    def all(self, tests: Iterable[Truth]) -> Truth:
        found: Truth = True
        for each in tests:
            found = self.logic("andi", found, each)
        return found

    def either(self, condition: Truth, chosen: SSAValue, otherwise: SSAValue) -> SSAValue:
        """Two choices with the same fallback become one, since many elements share the tests."""
        if isinstance(condition, bool) or chosen is otherwise:
            return chosen if condition else otherwise
        if (inner := made_by(chosen, "select")) and inner[2] is otherwise:
            condition, chosen = self.logic("andi", inner[0], condition), inner[1]
        return self.apply("select", chosen.type, self.truth(condition), chosen, otherwise)

    def select(self, condition: Truth, a: Sum, b: Sum) -> Sum:
        if isinstance(condition, bool) or a == b:
            return a if condition else b
        ends = *a.bounds, *b.bounds
        value = self.either(condition, self.word(a), self.word(b))
        return self.known(value, min(ends), max(ends), min(a.factor, b.factor))

    def flag(self, x: Truth) -> Sum:
        return self.select(x, Sum((), 1), Sum())

    def negated_if(self, condition: Truth, x: Sum) -> Sum:
        return self.select(condition, x * -1, x)

    def reinterpreted(self, value: SSAValue, type: Attribute) -> SSAValue:
        if value.type == type:
            return value
        return inner[0] if (inner := made_by(value, "bitcast")) else self.apply("bitcast", type, value)
