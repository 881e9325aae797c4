"""Readers of the collectives within a manual computation, which is what ``jax.shard_map`` lowers to."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from tilewright.dtypes import BOOL, Shape
from tilewright.errors import UnsupportedError
from tilewright.frontends.mlir.attributes import dimension, integer
from tilewright.frontends.mlir.groups import (
    exchange_parts,
    from_each_member,
    own_part,
    permute_among_chips,
    replica_groups,
    require_even_parts,
)
from tilewright.frontends.mlir.literals import Literal
from tilewright.frontends.mlir.table import Source, reads, storage_type
from tilewright.frontends.stablehlo.bodies import combiner, simple_kind
from tilewright.graph.decompose.collectives import REDUCTIONS
from tilewright.ir import mesh
from tilewright.ir.tensor import Tensor, concat
from tilewright.options import Mesh

_MAY_SPAN_REPLICAS = ("stablehlo.all_reduce", "stablehlo.all_gather", "stablehlo.reduce_scatter")


def _require_manual(source: Source) -> None:
    if not source.walker.is_manual:
        raise UnsupportedError("it spans several chips, and is compiled only within an sdy.manual_computation")


def _require_partitions(source: Source) -> None:
    """The numbers in its groups may otherwise be those of replicas."""
    _require_manual(source)
    settings = source.settings
    is_global = source.name not in _MAY_SPAN_REPLICAS or "use_global_device_ids" in settings
    if not is_global or not settings.get("channel_handle", {}).get("handle"):
        raise UnsupportedError("it spans replicas, and only collectives among partitions are compiled")
    if "replica_groups" in settings and not isinstance(settings["replica_groups"], Literal):
        raise UnsupportedError("its replica_groups must be a table of numbers")


def _is_alone(source: Source) -> bool:
    """JAX keeps the collectives of a map over one device, and drops the manual computation around them."""
    groups = source.settings.get("replica_groups")
    return isinstance(groups, Literal) and groups.shape == (1, 1) and source.integers("replica_groups") == ((0,),)


def _groups(source: Source) -> tuple[list[Shape], Mesh]:
    _require_partitions(source)
    return replica_groups(source), source.walker.mesh()


def _axes(groups: Sequence[Shape], chips: Mesh) -> tuple[int, ...]:
    """The axes of the mesh that the groups run along, the fastest first. Empty for any other groups."""
    grid = np.arange(math.prod(chips)).reshape(chips)
    lines = {(1,): grid, (0,): grid.T, (1, 0): grid.reshape(1, -1), (0, 1): grid.T.reshape(1, -1)}
    return next((axes for axes, each in lines.items() if set(groups) == set(map(tuple, each.tolist()))), ())


def _reduce_groups(source: Source, x: Tensor, groups: Sequence[Shape], chips: Mesh) -> Tensor:
    body = source.op.regions[0]
    x = x.to(storage_type(body.block.args[0].type))  # the body may work in a wider type
    if (kind := simple_kind(source, body, x.dtype)) in REDUCTIONS and x.dtype is not BOOL and _axes(groups, chips):
        return reduce(lambda x, axis: mesh.all_reduce(x, str(kind), axis, chips), _axes(groups, chips), x)
    return reduce(combiner(source, body), ([each] for each in from_each_member(x, groups, chips)))[0]


@reads("stablehlo.all_reduce")
def all_reduce(source: Source, *operands: Tensor) -> list[Tensor]:
    return [x if _is_alone(source) else _reduce_groups(source, x, *_groups(source)) for x in operands]


@reads("stablehlo.reduce_scatter")
def reduce_scatter(source: Source, x: Tensor) -> Tensor:
    if _is_alone(source):
        return x
    (groups, chips), dim = _groups(source), dimension(source, "scatter_dimension", x.rank)
    require_even_parts(x, dim, len(groups[0]))
    is_sum = simple_kind(source, source.op.regions[0], x.dtype) == "sum" and x.dtype is source.dtype
    if is_sum and len(axes := _axes(groups, chips)) == 1:
        return mesh.reduce_scatter(x, "sum", dim, axes[0], chips)
    return own_part(_reduce_groups(source, x, groups, chips), dim, groups, chips)


@reads("stablehlo.all_gather")
def all_gather(source: Source, *operands: Tensor) -> list[Tensor]:
    def gather(x: Tensor) -> Tensor:
        (groups, chips), dim = _groups(source), dimension(source, "all_gather_dim", x.rank)
        if axes := _axes(groups, chips):
            return reduce(lambda x, axis: mesh.all_gather(x, dim, axis, chips), axes, x)
        return concat(from_each_member(x, groups, chips), dim)

    return [x if _is_alone(source) else gather(x) for x in operands]


@reads("stablehlo.all_to_all")
def all_to_all(source: Source, *operands: Tensor) -> list[Tensor]:
    if _is_alone(source):
        return [*operands]
    _require_partitions(source)
    settings = [integer(source, key) for key in ("split_dimension", "concat_dimension", "split_count")]
    return [exchange_parts(source, x, *settings) for x in operands]


@reads("stablehlo.collective_permute")
def collective_permute(source: Source, x: Tensor) -> Tensor:
    _require_partitions(source)
    return permute_among_chips(source, x)


@reads("stablehlo.partition_id")
def partition_id(source: Source) -> Tensor:
    _require_manual(source)
    return mesh.chip_number(source.walker.mesh()).to(source.dtype)
