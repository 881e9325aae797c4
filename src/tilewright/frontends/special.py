"""Special functions that TTIR lacks, as formulas. Those that sum a series take and give f64."""

import math
from collections.abc import Sequence

from numpy.polynomial import Polynomial

from tilewright.dtypes import F32, F64
from tilewright.ir import formulas as f
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor, apply, full, maximum, where

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_SHIFT = 10  # from here on, the asymptotic series are exact in f64
# From `benchmarks/fit_polynomials.py frontends`.
#: erfinv(y) / y = √π / 2 + w t P(t - 0.33), where w = -log(1 - y²) and t = 1 / √(w + 4)
_ERF_INV = {
    F32: (0.7205712, -1.3138704, -3.640586, 4.261577, 123.03106, -7.6827245, -4026.1458, 1511.1182, 113519.58,
          -175599.69, -1.7947726e+06, 5.3184375e+06),
    F64: (0.7205713354507529, -1.3138649746885473, -3.641129302071004, 4.251482948398568, 123.53184151538348,
          -3.0410203244230267, -4203.678408695952, 780.291439906502, 144025.36706886365, -155984.07084079518,
          -4506576.452170987, 10183326.837780364, 123155154.1263111, -427802168.9794615, -3032139712.6045966,
          13715480548.796265, 77262654414.16002, -394873782974.95465, -2301582447280.088, 12420304270586.59,
          71599227478119.75, -434380338442908.56, -1927289786965929.8, 1.4189087803522734e+16, 4.081589448609902e+16,
          -3.794864817215362e+17, -6.646362346879441e+17, 7.859214512840985e+18, 8.602984451626287e+18,
          -1.2196922101927258e+20, -9.76235530154643e+19, 1.358057175237466e+21, 1.0303223094198982e+21,
          -1.0007020593685784e+22, -8.481010605860397e+21, 4.105699139512944e+22, 3.5436526964926226e+22,
          -5.678257918308789e+22),
}  # fmt: skip


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The coefficients start from the constant term."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def sinh(x: Tensor) -> Tensor:
    grown, root = f.expm1(abs(x)), f.exp(abs(x) * 0.5)
    return f.copysign(where(abs(x) < 20, 0.5 * (grown + grown / (grown + 1)), 0.5 * root * root), x)


def cosh(x: Tensor) -> Tensor:
    root = f.exp(abs(x) * 0.5)  # exp(x) overflows before cosh(x) does
    return 0.5 * root * root + 0.5 / (root * root)


def acosh(x: Tensor) -> Tensor:
    return where(x > 1e9, f.log(x) + math.log(2), f.log1p(x - 1 + f.sqrt(x - 1) * f.sqrt(x + 1)))


def atanh(x: Tensor) -> Tensor:
    return 0.5 * (f.log1p(x) - f.log1p(-x))


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & f.floor(x).eq(x)


