"""Complex values as pairs of real tensors, and their arithmetic."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.graph.simplify import splat
from tilewright.ir import formulas as f
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor, apply, maximum, minimum, where


@dataclass(frozen=True)
class Complex:
    """A complex tensor, which may pass between ops but not out of the program."""

    real: Tensor
    imag: Tensor


def as_complex(x: Tensor | Complex) -> Complex:
    return x if isinstance(x, Complex) else Complex(x, f.zeros_like(x))


def each_part(x: Complex, change: Callable[[Tensor], Tensor]) -> Complex:
    return Complex(change(x.real), change(x.imag))


def choose(condition: Tensor, a: Complex, b: Complex) -> Complex:
    return Complex(where(condition, a.real, b.real), where(condition, a.imag, b.imag))


def conjugate(x: Complex) -> Complex:
    return Complex(x.real, -x.imag)


def product(a: Complex, b: Complex, times: Callable[[Tensor, Tensor], Tensor] = operator.mul) -> Complex:
    """A left operand that is known to be real halves the work."""
    if splat(a.imag) == 0:
        return Complex(times(a.real, b.real), times(a.real, b.imag))
    return Complex(times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real))


def magnitude(x: Complex) -> Tensor:
    """Scaled, so that the squares cannot overflow."""
    large, small = maximum(abs(x.real), abs(x.imag)), minimum(abs(x.real), abs(x.imag))
    ratio = where(large.eq(small), 1, small / large)
    return where(f.isinf(x.real) | f.isinf(x.imag), math.inf, large * f.sqrt(1 + ratio * ratio))


def angle(x: Complex) -> Tensor:
    return apply(ttir.Atan2, x.imag, x.real)


def quotient(a: Complex, b: Complex) -> Complex:
    scale = maximum(abs(b.real), abs(b.imag))
    unit = each_part(b, lambda part: part / scale)
    top, bottom = product(a, conjugate(unit)), unit.real * b.real + unit.imag * b.imag
    return choose(scale.eq(0), each_part(a, lambda part: part / scale), each_part(top, lambda part: part / bottom))


def exp(x: Complex) -> Complex:
    size = f.exp(x.real)
    return Complex(size * f.cos(x.imag), where(x.imag.eq(0), x.imag, size * f.sin(x.imag)))


def log(x: Complex) -> Complex:
    return Complex(f.log(magnitude(x)), angle(x))


def sqrt(x: Complex) -> Complex:
    large = f.sqrt((magnitude(x) + abs(x.real)) * 0.5)
    small = where(large.eq(0), 0, abs(x.imag) / (2 * large))
    return Complex(where(x.real < 0, small, large), f.copysign(where(x.real < 0, large, small), x.imag))


def power(base: Complex, exponent: Complex) -> Complex:
    value, vanishes = exp(product(exponent, log(base))), base.real.eq(0) & base.imag.eq(0)
    one = (exponent.real.eq(0) & exponent.imag.eq(0)).to(value.real.dtype)
    return Complex(where(vanishes, one, value.real), where(vanishes, 0, value.imag))


def sign(x: Complex) -> Complex:
    size = magnitude(x)
    return each_part(x, lambda part: where(size.eq(0), part, part / size))


def tanh(x: Complex) -> Complex:
    real, imag = f.tanh(x.real), f.tan(x.imag)
    return quotient(Complex(real, imag), Complex(f.zeros_like(real) + 1, real * imag))


def expm1(x: Complex) -> Complex:
    half = f.sin(x.imag * 0.5)
    return Complex(f.expm1(x.real) * f.cos(x.imag) - 2 * half * half, exp(x).imag)


def log1p(x: Complex) -> Complex:
    far, near = log(Complex(x.real + 1, x.imag)), 0.5 * f.log1p(x.real * (x.real + 2) + x.imag * x.imag)
    return Complex(where(magnitude(x) < 0.5, near, far.real), far.imag)


def _circular(value: Tensor, slope: Tensor, imag: Tensor) -> Complex:
    """The sine or cosine, from its value and its slope at the real part."""
    up, down = f.expm1(imag), f.expm1(-imag)
    return Complex(value * (1 + (up + down) * 0.5), slope * (up - down) * 0.5)


def sin(x: Complex) -> Complex:
    return _circular(f.sin(x.real), f.cos(x.real), x.imag)


def cos(x: Complex) -> Complex:
    return _circular(f.cos(x.real), -f.sin(x.real), x.imag)


def rsqrt(x: Complex) -> Complex:
    return each_part(conjugate(sqrt(x)), lambda part: part / magnitude(x))


#: By the name of the TTIR op that computes the same function of a real number.
FUNCTIONS = {each.__name__: each for each in (cos, exp, expm1, log, log1p, rsqrt, sin, sqrt, tanh)}
