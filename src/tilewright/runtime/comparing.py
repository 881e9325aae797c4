"""How near a result is to another, for number formats too narrow to go by the largest difference."""

import numpy as np

from tilewright.runtime.arrays import Array


def _comparable(actual: Array, exact: Array) -> tuple[Array, Array] | None:
    """Without the places where both are the same infinity, or NaN. None if they differ in such a place."""
    actual, exact = (each.astype(np.float64).reshape(-1) for each in (actual, exact))
    finite = np.isfinite(actual) & np.isfinite(exact)
    return (actual[finite], exact[finite]) if np.array_equal(actual[~finite], exact[~finite], equal_nan=True) else None


def relative_error(actual: Array, exact: Array) -> float:
    if (pair := _comparable(actual, exact)) is None:
        return float("inf")
    difference = float(np.linalg.norm(pair[0] - pair[1]))
    return difference and difference / max(float(np.linalg.norm(pair[1])), 1e-30)


def correlation(actual: Array, exact: Array) -> float:
    """Pearson's, or PCC. A constant has none, so there it falls with the error."""
    if (pair := _comparable(actual, exact)) is None:
        return 0.0
    if not pair[0].size or not np.ptp(pair[0]) or not np.ptp(pair[1]):
        return max(1 - relative_error(actual, exact), 0.0)
    return float(np.corrcoef(*pair)[0, 1])
