"""The sizes that a file leaves open: its own parameters, and each ``?`` among its entry's arguments."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.ir.parameters.assumptions import in_force
from tilewright.ir.parameters.evaluator import Evaluator
from tilewright.ir.parameters.expression import LAMBDA, Expression
from tilewright.ir.parameters.sizes import expression_of, size_of

_evaluator: ContextVar[Evaluator | None] = ContextVar("evaluator", default=None)


class Learnt(Exception):
    """The file asserts something about its sizes, which the import must start again with."""

    def __init__(self, holds: Expression, because: str) -> None:
        self.holds, self.because = holds, because


@contextmanager
def with_sizes(sizes: Mapping[str, Any], symbols: Mapping[str, Expression]) -> Iterator[None]:
    token = _evaluator.set(Evaluator({name: expression_of(size) for name, size in sizes.items()}, symbols))
    try:
        yield
    finally:
        _evaluator.reset(token)


def are_open() -> bool:
    return _evaluator.get() is not None


def evaluated(expression: Expression) -> Any:
    """A size or a tuple of them, which may be symbolic."""
    if (evaluator := _evaluator.get()) is None:
        raise UnsupportedError(f"{expression.text!r} has no value here")
    folded = evaluator.fold(expression)
    if folded.data.kind == LAMBDA:
        raise ValueError(f"is ill-typed: {expression.text!r} is a function, and not a size")
    if unknown := [name for name in folded.names() if name not in in_force().ranges]:
        raise ValueError(f"uses {unknown[0]}, which no param.declare declares")
    return size_of(folded)
