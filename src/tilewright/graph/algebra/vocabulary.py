"""What a user's rules may say. They are for both searches, and each takes those that it can use."""

from collections.abc import Collection, Iterable
from functools import lru_cache

import numpy as np

from tilewright.accuracy import operators as scalars
from tilewright.accuracy.formula import Floats
from tilewright.dtypes import F64
from tilewright.egraph.rules import Rule, users_rules
from tilewright.egraph.signs import SIGN_RULES
from tilewright.egraph.syntax import spell
from tilewright.egraph.terms import NAME, NUMBER, Term, evaluate, names_in, subterms
from tilewright.errors import require
from tilewright.graph.algebra.equations import EQUATIONS
from tilewright.graph.algebra.operators import ELEMENTWISE, in_c_functions
from tilewright.graph.algebra.typing import EVERY_ARITY, ON_INTEGERS

#: The operators whose last argument is not a tensor, and what it is.
_SETTINGS = dict.fromkeys(("sum", "mean", "concat"), "dimension")
_SETTINGS |= {"slice": "cut", "reshape": "shape", "normalize": "norm", "conv": "window"}
_ON_TENSORS = {*ELEMENTWISE, *_SETTINGS, "matmul", "transpose"}
#: What a condition may ask of a tensor.
_QUERIES = "rank", "size", "shape", "rows", "columns", "is_flat", "is_weight"
_ARITIES = scalars.ARITIES | {op: EVERY_ARITY[op] for op in (*_ON_TENSORS, *_QUERIES, "axis")}
_TRIALS, _TOLERANCE = 64, 1e-3


def _uses_only(known: Collection[str], terms: Iterable[Term]) -> bool:
    return all(each.op in known for each in subterms(terms) if each.value is None)


def _is_for_scalars(rule: Rule) -> bool:
    return not rule.tests and _uses_only(scalars.ARITIES, rule.claim.args)


def _is_for_tensors(rule: Rule) -> bool:
    return _uses_only(_ON_TENSORS, rule.claim.args)


def _kinds_of_names(rule: Rule) -> dict[Term, str]:
    kinds: dict[Term, str] = {}
    for term in subterms([rule.claim]):
        for position, each in enumerate(term.args, 1):
            kind = _SETTINGS.get(term.op, "tensor") if position == len(term.args) else "tensor"
            require(kind == "tensor" or each.op == NAME, f"must give {term.op} a name for its {kind}")
            require(kinds.setdefault(each, kind) == kind, f"uses {spell(each)} as a {kinds[each]} and as a {kind}")
    return kinds


def _check_tests(rule: Rule) -> None:
    kinds = _kinds_of_names(rule)

    def is_on_shapes(term: Term) -> bool:
        if term.op in _QUERIES:
            return kinds.get(term.args[0]) == "tensor" and all(map(is_on_shapes, term.args[1:]))
        if term.op == "axis":
            return kinds.get(term.args[0]) in ("dimension", "cut", "norm")
        if term.op in ON_INTEGERS:
            return all(map(is_on_shapes, term.args))
        return term.value.denominator == 1 if term.op == NUMBER else kinds.get(term) == "dimension"

    for each in rule.tests:
        reason = "which neither compares a part of its left side with 0, nor is on shapes and whole numbers"
        require(is_on_shapes(each), f"has the condition `{spell(each)}`, {reason}")


def _try_on_numbers(rule: Rule) -> None:
    """A search may never bring two numbers together, and so let a wrong rule through."""
    if not _uses_only({*scalars.ARITIES, *ELEMENTWISE}, rule.claim.args):
        return
    draws = np.random.default_rng(0)
    points = {each: draws.integers(-40, 41, _TRIALS) / 8 for each in names_in(rule.left)}

    def values(term: Term) -> Floats:
        spelled = evaluate(term, lambda x, args: in_c_functions(x.op, args) if args else x)
        return scalars.in_floats(spelled, points, F64)

    left, right = map(values, rule.claim.args)
    is_so = np.isclose(left, right, _TOLERANCE, _TOLERANCE) if rule.claim.op == "eq" else values(rule.claim) != 0
    is_wrong = ~is_so & np.all([np.isfinite(left), np.isfinite(right), *map(values, rule.signs)], 0)
    for n in np.flatnonzero(is_wrong):
        given = "".join(f"{key} = {x[n]:g}, " for key, x in points.items())
        raise ValueError(f"is unsound: with {given}its sides are {left[n]:g} and {right[n]:g}")


def _check(rule: Rule) -> None:
    _check_tests(rule)
    require(_is_for_scalars(rule) or _is_for_tensors(rule), "mixes what only tensors have with what only numbers have")
    _try_on_numbers(rule)


@lru_cache(maxsize=8)
def tensor_rules(texts: tuple[str, ...]) -> tuple[Rule, ...]:
    """Ours, and then the user's."""
    own = list(filter(_is_for_tensors, users_rules(texts, _ARITIES, _check)))
    signs = filter(_is_for_tensors, SIGN_RULES) if any(each.signs for each in own) else ()
    return *EQUATIONS, *signs, *own


def scalar_rules(texts: tuple[str, ...]) -> tuple[Rule, ...]:
    """Only the user's."""
    return tuple(filter(_is_for_scalars, users_rules(texts, _ARITIES, _check)))
