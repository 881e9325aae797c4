"""Exact algebra on ratios of polynomials. Whatever is not a sum, a product or a quotient is one of their variables."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any

import flint

from tilewright.egraph.numbers import fold
from tilewright.egraph.terms import NUMBER, Term, call, evaluate, make, number

_MOST_ATOMS, _MOST_MONOMIALS, _MOST_DEGREE = 24, 200, 64
_DEGREES = {"sqrt": 2, "cbrt": 3, "fabs": 2}
_CONTEXT = flint.fmpq_mpoly_ctx.get(("a", _MOST_ATOMS), "lex")


class TooComplex(ArithmeticError):
    pass


@dataclass(frozen=True)
class Ratio:
    """In its lowest terms."""

    algebra: "Algebra"
    top: Any
    bottom: Any

    def __bool__(self) -> bool:
        return not self.top.is_zero()

    def __neg__(self) -> "Ratio":
        return Ratio(self.algebra, -self.top, self.bottom)

    def __add__(self, other: "Ratio") -> "Ratio":
        if not self or not other:
            return self or other
        return self.algebra.ratio(self.top * other.bottom + other.top * self.bottom, self.bottom * other.bottom)

    def __sub__(self, other: "Ratio") -> "Ratio":
        return self + -other

    def __mul__(self, other: "Ratio | Fraction | int") -> "Ratio":
        other = other if isinstance(other, Ratio) else self.algebra.constant(other)
        return self.algebra.ratio(self.top * other.top, self.bottom * other.bottom)

    def __truediv__(self, other: "Ratio") -> "Ratio":
        return self.algebra.ratio(self.top * other.bottom, self.bottom * other.top)

    def __pow__(self, power: int) -> "Ratio":
        one = self.algebra.constant(1)
        product = reduce(Ratio.__mul__, [self] * abs(power), one)
        return product if power >= 0 else one / product

    @property
    def value(self) -> Fraction | None:
        if not (self.top.is_constant() and self.bottom.is_one()):
            return None
        return _fraction(self.top.leading_coefficient()) if self else Fraction(0)


def _fraction(x: Any) -> Fraction:
    return Fraction(int(x.p), int(x.q))


def times(a: Term, b: Term) -> Term:
    for x, other in (a, b), (b, a):
        if x.op == NUMBER and abs(x.value) == 1:
            return other if x.value > 0 else -other
    return a * b


def is_negative(x: Term) -> bool:
    return x.op == "neg" or (x.op == NUMBER and x.value < 0)


def plus(a: Term, b: Term) -> Term:
    return a - (b.args[0] if b.args else -b) if is_negative(b) else a + b


class Algebra:
    """Numbers its variables, the *atoms*, as it meets them."""

    def __init__(self) -> None:
        self._atoms: dict[Term, int] = {}
        #: For each root: the power of it that is known, and what that is.
        self._roots: list[tuple[int, int, Ratio]] = []

    def constant(self, value: Fraction | int) -> Ratio:
        return Ratio(self, _CONTEXT.constant(flint.fmpq(*value.as_integer_ratio())), _CONTEXT.constant(1))

    def ratio(self, top: Any, bottom: Any) -> Ratio:
        if bottom.is_zero():
            raise ZeroDivisionError
        if len(top) + len(bottom) > _MOST_MONOMIALS:
            raise TooComplex
        for atom, degree, power in reversed(self._roots):
            while max(top.degrees()[atom], bottom.degrees()[atom]) >= degree:
                parts = (divmod(each, _CONTEXT.gen(atom) ** degree) for each in (top, bottom))
                top, bottom = (high * power.top + low * power.bottom for high, low in parts)
        if not bottom.is_one():
            common = top.gcd(bottom) * bottom.leading_coefficient()
            top, bottom = top / common, bottom / common
        return Ratio(self, top, bottom)

    def atom(self, term: Term) -> Ratio:
        if term not in self._atoms and len(self._atoms) == _MOST_ATOMS:
            raise TooComplex
        return Ratio(self, _CONTEXT.gen(self._atoms.setdefault(term, len(self._atoms))), _CONTEXT.constant(1))

    def apply(self, op: str, *args: Ratio, written: Term | None = None) -> Ratio:
        """An atom is spelled as it is ``written``, if that is given."""
        if op in ("add", "sub", "mul", "div", "neg"):
            return getattr(args[0], f"__{op.replace('div', 'truediv')}__")(*args[1:])  # type: ignore[no-any-return]
        if op == "fma":
            return args[0] * args[1] + args[2]
        if (value := fold(op, *(each.value for each in args))) is not None:
            return self.constant(value)
        power = args[1].value if op == "pow" else None
        if power is not None and power.denominator == 1 and abs(power) <= _MOST_DEGREE:
            return args[0] ** int(power)
        is_new = (term := written or call(op, *map(self.factored, args))) not in self._atoms
        result = self.atom(term)
        if is_new and (op in _DEGREES or op == "hypot"):
            known = sum((x * x for x in args[1:]), args[0] * args[0]) if op in ("fabs", "hypot") else args[0]
            self._roots.append((self._atoms[term], _DEGREES.get(op, 2), known))
        return result

    def of(self, root: Term) -> Ratio:
        def meaning(term: Term, args: Sequence[Ratio]) -> Ratio:
            if not args:
                return self.constant(term.value) if term.op == NUMBER else self.atom(term)
            return self.apply(term.op, *args, written=term)

        return evaluate(root, meaning)

    def _horner(self, polynomial: Any) -> Term:
        """The atom that most monomials have is taken out first."""
        if polynomial.is_constant():
            return number(_fraction(polynomial.leading_coefficient()) if polynomial else 0)
        uses = [sum(map(bool, powers)) for powers in zip(*polynomial.monoms(), strict=True)]
        high, low = divmod(polynomial, _CONTEXT.gen(atom := uses.index(max(uses))))
        product = times(self._horner(high), list(self._atoms)[atom])
        return plus(product, self._horner(low)) if low else product

    def factored(self, x: Ratio) -> Term:
        if x.value is not None:
            return number(x.value)
        (above, tops), (below, bottoms) = x.top.factor(), x.bottom.factor()
        product = number(_fraction(above / below))
        for factor in (self._horner(each) for each, power in tops for _ in range(power)):
            product = times(product, factor)
        for factor in (self._horner(each) for each, power in bottoms for _ in range(power)):
            product = make("div", (product, factor))
        return product
