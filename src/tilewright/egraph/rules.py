"""Rules, which are written as equations: ``"sqrt(a * a) == a if a >= 0"``.

A rule adds its right side wherever it finds its left. In place of an equation it may state a sign, as in
``"exp(a) > 0"``, for the conditions of other rules to use.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from tilewright.egraph.syntax import parse
from tilewright.egraph.terms import NAME, Term, call, conjuncts, names_in, number, subterms
from tilewright.errors import OptionError, require

#: Comparisons with 0.
SIGNS = ("gt", "ge", "lt", "le", "ne")


def is_sign(condition: Term) -> bool:
    return condition.op in SIGNS and condition.args[1] is number(0)


class Rule(NamedTuple):
    #: Also its name.
    text: str
    #: A comparison of its left side with its right.
    claim: Term
    conditions: tuple[Term, ...] = ()
    is_users: bool = False

    @property
    def left(self) -> Term:
        return self.claim.args[0]

    @property
    def right(self) -> Term:
        return self.claim.args[1]

    @property
    def signs(self) -> list[Term]:
        """The conditions that other rules prove. They are on parts of its left side."""
        return [each for each in self.conditions if is_sign(each) and each.args[0] in subterms([self.left])]

    @property
    def tests(self) -> list[Term]:
        """The other conditions, which are on its names' types."""
        return [each for each in self.conditions if each not in self.signs]

    def reverse(self) -> "Rule":
        return self._replace(text=f"{self.text}, backwards", claim=call("eq", self.right, self.left))


def rule(text: str) -> Rule:
    """A `ValueError` has a reason that follows a name for the text."""
    claim, *condition = map(parse, text.split(" if ", 1))
    require(claim.op == "eq" or is_sign(claim), "must be an equation, such as `a - b == -(b - a)`")
    for each in set(names_in(claim, *condition)) - set(names_in(claim.args[0])):
        raise ValueError(f"uses {each}, which its left side lacks")
    require(claim.op != "eq" or claim.args[0].args, "must have an operator on its left side")
    parts = (part for each in condition for part in conjuncts(each) if part is not call("TRUE"))
    return Rule(text, claim, tuple(parts))


def _lines(table: str) -> Iterator[str]:
    return filter(None, (line.partition("#")[0].strip() for line in table.splitlines()))


def one_way(table: str) -> list[Rule]:
    return list(map(rule, _lines(table)))


def both_ways(table: str) -> list[Rule]:
    return [each for forward in one_way(table) for each in (forward, forward.reverse())]


def users_rules(
    texts: Iterable[str], arities: Mapping[str, int], check: Callable[[Rule], None] = lambda _: None
) -> list[Rule]:
    """Each text is lines of rules, or a module of PDL. ``arities`` has the operators that they may use.

    ``check`` raises `ValueError` with a reason that follows a name for the rule.
    """
    from tilewright.egraph.pdl import equations_in, is_pdl

    found = []
    for line in (line for text in texts for line in (equations_in(text) if is_pdl(text) else _lines(text))):
        try:
            found.append(made := rule(line)._replace(is_users=True))
            for term in subterms([*made.claim.args, *made.conditions]):
                is_known = term.value is not None or arities.get(term.op) == len(term.args)
                require(is_known, f"uses {term.op} of {len(term.args)}, and there is no such operator")
            require(made.left.op != NAME or made.conditions, "would hold of everything")
            require(made.claim.op == "eq" or not made.tests, "states a sign, so its conditions must be on signs too")
            check(made)
        except ValueError as reason:
            raise OptionError(f"the rule `{line}` {reason}") from None
    return found
