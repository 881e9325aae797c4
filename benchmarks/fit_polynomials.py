"""Fits the polynomials of loops/functions, and prints its coefficients.py.

With the argument `frontends`, it prints the table of frontends/special.py. The error of each fit goes to stderr, in
units of the type's rounding error.
"""

import sys
import textwrap
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

mp.mp.dps = 40
TYPES = {"F32": np.float32, "F64": np.float64}
HALF = mp.mpf(0.5)


class Fit(NamedTuple):
    """``target(x)`` is ``offset(x) + factor(x) * P(variable(x))``, with the least error relative to ``scale(x)``."""

    formula: str
    #: In f32 and in f64, or in f32 alone.
    terms: tuple[int, ...]
    start: float
    #: One for both types, or one for each.
    end: float | tuple[float, float]
    target: Callable
    offset: Callable = lambda x: 0
    factor: Callable = lambda x: 1
    variable: Callable = lambda x: x
    #: By default, the target.
    scale: Callable | None = None


def odd(name, terms, end, target):
    return Fit(f"{name}(x) = x + x³ P(x²)", terms, 1e-3, end, target, lambda x: x, lambda x: x**3, square)


def square(x):
    return x * x


def log2_erfc(x):
    return mp.log(mp.erfc(x), 2)


FITS = {
    "EXP": Fit("exp(x) = 1 + x + x² P(x)", (5, 10), -0.35, 0.35, mp.exp, lambda x: 1 + x, square),
    "EXP2": Fit("2^x = 1 + x P(x)", (5,), -0.5, 0.5, lambda x: 2**x, lambda x: 1, lambda x: x),
    "TANH": odd("tanh", (5, 11), 0.625, mp.tanh),
    "LOG": Fit("log(1 + x) = x + x² P(x)", (9, 20), 0.5**0.5 - 1, 2**0.5 - 1, mp.log1p, lambda x: x, square),
    "PRECISE_LOG": Fit(
        "2 atanh(x / 2) = x + x³ / 12 + x⁵ P(x²)", (3, 7), 1e-3, 0.3432,
        lambda x: 2 * mp.atanh(x / 2), lambda x: x + x**3 / 12, lambda x: x**5, square,
    ),
    "CBRT": Fit("cbrt(1 + x) = P(x), roughly", (4, 6), 0.5**0.5 - 1, 2**0.5 - 1, lambda x: mp.cbrt(1 + x)),
    "SIN": odd("sin", (3, 6), 0.8, mp.sin),
    "COS": Fit("cos(x) = 1 + x² P(x²)", (4, 7), 1e-3, 0.8, mp.cos, lambda x: 1, square, square),
    "TAN": odd("tan", (7, 14), (0.8, 0.786), mp.tan),
    "ASIN": odd("asin", (5, 12), 0.5, mp.asin),
    "ATAN": odd("atan", (8, 20), 1, mp.atan),
    "ERF_NEAR": Fit("erf(x) = x + x P(x²)", (7, 12), 1e-3, 1, mp.erf, lambda x: x, lambda x: x, square),
    "ERF_FAR": Fit(
        "log2(erfc(x)) = P(x - 1)", (7, 20), 1, (4, 6), log2_erfc,
        variable=lambda x: x - 1, scale=lambda x: 1 / max(mp.erfc(x), 1e-10),  # with no floor, the far end runs wild
    ),
    "ERF_TAIL": Fit(
        "log2(erfc(x)) = x P(x)", (7,), 1e-3, 4, log2_erfc, factor=lambda x: x, scale=lambda x: 1 / mp.erfc(x)
    ),
    "ERFC": Fit(
        "(1 + 2x) exp(x²) erfc(x) = 1 + t P(t - 1/2), where t = x / (x + 3)", (10, 23), 1e-3, (10.1, 27.3),
        lambda x: (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x), lambda x: 1, lambda x: x / (x + 3),
        lambda x: x / (x + 3) - HALF,
    ),
}  # fmt: skip
#: That of frontends/special.py.
FRONT_END_FITS = {
    "_ERF_INV": Fit(
        "erfinv(y) / y = √π / 2 + w t P(8t - 2.625), where w = -log(1 - y²) and t = 1 / √(w + 4)", (12, 38), 1e-3,
        (16, 36.1), lambda w: mp.erfinv(y := mp.sqrt(-mp.expm1(-w))) / y, lambda w: mp.sqrt(mp.pi) / 2,
        lambda w: w / mp.sqrt(w + 4), lambda w: 8 / mp.sqrt(w + 4) - 2.625,
    ),
}  # fmt: skip


def lawson(basis, target):
    """Nearly minimises the largest error, by reweighted least squares."""
    emphasis = np.ones_like(target)
    for _ in range(200):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], target * root, rcond=None)[0]
        error = np.abs(basis @ solution - target)
        emphasis *= error / (emphasis @ error)
    return solution


def solve(fit, terms, end):
    """The coefficients and their error. Each step is solved in f64, for what the steps before it left over."""
    points = [mp.mpf(x) for x in np.linspace(fit.start, end, 4000)]

    def sample(function):
        return np.array([function(x) for x in points], object)

    target, variable = sample(fit.target), sample(fit.variable)
    scale = sample(fit.scale) if fit.scale else target
    residual, weight = (target - sample(fit.offset)) / scale, sample(fit.factor) / scale
    rough, domain = variable.astype(float), [float(variable.min()), float(variable.max())]
    basis = np.stack([Chebyshev.basis(k, domain)(rough) for k in range(terms)], 1) * weight.astype(float)[:, None]
    coefficients = np.full(terms, mp.mpf(0))
    for solver in (lambda *system: np.linalg.lstsq(*system, rcond=None)[0], lawson):
        step = Chebyshev(solver(basis, residual.astype(float)), domain).convert(kind=Polynomial).coef.astype(object)
        coefficients, residual = coefficients + step, residual - weight * np.polyval(step[::-1], variable)
    return coefficients, float(np.abs(residual).max())


def print_tables(fits):
    for name, fit in fits.items():
        print(f"#: {fit.formula}\n{name} = {{")
        for (key, type), terms, end in zip(TYPES.items(), fit.terms, np.broadcast_to(fit.end, 2), strict=False):
            coefficients, error = solve(fit, terms, end)
            print(f"{name} in {key}: {error / float(np.finfo(type).epsneg):.3g}", file=sys.stderr)
            row = f"{key}: ({', '.join(str(type(float(each))) for each in coefficients)}),"
            print(textwrap.fill(row, 120, initial_indent=" " * 4, subsequent_indent=" " * 10, break_on_hyphens=False))
        print("}")


if __name__ == "__main__":
    if sys.argv[1:] == ["frontends"]:
        print_tables(FRONT_END_FITS)
    else:
        print('"""Each polynomial P, from the lowest power up. benchmarks/fit_polynomials.py prints this file."""')
        print("\nfrom tilewright.dtypes import F32, F64\n\n# fmt: off")
        print_tables(FITS)
