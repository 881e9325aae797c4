"""Sizes and offsets, which an op may take as values: those that are known when compiling, and what they must meet."""

from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.dtypes import I64, Shape, Size
from tilewright.errors import UnsupportedError, require
from tilewright.frontends.linalg.forms import DYNAMIC
from tilewright.frontends.mlir.limits import shape_of
from tilewright.frontends.mlir.table import Source
from tilewright.frontends.mlir.unknowns import Learnt
from tilewright.frontends.stablehlo.sizes import known_size
from tilewright.ir.parameters.assumptions import in_force
from tilewright.ir.parameters.expression import make
from tilewright.ir.parameters.sizes import expression_of, is_symbolic
from tilewright.ir.tensor import Tensor, full


def _demand(kind: str, a: Size, b: Size, reason: str) -> None:
    """Of sizes that the caller chooses, it becomes a condition on the call."""
    if not is_symbolic(a - b):
        require(a - b == 0 if kind == "==" else a - b >= 0, reason)
        return
    holds = make(kind, expression_of(a), expression_of(b))
    if holds not in in_force().requirements and not (in_force().is_certain(holds) and in_force().decide(holds)):
        raise Learnt(holds, f"an op {reason}")


def require_at_least(a: Size, b: Size, reason: str) -> None:
    _demand(">=", a, b, reason)


def require_shape(found: Sequence[Size], wanted: Sequence[Size | None], reason: str) -> None:
    require(len(found) == len(wanted), reason)
    for a, b in zip(found, wanted, strict=True):
        if b is not None:
            _demand("==", a, b, reason)


def known_or_value(x: Tensor) -> Any:
    """A `Size` if it is known, and else the tensor."""
    return x if x.rank or (size := known_size(x)) is None else size


def as_tensor(index: Any) -> Tensor:
    return index if isinstance(index, Tensor) else full((), index, I64)


def mixed(source: Source, key: str, values: Iterator[Tensor]) -> list[Any]:
    """A list of numbers whose gaps the next operands fill."""
    listed = []
    for number in source.integers(key):
        if number == DYNAMIC:
            value = next(values, None)
            if value is None or value.dtype is not I64:
                raise ValueError(f"needs an index for each dynamic entry of {key}")
            number = known_or_value(value)
        listed.append(number)
    return listed


def known(sizes: Sequence[Any]) -> Shape:
    if any(isinstance(size, Tensor) for size in sizes):
        raise UnsupportedError("its result has a dynamic size that does not follow from the arguments' shapes")
    return tuple(sizes)


def result_shape(source: Source, dynamic: Sequence[Tensor]) -> Shape:
    """That of the result's type, with an operand for each ``?``."""
    require(source.op.results, "needs a result")
    written = shape_of(source.op.results[0].type, partly=True)
    if not dynamic:
        return source.shape
    require(written.count(None) == len(dynamic), "needs one size for each ? of its result")
    given = iter(known([known_or_value(each) for each in dynamic]))
    shape = tuple(next(given) if size is None else size for size in written)
    for size in shape:
        require_at_least(size, 0, f"has the negative size {size}")
    return shape
