"""Arithmetic on sizes. Where shapes are dynamic it is folded as it is read, so that the shapes it gives are known."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.dtypes import BOOL, I32, I64
from tilewright.errors import UnsupportedError
from tilewright.frontends.mlir.attributes import word
from tilewright.frontends.mlir.table import Source, reads
from tilewright.frontends.mlir.unknowns import Learnt, are_open
from tilewright.graph.rewrite import made_by
from tilewright.ir import ttir
from tilewright.ir.parameters.assumptions import in_force
from tilewright.ir.parameters.expression import IF, literal, make
from tilewright.ir.parameters.operators import OPERATORS
from tilewright.ir.parameters.sizes import expression_of, is_symbolic, larger, size_of, smaller
from tilewright.ir.tensor import Tensor, full

_DIRECTIONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}


def known_size(x: Any) -> Any:
    """The value of a tensor that is filled with one integer, or None."""
    is_integer = isinstance(x, Tensor) and not x.dtype.is_float
    if not is_integer or not (made := made_by(x, ttir.Full, ttir.Typecast, ttir.Reshape)):
        return None
    if made.op is ttir.Full:
        return value if is_symbolic(value := made.settings["fill_value"]) else int(x.dtype.convert(value))
    value = known_size(made.operands[0])
    if made.op is ttir.Reshape or not is_symbolic(value):
        return value if made.op is ttir.Reshape else None
    low, high = in_force().bounds(expression_of(value))
    if x.dtype in (I32, I64) or x.dtype.lowest <= low <= high <= x.dtype.highest:
        return value
    return truth("!=", value, 0) if x.dtype is BOOL else None


def truth(kind: str, a: Any, b: Any) -> Any:
    """1 or 0, which stays a formula unless the ranges settle it."""
    if not is_symbolic(a - b):
        return int(OPERATORS[kind].fold(a - b, 0))
    comparison = make(kind, expression_of(a), expression_of(b))
    return int(in_force().decide(comparison)) if in_force().is_certain(comparison) else size_of(comparison)


def _sign(a: Any) -> Any:
    return truth(">", a, 0) - truth("<", a, 0)


def _quotient(a: Any, b: Any) -> Any:
    """Rounds towards zero, as StableHLO's ``divide`` does. None for a divisor of 0."""
    if not b or b < 0:
        return -_quotient(a, -b) if b else None
    return a // b + truth("<", a, 0) * truth("!=", _remainder(a, b), 0)


def _remainder(a: Any, b: Any) -> Any:
    """With the sign of ``a``. Its formula keeps the operands as they are, for `_select` to find."""
    if not b:
        return None
    if not is_symbolic((a, b)):
        return abs(a) % abs(b) * _sign(a)
    if not is_symbolic(a % b) and not a % b:
        return 0
    top, negated, by = map(expression_of, (a, -a, abs(b)))
    return size_of(make(IF, make(">=", top, literal(0)), make("%", top, by), make("neg", make("%", negated, by))))


def _select(test: Any, chosen: Any, otherwise: Any) -> Any:
    """JAX spells ``//`` and ``%`` as corrections to the ops that round towards zero."""
    for node in expression_of(test).walk():
        if node.data.kind == IF and (floored := node.data.operands[1]).data.kind == "%":
            a, b = map(size_of, floored.data.operands)
            quotient, rest = _quotient(a, b), _remainder(a, b)
            idioms = {
                (truth("!=", _sign(a), _sign(b)), quotient - 1, quotient): a // b,
                (truth("!=", truth("<", rest, 0), truth("<", b, 0)), rest + b, rest): a % b,
            }
            for (differs, *choices), value in idioms.items():
                spelled = [differs * truth("!=", rest, 0), *choices]
                if expression_of([test, chosen, otherwise]) is expression_of(spelled):
                    return value
    return otherwise + test * (chosen - otherwise)


def _compare(source: Source, a: Any, b: Any) -> Any:
    return truth(_DIRECTIONS[word(source, "comparison_direction", list(_DIRECTIONS))], a, b)


_FOLDS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "divide": _quotient,
    "remainder": _remainder,
    "minimum": smaller,
    "maximum": larger,
    "sign": _sign,
    "convert": lambda a: a,
    "select": _select,
}
_ON_BOOLS: dict[str, Callable[..., Any]] = {
    "and": operator.mul,
    "or": lambda a, b: a + b - a * b,
    "not": lambda a: 1 - a,
}


def folded(source: Source, operands: Sequence[Any]) -> Tensor | None:
    if not are_open() or not operands or len(source.op.results) != 1:
        return None
    dialect, _, name = source.name.partition(".")
    if dialect != "stablehlo" or name not in (*_FOLDS, *_ON_BOOLS, "compare"):
        return None
    values = list(map(known_size, operands))
    if any(value is None for value in values) or any(x.rank for x in operands) or source.dtype.is_float:
        return None
    folds = _ON_BOOLS if source.dtype is BOOL else _FOLDS
    fold = partial(_compare, source) if name == "compare" else folds.get(name)
    value = fold and fold(*values)
    return None if value is None else full((), value, source.dtype)


@reads("@shape_assertion")
def shape_assertion(source: Source, holds: Tensor, *_: Tensor) -> None:
    """With fixed sizes it has been checked already, as a range or a requirement."""
    message = str(source.settings.get("error_message", ""))
    if (value := known_size(holds)) is None:
        raise UnsupportedError("what it asserts does not follow from the arguments' shapes")
    if not is_symbolic(value) and not value:
        raise ValueError(f"does not hold: {message}")
    if is_symbolic(value) and expression_of(value) not in in_force().requirements:
        raise Learnt(expression_of(value), message)
