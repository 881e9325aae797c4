"""Each rule on real numbers, against MPFR."""

import operator
import random

import gmpy2
import pytest
from algebra.mpfr import in_mpfr
from gmpy2 import mpfr

from tilewright.accuracy.identities import IDENTITIES
from tilewright.egraph.rules import rule
from tilewright.egraph.terms import NAME, NUMBER, names_in

OPERATORS = {each: getattr(operator, each) for each in ["add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne"]}
OPERATORS |= {"div": operator.truediv, "PI": gmpy2.const_pi, "E": lambda: gmpy2.exp(1)}


def value(term, point):
    """NaN unless it and all its parts are finite."""
    if term.op in (NAME, NUMBER):
        return point[term.value] if term.op == NAME else mpfr(term.value)
    args = [value(each, point) for each in term.args]
    found = (OPERATORS.get(term.op) or in_mpfr(term.op))(*args)
    return found if isinstance(found, bool) or all(map(gmpy2.is_finite, [found, *args])) else gmpy2.nan()


def counterexamples(checked):
    draws, held = random.Random(0), 0
    with gmpy2.context(precision=300):
        for _ in range(400):
            point = {name: mpfr(draws.gauss(0, draws.choice([0.3, 4]))) for name in names_in(checked.left)}
            left, right = (value(each, point) for each in checked.claim.args)
            if gmpy2.is_finite(left) and all(value(each, point) for each in checked.conditions):
                held += 1
                is_equation = checked.claim.op == "eq"
                if not (abs(left - right) <= 1e-40 * (1 + abs(left)) if is_equation else value(checked.claim, point)):
                    yield point
    assert held >= 20


@pytest.mark.parametrize("checked", IDENTITIES, ids=lambda each: each.text)
def test_a_rule_holds_wherever_its_left_side_is_defined(checked):
    assert not list(counterexamples(checked))


@pytest.mark.parametrize("text", ["sqrt(a * a) == a", "log(a * b) == log(a) + log(b)", "a * b > 0 if a > 0"])
def test_a_wrong_rule_is_found(text):
    assert list(counterexamples(rule(text)))
