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
#: erfinv(y) / y = √π / 2 + w t P(8t - 2.625), where w = -log(1 - y²) and t = 1 / √(w + 4)
_ERF_INV = {
    F32: (0.7230219, -0.16252208, -0.05721816, 0.0065216906, 0.030002568, 0.0011499271, -0.015391205, -0.000101308084,
          0.0069256485, -0.0010499308, -0.0017736716, 0.0006191476),
    F64: (0.7230220049348737, -0.16252114459213368, -0.05722560504621784, 0.0064950030706145525, 0.030111967218026486,
          0.0013505428226297138, -0.016020460768212005, -0.0006657728122048006, 0.008698364123593125,
          -0.0005192976939246425, -0.004365354449209579, 0.0008501255905295286, 0.001929197467427095,
          -0.0006247171999329014, -0.0007693444556426807, 0.00031894132260908934, 0.000314544509137605,
          -0.00013779980522079962, -0.0001494696892683401, 6.547341029173767e-05, 7.54413539275585e-05,
          -3.717315980487533e-05, -3.3799649510403895e-05, 2.0269848327434282e-05, 1.2217582243974942e-05,
          -8.936423523534759e-06, -3.4681266956390887e-06, 2.99298816851906e-06, 7.778619586117971e-07,
          -7.386236981100071e-07, -1.4088668464530498e-07, 1.2904735436909793e-07, 2.058655520467e-08,
          -1.4802481797513509e-08, -2.1879019717453314e-09, 9.4988897996269e-10, 1.2133610837301244e-10,
          -2.1871853913636937e-11),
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
    v = 8 * t - 2.625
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
