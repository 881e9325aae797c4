"""Which math functions a CPU spells out as arithmetic, and how."""

from collections.abc import Callable
from functools import partial

from tilewright.dtypes import F32, F64
from tilewright.loops.expr import Expr, rewrite
from tilewright.loops.functions import error_functions, exponentials, logarithms, powers, trigonometry
from tilewright.targets.cpu.machine import Machine

_ON_ANY_CPU: dict[str, Callable[..., Expr]] = {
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
#: These rest on exact products, so a CPU with no fused multiply-add calls the C library for them.
_WITH_FMA: dict[str, Callable[..., Expr]] = {
    "math.sin": trigonometry.sin,
    "math.cos": trigonometry.cos,
    "math.tan": trigonometry.tan,
    "math.erfc": error_functions.erfc,
    "math.powf": powers.power,
    "arith.remf": powers.remainder,
}


def expand(body: Expr, flushes: bool, has_fma: bool = False) -> Expr:
    """The body with its functions spelled out. ``flushes`` is whether the kernel takes denormals as zero."""
    table = _ON_ANY_CPU | _WITH_FMA if has_fma else _ON_ANY_CPU

    def sums(expr: Expr) -> Expr:
        """Those of both forms of GELU."""
        if expr.op == "arith.addf" and expr.dtype is F32 and (one := expr.like(1)) in expr.args:
            other = expr.args[expr.args[0] is one]
            if other.op == "math.tanh" and flushes:
                return 2 / (1 + exponentials.normal_exp(other.args[0] * -2))
        return error_functions.as_one_plus_erf(expr) or expr

    def functions(expr: Expr) -> Expr:
        if expr.dtype not in (F32, F64):
            return expr
        if expr.op == "math.exp" and expr.dtype is F32 and flushes:
            return exponentials.normal_exp(*expr.args)
        if expr.op == "math.powf" and (cheaper := powers.constant_power(*expr.args)):
            return cheaper
        return table[expr.op](*expr.args) if expr.op in table else expr

    return rewrite(rewrite(body, sums), functions)


def expand_for(machine: Machine) -> Callable[[Expr, bool], Expr]:
    return partial(expand, has_fma=machine.architecture == "aarch64" or "fma" in machine.enabled)
