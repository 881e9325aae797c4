"""The search for an accurate form of a formula: sample, rewrite, branch, and check on fresh points."""

import time
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

import numpy as np

from tilewright.accuracy.candidates import Rewriter, first_guesses, series_of, tidy, worst_ops
from tilewright.accuracy.formula import BITS, UNIFORM, Effort, Errors, Formula, Improvement, NoPointsError
from tilewright.accuracy.identities import IDENTITIES
from tilewright.accuracy.operators import cost_of, size_of
from tilewright.accuracy.pool import BRANCH_BITS, SIZE_BITS, Pool, errors_of, losses_of, scores_of, serious
from tilewright.accuracy.sampling import EDGES, MODERATE, NEAR, Sample, Sampler, joined
from tilewright.accuracy.truth import PRECISIONS
from tilewright.egraph.search import Limits, Stop
from tilewright.egraph.terms import Term, subterms

#: For each way to draw points: how many the search is given, and their share of the loss.
_MIX = {BITS: (2560, 0.5), UNIFORM: (768, 0.22), MODERATE: (1024, 0.22), NEAR: (384, 0.05), EDGES: (96, 0.01)}
_REPORTED_POINTS, _FEWEST_POINTS, _POINTS_A_SEARCH = 2000, 32, 32
#: A point is *harmed* if it loses more than the first, and the second more than it did.
_HARMED_BITS = 6, 4
#: A result whose mean error is so many bits more than before, for any way to draw points, is dropped.
_MOST_LOSS = 0.5
#: A model's formula of several inputs must lose so many bits on average, at inputs of these sizes, to be rewritten.
_USUAL_BITS, _USUAL_SIZES = 0.25, (1e-9, 1e9)
_SEARCHES, _SERIES_SEARCHES, _LEAF_SEARCHES, _CHECKS = 7, 3, 8, 4
#: The shares of the time by which rewriting, and then checking, must end.
_REWRITING, _CHECKING = 0.6, 0.8


