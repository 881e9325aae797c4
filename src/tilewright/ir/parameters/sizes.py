"""A size that depends on parameters. It stands in for an integer, so one lowering serves fixed and dynamic shapes.

Arithmetic keeps a canonical polynomial. Two sizes are ``==`` only if they are equal for every shape. So code that
builds TTIR may skip work for equal sizes, but must not rely on unequal ones being different. Any other question, such
as which is larger, goes to the `Assumptions` in force.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, reduce
from numbers import Integral
from typing import Any, TypeAlias

from tilewright.ir.parameters.assumptions import in_force
from tilewright.ir.parameters.expression import LIST, NUMBER, Expression, literal, make
from tilewright.ir.parameters.operators import OPERATORS

#: A product of parameters, quotients and the like, in the order of their text.
Monomial: TypeAlias = tuple[Expression, ...]
_ROOMY = 1 << 16


def _terms(x: Any) -> dict[Monomial, int]:
    return x.terms if isinstance(x, Symbolic) else {(): int(x)} if x else {}


def _sum_terms(terms: Iterable[tuple[Monomial, int]]) -> Any:
    total: dict[Monomial, int] = {}
    for monomial, k in terms:
        total[monomial] = total.get(monomial, 0) + k
    kept = {monomial: k for monomial, k in total.items() if k}
    return Symbolic(kept) if any(kept) else kept.get((), 0)


def _opaque(kind: str, *operands: Any) -> Any:
    return Symbolic({(make(kind, *map(expression_of, operands)),): 1})


@lru_cache(maxsize=1 << 14)
def _product(a: Any, b: Any) -> Any:
    pairs = ((m + n, j * k) for m, j in _terms(a).items() for n, k in _terms(b).items())
    return _sum_terms((tuple(sorted(monomial, key=lambda factor: factor.text)), k) for monomial, k in pairs)


def _cancel(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def divided(a: Any, b: Any) -> tuple[Any, Any]:
    """``(q, r)`` such that ``a = q * b + r``. Of a formula, ``q`` takes only the terms that divide evenly."""
    if not is_symbolic((a, b)):
        return a // b, a % b
    factors, by = max(_terms(b).items(), key=lambda term: (len(term[0]), [factor.text for factor in term[0]]))
    even = [(rest, k // by) for m, k in _terms(a).items() if (rest := _cancel(m, factors)) is not None and not k % by]
    if not even:
        constant = 0 if factors else _terms(a).get((), 0) // by
        return constant, a - constant * b
    more, left = divided(a - (quotient := _sum_terms(even)) * b, b)
    return quotient + more, left


def content(size: Any) -> int:
    """The largest number that divides all its terms."""
    return math.gcd(*_terms(size).values())


def _quotient(a: Any, b: Any) -> Any:
    """Floor division, simplified: ``(4 * n + 3) // 2`` is ``2 * n + 1``, and ``n // 2 // 3`` is ``n // 6``."""
    if not (divisor := _terms(b)):
        raise ZeroDivisionError
    if isinstance(b, Symbolic) and not _terms((exact := divided(a, b))[1]):
        return exact[0]
    factors, by = max(divisor.items(), key=lambda term: len(term[0]))
    even = _sum_terms((rest, k // by) for m, k in _terms(a).items() if (rest := _cancel(m, factors)) is not None)
    if not _terms(left := a - even * b):
        return even
    if isinstance(b, Symbolic) or b < 0:
        return _opaque("//", a, b)
    if not isinstance(left, Symbolic):
        return even
    if (common := math.gcd(b, *(k for monomial, k in left.terms.items() if monomial))) > 1:
        return even + _sum_terms((monomial, k // common) for monomial, k in left.terms.items()) // (b // common)
    for (factor, *others), k in (term for term in left.terms.items() if term[0]):
        if k == 1 and not others and factor.data.kind == "//":
            top, bottom = map(size_of, factor.data.operands)
            if isinstance(bottom, int) and bottom > 0:
                return even + (top + (left - size_of(factor)) * bottom) // (bottom * b)
    return even + _opaque("//", left, b)


def _arithmetic(exact: Callable[[Any, Any], Any], plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """The operator and its reflection. A float has no place in a size, so with one the size must be known."""

    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, _WHOLE) and isinstance(b, _WHOLE):
            return exact(a, b)
        return plain(*map(_settle, (a, b))) if isinstance(a, float) or isinstance(b, float) else NotImplemented

    return apply, lambda a, b: apply(b, a)


def _settle(x: Any) -> Any:
    return int(x) if isinstance(x, Symbolic) else x


def _ordering(kind: str) -> Any:
    return _arithmetic(lambda a, b: _compare(kind, a - b), OPERATORS[kind].fold)[0]


def _compare(kind: str, difference: Any) -> bool:
    """Compares a difference with 0. The condition that this may record has the positive terms on its left."""
    if not isinstance(difference, Symbolic):
        return bool(OPERATORS[kind].fold(difference, 0))
    left = _sum_terms(term for term in difference.terms.items() if term[0] and term[1] > 0)
    return in_force().decide(make(kind, expression_of(left), expression_of(left - difference)))


class Symbolic:
    __slots__ = ("_hash", "terms")
    __array_ufunc__ = None  # so that NumPy's scalars leave arithmetic to this class

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms, self._hash = terms, hash(frozenset(terms.items()))

    __add__, __radd__ = _arithmetic(lambda a, b: _sum_terms((*_terms(a).items(), *_terms(b).items())), operator.add)
    __sub__, __rsub__ = _arithmetic(lambda a, b: a + b * -1, operator.sub)
    __mul__, __rmul__ = _arithmetic(_product, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_quotient, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda a, b: a - a // b * b, operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(lambda a, b: int(a) / int(b), operator.truediv)
    __pow__, __rpow__ = _arithmetic(lambda a, b: math.prod([a] * n) if (n := int(b)) >= 0 else int(a) ** n, pow)
    __lt__, __le__, __gt__, __ge__ = _ordering("<"), _ordering("<="), _ordering(">"), _ordering(">=")

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return larger(self, -self)

    def __eq__(self, other: object) -> bool:
        """A test for 0 is decided, and may become an assumption, since an empty tensor needs different code."""
        if isinstance(other, Symbolic):
            return self.terms == other.terms
        return isinstance(other, int) and other == 0 and not self

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        if in_force().is_formal and not in_force().has_equations:
            return True
        (monomial, _), *others = self.terms.items()
        return all(_compare("!=", factor) for factor in ([self] if others else map(size_of, monomial)))

    def __index__(self) -> int:
        return in_force().settle(expression_of(self))

    def __repr__(self) -> str:
        return expression_of(self).text


_WHOLE = Symbolic, int, Integral


def _extreme(kind: str, a: Any, b: Any) -> Any:
    if not isinstance(a - b, Symbolic):
        return b if (a - b > 0) == (kind == "min") else a
    low, high = in_force().bounds(expression_of(a - b))
    if low >= 0 or high <= 0:
        return b if (low >= 0) == (kind == "min") else a
    return _opaque(kind, *sorted((a, b), key=str))


def smaller(a: Any, b: Any) -> Any:
    """``min``, which stays a formula where the ranges do not settle it, and so makes no assumption."""
    return _extreme("min", a, b)


def larger(a: Any, b: Any) -> Any:
    return _extreme("max", a, b)


def same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """For two shapes that have to be equal. Where their formulas differ, that becomes an assumption."""
    return len(a) == len(b) and not any(x - y for x, y in zip(a, b, strict=True))


def most(size: Any) -> float:
    """The largest that it can be, which makes no assumption."""
    return in_force().bounds(expression_of(size))[1] if isinstance(size, Symbolic) else size


def ceiling(size: Any) -> int:
    """An upper bound on the size, which becomes an assumption. It is for code that unrolls log2(size) steps."""
    if not isinstance(size, Symbolic):
        return int(size)
    known, expression = in_force(), expression_of(size)
    top = int(min(known.bounds(expression)[1], max(known.example(expression), _ROOMY)))
    known.assume(make("<=", expression, literal(top)))
    return top


def is_symbolic(value: Any) -> bool:
    """Whether a size, or any of a sequence of sizes, depends on parameters."""
    return type(value) is Symbolic or (isinstance(value, (tuple, list)) and Symbolic in map(type, value))


@lru_cache(maxsize=4096)
def _expression_of(size: Symbolic) -> Expression:
    total: Expression | None = None
    for monomial, k in sorted(size.terms.items(), key=lambda t: (t[1] < 0, -len(t[0]), [f.text for f in t[0]])):
        shown = abs(k) if total else k
        term = reduce(lambda a, b: make("*", a, b), [*monomial, *[literal(shown)] * (shown != 1 or not monomial)])
        total = make("+" if k > 0 else "-", total, term) if total else term
    assert total
    return total


def expression_of(value: Any) -> Expression:
    if isinstance(value, tuple | list):
        return make(LIST, *map(expression_of, value))
    return _expression_of(value) if isinstance(value, Symbolic) else literal(value)


_EXACT = {kind: OPERATORS[kind].fold for kind in ("+", "-", "*", "//", "%", "neg")}
_EXACT["ceildiv"] = lambda a, b: (a + b - 1) // b


@lru_cache(maxsize=4096)
def size_of(expression: Expression) -> Any:
    """An integer or a `Symbolic`, or a tuple of those, for an expression that has been folded."""
    kind, operands, held = expression.data
    if kind in (NUMBER, LIST):
        return tuple(map(size_of, operands)) if kind == LIST else held
    if kind == "ceildiv" and not (operands[1].data.kind == NUMBER and operands[1].data.held > 0):
        return -(-size_of(operands[0]) // size_of(operands[1]))
    return _EXACT[kind](*map(size_of, operands)) if kind in _EXACT else Symbolic({(expression,): 1})
