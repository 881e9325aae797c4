"""The formula for each function."""

from collections.abc import Callable

from tilewright.loops.expr import Expr
from tilewright.loops.functions import error_functions, exponentials, logarithms, powers, trigonometry

PLAIN: dict[str, Callable[..., Expr]] = {
    "math.exp": exponentials.exp,
    "math.expm1": exponentials.expm1,
    "math.tanh": exponentials.tanh,
    "math.log": logarithms.log,
    "math.log1p": logarithms.log1p,
    "math.asinh": logarithms.asinh,
    "math.asin": trigonometry.asin,
    "math.acos": trigonometry.acos,
    "math.atan": trigonometry.atan,
    "math.atan2": trigonometry.atan2,
    "math.erf": error_functions.erf,
    "math.cbrt": powers.cbrt,
}
#: These rest on exact products, which need a fused multiply-add.
WITH_FMA: dict[str, Callable[..., Expr]] = {
    "math.sin": trigonometry.sin,
    "math.cos": trigonometry.cos,
    "math.tan": trigonometry.tan,
    "math.erfc": error_functions.erfc,
    "math.powf": powers.power,
    "arith.remf": powers.remainder,
}
