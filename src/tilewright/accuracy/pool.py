"""The candidates for a formula, with the error of each at each point of a sample."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from tilewright.accuracy.formula import Floats, Formula
from tilewright.accuracy.operators import PREDICATES, bits_of_error, in_floats, limits_of, size_of
from tilewright.accuracy.regimes import Brancher, Tree
from tilewright.accuracy.sampling import Sample, joined
from tilewright.egraph.terms import Term, call, name, names_in, subterms

#: Up to this many bits, error is the noise of rounding, and counts for so much.
_NOISE_BITS, _NOISE_WEIGHT = 2.0, 0.2
#: How much more a bit counts if the original did not lose it.
_HARM_WEIGHT = 2.0
#: A result that has lost this share of its digits is wrong. To hide that counts so many times the worst error.
_WRONG_SHARE, _HIDDEN_WEIGHT = 0.75, 1.5
#: In bits of mean error: what a branch must save, and what an addition in the text must.
BRANCH_BITS, SIZE_BITS = 0.015, 0.0004
MOST_LEAVES = 12
_MOST_CANDIDATES, _MOST_FRONT, _MOST_TESTS = 600, 16, 20


def serious(bits: Floats) -> Floats:
    return np.maximum(bits - _NOISE_BITS, 0)


def losses_of(errors: Floats, before: Floats, sample: Sample) -> Floats:
    harm = _HARM_WEIGHT * np.maximum(serious(errors) - serious(before), 0)
    return (_NOISE_WEIGHT * errors + serious(errors) + harm) * sample.weights


def errors_of(term: Term, formula: Formula, sample: Sample, known: dict[Term, Floats] | None = None) -> Floats:
    return bits_of_error(in_floats(term, sample.points, formula.dtype, known), sample.true, formula.dtype)


def scores_of(term: Term, formula: Formula, sample: Sample, known: dict[Term, Floats] | None = None) -> Floats:
    """Its errors, except that a plausible wrong number is worse than the original's infinity or NaN, which shows."""
    known, dtype = {} if known is None else known, formula.dtype
    errors = errors_of(term, formula, sample, known)
    old, new = (in_floats(each, sample.points, dtype, known) for each in (formula.body, term))
    is_hidden = ~np.isfinite(old) & np.isfinite(new) & (errors > -np.log2(limits_of(dtype)[0]) * _WRONG_SHARE)
    return np.where(is_hidden, dtype.bits * _HIDDEN_WEIGHT, errors)


def _tests(formula: Formula) -> list[Term]:
    """What a branch may test: the inputs, the formula's parts, and how two inputs compare."""
    parts = [x for x in subterms([formula.body]) if x.args and x.op not in (*PREDICATES, "neg") and names_in(x)]
    inputs = list(map(name, formula.variables))
    pairs = [each for a, b in combinations(inputs, 2) for each in (a / b, a - b)] if len(inputs) <= 4 else []
    return list(dict.fromkeys([*inputs, *sorted(parts, key=size_of)][:_MOST_TESTS] + pairs))


class Pool:
    """The first candidate is the original."""

    def __init__(self, formula: Formula, sample: Sample, lacking: Collection[str]) -> None:
        self._formula, self.sample, self._lacking, self._seen = formula, sample, lacking, {formula.body}
        self._tabulate([formula.body], [errors_of(formula.body, formula, sample)])

    def _tabulate(self, terms: Sequence[Term], errors: Iterable[Floats]) -> None:
        self.terms, self.errors = terms, np.array(list(errors))
        self._losses = losses_of(self.errors, self.errors[0], self.sample)
        self._prices = np.array(list(map(size_of, terms))) * SIZE_BITS
        #: The numbers of the most useful, in order.
        self.front = self._choose_front()

    def _choose_front(self) -> list[int]:
        """Each adds the most to those before it, if every point could take the best of them."""
        losses, prices = self._losses, self._prices
        chosen = [int((losses.sum(1) + prices).argmin())]
        best = losses[chosen[0]]
        while len(chosen) < _MOST_FRONT and (gains := np.maximum(best - losses, 0).sum(1) - prices / 8).max() > 0:
            chosen.append(int(gains.argmax()))
            best = np.minimum(best, losses[chosen[-1]])
        # A formula that is good over most of a region is worth more than one that wins a few points of it.
        regions = losses[chosen] <= best + self.sample.weights
        return list(dict.fromkeys([*chosen, *map(int, (regions @ losses.T + prices).argmin(1)), 0]))

    def add(self, candidates: Iterable[Term]) -> None:
        kept = sorted({*self.front, *range(len(self.terms))[-_MOST_CANDIDATES:]})
        terms, errors, known = [self.terms[n] for n in kept], list(self.errors[kept]), dict[Term, Floats]()
        for term in candidates:
            if term not in self._seen and not any(each.op in self._lacking for each in subterms([term])):
                self._seen.add(term)
                terms.append(term)
                errors.append(scores_of(term, self._formula, self.sample, known := known if len(known) < 999 else {}))
        self._tabulate(terms, errors)

    def add_points(self, more: Sample) -> None:
        added = (scores_of(each, self._formula, more) for each in self.terms)
        self.sample = joined([self.sample, more])
        self._tabulate(self.terms, map(np.append, self.errors, added))

    def branch(self, also: Sequence[Term] = ()) -> Tree:
        """The best that they can do together. ``also`` are to be tried beside the front."""
        points, dtype, tests = self.sample.points, self._formula.dtype, _tests(self._formula)
        tests += [call("fabs", x) for x in tests if (in_floats(x, points, dtype) < 0).any()]
        values = np.array([in_floats(each, points, dtype) for each in tests])
        front = list(dict.fromkeys([*self.front, *(n for n, each in enumerate(self.terms) if each in also)]))
        candidates = self.terms, self._losses, serious(self.errors), self._prices, front
        brancher = Brancher(*candidates, tests, values, BRANCH_BITS, SIZE_BITS, dtype)
        while len((tree := brancher.join(np.arange(len(self.sample)))).leaves) > MOST_LEAVES:
            brancher = replace(brancher, penalty=brancher.penalty * (len(tree.leaves) / MOST_LEAVES + 0.3))
        return tree
