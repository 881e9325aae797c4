"""The table from TTIR ops to the functions that build their loop nests.

A lowering takes a `Builder`, the op's operands as arrays and its settings by keyword, and returns an array for each
result. It is never called for an empty result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from xdsl.dialects import func
from xdsl.ir import Operation

from tilewright.dtypes import DType, Shape
from tilewright.ir.locations import at
from tilewright.ir.types import spec_of
from tilewright.loops.affine import Affine, variables
from tilewright.loops.expr import GUARD, LOAD, Array, Expr, arithmetic_op, constant
from tilewright.loops.nest import Call, Flow, Nest, Window, identity, new_array

_F = TypeVar("_F", bound=Callable[..., Any])
Indices = tuple[Affine, ...]

LOWERINGS: dict[type[Operation], Callable[..., Any]] = {}


def lowers(*ops: type[Operation]) -> Callable[[_F], _F]:
    def enter(lowering: _F) -> _F:
        LOWERINGS.update(dict.fromkeys(ops, lowering))
        return lowering

    return enter


def _require_within_bounds(body: Expr) -> None:
    """So that a gap in an op's verifier cannot become a read outside an array. A guard is its own proof."""
    pending, seen = [body], set()
    while pending:
        if (expr := pending.pop()).op == LOAD:
            array, indices = expr.data
            fits = all(
                index.bounds[0] >= 0 and index.bounds[1] < size
                for index, size in zip(indices, array.shape, strict=True)
            )
            if not fits or math.prod(array.shape) != array.size:
                raise ValueError(f"would read outside an operand of shape {list(array.shape)}")
        if expr.op != GUARD and expr not in seen:
            seen.add(expr)
            pending += expr.args


@dataclass(frozen=True)
class Builder:
    """Adds the steps of one op to a flow."""

    op: Operation
    flow: Flow
    #: The module's hand-written loops, by name.
    procedures: dict[str, func.FuncOp]
    #: Whether the program can be run again with direct sums, should a convolution's result not be accurate.
    winograd: bool = False

    @property
    def shape(self) -> Shape:
        return spec_of(self.op.results[0]).shape

    @property
    def dtype(self) -> DType:
        return spec_of(self.op.results[0]).dtype

    @property
    def place(self) -> str:
        return f"{self.op.name}{at(self.op.location)}"

    def map(self, shape: Shape, element: Callable[[Indices], Expr], *, pinned: bool = False) -> Array:
        body = element(variables(shape))
        if 0 not in shape:
            _require_within_bounds(body)
        nest = Nest(new_array(shape, body.dtype), body, location=self.op.location, pinned=pinned)
        if nest.result.size:
            self.flow.steps.append(nest)
        return nest.result

    def cast(self, array: Array, dtype: DType) -> Array:
        return array if array.dtype is dtype else self.map(array.shape, lambda i: array.at(*i).to(dtype))

    def reduce(self, shape: Shape, extents: Shape, how: str, term: Callable[[Indices, Indices], Expr]) -> Array:
        """Folds ``term(indices, reduced indices)`` with an operation such as ``"add"``."""
        body = term(variables(shape), variables(extents, len(shape)))
        combiner = arithmetic_op(how, body.dtype)
        if 0 in extents:
            return self.map(shape, lambda _: constant(identity(combiner, body.dtype), body.dtype))
        _require_within_bounds(body)
        nest = Nest(new_array(shape, body.dtype), body, extents, combiner if extents else None, self.op.location)
        self.flow.steps.append(nest)
        return nest.result

    def call(self, name: str, make: Callable[[], func.FuncOp], operands: Sequence[Array], *results: Array) -> None:
        """Fills the results by the procedure of that name, which is made on its first use."""
        if name not in self.procedures:
            self.procedures[name] = make()
        windows = tuple(Window(operand.storage, 0, operand.size) for operand in operands)
        self.flow.steps.append(Call(name, windows, tuple(each.storage for each in results), self.op.location))
