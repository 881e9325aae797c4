"""Loop nests, which the passes in this package work on. None is ever changed, so passes and threads can share them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr

from tilewright.dtypes import DType, Number, Shape
from tilewright.ir.parameters.assumptions import if_any
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.loops.affine import merge_divided, reindex, variables
from tilewright.loops.expr import (
    CONSTANT,
    GUARD,
    LOAD,
    PARAMETER,
    Access,
    Array,
    Expr,
    Storage,
    Window,
    affines,
    loading,
    loads,
    rewrite,
    substitute,
    walk,
)
from tilewright.loops.sizes import is_several, typical
from tilewright.runtime.arrays import Array as Values

WIDENINGS = ("arith.extf", "arith.sitofp")
_COMBINERS = "addf addi mulf muli maximumf maxsi maxui minimumf minsi minui andi ori"
COMBINERS = tuple(f"arith.{name}" for name in _COMBINERS.split())


def new_array(shape: Shape, dtype: DType) -> Array:
    return Array(Storage(math.prod(shape), dtype), shape)


def identity(combiner: str, dtype: DType) -> Number:
    """What a reduction starts from."""
    top = 1 << (dtype.bits - 1)
    identities = {"mulf": 1, "muli": 1, "andi": -1, "minui": -1, "maxsi": -top, "minsi": top - 1}
    return (identities | {"maximumf": -math.inf, "minimumf": math.inf}).get(combiner.removeprefix("arith."), 0)


def _with_merged_dimensions(expr: Expr) -> Expr:
    if expr.op != LOAD:
        return expr
    array, indices, start = expr.data
    indices, shape = merge_divided(indices, array.shape)
    return expr if shape == array.shape else loading(expr, Access(array.reshape(*shape), indices, start))


@dataclass(frozen=True, eq=False)
class Nest:
    """Loops that make one result, and print as one ``linalg.generic``.

    Its variables number the result's dimensions, then those of the reduction.
    """

    result: Array
    body: Expr
    reduction: Shape = ()
    #: The MLIR op that folds the body's values over the reduction.
    combiner: str | None = None
    location: LocationAttr = UNKNOWN_LOC
    #: The point of this nest is the layout of its result, so it must not be fused away.
    pinned: bool = False
    #: For a contraction whose right operand is packed, and for the copy of that: the columns in each panel.
    panel: int = 0
    #: Whether its sum of products may round their f32 operands to TensorFloat-32.
    tf32: bool = False
    #: For the copy of a packed operand, until it is laid out: how many of its last dimensions make up one matrix.
    packed_dims: int = 0

    @property
    def shape(self) -> Shape:
        return self.result.shape

    @property
    def extents(self) -> Shape:
        return (*self.shape, *self.reduction)

    @property
    def points(self) -> int:
        """How often its body runs. A copy that is yet to be laid out will fill whole panels."""
        padding = -typical(self.shape[-1]) % self.panel if self.packed_dims else 0
        return math.prod(self.extents) + padding * math.prod(self.shape[:-1])

    @cached_property
    def is_sized(self) -> bool:
        """Whether it depends on a size that comes at run time."""
        if not if_any():
            return False
        uses_one = any(expr.op == PARAMETER for expr in walk(self.body))
        return uses_one or is_symbolic(self.extents) or not all(index.is_plain for index in affines(self.body))

    @cached_property
    def reads(self) -> list[Storage]:
        return list(dict.fromkeys(load.data.array.storage for load in loads(self.body)))

    @property
    def writes(self) -> list[Storage]:
        return [self.result.storage]

    def reshaped(self, shape: Shape, reduction: Shape | None = None) -> "Nest":
        """The same computation, with its loops split or merged."""
        reduction = self.reduction if reduction is None else reduction
        if (shape, reduction) == (self.shape, self.reduction):
            return self
        parallel = reindex(variables(shape), shape, self.shape)
        reduced = reindex(variables(reduction, len(shape)), reduction, self.reduction)
        body = rewrite(substitute(self.body, dict(enumerate((*parallel, *reduced)))), _with_merged_dimensions)
        combiner = self.combiner if reduction else None
        return replace(self, result=self.result.reshape(*shape), body=body, reduction=reduction, combiner=combiner)

    def squeezed(self) -> "Nest":
        return self.reshaped(tuple(filter(is_several, self.shape)), tuple(filter(is_several, self.reduction)))


@dataclass(frozen=True, eq=False)
class Call:
    """A call of a kernel, whose arguments and results are flat."""

    callee: str
    operands: tuple[Window, ...]
    results: tuple[Storage, ...]
    location: LocationAttr = UNKNOWN_LOC

    @property
    def is_sized(self) -> bool:
        return is_symbolic([*(each.size for each in self.operands), *(each.size for each in self.results)])

    @property
    def reads(self) -> list[Storage]:
        return [operand.storage for operand in self.operands]

    @property
    def writes(self) -> list[Storage]:
        return list(self.results)


Step: TypeAlias = Nest | Call


@dataclass(frozen=True, eq=False)
class Flow:
    """A function's body. A storage that nothing defines is empty."""

    arguments: Sequence[Array]
    steps: Sequence[Step]
    results: Sequence[Array]
    constants: Mapping[Storage, Values] = field(default_factory=dict)
    #: Whether its arguments are a caller's, which a call that fails must leave as they were.
    is_entry: bool = False

    @property
    def nests(self) -> Iterator[Nest]:
        return (step for step in self.steps if isinstance(step, Nest))

    def with_steps(self, steps: list[Step]) -> "Flow":
        """The flow with these steps, less those that no result needs. A call with no results is there to check."""
        needed, kept = {result.storage for result in self.results}, []
        for step in reversed(steps):
            if not step.writes or not needed.isdisjoint(step.writes):
                needed.update(step.reads)
                kept.append(step)
        return replace(self, steps=kept[::-1])


