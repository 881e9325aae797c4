"""True values, from interval arithmetic that raises its precision until the rounded result is certain.

Agreement between two precisions would prove nothing: both may give 0 for ``sqrt(1e300 + 1) - sqrt(1e300)``.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from threading import Lock
from typing import Any, NamedTuple

import flint
import numpy as np
from flint import arb

from tilewright.accuracy.formula import Floats, Points
from tilewright.accuracy.operators import COMPARISONS, OPERATORS, count_of, rounded
from tilewright.dtypes import DType
from tilewright.egraph.terms import NAME, NUMBER, Term, subterms

PRECISIONS = 128, 640, 2560, 10240
#: What is left by then is most often a test for an exact 0, which no precision settles.
_MOST_AT_HIGHEST = 16
_ENOUGH_BITS = 66
_UNSURE, _ZERO, _ONE = arb("nan"), arb(0), arb(1)
_TINY, _HUGE = arb(2) ** -1080, arb(2) ** 1024
_precision_lock = Lock()  # flint has one precision for the whole process


class Status(IntEnum):
    KNOWN = 0
    #: The highest precision did not settle it.
    UNKNOWN = 1
    #: As at a division by zero.
    POLE = 2
    #: As at the root of a negative number.
    OUTSIDE = 3


class Truth(NamedTuple):
    #: NaN unless it is `Status.KNOWN`.
    values: Floats
    statuses: Any


def _decided(is_so: bool, is_not: bool) -> arb:
    """A comparison of intervals holds only if it does for all their points."""
    return _ONE if is_so else _ZERO if is_not else _UNSURE


def _signed(function: Callable[[arb], arb], x: arb) -> arb:
    """An odd function that rises, from its values for positive numbers."""
    if x.is_zero() or x > 0 or x < 0:
        return x if x.is_zero() else function(x) if x > 0 else -function(-x)
    return arb(0, function(x.abs_upper()).upper())


def _within(low: float, high: float, function: Callable[[arb], arb], x: arb, *, is_open: bool = False) -> Any:
    if x < low or x > high:
        return Status.OUTSIDE
    return Status.POLE if is_open and x in (low, high) else function(x)


def _power(x: arb, y: arb) -> Any:
    if x.is_zero():
        return Status.POLE if y < 0 else _decided(y.is_zero(), y > 0)
    if x < 0 and y.is_integer() and abs(y) > 1 << 60:  # an exponent so long would not be taken as an integer
        return (-x) ** y * (1 if (y / 2).is_integer() else -1)
    return Status.OUTSIDE if x < 0 and not y.contains_integer() else x**y


def _modulo(whole: Callable[[arb], arb], x: arb, y: arb) -> Any:
    return Status.OUTSIDE if y.is_zero() else x - y * whole(x / y)


def _nearest_even(x: arb) -> arb:
    return 2 * (x / 2 + 0.5).floor() if (x + 0.5).is_integer() else (x + 0.5).floor()


def _gamma(x: arb) -> Any:
    return Status.POLE if x <= 0 and x.is_integer() else x.gamma()


_truncated = partial(_signed, arb.floor)
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_ENTIRE = "exp expm1 sin cos tan atan sinh cosh tanh asinh erf erfc floor ceil"
_IN_BALLS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg")},
    **{op: getattr(arb, op) for op in _ENTIRE.split()},
    **{
        op: lambda a, b, op=op: _decided(getattr(operator, op)(a, b), getattr(operator, _OPPOSITES[op])(a, b))
        for op in COMPARISONS
    },
    "PI": arb.pi,
    "E": arb.const_e,
    "INFINITY": arb.pos_inf,
    "NAN": lambda: Status.OUTSIDE,
    "TRUE": lambda: _ONE,
    "FALSE": lambda: _ZERO,
    "not": lambda x: 1 - x,
    "div": lambda a, b: Status.POLE if b.is_zero() else a / b,
    "fabs": abs,
    "copysign": lambda a, b: abs(a) * (2 * _decided(b >= 0, b < 0) - 1),
    "fma": lambda a, b, c: a * b + c,
    "fmax": lambda a, b: a if a >= b else b if b >= a else a.max(b),
    "fmin": lambda a, b: a if a <= b else b if b <= a else a.min(b),
    "fmod": partial(_modulo, _truncated),
    "remainder": partial(_modulo, _nearest_even),
    "trunc": _truncated,
    "nearbyint": _nearest_even,
    "round": partial(_signed, lambda x: (x + 0.5).floor()),
    "hypot": lambda a, b: (a * a + b * b).nonnegative_part().sqrt(),
    "pow": _power,
    "atan2": lambda y, x: Status.POLE if y.is_zero() and x.is_zero() else arb.atan2(y, x),
    "sqrt": partial(_within, 0, math.inf, arb.sqrt),
    "cbrt": partial(_signed, lambda x: x.root(3)),
    "exp2": lambda x: 2**x,
    "log": partial(_within, 0, math.inf, arb.log, is_open=True),
    "log2": partial(_within, 0, math.inf, lambda x: x.log_base(2), is_open=True),
    "log10": partial(_within, 0, math.inf, lambda x: x.log_base(10), is_open=True),
    "log1p": partial(_within, -1, math.inf, arb.log1p, is_open=True),
    "asin": partial(_within, -1, 1, arb.asin),
    "acos": partial(_within, -1, 1, arb.acos),
    "acosh": partial(_within, 1, math.inf, arb.acosh),
    "atanh": partial(_within, -1, 1, arb.atanh, is_open=True),
    "tgamma": _gamma,
    "lgamma": lambda x: x.lgamma() if x > 0 else y if isinstance(y := _gamma(x), Status) else abs(y).log(),
}


def _choose(test: Any, chosen: Any, otherwise: Any) -> Any:
    return test if isinstance(test, Status) else chosen if test == 1 else otherwise if test == 0 else _UNSURE


#: These need not look at all their arguments, so some may be undefined.
_LAZY: dict[str, Callable[..., Any]] = {
    "if": _choose,
    "and": lambda a, b: _ZERO if isinstance(b, arb) and b == 0 else _choose(a, b, _ZERO),
    "or": lambda a, b: _ONE if isinstance(b, arb) and b == 1 else _choose(a, _ONE, b),
}
assert OPERATORS.keys() == _IN_BALLS.keys() | _LAZY.keys()


@contextmanager
def _precision(bits: int) -> Iterator[None]:
    with _precision_lock, flint.ctx.workprec(bits):
        yield


def _balls(terms: Sequence[Term], points: Points) -> dict[Term, list[Any]]:
    """For each term and point, an interval or a `Status`."""
    found, count, is_partial = dict[Term, list[Any]](), count_of(points), set[Term]()
    for term in terms:
        args, compute = [found[each] for each in term.args], _LAZY.get(term.op) or _IN_BALLS.get(term.op)
        if compute is None:
            column: list[Any] = list(map(arb, points[term.value].tolist())) if term.op == NAME else []
            column = [arb(flint.fmpq(*term.value.as_integer_ratio()))] * count if term.op == NUMBER else column
        elif term.op in _LAZY or is_partial.isdisjoint(term.args):
            column = list(map(compute, *args)) if args else [compute()] * count
        else:
            column = [
                max(faults) if (faults := [x for x in row if type(x) is Status]) else compute(*row)
                for row in zip(*args, strict=True)
            ]
        found[term] = column
        is_partial.update([term] * (Status in set(map(type, column))))
    return found


def _settled(x: Any) -> tuple[float, Status]:
    if type(x) is Status:
        return math.nan, x
    if x.abs_upper() < _TINY:
        return 0.0, Status.KNOWN
    if x > _HUGE or x < -_HUGE:
        return math.inf if x > 0 else -math.inf, Status.KNOWN
    is_known = x.is_finite() and x.rel_accuracy_bits() >= _ENOUGH_BITS
    return (float(x), Status.KNOWN) if is_known else (math.nan, Status.UNKNOWN)


def true_values(roots: Sequence[Term], points: Points, dtype: DType) -> list[Truth]:
    """For each term. Nothing is known of a point that has an infinity or a NaN."""
    terms, count = subterms(roots), count_of(points)
    values, statuses = np.full((len(roots), count), np.nan), np.full((len(roots), count), Status.UNKNOWN)
    pending = np.flatnonzero(np.isfinite(np.reshape([*points.values()], (len(points), count))).all(0))
    for bits in PRECISIONS:
        if pending.size:
            pending = pending[:_MOST_AT_HIGHEST] if bits == PRECISIONS[-1] else pending
            with _precision(bits):
                balls = _balls(terms, {name: each[pending] for name, each in points.items()})
                settled = np.array([list(map(_settled, balls[root])) for root in roots])
            values[:, pending], statuses[:, pending] = settled[..., 0], settled[..., 1]
            pending = pending[(statuses[:, pending] == Status.UNKNOWN).any(0)]
    return list(map(Truth, rounded(values, dtype), statuses))
