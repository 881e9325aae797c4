"""The functions that Tile IR lacks, as formulas of those that it has."""

import math
from collections.abc import Callable

from tilewright.loops.expr import Expr, call, select


def _function(name: str) -> Callable[..., Expr]:
    return lambda *args: call(f"math.{name}", *args)


_exp, _log, _sqrt, _tanh, _atan2, _power = map(_function, ("exp", "log", "sqrt", "tanh", "atan2", "powf"))


def _odd(x: Expr, of_magnitude: Expr) -> Expr:
    return select(x.eq(0), x, select(x < 0, -of_magnitude, of_magnitude))


def _log1p(x: Expr) -> Expr:
    """The quotient makes up for what the sum has rounded off."""
    rounded = 1 + x
    return select(rounded.eq(1) | x.eq(math.inf), x, _log(rounded) * (x / (rounded - 1)))


def _expm1(x: Expr) -> Expr:
    half = _tanh(x * 0.5)
    return select(abs(x) < 1e-17, x, select(abs(x) < 1, 2 * half / (1 - half), _exp(x) - 1))


def _asinh(x: Expr) -> Expr:
    size = abs(x)
    return _odd(x, select(size > 1e9, _log(size) + math.log(2), _log1p(size + x * x / (1 + _sqrt(1 + x * x)))))


def _cbrt(x: Expr) -> Expr:
    """A step of Newton's method makes up for the rounding of a third."""
    root = _power(abs(x), 1 / 3)
    return _odd(x, select(root.eq(math.inf), root, root - (root - abs(x) / (root * root)) / 3))


_FORMULAS: dict[str, Callable[..., Expr]] = {
    "math.log1p": _log1p,
    "math.expm1": _expm1,
    "math.asinh": _asinh,
    "math.cbrt": _cbrt,
    "math.atan": lambda x: _atan2(x, 1),
    "math.asin": lambda x: _atan2(x, _sqrt((1 - x) * (1 + x))),
    "math.acos": lambda x: _atan2(_sqrt((1 - x) * (1 + x)), x),
    "math.trunc": lambda x: select(x < 0, call("math.ceil", x), call("math.floor", x)),
}


def expand(expr: Expr) -> Expr:
    return _FORMULAS[expr.op](*expr.args) if expr.op in _FORMULAS else expr
