"""Draws points that meet a formula's precondition, and finds what the formula should give at each."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from tilewright.accuracy.formula import BITS, UNIFORM, Floats, Formula, Points
from tilewright.accuracy.operators import count_of, in_floats, limits_of, ordinals, rounded
from tilewright.accuracy.truth import Status, true_values
from tilewright.dtypes import F64, DType
from tilewright.egraph.terms import NAME, Term, names_in

#: Magnitudes that programs mostly meet; points close to where ops cancel; and 0, 1, infinity and their like.
MODERATE, NEAR, EDGES = "moderate", "near", "edges"
#: Where a variable has no nearer bound, uniform points lie within this.
UNIFORM_REACH = 1000.0
_FAR = 1e9
_MOST_BOXES, _MOST_DRAWS, _MOST_TRIES = 64, 1 << 21, 8
_SPECIAL = 0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 3.0, -3.0
_CENTRES = 1.0, 1.0, 2.0, 0.5, math.pi, math.pi / 2, 2 * math.pi
Range: TypeAlias = tuple[float, float]
Box: TypeAlias = Mapping[str, Range]
_EVERYTHING = -math.inf, math.inf


@dataclass(frozen=True)
class Sample:
    points: Points
    true: Floats
    #: How much each point counts.
    weights: Floats

    def __len__(self) -> int:
        return len(self.true)

    def __getitem__(self, which: Any) -> "Sample":
        return Sample({name: x[which] for name, x in self.points.items()}, self.true[which], self.weights[which])

    def weighing(self, total: float) -> "Sample":
        return Sample(self.points, self.true, np.full(len(self), total / max(len(self), 1)))


def joined(samples: Sequence[Sample]) -> Sample:
    points = {name: np.concatenate([each.points[name] for each in samples]) for name in samples[0].points}
    return Sample(points, *(np.concatenate([getattr(x, key) for x in samples]) for key in ("true", "weights")))


def _meet(a: Box, b: Box) -> Box:
    ranges = {name: (a.get(name, _EVERYTHING), b.get(name, _EVERYTHING)) for name in (*a, *b)}
    return {name: (max(x[0], y[0]), min(x[1], y[1])) for name, (x, y) in ranges.items()}


def _boxes_where(x: Term, low: float, high: float) -> list[Box]:
    if x.op == "neg":
        return _boxes_where(x.args[0], -high, -low)
    if x.op == "fabs":
        return [*_boxes_where(x.args[0], max(low, 0), high), *_boxes_where(x.args[0], -high, -max(low, 0))]
    return [{x.value: (low, high)} if x.op == NAME else {}]


def boxes_of(condition: Term) -> list[Box]:
    """Together they hold every point that meets it, and perhaps others."""
    if condition.op in ("and", "or"):
        a, b = map(boxes_of, condition.args)
        found = a + b if condition.op == "or" else [_meet(x, y) for x, y in product(a, b)]
        found = [box for box in found if all(low <= high for low, high in box.values())]
        return found if len(found) <= _MOST_BOXES else a if condition.op == "and" else [{}]
    if condition.op in ("lt", "le", "gt", "ge", "eq"):
        small, large = condition.args[:: -1 if condition.op in ("gt", "ge") else 1]
        for x, limit in (small, large), (large, small):
            if not names_in(limit):
                value = float(in_floats(limit, {}, F64)[0])
                low = value if condition.op == "eq" or x is large else -math.inf
                return _boxes_where(x, low, value if condition.op == "eq" or x is small else math.inf)
    return [{}]


class Sampler:
    """With ``is_total``, a point where the formula has no real value is kept too, and should give what it does now."""

    def __init__(self, formula: Formula, seed: int, *, is_total: bool = False) -> None:
        self._formula, self._dtype, self._is_total = formula, formula.dtype, is_total
        self._random, greatest = np.random.default_rng(seed), limits_of(formula.dtype)[2]
        #: How many points were dropped since their true values could not be settled.
        self.unknown = 0
        boxes = boxes_of(formula.precondition)
        ends = [[box.get(name, _EVERYTHING) for name in formula.variables] for box in boxes]
        #: By box, variable and end.
        self._ends = rounded(np.reshape(ends, (len(boxes), len(formula.variables), 2)), self._dtype)
        self._ends = self._ends.clip(-greatest, greatest)

    def _between(self, low: Floats, high: Floats) -> Any:
        drawn = self._random.integers(ordinals(low, self._dtype), ordinals(high, self._dtype), endpoint=True)
        return np.sign(drawn) * _from_ordinals(abs(drawn), self._dtype)

    def _signs(self, shape: Any) -> Any:
        return self._random.choice([-1.0, 1.0], shape)

    def _uniform(self, low: Floats, high: Floats) -> Any:
        top = np.where(high > _FAR, np.minimum(high, np.maximum(low, 1) * UNIFORM_REACH), high)
        bottom = np.where(low < -_FAR, np.maximum(low, np.minimum(high, -1) * UNIFORM_REACH), low)
        return bottom + (top - bottom) * self._random.random(low.shape)

    def _inside(self, x: Floats, low: Floats, high: Floats) -> Floats:
        x = np.where((low <= x) & (x <= high), x, -x)
        return np.where((low <= x) & (x <= high), x, self._uniform(low, high))

    def _moderate(self, low: Floats, high: Floats) -> Floats:
        return self._inside(self._signs(low.shape) * 2 ** self._random.triangular(-36, 0, 24, low.shape), low, high)

    def _bounds(self, low: Floats, high: Floats) -> Floats:
        ends = np.where(self._random.random(low.shape) < 0.5, low, high)
        return np.where(abs(ends) < limits_of(self._dtype)[2], ends, 1)

    def _near(self, low: Floats, high: Floats) -> Floats:
        random, x = self._random, self._moderate(low, high)
        centres = [random.choice(_CENTRES, x.shape), random.permuted(x, axis=1), self._bounds(low, high)]
        centre = np.choose(random.integers(0, 3, x.shape), centres) * self._signs(x.shape)
        gap = self._signs(x.shape) * 2 ** random.uniform(math.log2(limits_of(self._dtype)[0]), -1, x.shape)
        is_moved = random.random(x.shape) < 1.3 / max(x.shape[1], 1)
        return self._inside(np.where(is_moved, centre * (1 + gap), x), low, high)

    def _edges(self, low: Floats, high: Floats) -> Floats:
        random, x = self._random, self._moderate(low, high)
        special = random.choice([*_SPECIAL, *[math.inf, -math.inf, math.nan] * self._is_total], x.shape)
        same = random.permuted(x, axis=1) * self._signs(x.shape)
        return np.choose(random.integers(0, 8, x.shape), [x, same, *[self._bounds(low, high)] * 2, *[special] * 4])

    def _candidates(self, way: str, count: int) -> Points:
        ways: dict[str, Callable[[Floats, Floats], Floats]] = {BITS: self._between, UNIFORM: self._uniform}
        ways |= {MODERATE: self._moderate, NEAR: self._near, EDGES: self._edges}
        spans = np.diff(ordinals(self._ends, self._dtype).astype(float))[..., 0] + 1
        volumes = 2 ** ((logs := np.log2(spans).sum(1)) - logs.max())
        ends = self._ends[self._random.choice(len(spans), count, p=volumes / volumes.sum())]
        with np.errstate(all="ignore"):
            rows = rounded(ways[way](ends[..., 0], ends[..., 1]), self._dtype)
        has_nan = np.isnan(rows).any(1)
        points = dict(zip(self._formula.variables, rows.T, strict=True))
        rows = rows[(in_floats(self._formula.precondition, points, self._dtype) != 0) | has_nan]
        _, firsts = np.unique(np.nan_to_num(rows, nan=0.125), axis=0, return_index=True) if way == EDGES else (0, None)
        rows = rows if firsts is None else rows[np.sort(firsts)]
        return dict(zip(self._formula.variables, rows.T, strict=True))

    def _judged(self, points: Points) -> Sample:
        formula = self._formula
        true, statuses = true_values([formula.specification or formula.body], points, self._dtype)[0]
        is_valid = statuses == Status.KNOWN
        self.unknown += int((statuses == Status.UNKNOWN).sum())
        if self._is_total:
            now, rows = in_floats(formula.body, points, self._dtype), np.array([*points.values()])
            is_undefined = (statuses == Status.POLE) | np.isinf(rows).any(0)
            stays = (statuses == Status.OUTSIDE) | np.isnan(rows).any(0) | (is_undefined & ~np.isnan(now))
            true, is_valid = np.where(stays, now, true), is_valid | stays
        return Sample(points, true, np.ones(len(true)))[is_valid]

    def draw(self, way: str, count: int) -> Sample:
        """Up to so many: fewer if valid points are rare."""
        found = [Sample({name: np.empty(0) for name in self._formula.variables}, np.empty(0), np.empty(0))]
        if not self._formula.variables:
            return self._judged({}) if in_floats(self._formula.precondition, {}, self._dtype)[0] else found[0]
        batch, drawn, judged = count, 0, 0
        while self._ends.size and (lacking := count - sum(map(len, found))) > 0 and judged < _MOST_TRIES * count:
            points = self._candidates(way, batch)
            wanted = math.ceil(lacking * (judged + 1) / (count - lacking + 1))
            points = {name: x[: min(wanted, 2 * count)] for name, x in points.items()}
            found.append(self._judged(points))
            drawn, judged, batch = drawn + batch, judged + count_of(points), min(4 * batch, _MOST_DRAWS // 8)
            is_hopeless = judged >= count and not any(map(len, found))
            if way == EDGES or is_hopeless or drawn > (_MOST_DRAWS if way == BITS else _MOST_DRAWS // 32):
                break
        return joined(found)[:count]


def _from_ordinals(magnitudes: Any, dtype: DType) -> Floats:
    return np.asarray(magnitudes.astype(f"i{dtype.bytes}").view(dtype.numpy), float)
