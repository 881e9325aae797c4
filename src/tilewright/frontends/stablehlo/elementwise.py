"""Elementwise ops: a table of formulas, and the element types that each takes."""

import operator
from collections.abc import Callable, Sequence
from functools import partial

from tilewright.dtypes import BOOL, SIGNED_BY_BITS
from tilewright.errors import require
from tilewright.frontends.mlir import attributes
from tilewright.frontends.mlir.attributes import ANY_KIND, BITS, FLOATS, INTEGERS, NUMBERS, require_kind
from tilewright.frontends.mlir.table import Source, reads
from tilewright.frontends.stablehlo import bits
from tilewright.graph.simplify import splat
from tilewright.ir import formulas as f
from tilewright.ir import ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.tensor import Tensor, apply, where

Formula = Callable[..., Tensor]
#: By an op's name: the kinds of element that it takes, and what it computes.
Formulas = dict[str, tuple[Sequence[str], Formula]]
COMPARISONS = {"EQ": ttir.Eq, "NE": ttir.Ne, "LT": ttir.Lt, "LE": ttir.Le, "GT": ttir.Gt, "GE": ttir.Ge}


def _extremum(op: type[TableOp], a: Tensor, b: Tensor) -> Tensor:
    """Here -0.0 is less than 0.0, where TTIR may give either."""
    result, known = apply(op, a, b), [value for value in map(splat, (a, b)) if value is not None]
    for x, other in ((a, b), (b, a)):
        if x.shape == result.shape and splat(other) == (a.dtype.lowest if op is ttir.Maximum else a.dtype.highest):
            return x
    if not a.dtype.is_float or any(known):
        return result
    if op is ttir.Maximum and "0.0" in map(repr, known):
        return result + 0.0
    merge = operator.and_ if op is ttir.Maximum else operator.or_
    return where(a.eq(b), f.bitcast(merge(f.bits_of(a), f.bits_of(b)), a.dtype), result)


maximum, minimum = partial(_extremum, ttir.Maximum), partial(_extremum, ttir.Minimum)


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    """It takes the dividend's sign."""
    if a.dtype.is_float:
        return f.copysign(abs(a) % abs(b), a)
    return a - a / b * b if a.dtype.kind == "signed" else a % b


def _sign(x: Tensor) -> Tensor:
    return where(abs(x) > 0, apply(ttir.Sign, x), x) if x.dtype.is_float else apply(ttir.Sign, x)


def _round_away(x: Tensor) -> Tensor:
    whole = f.trunc(x)
    return where(abs(x - whole) >= 0.5, whole + apply(ttir.Sign, x), whole)


def _shift_right_arithmetic(x: Tensor, by: Tensor) -> Tensor:
    """The top bit spreads in an unsigned type too."""
    return f.bitcast(apply(ttir.RightShift, f.bits_of(x), f.bits_of(by)), x.dtype)


#: The functions of a float that are one TTIR op, each with that op's name.
FUNCTIONS = {name: name for name in ("cbrt", "ceil", "floor", "log", "rsqrt", "sqrt", "tan", "tanh")}
FUNCTIONS |= {"cosine": "cos", "sine": "sin", "logistic": "sigmoid", "is_finite": "isfinite"}
FUNCTIONS |= {"exponential": "exp", "exponential_minus_one": "expm1", "log_plus_one": "log1p"}
UNARY: Formulas = {
    **{name: (FLOATS, partial(apply, ttir.BY_NAME[op])) for name, op in FUNCTIONS.items()},
    "abs": (NUMBERS, operator.abs),
    "negate": (NUMBERS, operator.neg),
    "sign": (NUMBERS, _sign),
    "not": (BITS, operator.invert),
    "popcnt": (INTEGERS, bits.popcount),
    "count_leading_zeros": (INTEGERS, bits.leading_zeros),
    "round_nearest_afz": (FLOATS, _round_away),
    "round_nearest_even": (FLOATS, f.round_to_even),
}
BINARY: Formulas = {
    "add": (ANY_KIND, operator.add),
    "subtract": (NUMBERS, operator.sub),
    "multiply": (ANY_KIND, operator.mul),
    "divide": (NUMBERS, operator.truediv),
    "remainder": (NUMBERS, _remainder),
    "power": (NUMBERS, f.power),
    "atan2": (FLOATS, partial(apply, ttir.Atan2)),
    "maximum": (ANY_KIND, maximum),
    "minimum": (ANY_KIND, minimum),
    "and": (BITS, operator.and_),
    "or": (BITS, operator.or_),
    "xor": (BITS, operator.xor),
    "shift_left": (INTEGERS, partial(apply, ttir.LogicalLeftShift)),
    "shift_right_logical": (INTEGERS, partial(apply, ttir.LogicalRightShift)),
    "shift_right_arithmetic": (INTEGERS, _shift_right_arithmetic),
}


def require_one_shape(source: Source) -> None:
    shapes = list(dict.fromkeys(attributes.declared_shapes(source)))
    require(len(shapes) == 1, f"needs operands of one shape, not {' and '.join(str(list(each)) for each in shapes)}")


def by_formula(count: int, kinds: Sequence[str], formula: Formula, source: Source, *operands: Tensor) -> Tensor:
    require(len(operands) == count, f"takes {count} operand{'s' * (count > 1)}, not {len(operands)}")
    require_kind(kinds, *operands)
    require_one_shape(source)
    return formula(*operands)


def read_formulas(dialect: str, unary: Formulas, binary: Formulas) -> None:
    for count, table in (1, unary), (2, binary):
        for name, row in table.items():
            reads(f"{dialect}.{name}")(partial(by_formula, count, *row))


read_formulas("stablehlo", UNARY, BINARY)


def total_order(x: Tensor) -> Tensor:
    """Integers in the order -NaN < -inf < -0.0 < 0.0 < inf < NaN."""
    pattern = f.bits_of(x)
    return where(pattern < 0, pattern ^ SIGNED_BY_BITS[x.dtype.bits].highest, pattern)


def compare_values(source: Source, a: Tensor, b: Tensor) -> Tensor:
    require_kind(ANY_KIND, a, b)
    suitable = ("FLOAT", "TOTALORDER") if a.dtype.is_float else ("SIGNED", "UNSIGNED")
    if attributes.word(source, "compare_type", (*suitable, "NOTYPE"), "NOTYPE") == "TOTALORDER":
        a, b = total_order(a), total_order(b)
    return apply(COMPARISONS[attributes.word(source, "comparison_direction", list(COMPARISONS))], a, b)


@reads("stablehlo.compare")
def compare(source: Source, a: Tensor, b: Tensor) -> Tensor:
    require_one_shape(source)
    return compare_values(source, a, b)


@reads("stablehlo.select")
def select(source: Source, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    flags, *choices = attributes.declared_shapes(source)
    require_kind(ANY_KIND, chosen, otherwise)
    require(choices[0] == choices[1], "needs two choices of one shape")
    require(condition.dtype is BOOL and flags in ((), choices[0]), "needs one bool, or one for each element")
    return where(condition, chosen, otherwise)


@reads("stablehlo.clamp")
def clamp(source: Source, low: Tensor, x: Tensor, high: Tensor) -> Tensor:
    shapes = attributes.declared_shapes(source)
    require_kind(ANY_KIND, low, x, high)
    require(set(shapes) <= {(), shapes[1]}, "needs bounds that are scalars or have the operand's shape")
    return minimum(maximum(x, low), high)
