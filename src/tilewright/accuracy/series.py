"""Expands a formula in powers of one variable, around zero or infinity. The coefficients are formulas of the others."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

from tilewright.accuracy.operators import OPERATORS
from tilewright.accuracy.ratios import Algebra, Ratio, plus, times
from tilewright.egraph.syntax import parse
from tilewright.egraph.terms import NUMBER, Term, call, evaluate, name, names_in, substitute

#: How many powers are worked out, with one variable and with more; and how many terms each truncation keeps.
_POWERS, _POWERS_WITH_OTHERS = 30, 7
_TRUNCATIONS = 1, 2, 3, 4, 5, 7, 9, 12
_X, _Y, _Z = map(name, "xyz")
_DEFINITIONS = {
    "sub": "x + -y",
    "div": "x * y ** -1",
    "fma": "x * y + z",
    "hypot": "sqrt(x * x + y * y)",
    "tan": "sin(x) / cos(x)",
    "expm1": "exp(x) - 1",
    "exp2": "exp(x * log(2))",
    "log1p": "log(1 + x)",
    "log2": "log(x) / log(2)",
    "log10": "log(x) / log(10)",
    "sinh": "(exp(x) - exp(-x)) / 2",
    "cosh": "(exp(x) + exp(-x)) / 2",
    "tanh": "sinh(x) / cosh(x)",
}
_DEFINED = {op: parse(text) for op, text in _DEFINITIONS.items()}
_GENERAL_POWER = parse("exp(y * log(x))")


class Series(NamedTuple):
    """The coefficients of the powers from ``lead`` on, as far as they are known. The first is not zero."""

    lead: int
    coefficients: Sequence[Ratio]

    @property
    def end(self) -> int:
        return self.lead + len(self.coefficients)


class _Fractional(Exception):
    """A power is not whole."""


class Centre(NamedTuple):
    """A small positive ``t`` is the variable, or its reciprocal, with the sign; or else a root of that."""

    variable: Term
    sign: int
    is_infinite: bool
    root: int = 1


class _Expander:
    def __init__(self, centre: Centre, powers: int) -> None:
        self._centre, self._powers, self._algebra = centre, powers, Algebra()
        self._zero, self._one = map(self._algebra.constant, (0, 1))
        self._magnitude = centre.variable if centre.sign > 0 else -centre.variable
        lead = -centre.root if centre.is_infinite else centre.root
        self._known = {centre.variable: self._constant(self._one * centre.sign)._replace(lead=lead)}

    def _series(self, lead: int, coefficients: Sequence[Ratio]) -> Series:
        zeros = next((n for n, each in enumerate(coefficients) if each), len(coefficients))
        return Series(lead + zeros, coefficients[zeros:])

    def _constant(self, value: Ratio) -> Series:
        return self._series(0, [value, *[self._zero] * (self._powers - 1)])

    def _from(self, x: Series, start: int, end: int) -> list[Ratio]:
        return [x.coefficients[power - x.lead] if power >= x.lead else self._zero for power in range(start, end)]

    def _sum(self, a: Sequence[Ratio], b: Sequence[Ratio], k: int, weight: Callable[[int], Fraction | int]) -> Ratio:
        """The coefficient of the power k in a product, with each of its parts weighted."""
        return sum((a[j] * b[k - j] * weight(j) for j in range(k + 1) if a[j] and weight(j) and b[k - j]), self._zero)

    def _add(self, a: Series, b: Series) -> Series:
        span = min(a.lead, b.lead), min(a.end, b.end)
        return self._series(span[0], list(map(Ratio.__add__, self._from(a, *span), self._from(b, *span))))

    def _multiply(self, a: Series, b: Series) -> Series:
        count = min(len(a.coefficients), len(b.coefficients))
        return Series(a.lead + b.lead, [self._sum(a[1], b[1], k, lambda _: 1) for k in range(count)])

    def _power(self, x: Series, exponent: Fraction, first: Ratio) -> Series:
        """J. C. P. Miller's recurrence."""
        if (x.lead * exponent).denominator > 1:
            raise _Fractional
        found = [first]
        for k in range(1, len(x.coefficients)):
            total = self._sum(x.coefficients, found, k, lambda j: j and (exponent * j - k + j) / k)  # noqa: B023
            found.append(total / x.coefficients[0])
        return Series(int(x.lead * exponent), found)

    def _oscillating(self, op: str, x: Series) -> Series:
        """The derivative of exp is itself, and those of sin and cos are each other."""
        argument = self._from(x, 0, min(x.end, self._powers))
        ops = {"exp": 1} if op == "exp" else {"sin": 1, "cos": -1}
        found = {each: [self._algebra.apply(each, argument[0])] for each in ops}
        for k in range(1, len(argument)):
            for (each, sign), other in zip(ops.items(), reversed(ops), strict=True):
                found[each].append(self._sum(argument, found[other], k, lambda j: Fraction(sign * j, k)))  # noqa: B023
        return self._series(0, found[op])

    def _integral(self, first: Ratio, slope: Series, x: Series) -> Series:
        change = self._series(x.lead, [each * power for power, each in enumerate(x.coefficients, x.lead)])
        product = self._multiply(slope, change)
        rest = enumerate(self._from(product, 1, min(product.end, self._powers)), 1)
        return self._series(0, [first, *(each * Fraction(1, power) for power, each in rest)])

    def _formula(self, formula: Term, term: Term, args: Sequence[Series]) -> Series:
        return self.expand(substitute(formula, dict(zip((_X, _Y, _Z), term.args, strict=False))))

    def _function(self, term: Term, args: Sequence[Series]) -> Series | None:
        op, x, apply = term.op, args[0], self._algebra.apply
        first = x.coefficients[0] if x.coefficients else None
        exponent = term.args[1].value if op == "pow" and term.args[1].op == NUMBER else None
        if op in _DEFINED or (op == "pow" and exponent is None):
            return self._formula(_DEFINED.get(op, _GENERAL_POWER), term, args)
        if op in ("add", "mul"):
            return (self._add if op == "add" else self._multiply)(x, args[1])
        if op == "neg":
            return Series(x.lead, [-each for each in x.coefficients])
        if op in ("exp", "sin", "cos"):
            return self._oscillating(op, x) if x.lead >= 0 and x.end > 0 else None
        if first is None:
            return None
        if op == "fabs":
            return self._multiply(x, self._constant(apply(op, first) / first))
        if op in ("sqrt", "cbrt"):
            return self._power(x, Fraction(1, 2 if op == "sqrt" else 3), apply(op, first))
        if exponent is not None:
            return self._power(x, exponent, apply(op, first, self._algebra.constant(exponent)))
        if not (slope := OPERATORS[op].slope):
            return None
        if op == "log":
            scale = Fraction(-x.lead if self._centre.is_infinite else x.lead, self._centre.root)
            start = apply(op, first) + self._algebra.atom(call("log", self._magnitude)) * scale
        elif x.lead >= 0:
            start = apply(op, first if x.lead == 0 else self._zero)
        elif op == "atan":
            start = self._algebra.atom(call("PI")) * apply("fabs", first) / first * Fraction(1, 2)
        else:
            return None
        return self._integral(start, self._formula(slope, term, args), x)

    def _meaning(self, term: Term, args: Sequence[Series]) -> Series:
        if self._centre.variable.value not in names_in(term):
            return self._constant(self._algebra.of(term))
        return self._function(term, args) or self._constant(self._algebra.atom(term))

    def expand(self, term: Term) -> Series:
        """What has no such series, as sin has none at infinity, stays whole within a coefficient."""
        return evaluate(term, self._meaning, self._known)

    def _scaled(self, x: Term, power: int) -> Term:
        """By a power of t, a factor at a time, since the power itself might overflow."""
        root = self._centre.root
        whole, part = divmod(abs(power), root)
        factors = [self._centre.variable] * whole + [call("sqrt" if root == 2 else "cbrt", self._magnitude)] * part
        for factor in factors:
            x = x / factor if (power > 0) == self._centre.is_infinite else times(x, factor)
        return x

    def truncations(self, series: Series) -> Iterator[Term]:
        numbered = [(power, each) for power, each in enumerate(series.coefficients, series.lead) if each]
        for kept in (numbered[:count] for count in _TRUNCATIONS if count <= len(numbered)):
            total, last, sign = None, 0, 1
            signs = []
            for power, _ in kept:  # `_scaled` takes whole powers of the variable, and not of its magnitude
                sign *= self._centre.sign ** (abs(power - last) // self._centre.root)
                signs.append(sign)
                last = power
            for (power, each), sign in zip(kept[::-1], signs[::-1], strict=True):
                coefficient = self._algebra.factored(each * sign)
                total = coefficient if total is None else plus(self._scaled(total, last - power), coefficient)
                last = power
            assert total is not None
            yield self._scaled(total, last)


def expansions(term: Term, centre: Centre) -> list[Term]:
    """Series of rising length, as far as any can be had."""
    powers = _POWERS if len(names_in(term)) == 1 else _POWERS_WITH_OTHERS
    for count in dict.fromkeys((powers, math.ceil(powers / 2), 3)):
        for root in 1, 2, 3:
            try:
                with suppress(_Fractional):
                    expander = _Expander(centre._replace(root=root), count)
                    return list(expander.truncations(expander.expand(term)))
            except ArithmeticError:
                break
    return []