class _Search:
    def __init__(self, formula: Formula, effort: Effort, *, is_total: bool) -> None:
        self._formula, self._effort, self._is_total = formula, effort, is_total
        self._start, self._random = time.monotonic(), np.random.default_rng(effort.seed)
        lacking = set(effort.lacking) - {each.op for each in subterms([formula.body])}
        self.sampler = Sampler(formula, effort.seed, is_total=is_total)
        self._pool = Pool(formula, self._draw(), lacking)
        self._rewriter = Rewriter((*IDENTITIES, *effort.rules), list(self._signs()), formula.dtype, lacking)
        #: Why the whole search stopped, and why that of each e-graph did.
        self.stop, self.graph_stops = Stop.ROUNDS.value, list[Stop]()

    def _draw(self) -> Sample:
        drawn = joined([self.sampler.draw(way, count).weighing(share) for way, (count, share) in _MIX.items()])
        if not np.isfinite(drawn.true).any() and self.sampler.unknown and not self._is_total:
            raise NoPointsError(f"has no point whose true value {PRECISIONS[-1]:,} bits of precision can settle")
        if not np.isfinite(drawn.true).any():
            raise NoPointsError("has no point that meets its precondition and gives a finite real number")
        # A result that overflows should be infinite, but that is no reason to lose bits elsewhere.
        weights = drawn.weights * np.where(np.isfinite(drawn.true), 1, 0.1)
        return Sample(drawn.points, drawn.true, weights / weights.sum())

    def _signs(self) -> Iterator[tuple[str, str]]:
        """Each candidate is measured, so these need not hold at a few points, such as where a variable is 0."""
        sample = self._pool.sample
        for variable, x in sample.points.items():
            for sign, is_so in ("gt", x > 0), ("lt", x < 0), ("ne", x != 0):
                if sample.weights[~np.isnan(sample.true) & ~is_so].sum() < 0.02:
                    yield variable, sign

    def _seconds_left(self, share: float) -> float:
        if (left := self._start + share * self._effort.seconds - time.monotonic()) <= 0:
            self.stop = Stop.TIME.value
        return max(left, 0)

    def _consider(self, terms: Iterable[Term]) -> None:
        self._pool.add(takewhile(lambda _: self._seconds_left(_CHECKING), map(tidy, terms)))

    def _some(self, weights: Any, count: int) -> Any:
        sample = self._pool.sample
        weights = weights * sample.weights * np.isfinite([sample.true, *sample.points.values()]).all(0)
        count = min(count, int(np.count_nonzero(weights)))
        return self._random.choice(len(weights), count, False, weights / weights.sum()) if count else np.empty(0, int)

    def _rewrite(self, root: Term, bad: Any, others: Any, *, expands: bool) -> None:
        """For the sake of some points at which it is bad, and some others."""
        if not bad.size + others.size:
            return
        sample = self._pool.sample
        ops = worst_ops(root, sample[bad].points, self._formula.dtype) if bad.size else []
        limits = Limits(self._effort.nodes, self._seconds_left(_REWRITING))
        forms, stop = self._rewriter(root, ops, sample[np.union1d(bad, others)].points, limits)
        self.graph_stops.append(stop)
        self._consider(forms)
        if expands and bad.size and (len(sample.points) == 1 or not self._is_total):
            self._consider(series_of(root, ops, sample[serious(errors_of(root, self._formula, sample)) > 0].points))

    def _explore(self) -> None:
        """Rewrites the original, and then the most useful of its forms, for the points that none serves well."""
        pool, done, count = self._pool, set[Term](), _POINTS_A_SEARCH // 4
        self._consider(first_guesses(self._formula))
        for number in range(_SEARCHES):
            row = next((n for n in (0, *pool.front) if pool.terms[n] not in done), None)
            left = serious(pool.errors.min(0))
            is_mended = left @ pool.sample.weights < BRANCH_BITS / 4
            if row is None or (number >= _SERIES_SEARCHES and is_mended):
                self.stop = "no error was left to mend" if is_mended else "it had rewritten each form that it found"
                return
            if not self._seconds_left(_REWRITING):
                return
            done.add(pool.terms[row])
            bad = np.union1d(self._some(left, 2 * count), self._some(serious(pool.errors[row]), count))
            self._rewrite(
                pool.terms[row], bad, self._some(np.ones(len(left)), count), expands=number < _SERIES_SEARCHES
            )

    def _refine(self) -> list[Term]:
        """Rewrites the formulas that branches lead to, each for the points that it then serves. Gives those."""
        pool, jobs = self._pool, []
        for leaf, points in (tree := pool.branch()).leaves:
            inside = np.isin(np.arange(len(pool.sample)), points) * 1.0
            errors = serious(errors_of(leaf, self._formula, pool.sample)) * inside
            jobs.append((errors @ pool.sample.weights + SIZE_BITS * size_of(leaf), leaf, errors, inside))
        for _, leaf, errors, inside in sorted(jobs, key=lambda job: -job[0])[:_LEAF_SEARCHES]:
            if self._seconds_left(_REWRITING):
                bad, others = self._some(errors, _POINTS_A_SEARCH // 4), self._some(inside, _POINTS_A_SEARCH * 3 // 4)
                self._rewrite(leaf, bad, others, expands=False)
        return [leaf for leaf, _ in (*tree.leaves, *pool.branch([leaf for leaf, _ in tree.leaves]).leaves)]

    def _is_accurate(self) -> bool:
        """Any product of several tensors overflows at some bit patterns, and a model gains nothing by mending that."""
        points, errors = self._pool.sample.points, serious(self._pool.errors[0])
        if not self._is_total or len(points) == 1:
            return not errors.any()
        sizes = np.abs([*points.values()])
        is_usual = ((sizes > _USUAL_SIZES[0]) & (sizes < _USUAL_SIZES[1])).all(0)
        return bool(errors[is_usual].sum() <= _USUAL_BITS * is_usual.sum())

    def run(self) -> Term:
        """Fresh points that a result harms join the sample, until there are none."""
        formula, original = self._formula, self._formula.body
        if self._is_accurate():
            self.stop = "it was accurate already"
            return original
        self._explore()
        leaves, best, most = self._refine(), original, BRANCH_BITS
        for _ in range(_CHECKS):
            if (term := self._pool.branch(leaves).term) is original:
                break
            fresh = self._draw()
            before, after = (scores_of(each, formula, fresh) for each in (original, term))
            is_harmed = (after > _HARMED_BITS[0]) & (after > before + _HARMED_BITS[1])
            gain = (losses_of(before, before, fresh) - losses_of(after, before, fresh)).sum()
            gain -= SIZE_BITS * (size_of(term) - size_of(original))
            if gain > most and not (self._is_total and is_harmed.any()):
                best, most = term, gain
            if not is_harmed.any() or not self._seconds_left(_CHECKING):
                break
            harmed = fresh[is_harmed]
            self._pool.add_points(harmed.weighing(min(0.01 * len(harmed), 0.05)) if self._is_total else harmed)
        return best


def improve(formula: Formula, effort: Effort, *, is_total: bool = False) -> Improvement:
    """With ``is_total`` no point is traded for others, and infinities and NaNs give what they did."""
    search = _Search(formula, effort, is_total=is_total)
    body, errors = search.run(), {}
    for way in BITS, UNIFORM:
        sample = search.sampler.draw(way, _REPORTED_POINTS)
        sample = sample[np.isfinite(sample.true)]
        if len(sample) >= (_FEWEST_POINTS if formula.variables else 1):
            errors[way] = Errors(sample.points, *(errors_of(each, formula, sample) for each in (formula.body, body)))
    is_repeatable = search.stop != Stop.TIME.value and Stop.TIME not in search.graph_stops
    stop, full = search.stop, search.graph_stops.count(Stop.NODES)
    stop += f"; {full} of its {len(search.graph_stops)} e-graphs reached the limit on nodes" * bool(full)
    if any(each.after.mean() > each.before.mean() + _MOST_LOSS for each in errors.values()):
        body, errors = formula.body, {way: each._replace(after=each.before) for way, each in errors.items()}
        stop += "; its result was worse at fresh points, and was dropped"
    return Improvement(formula, body, errors, (cost_of(formula.body), cost_of(body)), stop, is_repeatable)
