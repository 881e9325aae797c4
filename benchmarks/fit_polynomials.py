"""Fits the polynomials of targets/cpu/vector_math.py, and prints their coefficients from the lowest power up."""

import math

import numpy as np

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def fit(variable, target, weight, terms):
    """Nearly minimises the largest weighted error, by Lawson's reweighted least squares."""
    basis = np.vander(variable, terms, increasing=True) * weight[:, None]
    emphasis = np.ones_like(variable)
    for _ in range(200):
        root = np.sqrt(emphasis)
        coefficients = np.linalg.lstsq(basis * root[:, None], target * weight * root, rcond=None)[0]
        error = np.abs(basis @ coefficients - target * weight)
        emphasis *= error / (emphasis @ error)
    return tuple(float(str(np.float32(each))) for each in coefficients)


def main():
    x = np.linspace(-0.35, 0.35, 4000)
    print("_EXP =", fit(x, (np.expm1(x) - x) / x**2, x**2 / np.exp(x), 5))
    x = np.linspace(math.sqrt(0.5) - 1, math.sqrt(2) - 1, 4000)
    print("_LOG =", fit(x, (np.log1p(x) - x) / x**2, np.abs(x**2 / np.log1p(x)), 9))
    x = np.linspace(1e-3, 0.625, 4000)
    print("_TANH =", fit(x**2, (np.tanh(x) - x) / x**3, x**3 / np.tanh(x), 5))
    x = np.linspace(1e-3, 1, 4000)
    print("_ERF_NEAR =", fit(x**2, erf(x) / x - 1, x / erf(x), 7))
    x = np.linspace(1, 4, 4000)
    print("_ERF_FAR =", fit(x - 1, np.log2(erfc(x)), erfc(x), 7))
    x = np.linspace(1e-3, 4, 4000)
    print("_ERFC =", fit(x, np.log2(erfc(x)) / x, x * erfc(x), 7))
    x = np.linspace(-0.5, 0.5, 4000)
    print("_EXP2 =", fit(x, np.expm1(x * math.log(2)) / x, np.abs(x) / 2**x, 5))


if __name__ == "__main__":
    main()
