"""Joins formulas with branches, so that each serves the inputs that it is best for."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tilewright.accuracy.formula import Floats
from tilewright.accuracy.operators import limits_of, rounded, size_of
from tilewright.dtypes import DType
from tilewright.egraph.terms import Term, call, number

_MOST_DEPTH = 3


def _roundest(low: float, high: float, dtype: DType) -> Term:
    """A short number that is at least ``low``, and below ``high``."""
    if low == math.inf or low == -math.inf:
        return call("INFINITY") if low > 0 else -call("INFINITY")
    high = min(limits_of(dtype)[2], math.inf if math.isnan(high) else high)
    middle = math.copysign(math.sqrt(abs(low)) * math.sqrt(abs(high)), low)
    digits = [f"{middle:.{count}e}" for count in range(17)]
    for text in ("0", "1", "-1", re.sub(r"\d", "1", digits[0], count=1), *digits):
        if low <= rounded(float(text), dtype) < high:
            return number(Fraction(text))
    return number(low)


class Tree(NamedTuple):
    term: Term
    #: Each formula in it, with the points that it serves.
    leaves: list[tuple[Term, Any]]


@dataclass(frozen=True)
class Brancher:
    """Arrays have a column for each point."""

    candidates: Sequence[Term]
    #: For each candidate: its loss, and the part of that which is more than the noise of rounding.
    losses: Floats
    serious: Floats
    prices: Floats
    #: The few candidates that decide where to branch. Any may then serve a part.
    front: Sequence[int]
    #: What a branch may test, and the values of those.
    tests: Sequence[Term]
    values: Floats
    #: The loss that one more branch must save; and what each addition in the text costs.
    penalty: float
    per_size: float
    dtype: DType

    def _segments(self, points: Any) -> tuple[Any, list[int], list[int], int]:
        """Viterbi's algorithm, for all tests at once. Gives the best one's order, its cuts, candidates and number."""
        prices = self.prices[self.front]
        orders = points[np.argsort(self.values[:, points], axis=1, kind="stable")]
        values, losses = np.take_along_axis(self.values, orders, 1), np.ascontiguousarray(self.losses[self.front].T)
        barred = np.where((values[:, 1:] == values[:, :-1]) | np.isnan(values[:, :-1]), np.inf, self.penalty).T
        totals, rows = prices + losses[orders[:, 0]], np.arange(len(orders))
        leaders, switches = np.empty(barred.shape, int), np.empty((*barred.shape, len(prices)), bool)
        for step, columns in enumerate(orders.T[1:]):
            leaders[step] = leader = totals.argmin(1)
            switched = (totals[rows, leader] + barred[step])[:, None] + prices
            switches[step] = switched < totals
            totals = np.minimum(totals, switched) + losses[columns]
        sizes = np.array([size_of(each) for each in self.tests]) * self.per_size
        test = int((totals.min(1) + sizes).argmin())
        cuts, chosen = [len(points)], [int(totals[test].argmin())]
        while (found := np.flatnonzero(switches[: cuts[0] - 1, test, chosen[0]])).size:
            cuts.insert(0, int(found[-1]) + 1)
            chosen.insert(0, int(leaders[found[-1], test]))
        return orders[test], [0, *cuts], [self.front[each] for each in chosen], test

    def _threshold(self, test: int, order: Any, cut: int, left: int, right: int) -> Term:
        """Where both sides' formulas are good, the middle of that is safest for the inputs that were not drawn."""
        is_tie = (self.serious[left, order] == 0) & (self.serious[right, order] == 0)
        start = cut - int(np.argmin([*is_tie[cut - 1 : 0 : -1], False]))
        end = cut + int(np.argmin([*is_tie[cut:-1], False]))
        values, third = self.values[test, order], (end - start) // 3
        low, high = values[start + third - 1], values[end - third]
        low, high = (low, high) if low < high else values[cut - 1 : cut + 1]
        return _roundest(float(low), float(high), self.dtype)

    def join(self, points: Any, depth: int = _MOST_DEPTH) -> Tree:
        prices, totals = self.prices, self.losses[:, points].sum(1)
        gain = totals.min() - self.losses[:, points].min(0).sum()
        if depth and self.tests and gain > self.penalty:
            order, cuts, chosen, test = self._segments(points)
            parts, start, values = [], 0, self.values[test, order]
            for cut, end, pair in zip(cuts[1:-1], cuts[2:], pairwise(chosen), strict=True):
                threshold = self._threshold(test, order[start:end], cut - start, *pair)
                limit = rounded(threshold.value, self.dtype) if threshold.value is not None else values[cut - 1]
                cut = int(np.searchsorted(values, limit, "right"))
                parts.append((call("le", self.tests[test], threshold), self.join(order[start:cut], depth - 1)))
                start = cut
            if parts:
                whole, leaves = self.join(order[start:], depth - 1)
                for condition, part in reversed(parts):
                    whole = whole if part.term is whole else call("if", condition, part.term, whole)
                    leaves = [*part.leaves, *leaves]
                return Tree(whole, leaves)
        best = self.candidates[int((totals + prices).argmin())]
        return Tree(best, [(best, points)])
