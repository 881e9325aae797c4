"""The functions that Tile IR lacks, as formulas of those that it has."""

from collections.abc import Callable

from tilewright.loops.expr import Expr, call, rewrite, select
from tilewright.loops.functions import error_functions, exponentials, floats, logarithms, powers, trigonometry

_FORMULAS: dict[str, Callable[..., Expr]] = {
    "math.erf": error_functions.erf,
    "math.erfc": error_functions.erfc,
    "math.expm1": exponentials.expm1,
    "math.log1p": logarithms.log1p,
    "math.asinh": logarithms.asinh,
    "math.asin": trigonometry.asin,
    "math.acos": trigonometry.acos,
    "math.atan": trigonometry.atan,
    "math.cbrt": powers.cbrt,
    "math.copysign": floats.copysign_by_bits,
    "math.trunc": lambda x: select(x < 0, call("math.ceil", x), call("math.floor", x)),
}


def _gelu_gate(expr: Expr) -> Expr:
    return error_functions.as_one_plus_erf(expr) or expr


def _function(expr: Expr) -> Expr:
    return rewrite(_FORMULAS[expr.op](*expr.args), _function) if expr.op in _FORMULAS else expr


def expand(body: Expr) -> Expr:
    return rewrite(rewrite(body, _gelu_gate), _function)
