"""The math functions as formulas, since a GPU's own are rough, and its threads have no library."""

from collections.abc import Container
from functools import partial

from tilewright.dtypes import F32
from tilewright.loops.expr import CONSTANT, Expr, rewrite
from tilewright.loops.functions import error_functions, floats, powers
from tilewright.loops.functions.table import PLAIN, WITH_FMA

_EXACT = WITH_FMA | {
    name: partial(WITH_FMA[name], has_library=False) for name in ("math.sin", "math.cos", "math.tan", "arith.remf")
}


def _cheap_power(x: Expr, y: Expr) -> Expr | None:
    """The CPU's other short cuts need f64."""
    if y.op == CONSTANT and y.data in (3, -2):
        return x * x * x if y.data == 3 else 1 / (x * x)
    return powers.constant_power(x, y) if y.op != CONSTANT or y.data in (0, 0.5, -1, 1, 2) else None


def expand(body: Expr, *, fuses: bool, own: Container[str] = ()) -> Expr:
    """``fuses`` is whether a multiply-add is sure to round once, and ``own`` has what the target spells for f32."""

    def unfused(expr: Expr) -> Expr:
        return floats.fma_by_halves(*expr.args) if expr.op == "math.fma" else expr

    def exact(expr: Expr) -> Expr:
        if expr.op == "math.powf" and (cheaper := _cheap_power(*expr.args)):
            return cheaper
        if expr.op not in _EXACT:
            return expr
        return _EXACT[expr.op](*expr.args) if fuses else rewrite(_EXACT[expr.op](*expr.args), unfused)

    def plain(expr: Expr) -> Expr:
        is_own = expr.op in own and expr.dtype is F32
        return PLAIN[expr.op](*expr.args) if expr.op in PLAIN and not is_own else expr

    def signs(expr: Expr) -> Expr:
        return floats.copysign_by_bits(*expr.args) if expr.op == "math.copysign" else expr

    for step in (exact, lambda x: error_functions.as_one_plus_erf(x) or x, plain, signs):
        body = rewrite(body, step)
    return body
