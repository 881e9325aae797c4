"""Reads torch's symbolic sizes, which are SymPy expressions, as ours."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any

import sympy
import torch

from tilewright.dtypes import F64
from tilewright.errors import UnsupportedError
from tilewright.ir import ttir
from tilewright.ir.formulas import power
from tilewright.ir.parameters.expression import Expression, make
from tilewright.ir.parameters.sizes import expression_of, is_symbolic, larger, smaller
from tilewright.ir.tensor import Tensor, apply, full

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
#: For each of torch's shape environments: what each symbol stands for, a parameter or its value.
Meanings = dict[Any, Mapping[Any, Any]]

_SUMS: dict[str, Callable[..., Any]] = {"Add": lambda *terms: sum(terms), "Mul": lambda *factors: math.prod(factors)}
_ON_SIZES = _SUMS | {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
    "Min": lambda *sizes: reduce(smaller, sizes),
    "Max": lambda *sizes: reduce(larger, sizes),
}
_ROUNDINGS: dict[str, Callable[[Any, Any], Any]] = {
    "FloorToInt": operator.floordiv,
    "CeilToInt": lambda a, b: (a + b - 1) // b if b > 0 else -(-a // b),
    "TruncToInt": lambda a, b: a // b if a * b >= 0 else -(-a // b),
}
_EXACT_FACTOR = 1 << 22  # times a size of 31 bits, it still fits a float's 53
_ON_FLOATS: dict[str, Callable[..., Any]] = _SUMS | {
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    "FloatPow": power,
    "ToFloat": lambda x: x,
    "OpaqueUnaryFn_sqrt": lambda x: apply(ttir.Sqrt, x),
}
_RELATIONS = {"Equality": "==", "Unequality": "!=", "LessThan": "<=", "StrictLessThan": "<", "GreaterThan": ">="}
_RELATIONS |= {"StrictGreaterThan": ">", "And": "and", "Or": "or", "Not": "not"}
_meanings: ContextVar[Meanings | None] = ContextVar("meanings", default=None)


@contextmanager
def using_meanings(meanings: Meanings) -> Iterator[None]:
    token = _meanings.set(meanings)
    try:
        yield
    finally:
        _meanings.reset(token)


def add_meanings(environment: Any, symbols: Mapping[Any, Any]) -> None:
    meanings = _meanings.get()
    assert meanings is not None
    meanings[environment] = symbols


def _symbols(value: Any) -> Mapping[Any, Any]:
    return (_meanings.get() or {}).get(value.node.shape_env, {})


def is_size(value: Any) -> bool:
    """Whether it is a symbolic number that depends only on shapes, and not on a tensor's values."""
    return isinstance(value, SYMBOLIC) and value.node.expr.free_symbols <= _symbols(value).keys()


def _ratio(formula: Any, symbols: Mapping[Any, Any]) -> tuple[Any, Any] | None:
    """A float as a quotient of sizes, where rounding it to a whole number gives what exact arithmetic would."""
    kind = type(formula).__name__
    if kind == "IntTrueDiv":
        return interpret(formula.args[0], symbols), interpret(formula.args[1], symbols)
    divides = kind == "FloatTrueDiv" and formula.args[1].is_Number
    factor, size = formula.args[::-1] if divides else formula.as_coeff_Mul()
    size = size.args[0] if type(size).__name__ == "ToFloat" else size
    top, bottom = float(factor).as_integer_ratio()[:: -1 if divides else 1]
    is_exact = size.is_integer and max(abs(top), abs(bottom)) < _EXACT_FACTOR
    return (interpret(size, symbols) * top, bottom) if is_exact else None


def interpret(formula: Any, symbols: Mapping[Any, Any]) -> Any:
    """A SymPy formula as a size. One that we cannot express is evaluated, which fixes its parameters' values."""
    if formula.is_Symbol:
        return symbols[formula]
    if formula.is_integer and (function := _ON_SIZES.get(type(formula).__name__)):
        return function(*(interpret(each, symbols) for each in formula.args))
    if (rounded := _ROUNDINGS.get(type(formula).__name__)) and (ratio := _ratio(formula.args[0], symbols)):
        return rounded(*ratio)
    return evaluate(formula, {symbol: int(symbols[symbol]) for symbol in formula.free_symbols})


def evaluate(formula: Any, sizes: Mapping[Any, int]) -> int | float | bool:
    """SymPy leaves the float of a truth value as it is."""
    value = formula.subs(sizes).replace(
        lambda part: type(part).__name__ == "ToFloat" and part.args[0].is_Boolean,
        lambda part: sympy.Float(int(bool(part.args[0]))),
    )
    if not (value.is_Number or value in (sympy.true, sympy.false)):
        raise UnsupportedError(f"{formula} of the sizes cannot be evaluated")
    return int(value) if value.is_Integer else float(value) if value.is_Number else bool(value)


def _cross_multiply(relation: Any, symbols: Mapping[Any, Any]) -> tuple[Any, Any] | None:
    """Two whole numbers that compare as the floats on the sides of a relation do."""

    def fraction(side: Any) -> tuple[Any, Any] | None:
        found = float(side).as_integer_ratio() if side.is_Number and side.is_finite else _ratio(side, symbols)
        is_exact = found and isinstance(found[1], int) and 0 < found[1] < _EXACT_FACTOR
        return found if is_exact else None

    left, right = map(fraction, relation.args)
    return left and right and (left[0] * right[1], right[0] * left[1])


def as_condition(formula: Any, symbols: Mapping[Any, Any]) -> Expression:
    if (kind := _RELATIONS.get(type(formula).__name__)) is None:
        return expression_of(int(bool(interpret(formula, symbols))))
    if formula.is_Relational and not all(each.is_integer for each in formula.args):
        if (sides := _cross_multiply(formula, symbols)) is None:
            return expression_of(int(interpret(formula, symbols)))
        return make(kind, *map(expression_of, sides))
    read = (lambda *given: expression_of(interpret(*given))) if formula.is_Relational else as_condition
    first, *others = (read(each, symbols) for each in formula.args)
    return reduce(lambda a, b: make(kind, a, b), others, first) if others else make(kind, first)


def read_size(value: Any) -> Any:
    if not isinstance(value, SYMBOLIC):
        return value
    if not is_size(value):
        raise UnsupportedError("its shape is not fixed: it depends on values")
    found = interpret(value.node.expr, _symbols(value))
    return float(found) if isinstance(value, torch.SymFloat) else found


def example_of(size: Any) -> int:
    is_varying = isinstance(size, torch.SymInt)
    return int(size.node.shape_env.guarding_hint_or_throw(size.node.expr) if is_varying else size)


def read_sizes(values: Any) -> tuple[Any, ...]:
    return tuple(map(read_size, values))


def as_scalar(value: torch.SymFloat) -> Tensor | None:
    """A float that depends on parameters, as ops that compute it."""
    symbols = _symbols(value)

    def built(formula: Any) -> Any:
        if formula.is_integer or not formula.free_symbols:
            return full((), interpret(formula, symbols), F64)
        return _ON_FLOATS[type(formula).__name__](*map(built, formula.args))

    try:
        return built(value.node.expr) if is_symbolic(list(symbols.values())) else None
    except KeyError:
        return None
