"""Whether a candidate is right, and whether it has won its race."""

import math
import statistics
from collections.abc import Callable, Sequence

from tilewright.dtypes import BY_NUMPY_NAME
from tilewright.runtime.arrays import Array, difference

_LEAST_GAIN, _HOPELESS = 0.01, 1.25
_FIRST_PAIRS, _MOST_PAIRS = 3, 9
_TOLERANCES = {64: 1e-9, 32: 1e-4, 16: 2e-2}  # by a float's bits: a schedule may only reorder sums


def agree(actual: Sequence[Array], expected: Sequence[Array]) -> bool:
    def tolerance(array: Array) -> float:
        dtype = BY_NUMPY_NAME[array.dtype.name]
        return _TOLERANCES[dtype.bits] if dtype.is_float else 0

    return all(difference([ours], [theirs]) <= tolerance(theirs) for ours, theirs in zip(actual, expected, strict=True))


def is_faster(ratios: Sequence[float], by: float = _LEAST_GAIN) -> bool:
    """From the ratios of its times to its rival's. An equal would win so many turns about one time in twenty."""
    wins = sum(ratio < 1 for ratio in ratios)
    return wins >= len(ratios) / 2 + 0.82 * math.sqrt(len(ratios)) and statistics.median(ratios) < 1 - by


def race(ours: Callable[[], float], theirs: Callable[[], float]) -> list[float]:
    """It ends early once the outcome is plain."""
    ratios: list[float] = []
    while len(ratios) < _MOST_PAIRS:
        ratios.append(ours() / theirs())
        middle = statistics.median(ratios)
        if middle > _HOPELESS or (len(ratios) >= _FIRST_PAIRS and (middle > 1 or max(ratios) < 1 / _HOPELESS)):
            break
    return ratios
