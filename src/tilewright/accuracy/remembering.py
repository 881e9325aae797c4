"""Keeps a model's improved formulas in the code cache, since each layer, shape and stage asks for them again."""

import json
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from tilewright.accuracy.formula import Effort, Formula, NoPointsError
from tilewright.accuracy.improve import improve
from tilewright.egraph.terms import NUMBER, Term, make, subterms
from tilewright.runtime import cache


class Outcome(NamedTuple):
    body: Term
    verdict: str


def _rows(root: Term) -> list[tuple[str, list[int], str | None]]:
    numbers = {term: number for number, term in enumerate(subterms([root]))}
    return [(x.op, [numbers[each] for each in x.args], None if x.value is None else str(x.value)) for x in numbers]


def _term(rows: list[tuple[str, list[int], str]]) -> Term:
    terms: list[Term] = []
    for op, args, value in rows:
        terms.append(make(op, tuple(terms[each] for each in args), Fraction(value) if op == NUMBER else value))
    return terms[-1]


@lru_cache(maxsize=256)
def improved(formula: Formula, effort: Effort) -> Outcome:
    rules = [each.text for each in effort.rules]
    key = repr((_rows(formula.body), _rows(formula.precondition), formula.dtype, effort._replace(rules=()), rules))
    if data := cache.FORMULAS.fetch(key):
        rows, verdict = json.loads(data)
        return Outcome(_term(rows), verdict)
    try:
        found = improve(formula, effort, is_total=True)
    except NoPointsError:
        return Outcome(formula.body, "")
    outcome = Outcome(found.body, "; ".join(found.remarks))
    if found.is_repeatable:
        cache.FORMULAS.store({key: json.dumps([_rows(outcome.body), outcome.verdict]).encode()})
    return outcome
