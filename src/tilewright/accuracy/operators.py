"""The operators of formulas, under FPCore's names: what each costs, and what it gives in floats."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tilewright.accuracy.formula import Floats, Formula, Points
from tilewright.dtypes import F64, DType
from tilewright.egraph.syntax import parse
from tilewright.egraph.terms import NAME, NUMBER, Term, evaluate, subterms
from tilewright.errors import require


class Operator(NamedTuple):
    arity: int
    #: In additions.
    cost: float
    compute: Callable[..., Any]
    #: Of a smooth function of one argument: its derivative at ``x``, where its value is ``y``.
    slope: Term | None = None


def _halves(x: Floats) -> tuple[Floats, Floats]:
    scaled = x * (2**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _fma(a: Floats, b: Floats, c: Floats) -> Floats:
    """NumPy has none. This is Dekker's exact product and Knuth's exact sum, scaled so that neither overflows."""
    (x, ex), (y, ey) = np.frexp(a), np.frexp(b)
    (x1, x2), (y1, y2), product = _halves(x), _halves(y), x * y
    scale = np.where(c == 0, ex + ey, np.maximum(ex + ey, np.frexp(c)[1]))
    high, low = (np.ldexp(z, ex + ey - scale) for z in (product, x1 * y1 - product + x1 * y2 + x2 * y1 + x2 * y2))
    addend = np.ldexp(c, -scale)
    total = high + addend
    part = total - high
    exact = np.ldexp(total + (high - (total - part) + (addend - part) + low), scale)
    return np.where(np.isfinite(product) & (product != 0), np.where(np.isfinite(c), exact, c), a * b + c)


def _from_math(function: Callable[..., float], *args: Floats) -> Any:
    def at(*point: float) -> float:
        try:
            return function(*point)
        except (ValueError, OverflowError) as error:
            return math.nan if isinstance(error, ValueError) else math.inf

    return np.vectorize(at, otypes=[float])(*args)


def _smooth(cost: float, compute: Callable[..., Any], slope: str) -> Operator:
    return Operator(1, cost, compute, parse(slope))


def _test(arity: int, compute: Callable[..., Any]) -> Operator:
    return Operator(arity, 1, lambda *args: compute(*args) * 1.0)


COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
COMPARISONS |= {"eq": np.equal, "ne": np.not_equal}
CONSTANTS = {"PI": math.pi, "E": math.e, "INFINITY": math.inf, "NAN": math.nan, "TRUE": 1.0, "FALSE": 0.0}
#: Those whose results are true or false, which are held as 1 and 0.
PREDICATES = (*COMPARISONS, "and", "or", "not", "TRUE", "FALSE")

OPERATORS: dict[str, Operator] = {
    **{op: Operator(0, 0, partial(np.float64, value)) for op, value in CONSTANTS.items()},
    **{op: _test(2, compare) for op, compare in COMPARISONS.items()},
    "and": _test(2, np.logical_and),
    "or": _test(2, np.logical_or),
    "not": _test(1, np.logical_not),
    "if": Operator(3, 1, np.where),
    "add": Operator(2, 1, np.add),
    "sub": Operator(2, 1, np.subtract),
    "mul": Operator(2, 1, np.multiply),
    "div": Operator(2, 3, np.divide),
    "neg": Operator(1, 0.5, np.negative),
    "fabs": Operator(1, 0.5, np.abs),
    "copysign": Operator(2, 1, np.copysign),
    "fma": Operator(3, 2.5, _fma),  # a CPU may lack it, and it is harder to read
    "fmax": Operator(2, 1, np.fmax),
    "fmin": Operator(2, 1, np.fmin),
    "fmod": Operator(2, 10, np.fmod),
    "remainder": Operator(2, 10, partial(_from_math, math.remainder)),
    "floor": Operator(1, 1, np.floor),
    "ceil": Operator(1, 1, np.ceil),
    "trunc": Operator(1, 1, np.trunc),
    "nearbyint": Operator(1, 1, np.rint),
    "round": Operator(1, 2, lambda x: np.trunc(x) + np.sign(x) * (abs(x - np.trunc(x)) >= 0.5)),
    "hypot": Operator(2, 8, np.hypot),
    "pow": Operator(2, 25, np.power),
    "atan2": Operator(2, 16, np.arctan2),
    "sqrt": _smooth(4, np.sqrt, "0.5 / y"),
    "cbrt": _smooth(12, np.cbrt, "1 / (3 * y * y)"),
    "exp": _smooth(10, np.exp, "y"),
    "exp2": _smooth(10, np.exp2, "y * log(2)"),
    "expm1": _smooth(11, np.expm1, "exp(x)"),
    "log": _smooth(10, np.log, "1 / x"),
    "log2": _smooth(10, np.log2, "1 / (x * log(2))"),
    "log10": _smooth(10, np.log10, "1 / (x * log(10))"),
    "log1p": _smooth(11, np.log1p, "1 / (1 + x)"),
    "sin": _smooth(12, np.sin, "cos(x)"),
    "cos": _smooth(12, np.cos, "-sin(x)"),
    "tan": _smooth(16, np.tan, "1 + y * y"),
    "asin": _smooth(14, np.arcsin, "1 / sqrt((1 - x) * (1 + x))"),
    "acos": _smooth(14, np.arccos, "-1 / sqrt((1 - x) * (1 + x))"),
    "atan": _smooth(14, np.arctan, "1 / (1 + x * x)"),
    "sinh": _smooth(14, np.sinh, "cosh(x)"),
    "cosh": _smooth(14, np.cosh, "sinh(x)"),
    "tanh": _smooth(14, np.tanh, "1 - y * y"),
    "asinh": _smooth(16, np.arcsinh, "1 / hypot(1, x)"),
    "acosh": _smooth(16, np.arccosh, "1 / (sqrt(x - 1) * sqrt(x + 1))"),
    "atanh": _smooth(16, np.arctanh, "1 / ((1 - x) * (1 + x))"),
    "erf": _smooth(14, partial(_from_math, math.erf), "2 / sqrt(pi) * exp(-(x * x))"),
    "erfc": _smooth(16, partial(_from_math, math.erfc), "-2 / sqrt(pi) * exp(-(x * x))"),
    "tgamma": Operator(1, 40, partial(_from_math, math.gamma)),
    "lgamma": Operator(1, 30, partial(_from_math, math.lgamma)),
}
ARITIES = {op: each.arity for op, each in OPERATORS.items()}
MOST_OPS, _MOST_CASES = 300, 64


def check(formula: Formula) -> None:
    """A `ValueError` has a reason that follows a name for the formula."""

    def is_test(term: Term, args: Sequence[bool]) -> bool:
        if term.value is None:
            require(term.op in OPERATORS, f"uses {term.op}, which is not an operator that is supported")
            require(len(args) == ARITIES[term.op], f"gives {term.op} {len(args)} arguments, not {ARITIES[term.op]}")
        wanted = [True, args[1], args[1]] if term.op == "if" else [term.op in ("and", "or", "not")] * len(args)
        require(list(args) == wanted, f"mixes numbers and truth values in the arguments of {term.op}")
        return args[1] if term.op == "if" else term.op in PREDICATES

    require(evaluate(formula.precondition, is_test), "has a precondition that is a number, and not true or false")
    for each in formula.body, formula.specification or formula.body:
        require(not evaluate(each, is_test), "gives true or false, and not a number")
    ops = sum(bool(each.args) for each in subterms([formula.body, formula.precondition]))
    require(ops <= MOST_OPS, f"has {ops:,} ops, which is beyond the limit of {MOST_OPS}")


@cache
def limits_of(dtype: DType) -> tuple[float, float, float]:
    """The relative error of one rounding, the least normal number, and the greatest."""
    info = ml_dtypes.finfo(dtype.numpy)
    return float(info.eps) / 2, float(info.smallest_normal), float(info.max)


def rounded(x: Any, dtype: DType) -> Floats:
    with np.errstate(all="ignore"):
        return np.asarray(x, float) if dtype is F64 else np.asarray(x, float).astype(dtype.numpy).astype(float)


def float_of(value: Any) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def in_floats(root: Term, points: Points, dtype: DType, known: dict[Term, Floats] | None = None) -> Floats:
    """Each op is rounded to the type. ``known`` keeps the values of subterms, for the same points."""

    def meaning(term: Term, args: Sequence[Floats]) -> Floats:
        if term.op == NAME:
            return points[term.value]
        return rounded(float_of(term.value) if term.op == NUMBER else OPERATORS[term.op].compute(*args), dtype)

    with np.errstate(all="ignore"):
        return np.broadcast_to(evaluate(root, meaning, known), count_of(points))


def count_of(points: Points) -> int:
    """A formula of no variables has one point."""
    return len(next(iter(points.values()), [0]))


def ordinals(x: Floats, dtype: DType) -> Any:
    """Neighbouring floats have neighbouring integers, and both zeros have 0."""
    with np.errstate(all="ignore"):
        magnitudes = np.abs(x).astype(dtype.numpy).view(f"i{dtype.bytes}").astype(np.int64)
    return np.where(x < 0, -magnitudes, magnitudes)


def bits_of_error(found: Floats, true: Floats, dtype: DType) -> Floats:
    """The logarithm of how many floats there are from one to the other, both included."""
    a, b = ordinals(found, dtype), ordinals(true, dtype)
    bits = np.log2(1.0 + (np.maximum(a, b).view(np.uint64) - np.minimum(a, b).view(np.uint64)))
    return np.asarray(
        np.where(np.isnan(found) | np.isnan(true), dtype.bits * (np.isnan(found) != np.isnan(true)), bits)
    )


def size_of(root: Term) -> float:
    """The cost of all its ops. What is shared counts once."""
    return sum(OPERATORS[each.op].cost for each in subterms([root]) if each.args)


def is_branch(root: Term) -> bool:
    """Whether it is taken as a tree of cases. Branches that share branches may have too many, and are then values."""
    return 1 < evaluate(root, lambda term, args: sum(args[1:]) if term.op == "if" else 1) <= _MOST_CASES


def cost_of(root: Term) -> float:
    """The same, along its costliest branch."""

    def along(term: Term, tests: list[Term]) -> float:
        if is_branch(term):
            return 1 + max(along(each, [*tests, term.args[0]]) for each in term.args[1:])
        return sum(OPERATORS[each.op].cost for each in subterms([term, *tests]) if each.args)

    return along(root, [])
