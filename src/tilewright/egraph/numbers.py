"""Exact arithmetic on a term's numbers."""

import operator
from collections.abc import Callable
from fractions import Fraction
from functools import partial

_MOST_BITS = 2400  # room for any float


def _bits(x: Fraction) -> int:
    return x.numerator.bit_length() + x.denominator.bit_length()


def _power(base: Fraction, exponent: Fraction) -> Fraction | None:
    degree = exponent.denominator
    if base in (0, 1) and exponent > 0:
        return base
    if _bits(base) * abs(exponent.numerator) > _MOST_BITS or (degree > 1 and (base < 0 or _bits(base) > 100)):
        return None
    root = Fraction(*(round(each ** (1 / degree)) for each in base.as_integer_ratio())) if degree > 1 else base
    return root**exponent.numerator if degree < 100 and root**degree == base else None


def _known_at(point: int, value: int, x: Fraction) -> Fraction | None:
    return Fraction(value) if x == point else None


_THROUGH_THE_ORIGIN = "sin tan asin atan sinh tanh asinh atanh expm1 log1p erf"
_EXACT: dict[str, Callable[..., Fraction | None]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg")},
    **dict.fromkeys(_THROUGH_THE_ORIGIN.split(), partial(_known_at, 0, 0)),
    **dict.fromkeys(["exp", "cos", "cosh", "erfc"], partial(_known_at, 0, 1)),
    **dict.fromkeys(["log", "acos", "acosh"], partial(_known_at, 1, 0)),
    "div": operator.truediv,
    "fabs": abs,
    "fma": lambda a, b, c: a * b + c,
    "pow": _power,
    "sqrt": lambda x: _power(x, Fraction(1, 2)),
    "cbrt": lambda x: _power(x, Fraction(1, 3)),
}


def fold(op: str, *args: Fraction | None) -> Fraction | None:
    """The result, if it is known to be a fraction of moderate length."""
    try:
        value = _EXACT[op](*args) if op in _EXACT and None not in args else None
    except ZeroDivisionError:
        return None
    return value if value is not None and _bits(value) <= _MOST_BITS else None
