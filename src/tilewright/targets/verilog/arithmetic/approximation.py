"""Fits a function of one variable with polynomials, to within a stated error.

The inputs fall into *groups* that share a sign and a power of two. Each group is cut into as many equal *segments* as
it needs. Up to `MOST_TRIED` inputs, every one is tried in the hardware's own integer arithmetic.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from tilewright.runtime.arrays import Array
from tilewright.targets.verilog.formats import Fixed, Float, RealFormat

MOST_TRIED, MOST_SEGMENTS, MOST_PRECISION = 1 << 20, 8192, 26
_SAMPLES, _MARGIN = 48, 0.75
FINITE, INFINITE, NAN = range(3)


class Segment(NamedTuple):
    kind: int
    is_negative: bool
    #: Its polynomial's value is in units of 2 to this power, above its group's.
    scale: int = 0
    coefficients: tuple[int, ...] = ()


class Group(NamedTuple):
    #: It has 2 to this power of segments.
    depth: int
    scale: int
    segments: tuple[Segment, ...]


class TooManySegmentsError(Exception):
    pass


def leading_exponents(format: RealFormat) -> range:
    """Those that a value's highest bit may have."""
    if isinstance(format, Fixed):
        return range(-format.fraction, format.integer)
    return range(1 - format.bias - format.mantissa, format.bias + 1)


@cache
def _solver(count: int, degree: int, places: bytes) -> Array:
    return np.linalg.pinv(np.vander(np.frombuffer(places), min(degree + 1, count), increasing=True)).T


@dataclass(frozen=True)
class Approximation:
    function: Callable[[Array], Array]
    source: RealFormat
    out: RealFormat
    #: The bits of the result that count, and the error that it may have in units of the last of those.
    precision: int
    error: float
    #: A group that lies wholly outside these bounds gives NaN.
    domain: tuple[float, float] = (-math.inf, math.inf)

    @staticmethod
    def tries_all(source: RealFormat) -> bool:
        return 1 << source.width <= MOST_TRIED

    @property
    def is_exhaustive(self) -> bool:
        return self.tries_all(self.source)

    @property
    def bounds(self) -> str:
        """In words, if it has any."""
        return f"NaN far outside {self.domain[0]:.4g} to {self.domain[1]:.4g}" * any(map(math.isfinite, self.domain))

    @property
    def degree(self) -> int:
        return 1 if self.precision <= 12 else 2 if self.precision <= 20 else 3

    @property
    def fraction_bits(self) -> int:
        """Of a polynomial's coefficients, beside its largest value."""
        return self.precision + max(self.degree + 1 - math.floor(math.log2(self.error - 0.5)), 0)

    @property
    def place_bits(self) -> int:
        """Of the place within a segment."""
        return min(self.source.precision - 1, self.fraction_bits, 58 - self.fraction_bits)

    def _allowed(self, x: Array, truth: Array) -> Array:
        """Rounding takes half a unit. Where inputs are only sampled, their own last place counts too."""
        unit = self.out.ulp(truth)
        if self.precision < self.out.precision:
            unit = np.maximum(unit, np.ldexp(abs(truth), -self.precision))
        if self.is_exhaustive or x.shape[1] == 1:
            return (self.error - 0.5) * unit
        slopes = abs(np.gradient(truth, axis=1) / np.gradient(x, axis=1))
        return _MARGIN * np.maximum((self.error - 0.5) * unit, slopes * self.source.ulp(x) / 2)  # type: ignore[no-any-return]

    @np.errstate(all="ignore")
    def _fit(self, x: Array, places: Array) -> tuple[int, tuple[Segment, ...]] | None:
        """``x`` has a row of inputs for each segment, which lie at these places from 0 to below 1."""
        truth = self.function(x.ravel()).reshape(x.shape)
        edge = np.ldexp(max(map(abs, self.out.bounds)), 1)
        is_negative, is_nan = (
            np.signbit(truth[np.arange(len(x)), np.nan_to_num(abs(truth)).argmax(1)]),
            np.isnan(truth).all(1),
        )
        truth = np.where(is_negative[:, None], -truth, truth)
        is_infinite = (truth >= edge).all(1)
        truth[
            is_nan | is_infinite | (abs(truth) <= self.out.ulp(np.zeros(1)) / 4 * min(self.error - 0.5, 1)).all(1)
        ] = 0
        if not np.isfinite(truth).all():
            return None
        scales = np.frexp(abs(truth).max(1))[1] - self.fraction_bits
        fitted = np.rint(np.ldexp(truth, -scales[:, None]) @ _solver(len(places), self.degree, places.tobytes()))
        if abs(fitted).max() >= 8 << self.fraction_bits:
            return None
        coefficients, steps, value = (
            fitted.astype(np.int64),
            np.ldexp(places, self.place_bits).astype(np.int64),
            np.zeros(x.shape, np.int64),
        )
        for column in coefficients.T[::-1]:
            value = column[:, None] + (value * steps >> self.place_bits)
        residues = np.ldexp(truth, -scales[:, None]) - value  # products round down, which the constant can make up for
        coefficients[:, :1] += (shift := np.rint((residues.min(1) + residues.max(1)) / 2).astype(np.int64)[:, None])
        found = np.ldexp((value + shift).astype(np.float64), scales[:, None])
        if not ((abs(found - truth) <= self._allowed(x, truth)) | ((found >= edge) & (truth >= edge))).all():
            return None
        is_used = truth.any(1)
        least = int(scales[is_used].min()) if is_used.any() else -self.fraction_bits
        kinds = np.where(is_nan, NAN, np.where(is_infinite, INFINITE, FINITE))
        rows = zip(
            kinds.tolist(),
            (is_negative & ~is_nan).tolist(),
            ((scales - least) * is_used).tolist(),
            map(tuple, coefficients.tolist()),
            strict=True,
        )
        return least, tuple(map(Segment._make, rows))

    def _single(self, x: float) -> Group:
        found = self._fit(np.array([[x]]), np.zeros(1))
        assert found
        return Group(0, *found)

    def _group(self, sign: int, exponent: int) -> Group:
        low, high = sorted((sign * 2.0**exponent, sign * 2.0**exponent * 2))
        if high < self.domain[0] or low > self.domain[1]:
            return Group(0, -self.fraction_bits, (Segment(NAN, False),))
        bits = min(self.source.precision - 1, exponent - leading_exponents(self.source).start)
        bits *= isinstance(self.source, Float) or exponent < self.source.integer - 1
        for depth in range(min(bits, MOST_SEGMENTS.bit_length() - 1) + 1):
            each = 1 << bits - depth
            steps = (
                np.arange(each)
                if self.is_exhaustive or each <= _SAMPLES
                else np.rint(np.linspace(0, each - 1.0, _SAMPLES))
            )
            x = sign * np.ldexp(1 + (np.arange(1 << depth)[:, None] + steps / float(each)) / (1 << depth), exponent)
            if found := self._fit(x, np.minimum(steps / float(each), 1 - 2.0**-53)):
                return Group(depth, *found)
        raise TooManySegmentsError

    def groups(self) -> Iterator[Group]:
        """For each sign: those of zero, infinity and NaN, and then one for each power of two from the lowest."""
        distinct: set[tuple[Segment, ...]] = set()
        for sign in (1, -1):
            yield from (self._single(sign * each) for each in (0.0, math.inf, math.nan))
            for exponent in leading_exponents(self.source):
                yield (group := self._group(sign, exponent))
                distinct.add(group.segments)
                if sum(map(len, distinct)) > MOST_SEGMENTS:
                    raise TooManySegmentsError
