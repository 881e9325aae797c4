"""Which math functions a CPU spells out as arithmetic, and how."""

from collections.abc import Callable
from functools import partial

from tilewright.dtypes import F32, F64
from tilewright.loops.expr import Expr, rewrite
from tilewright.loops.functions import error_functions, exponentials, powers
from tilewright.loops.functions.table import PLAIN, WITH_FMA
from tilewright.targets.cpu.machine import Machine


def expand(body: Expr, flushes: bool, has_fma: bool = False) -> Expr:
    """The body with its functions spelled out. ``flushes`` is whether the kernel takes denormals as zero."""
    table = PLAIN | WITH_FMA if has_fma else PLAIN  # the C library has the others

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
