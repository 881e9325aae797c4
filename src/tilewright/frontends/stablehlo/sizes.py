"""Arithmetic on sizes. Where shapes are dynamic it is folded as it is read, so that the shapes it gives are known."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.dtypes import BOOL
from tilewright.errors import UnsupportedError
from tilewright.frontends.mlir.table import Source, reads
from tilewright.frontends.mlir.unknowns import Learnt, are_open
from tilewright.graph.rewrite import made_by
from tilewright.ir import ttir
from tilewright.ir.parameters.assumptions import in_force
from tilewright.ir.parameters.expression import make
from tilewright.ir.parameters.operators import OPERATORS
from tilewright.ir.parameters.sizes import expression_of, is_symbolic, larger, size_of, smaller
from tilewright.ir.tensor import Tensor, full

_DIRECTIONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}


def known_size(x: Any) -> Any:
    """The value of a tensor that is filled with one integer, or None."""
    if (
        not isinstance(x, Tensor)
        or x.dtype.is_float
        or not (made := made_by(x, ttir.Full, ttir.Typecast, ttir.Reshape))
    ):
        return None
    if made.op is not ttir.Full:
        return value if is_symbolic(value := known_size(made.operands[0])) or made.op is ttir.Reshape else None
    return value if is_symbolic(value := made.settings["fill_value"]) else int(x.dtype.convert(value))


def _quotient(a: Any, b: Any) -> Any:
    return None if not b else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _compared(source: Source, a: Any, b: Any) -> Any:
    kind = _DIRECTIONS[str(source.settings["comparison_direction"]).split()[-1]]
    if not is_symbolic(a - b):
        return OPERATORS[kind].fold(a - b, 0)
    comparison = make(kind, expression_of(a), expression_of(b))
    return in_force().decide(comparison) if in_force().is_certain(comparison) else size_of(comparison)


_FOLDS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "divide": _quotient,
    "remainder": lambda a, b: None if not b else a - _quotient(a, b) * b,
    "minimum": smaller,
    "maximum": larger,
    "sign": lambda a: (a > 0) - (a < 0),
    "convert": lambda a: a,
    "select": lambda test, a, b: a if a == b or test else b,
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
    fold = (
        partial(_compared, source) if name == "compare" else (_ON_BOOLS if source.dtype is BOOL else _FOLDS).get(name)
    )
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
