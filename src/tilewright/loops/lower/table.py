"""The table from TTIR ops to the functions that build their loop nests.

A lowering takes a `NestBuilder`, the op's operands as arrays and its settings by keyword, and returns an array for each
result. It is never called for an empty result.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from operator import mul
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Operation

from tilewright.dtypes import BY_NUMPY_NAME, DType, Shape
from tilewright.graph.rewrite import OpTable
from tilewright.ir.locations import at
from tilewright.ir.schedule import Chosen
from tilewright.ir.types import spec_of
from tilewright.loops.affine import Affine, variables
from tilewright.loops.expr import Array, Expr, Storage, arithmetic_op, constant, walk
from tilewright.loops.nest import Call, Nest, Step, identity, new_array, with_producers
from tilewright.loops.policy import LoopPolicy
from tilewright.runtime.arrays import Array as Values

Indices = tuple[Affine, ...]

_LONGEST_FORMULA = 32
LOWERINGS = OpTable[Any]()
lowers = LOWERINGS.on


@dataclass(frozen=True)
class NestBuilder:
    """Adds the steps of one op to a flow."""

    op: Operation
    steps: list[Step]
    constants: dict[Storage, Values]
    #: The module's hand-written loops, by name.
    procedures: dict[str, func.FuncOp]
    policy: LoopPolicy
    #: Whether the program can be run again with direct sums, should a convolution's result not be accurate.
    winograd: bool = False
    #: What earlier ops of the flow have made that this one may use too, such as a sorted copy.
    shared: dict[Hashable, Any] = field(default_factory=dict)
    chosen: Chosen = field(default_factory=dict)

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
        nest = Nest(new_array(shape, body.dtype), body, location=self.op.location, pinned=pinned)
        if nest.result.size:
            self.steps.append(nest)
        return nest.result

    def formula(self, array: Array) -> Expr:
        """Its element, in the variables of its shape. The maps that make it are spelled out, while that stays short."""
        maps = {step.result.storage: step for step in self.steps if isinstance(step, Nest) and not step.combiner}
        found = array.at(*variables(array.shape))
        while (longer := with_producers(found, maps)) is not found and sum(1 for _ in walk(longer)) <= _LONGEST_FORMULA:
            found = longer
        return found

    def cast(self, array: Array, dtype: DType) -> Array:
        return array if array.dtype is dtype else self.map(array.shape, lambda i: array.at(*i).to(dtype))

    def reduce(self, shape: Shape, extents: Shape, how: str, term: Callable[[Indices, Indices], Expr]) -> Array:
        """Folds ``term(indices, reduced indices)`` with an operation such as ``"add"``."""
        body = term(variables(shape), variables(extents, len(shape)))
        combiner = arithmetic_op(how, body.dtype)
        if 0 in extents:
            return self.map(shape, lambda _: constant(identity(combiner, body.dtype), body.dtype))
        nest = Nest(new_array(shape, body.dtype), body, extents, combiner if extents else None, self.op.location)
        self.steps.append(nest)
        return nest.result

    def left_operand(self, array: Array) -> Array:
        """For a contraction of this op's. The right one, which is most often the weights, is widened as it is read."""
        return self.cast(array, self.dtype.widened) if self.policy.widens_left_operand else array

    def contract(self, shape: Shape, extents: Shape, factors: Callable[[Indices, Indices], tuple[Expr, Expr]]) -> Array:
        """A sum of products, in the widened type of the op's result. Each factor is read in its own type."""
        return self.reduce(shape, extents, "add", lambda i, r: mul(*(x.to(self.dtype.widened) for x in factors(i, r))))

    def constant(self, values: Values) -> Array:
        array = new_array(values.shape, BY_NUMPY_NAME[values.dtype.name])
        self.constants[array.storage] = values
        return array

    def call(self, name: str, make: Callable[[], func.FuncOp], operands: Sequence[Array], *results: Array) -> None:
        """Fills the results by the procedure of that name, which is made on its first use."""
        if name not in self.procedures:
            self.procedures[name] = make()
        windows = tuple(operand.storage.whole for operand in operands)
        self.steps.append(Call(name, windows, tuple(each.storage for each in results), self.op.location))
