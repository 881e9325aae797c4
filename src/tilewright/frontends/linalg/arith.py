"""The ``arith`` ops. An integer has no sign of its own: it is held as a signed one, and each op says how it is read."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import BOOL, BY_NAME, I8, I64, SIGNED_BY_BITS, DType
from tilewright.errors import require
from tilewright.frontends.linalg.folding import folded
from tilewright.frontends.linalg.sizes import require_shape
from tilewright.frontends.linalg.sparse import sparse_constant
from tilewright.frontends.mlir import structure
from tilewright.frontends.mlir.attributes import FLOATS, declared_shapes, require_kind
from tilewright.frontends.mlir.literals import Literal
from tilewright.frontends.mlir.table import Source, reads
from tilewright.frontends.stablehlo import elementwise as stablehlo
from tilewright.ir import formulas as f
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor, apply, elementwise, full, maximum, minimum, where

SIGNLESS = ("signed", "bool")
Function = Callable[..., Any]


class Formula(NamedTuple):
    operands: int
    kinds: Sequence[str]
    function: Function


def as_signed(x: Tensor) -> Tensor:
    """True is -1."""
    return -x.to(I8) if x.dtype is BOOL else x


def as_unsigned(x: Tensor) -> Tensor:
    return x.to(BY_NAME["ui8"]) if x.dtype is BOOL else f.bitcast(x, BY_NAME[f"ui{x.dtype.bits}"])


def truncated(x: Tensor, dtype: DType) -> Tensor:
    """An integer's low bits. A cast to bool would test them all."""
    return (x & 1).ne(0) if dtype is BOOL and x.dtype is not BOOL else x.to(dtype)


def on_integers(view: Callable[[Tensor], Tensor], function: Function) -> Function:
    return lambda *operands: truncated(function(*map(view, operands)), operands[0].dtype)


_signed, _unsigned = partial(on_integers, as_signed), partial(on_integers, as_unsigned)


def _rounded_quotient(step: int, a: Tensor, b: Tensor) -> Tensor:
    """Towards the infinity that has the sign of ``step``."""
    quotient = a / b
    is_positive = (a < 0).eq(b < 0)
    return where((quotient * b).ne(a) & (is_positive if step > 0 else ~is_positive), quotient + step, quotient)


def _of_numbers(extreme: Function, a: Tensor, b: Tensor) -> Tensor:
    return where(f.isnan(a), b, where(f.isnan(b), a, extreme(a, b)))


def _add_with_carry(a: Tensor, b: Tensor) -> list[Tensor]:
    return [a ^ b, a & b] if a.dtype is BOOL else [total := a + b, as_unsigned(total) < as_unsigned(a)]


def _whole_product(view: Callable[[Tensor], Tensor], a: Tensor, b: Tensor) -> list[Tensor]:
    """Its low half, then its high half."""
    right = partial(elementwise, ttir.LogicalRightShift)
    if a.dtype is not I64:
        product = view(a).to(I64) * view(b).to(I64)
        return [truncated(half, a.dtype) for half in (product, right(product, a.dtype.bits))]
    mask = (1 << 32) - 1
    first = right(a, 32) * (b & mask) + right((a & mask) * (b & mask), 32)
    second = (a & mask) * right(b, 32) + (first & mask)
    high = right(a, 32) * right(b, 32) + right(first, 32) + right(second, 32)
    return [a * b, high - where(a < 0, b, 0) - where(b < 0, a, 0) if view is as_signed else high]


_remainder = stablehlo.BINARY["remainder"][1]
_ON_INTEGERS: dict[str, Function] = {
    "addi": _signed(operator.add),
    "subi": _signed(operator.sub),
    "muli": _signed(operator.mul),
    "divsi": _signed(operator.truediv),
    "divui": _unsigned(operator.truediv),
    "ceildivsi": _signed(partial(_rounded_quotient, 1)),
    "floordivsi": _signed(partial(_rounded_quotient, -1)),
    "ceildivui": _unsigned(lambda a, b: where(a.eq(0), a, (a - 1) / b + 1)),
    "remsi": _signed(_remainder),
    "remui": _unsigned(operator.mod),
    "maxsi": _signed(maximum),
    "maxui": _unsigned(maximum),
    "minsi": _signed(minimum),
    "minui": _unsigned(minimum),
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": _signed(partial(apply, ttir.LogicalLeftShift)),
    "shrsi": _signed(partial(apply, ttir.RightShift)),
    "shrui": _unsigned(partial(apply, ttir.LogicalRightShift)),
    "addui_extended": _add_with_carry,
    "mulsi_extended": partial(_whole_product, as_signed),
    "mului_extended": partial(_whole_product, as_unsigned),
}
_ON_FLOATS: dict[str, Function] = {
    "addf": operator.add,
    "subf": operator.sub,
    "mulf": operator.mul,
    "divf": operator.truediv,
    "remf": _remainder,
    "maximumf": stablehlo.maximum,
    "minimumf": stablehlo.minimum,
    "maxf": stablehlo.maximum,  # as these two were called before 2024
    "minf": stablehlo.minimum,
    "maxnumf": partial(_of_numbers, stablehlo.maximum),
    "minnumf": partial(_of_numbers, stablehlo.minimum),
}
FORMULAS = {
    **{f"arith.{name}": Formula(2, SIGNLESS, function) for name, function in _ON_INTEGERS.items()},
    **{f"arith.{name}": Formula(2, FLOATS, function) for name, function in _ON_FLOATS.items()},
    "arith.negf": Formula(1, FLOATS, operator.neg),
}