def with_producers(body: Expr, producers: Mapping[Storage, Nest]) -> Expr:
    """With each load of what those maps make replaced by their formula."""

    def expand(expr: Expr) -> Expr:
        producer = producers.get(expr.data.array.storage) if expr.op == LOAD and not expr.args else None
        if producer is None:
            return expr
        indices = reindex(expr.data.indices, expr.data.array.shape, producer.shape)
        return substitute(producer.body, dict(enumerate(indices)))

    return rewrite(body, expand)


class Contraction(NamedTuple):
    """A sum of products in which only ``right`` varies along the result's last dimension."""

    left: Expr
    right: Expr
    #: The dimensions just before the last, along which ``right`` stays the same.
    rows: range
    #: The type of the products and their sums. Each operand is read in its own type, and converted to this.
    sum_type: DType


def within_border(expr: Expr) -> Expr:
    """What is left of it without any constants that pad it."""
    while expr.op == GUARD and expr.args[1].op == CONSTANT:
        expr = expr.args[0]
    return expr


def contraction(nest: Nest) -> Contraction | None:
    if nest.combiner not in ("arith.addf", "arith.addi") or nest.body.op not in ("arith.mulf", "arith.muli"):
        return None
    factors = [arg.args[0] if arg.op in WIDENINGS else arg for arg in nest.body.args]
    factors[0] = within_border(factors[0])
    if not nest.shape or any(factor.op != LOAD or factor.args for factor in factors):
        return None
    last = len(nest.shape) - 1
    left, right = sorted(factors, key=lambda factor: last in factor.data.offset.variables)
    varying = right.data.offset.variables
    if last in left.data.offset.variables or last not in varying:
        return None
    return Contraction(
        left, right, range(max((dim + 1 for dim in varying if dim < last), default=0), last), nest.result.dtype
    )


def weight_only(flow: Flow, weights: set[Storage]) -> set[Storage]:
    """The storages that depend on nothing but the weights, which const-eval will compute once."""
    found = weights | set(flow.constants)
    for step in flow.steps:
        if found.issuperset(step.reads) and not step.is_sized:
            found.update(step.writes)
    return found
