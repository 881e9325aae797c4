"""``reduce``. Its body must be associative, but need not commute."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.ir import Operation, Region

from tilewright.dtypes import BOOL
from tilewright.frontends.mlir.table import Source, op_name, reads, storage_type
from tilewright.frontends.stablehlo import bodies
from tilewright.frontends.stablehlo.bodies import Combine, Group
from tilewright.graph.simplify import splat
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor, concat

_REDUCTIONS = {"sum": ttir.Sum, "prod": ttir.Prod, "max": ttir.Max, "min": ttir.Min}
_IOTAS = ("stablehlo.iota", "stablehlo.dynamic_iota")
_BOOL_REDUCTIONS = {"max": ttir.ReduceOr, "min": ttir.ReduceAnd}


def inputs_and_starts(body: Region, operands: Sequence[Tensor]) -> tuple[Group, Group]:
    """The inputs and their initial values, in the types that the body takes."""
    count, arguments = len(operands) // 2, body.block.args
    if not count or not 2 * count == len(operands) == len(arguments) or any(x.shape for x in operands[count:]):
        raise ValueError("needs one scalar initial value for each input, and a body that takes two of each")
    bodies.require_alike(operands[:count], "inputs")
    promoted = [x.to(storage_type(argument.type)) for x, argument in zip(operands, arguments, strict=True)]
    return promoted[:count], promoted[count:]


def is_neutral(start: Tensor, kind: str | None) -> bool:
    return kind is not None and kind in _REDUCTIONS and splat(start) == bodies.neutral(kind, start.dtype)


def slices(group: Group, dim: int, start: int, stop: int | None, step: int = 1) -> Group:
    return [x.slice(dim, start, stop, step) for x in group]


def tree_reduce(group: Group, dims: Sequence[int], combine: Combine) -> Group:
    """Folds the dimensions by joining neighbours, which keeps their order."""
    shape = group[0].shape
    kept, count = [dim for dim in range(len(shape)) if dim not in dims], math.prod(shape[dim] for dim in dims)
    group = [x.permute(*dims, *kept).reshape(int(count), *(shape[dim] for dim in kept)) for x in group]
    while (size := group[0].shape[0]) > 1:
        pairs = combine(slices(group, 0, 0, size - 1, 2), slices(group, 0, 1, size, 2))
        group = [concat([x, rest], 0) for x, rest in zip(pairs, slices(group, 0, size - size % 2, size), strict=True)]
    return [x.reshape(*x.shape[1:]) for x in group]


def _arg_extreme(source: Source, inputs: Group, starts: Group, dims: Sequence[int]) -> Group | None:
    """JAX's argmax and argmin: the first extreme or NaN, with its index."""
    places: Any = source.op.operands[1].owner
    if len(inputs) != 2 or len(dims) != 1 or not isinstance(places, Operation) or op_name(places) not in _IOTAS:
        return None
    x, counted = inputs[0], Source(places, source.walker).settings["iota_dimension"]
    if counted != dims[0] or not 0 < x.shape[dims[0]] <= inputs[1].dtype.highest:
        return None
    for direction, kind in (("GT", "max"), ("LT", "min")):
        wins = ("or", (direction, 0, 2), ("NE", 0, 0))
        body = [("select", wins, 0, 2), ("select", ("or", wins, ("and", ("EQ", 0, 2), ("LT", 1, 3))), 1, 3)]
        is_that_body = bodies.formulas(source, source.op.regions[0]) == body
        if is_that_body and is_neutral(starts[0], kind) and splat(starts[1]) == 0:
            ordered = x if kind == "max" else -x if x.dtype.is_float else ~x
            return [x.reduce(_REDUCTIONS[kind], dims), ordered.reduce(ttir.Argmax, dims).to(inputs[1].dtype)]
    return None


@reads("stablehlo.reduce")
def reduce(source: Source, *operands: Tensor) -> Group:
    inputs, starts = inputs_and_starts(region := source.op.regions[0], operands)
    dims = sorted(source.integers("dimensions"))
    x, combine = inputs[0], bodies.combiner(source, region)
    if len(set(dims) & set(range(x.rank))) != len(dims):
        raise ValueError(f"cannot reduce the dimensions {dims} at rank {x.rank}")
    if any(x.shape[dim] == 0 for dim in dims):
        return [start.expand(*(size for dim, size in enumerate(x.shape) if dim not in dims)) for start in starts]
    if (kind := bodies.simple_kind(source, region, x.dtype)) in _REDUCTIONS:
        folded = [x.reduce((_BOOL_REDUCTIONS if x.dtype is BOOL else _REDUCTIONS)[kind], dims) if dims else x]
        return folded if is_neutral(starts[0], kind) else combine(starts, folded)
    if found := _arg_extreme(source, inputs, starts, dims):
        return found
    return combine(starts, tree_reduce(inputs, dims, combine))