def lgamma(x: Tensor) -> Tensor:
    """Stirling's series, reached by the recurrence, and by reflection from negative numbers."""
    reflected = x < -1e-100  # nearer to zero the sign makes no difference, and the quotient below would overflow
    positive = where(reflected, 1 - x, abs(x))
    small = positive < _SHIFT
    z = where(small, positive + _SHIFT, positive)
    inverse = 1 / z
    series = polynomial(inverse * inverse, [number / (n * (n - 1)) for n, number in _BERNOULLI.items()]) * inverse
    ends = positive * (positive + (_SHIFT - 1))  # the factors of the recurrence, paired from both ends
    rising = math.prod((ends + k * (_SHIFT - 1 - k) for k in range(1, _SHIFT // 2)), start=ends)
    sine = abs(f.sin(math.pi * (x - f.floor(x + 0.5)))) * (1 / math.pi)
    divisor = where(small, rising, 1) / where(reflected, sine, 1)
    value = (z - 0.5) * f.log(z) - z + math.log(math.tau) / 2 + series - f.log(divisor)
    value = where(reflected, -value, value)
    return where(_is_pole(x) | f.isinf(x), math.inf, where(x.eq(1) | x.eq(2), 0, value))


def digamma(x: Tensor) -> Tensor:
    positive = where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    series = polynomial(1 / (z * z), [0, *(number / n for n, number in _BERNOULLI.items())])
    value = f.log(z) - 0.5 / z - series - sum((1 / (positive + k) for k in range(1, _SHIFT)), 1 / positive)
    reflected = where(_is_pole(x), math.nan, value - math.pi / f.tan(math.pi * (x - f.round_to_even(x))))
    return where(x < 0, reflected, value)


def zeta(s: Tensor, q: Tensor) -> Tensor:
    """Hurwitz's: the first terms of the sum, and the rest by the Euler-Maclaurin formula."""
    count = 2 * _SHIFT
    total, rest = sum((f.power(q + k, -s) for k in range(1, count)), f.power(q, -s)), q + count
    tail, term = rest / (s - 1) + 0.5, s / rest
    for n, number in _BERNOULLI.items():
        tail, term = tail + term * (number / math.factorial(n)), term * (s + n - 1) * (s + n) / (rest * rest)
    return total + where(f.power(rest, -s).eq(0), 0, f.power(rest, -s) * tail)


def _cotangent_derivative(order: int, x: Tensor) -> Tensor:
    """Of cot(pi x). Each derivative is a polynomial in the cotangent, since cot' = -1 - cot²."""
    coefficients = Polynomial([0, 1])
    for _ in range(order):
        coefficients = coefficients.deriv() * Polynomial([-math.pi, 0, -math.pi])
    return polynomial(1 / f.tan(math.pi * (x - f.round_to_even(x))), [float(each) for each in coefficients.coef])


def polygamma(order: int, x: Tensor) -> Tensor:
    if order == 0:
        return digamma(x)
    sign = (-1) ** order
    value = -sign * math.factorial(order) * zeta(full((), order + 1, F64), where(x < 0, 1 - x, x))
    reflected = sign * value - math.pi * _cotangent_derivative(order, x)
    return where(_is_pole(x), -sign * math.inf, where(x < 0, reflected, value))


def _inverse_erf(y: Tensor, tail: Tensor) -> Tensor:
    """For ``y`` in [0, 1], with ``tail`` as 1 - y: Winitzki's approximation, refined by Halley's method."""
    logarithm = where(y < 0.5, f.log1p(-y * y), f.log(tail * (1 + y)))
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    x = f.sqrt(maximum(f.sqrt(middle * middle - logarithm / 0.147) - middle, 0))
    for _ in range(3):
        error = where(y < 0.5, apply(ttir.Erf, x) - y, tail - apply(ttir.Erfc, x))
        x = x - error / (2 / math.sqrt(math.pi) * f.exp(-x * x) + x * error)
    return where(tail.eq(0), math.inf, x)


def erf_inv(y: Tensor) -> Tensor:
    """In f32 or f64."""
    w = -f.log((1 - y) * (1 + y))
    t = f.rsqrt(w + 4)
    v = t - 0.33
    # As four polynomials in v⁴, which do not wait for one another.
    a, b, c, d = (polynomial(v * v * (v * v), _ERF_INV[y.dtype][k::4]) for k in range(4))
    return y * where(abs(y).eq(1), math.inf, math.sqrt(math.pi) / 2 + w * t * (a + v * (b + v * (c + v * d))))


def ndtri(p: Tensor) -> Tensor:
    return f.copysign(math.sqrt(2) * _inverse_erf(abs(2 * p - 1), 2 * where(p < 0.5, p, 1 - p)), p - 0.5)


def erfcx(x: Tensor) -> Tensor:
    series = polynomial(1 / (2 * x * x), [(-1) ** n * math.prod(range(1, 2 * n, 2)) for n in range(8)])
    return where(x > 25, series / (x * math.sqrt(math.pi)), f.exp(x * x) * apply(ttir.Erfc, x))


def scaled_bessel(order: int, x: Tensor) -> Tensor:
    """exp(-|x|) times the modified Bessel function: its power series up to 20, and its asymptotic series beyond."""
    size = abs(x)
    near = polynomial(x * x / 4, [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(40)])
    terms = [math.prod(((2 * j - 1) ** 2 - 4 * order**2) / (8 * j) for j in range(1, k + 1)) for k in range(24)]
    far = polynomial(1 / size, terms) / f.sqrt(math.tau * size)
    value = where(size <= 20, f.exp(-size) * (near * size / 2 if order else near), far)
    return f.copysign(value, x) if order else value


def next_after(start: Tensor, goal: Tensor) -> Tensor:
    bits = f.bits_of(where(start.eq(0), f.copysign(start, goal), start))
    stepped = f.bitcast(where(start.eq(0) | (start < goal).eq(start > 0), bits + 1, bits - 1), start.dtype)
    return where(f.isnan(start) | f.isnan(goal), math.nan, where(start.eq(goal), goal, stepped))
