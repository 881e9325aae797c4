"""Interval analysis: bounds on each value, from bounds on the tensors that it reads."""

import math
from collections.abc import Callable, Mapping
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from tilewright.loops.expr import CONSTANT, GUARD, LOAD, Expr, Storage
from tilewright.targets.verilog.real import kernels as real
from tilewright.targets.verilog.real.kernels import Kernel


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def around(cls, *values: float) -> "Interval":
        return cls() if any(map(math.isnan, values)) else cls(min(values), max(values))

    @property
    def size(self) -> float:
        return max(-self.low, self.high)


def _plus(a: Interval, b: Interval) -> Interval:
    return Interval.around(a.low + b.low, a.high + b.high)


def _times(a: Interval, b: Interval) -> Interval:
    return Interval.around(*(x * y if x and y else 0 for x in a for y in b))


def _negated(a: Interval) -> Interval:
    return Interval(-a.high, -a.low)


def _absolute(a: Interval) -> Interval:
    return Interval(max(a.low, -a.high, 0), a.size)


def _quotient(a: Interval, b: Interval) -> Interval:
    return Interval() if b.low <= 0 <= b.high else _times(a, Interval(1 / b.high, 1 / b.low))


def _rising(function: Callable[[float], Any], least: float = -math.inf) -> Callable[[Interval], Interval]:
    return np.errstate(all="ignore")(lambda a: Interval.around(*(float(function(max(x, least))) for x in a)))


_RULES: dict[str, Callable[..., Interval]] = {
    **dict.fromkeys((real.ADD, "arith.addf"), _plus),
    **dict.fromkeys((real.DIV, "arith.divf"), _quotient),
    **dict.fromkeys((real.NEG, "arith.negf"), _negated),
    **dict.fromkeys((real.ABS, "math.absf"), _absolute),
    **dict.fromkeys((real.SQRT, "math.sqrt"), _rising(np.sqrt, 0)),
    **dict.fromkeys((real.MAX, "arith.maximumf"), lambda a, b: Interval(*map(max, a, b))),
    **dict.fromkeys((real.MIN, "arith.minimumf"), lambda a, b: Interval(*map(min, a, b))),
    **dict.fromkeys((real.SELECT, GUARD), lambda *x: Interval.around(*x[-2], *x[-1])),
    **dict.fromkeys(("math.sin", "math.cos"), lambda _: Interval(-1, 1)),
    **{f"math.{name}": _rising(getattr(np, name)) for name in ("exp", "expm1", "tanh", "cbrt")},
    "math.erf": _rising(math.erf),
    "math.atan": _rising(np.arctan),
    "math.log": _rising(np.log, 0),
    "math.log1p": _rising(np.log1p, -1),
    "arith.subf": lambda a, b: _plus(a, _negated(b)),
}


class Intervals:
    """Of one kernel's values."""

    def __init__(self, kernel: Kernel, tensors: Mapping[Storage, Interval], argument: Interval | None = None) -> None:
        self._kernel, self._tensors, self._argument = kernel, tensors, argument
        self.of: Callable[[Expr], Interval] = cache(self._of)

    def _product(self, factors: Any) -> Interval:
        bounds = [self.of(each) for each in factors]
        return reduce(_times, map(_absolute, bounds) if len(factors) == 2 and factors[0] is factors[1] else bounds)

    def _total(self) -> Interval:
        fold = self._kernel.fold
        assert fold
        term, count = self._product(fold.factors), math.prod(fold.extents)
        if fold.combiner == real.SUM:
            return _plus(_times(term, Interval(count, count)), self.of(fold.start) if fold.start else Interval(0, 0))
        return term if fold.combiner in (real.MAX, real.MIN) else Interval(-1, 1) if term.size <= 1 else Interval()

    def _of(self, x: Expr) -> Interval:
        if x.op == real.CONVERT:
            bits = x.args[0].dtype.bits
            return (
                Interval(0, 2.0**bits - 1)
                if x.data == "unsigned"
                else Interval(-(2.0 ** (bits - 1)), 2.0 ** (bits - 1))
            )
        if not x.dtype.is_float:
            return Interval()
        if x.op in (CONSTANT, LOAD):
            return Interval.around(x.data) if x.op == CONSTANT else self._tensors[x.data.array.storage]
        if x.op in (real.TOTAL, real.ARGUMENT):
            return self._total() if x.op == real.TOTAL else self._argument or Interval()
        if x.op == real.FUNCTION:
            return Intervals(self._kernel, self._tensors, self.of(x.args[0])).of(x.data.body)
        if x.op in (real.MUL, "arith.mulf", real.FMA, real.SUM):
            return reduce(_plus, map(self._product, real.terms_of(x)))
        return _RULES[x.op](*map(self.of, x.args)) if x.op in _RULES else Interval()
