"""Makes other forms of a formula, starting from the ops in it that lose the most."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import numpy as np

from tilewright.accuracy.choosing import accurate_forms
from tilewright.accuracy.formula import Formula, Points
from tilewright.accuracy.operators import OPERATORS, PREDICATES, bits_of_error, in_floats, rounded, size_of
from tilewright.accuracy.ratios import Algebra, is_negative, plus, times
from tilewright.accuracy.series import Centre, expansions
from tilewright.accuracy.truth import true_values
from tilewright.dtypes import DType
from tilewright.egraph.graph import EGraph
from tilewright.egraph.rules import Rule
from tilewright.egraph.search import Limits, Stop, saturate
from tilewright.egraph.syntax import exact
from tilewright.egraph.terms import Term, evaluate, make, name, names_in, number, substitute, subterms

_WORST_OPS, _LEAST_BITS = 3, 0.5
#: An exact form may be longer than what it replaces, but not by more than this.
_MOST_GROWTH = 4


def worst_ops(root: Term, points: Points, dtype: DType) -> list[Term]:
    """By *local error*: that of one op, when its arguments are rounded from their true values."""
    terms = subterms([root])
    true = {term: each.values for term, each in zip(terms, true_values(terms, points, dtype), strict=True)}
    errors = {}
    for term in (each for each in terms if each.args and each.op not in (*PREDICATES, "if")):
        with np.errstate(all="ignore"):
            found = rounded(OPERATORS[term.op].compute(*(true[each] for each in term.args)), dtype)
        errors[term] = np.where(np.isnan(true[term]), 0, bits_of_error(found, true[term], dtype)).mean()
    lossy = sorted((each for each in errors if errors[each] > _LEAST_BITS), key=errors.__getitem__)
    return lossy[::-1][:_WORST_OPS]


def _conjugates(term: Term) -> Iterator[tuple[Term, Term]]:
    """Quotients that equal a difference, and whose numerators may cancel exactly."""
    if term.op in ("add", "sub"):
        a, b = term.args[0], term.args[1] if term.op == "sub" else -term.args[1]
        yield a * a - b * b, a + b
        if any(each.op == "cbrt" for each in subterms([term])):
            yield a * a * a - b * b * b, a * a + a * b + b * b


def _exact_forms(term: Term, points: Points, dtype: DType) -> Iterator[Term]:
    """As rules these would apply everywhere, and might divide by what is always zero."""
    with suppress(ArithmeticError):
        algebra = Algebra()
        yield algebra.factored(algebra.of(term))
        for top, bottom in _conjugates(term):
            if algebra.of(bottom) and np.nan_to_num(in_floats(bottom, points, dtype)).any():
                yield algebra.factored(algebra.of(top)) / bottom


def first_guesses(formula: Formula) -> Iterator[Term]:
    """What it is meant to be, each side of its branches alone, and itself with its constants rounded only once."""
    root = formula.body
    yield formula.specification or root
    yield from (substitute(root, {x: side}) for x in subterms([root]) if x.op == "if" for side in x.args[1:])
    constants = [x for x in subterms([root]) if x.args and x.op not in (*PREDICATES, "if") and not names_in(x)]
    values = (float(each.values[0]) for each in true_values(constants, {}, formula.dtype)) if constants else ()
    pairs = zip(constants, values, strict=True)
    yield substitute(root, {term: number(exact(repr(x))) for term, x in pairs if math.isfinite(x)})


def _tidied(term: Term, args: Sequence[Term]) -> Term:
    if term.op in ("add", "mul"):
        return times(*args) if term.op == "mul" else plus(*(args[::-1] if is_negative(args[0]) else args))
    if term.op == "sub" and is_negative(args[1]):
        return args[0] + (args[1].args[0] if args[1].args else -args[1])
    return args[0].args[0] if term.op == "neg" and args[0].op == "neg" else make(term.op, tuple(args), term.value)


def tidy(root: Term) -> Term:
    """Drops the factors of 1 and the double signs that a search leaves when it is cut short. No bit changes."""
    return evaluate(root, _tidied)


def series_of(root: Term, ops: Sequence[Term], points: Points) -> Iterator[Term]:
    """Of the whole and of those ops, wherever some of the points lie."""
    for term in dict.fromkeys((root, *ops)):
        for variable, sign, is_infinite in product(names_in(term), (1, -1), (False, True)):
            x = points[variable] * sign
            if ((x > 0) & ((x > 1) == is_infinite)).any() or (len(points) > 1 and (x > 0).any()):
                for series in expansions(term, Centre(name(variable), sign, is_infinite)):
                    yield substitute(root, {term: series})


@dataclass(frozen=True)
class Rewriter:
    rules: Sequence[Rule]
    #: How each variable compares with 0.
    signs: Sequence[tuple[str, str]]
    dtype: DType
    lacking: Collection[str]

    def __call__(self, root: Term, ops: Sequence[Term], points: Points, limits: Limits) -> tuple[list[Term], Stop]:
        """The forms that suit the points. ``ops`` are the worst."""
        graph, seeds = EGraph(), []
        for term in dict.fromkeys((*ops, root)):
            for form in _exact_forms(term, points, self.dtype):
                if size_of(form) <= _MOST_GROWTH * size_of(term) + 20:
                    graph.equate(term, form)
                    seeds.append(substitute(root, {term: form}))
        graph.signs += [(graph.add(name(variable)), sign) for variable, sign in self.signs]
        top = graph.add(root)
        found = saturate(graph, self.rules, limits)
        return [*seeds, *accurate_forms(found.graph, found.places[top], points, self.dtype, self.lacking)], found.stop
