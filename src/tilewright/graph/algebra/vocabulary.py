"""A user's rules are for both searches, and each takes those whose operators it has."""

from collections.abc import Mapping
from functools import lru_cache

from tilewright.accuracy import operators
from tilewright.egraph.rules import Rule, users_rules
from tilewright.egraph.signs import SIGN_RULES
from tilewright.egraph.terms import subterms
from tilewright.graph.algebra.equations import EQUATIONS
from tilewright.graph.algebra.typing import EVERY_ARITY


def _within(rules: list[Rule], arities: Mapping[str, int]) -> tuple[Rule, ...]:
    def ops(rule: Rule) -> set[str]:
        return {each.op for each in subterms([rule.claim, *rule.conditions]) if each.value is None}

    return tuple(each for each in rules if ops(each) <= arities.keys())


@lru_cache(maxsize=8)
def tensor_rules(texts: tuple[str, ...]) -> tuple[Rule, ...]:
    own = _within(users_rules(texts, operators.ARITIES | EVERY_ARITY), EVERY_ARITY)
    return (*EQUATIONS, *_within(SIGN_RULES * any(each.signs for each in own), EVERY_ARITY), *own)


def scalar_rules(texts: tuple[str, ...]) -> tuple[Rule, ...]:
    return _within(users_rules(texts, operators.ARITIES | EVERY_ARITY), operators.ARITIES)