def require_one_shape(source: Source, operands: Sequence[Tensor], skipped: int = 0) -> None:
    """Scalars may be lanes of any shape, but tensors do not broadcast."""
    shapes = list(dict.fromkeys(declared_shapes(source)[skipped:]))
    require(len(shapes) == 1, f"needs operands of one shape, not {' and '.join(str(list(each)) for each in shapes)}")
    for x in operands[skipped + 1 :] if None in shapes[0] else ():
        require_shape(x.shape, first := operands[skipped].shape, f"has operands of {list(first)} and {list(x.shape)}")


def by_formula(formula: Formula, source: Source, *operands: Tensor) -> Any:
    count = formula.operands
    require(len(operands) == count, f"takes {count} operand{'s' * (count > 1)}, not {len(operands)}")
    require_kind(formula.kinds, *operands)
    require_one_shape(source, operands)
    return folded(source.name, operands) or formula.function(*operands)


for _name, _formula in FORMULAS.items():
    reads(_name)(partial(by_formula, _formula))


def choice(source: Source, key: str, words: Sequence[str]) -> str:
    """An enum, which the generic form gives by its number."""
    value = source.settings[key]
    word = words[value] if isinstance(value, int) and value in range(len(words)) else value
    require(word in words, f"needs its {key} to be one of {', '.join(words)}, not {value}")
    return str(word)


_ORDERS = {"eq": ttir.Eq, "ne": ttir.Ne, "lt": ttir.Lt, "le": ttir.Le, "gt": ttir.Gt, "ge": ttir.Ge}
# In upstream's order. An unordered predicate is the negation of an ordered one, and holds for NaN.
_FLOAT_PREDICATES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "false": lambda a, b: a.eq(b) & False,
    "oeq": Tensor.eq,
    "ogt": operator.gt,
    "oge": operator.ge,
    "olt": operator.lt,
    "ole": operator.le,
    "one": lambda a, b: (a < b) | (a > b),
    "ord": lambda a, b: a.eq(a) & b.eq(b),
    "ueq": lambda a, b: ~((a < b) | (a > b)),
    "ugt": lambda a, b: ~(a <= b),
    "uge": lambda a, b: ~(a < b),
    "ult": lambda a, b: ~(a >= b),
    "ule": lambda a, b: ~(a > b),
    "une": Tensor.ne,
    "uno": lambda a, b: f.isnan(a) | f.isnan(b),
    "true": lambda a, b: a.eq(b) | True,
}


@reads("arith.cmpf")
def compare_floats(source: Source, a: Tensor, b: Tensor) -> Tensor:
    require_kind(FLOATS, a, b)
    require_one_shape(source, (a, b))
    return _FLOAT_PREDICATES[choice(source, "predicate", list(_FLOAT_PREDICATES))](a, b)


@reads("arith.cmpi")
def compare_integers(source: Source, a: Tensor, b: Tensor) -> Tensor:
    require_kind(SIGNLESS, a, b)
    require_one_shape(source, (a, b))
    predicate = choice(source, "predicate", ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"))
    view = as_unsigned if predicate.startswith("u") else as_signed
    return folded(predicate, (a, b)) or apply(_ORDERS[predicate[-2:]], view(a), view(b))


@reads("arith.select")
def select(source: Source, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    require(condition.dtype is BOOL and chosen.dtype is otherwise.dtype, "needs an i1, and two choices of one type")
    operands = condition, chosen, otherwise
    require_one_shape(source, operands, skipped=not declared_shapes(source)[0])
    return folded(source.name, operands) or where(*operands)


@reads("arith.constant")
def constant(source: Source) -> Any:
    value, dtype = source.settings["value"], source.dtype
    if isinstance(value, Literal) and not value.shape and dtype.is_float and np.isnan(nan := value.parts(dtype)[0]):
        bits = SIGNED_BY_BITS[dtype.bits]
        return f.bitcast(full((), nan.view(bits.numpy).item(), bits), dtype)  # a fill would lose its sign
    if isinstance(value, Literal):
        return sparse_constant(source) or structure.constant(source)
    require(isinstance(value, float if dtype.is_float else int), f"needs a value of {dtype}")
    return full((), value, dtype)
