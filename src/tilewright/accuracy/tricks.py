"""Tells the formulas that are written for the sake of their rounding, and that real algebra would destroy."""

import operator
import random
from collections.abc import Callable, Sequence
from fractions import Fraction

from tilewright.egraph.terms import NUMBER, Term, evaluate, subterms

_EXACT: dict[str, Callable[..., Fraction]] = {op: getattr(operator, op) for op in ("add", "sub", "mul", "neg")}
#: The least factor that splits a float, which is that of bf16.
_LEAST_MAGIC = 17


def depends_on_rounding(root: Term) -> bool:
    """Whether it is a sum that would be nothing in real numbers, or that a large constant would leave as it was.

    The first is the error of a sum, as in Kahan's ``(t - s) - y``. The second is ``(x + 12582912) - 12582912``, which
    rounds to an integer, or Veltkamp's split. Polynomials that agree at a random point are equal.
    """
    if root.op not in ("add", "sub"):
        return False
    draws, values = random.Random(0), dict[Term, Fraction]()

    def meaning(term: Term, args: Sequence[Fraction]) -> Fraction:
        if term.op in _EXACT:
            return _EXACT[term.op](*args)
        return term.value if term.op == NUMBER else Fraction(draws.getrandbits(64))

    value, parts = evaluate(root, meaning, values), subterms(root.args)
    has_magic = any(each.op == NUMBER and abs(each.value) >= _LEAST_MAGIC for each in parts)
    return not value or (has_magic and any(each.op != NUMBER and abs(values[each]) == abs(value) for each in parts))
