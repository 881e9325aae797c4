"""The ops that span a mesh."""

from typing import Any

from tilewright.dtypes import Shape
from tilewright.errors import require
from tilewright.frontends.mlir import groups
from tilewright.frontends.mlir.table import Source
from tilewright.frontends.ttir.table import Maybe, as_float, shape_of, spells
from tilewright.graph.decompose.collectives import REDUCTIONS
from tilewright.ir import mesh, shapes, ttir
from tilewright.ir.tensor import Tensor, apply


@spells("mesh_shard")
def mesh_shard(
    source: Source, input: Tensor, *, shard_type: str, shard_direction: str, shard_shape: Shape, shard_dims: Shape
) -> Tensor:
    """``identity`` and ``manual`` are for a tensor that the caller has sharded. Here the caller gives it whole."""
    require(shard_direction in ("full_to_shard", "shard_to_full"), f"has no shard direction {shard_direction}")
    require(shard_type in ("replicate", "devices", "identity", "manual"), f"cannot have the shard type {shard_type}")
    is_whole = shard_type == "replicate" or set(shard_dims) <= {mesh.WHOLE} or set(shard_shape) == {1}
    dims = (mesh.WHOLE,) * 2 if is_whole else shard_dims
    require(len(dims) == 2 and min(dims) >= mesh.WHOLE, "needs a dimension or -1 in shard_dims for each of two axes")
    change = mesh.sharded if shard_direction == "full_to_shard" else mesh.unsharded
    return change(input, dims, source.walker.mesh())


def _combining(reduce_type: str) -> str:
    require(reduce_type in REDUCTIONS, f"needs the reduce type {' or '.join(REDUCTIONS)}, not {reduce_type}")
    return reduce_type


@spells("all_gather")
def all_gather(source: Source, input: Tensor, *, all_gather_dim: int, cluster_axis: int) -> Tensor:
    return mesh.all_gather(input, shapes.axis(all_gather_dim, input.rank), cluster_axis, source.walker.mesh())


@spells("all_reduce", "all_reduce_async")
def all_reduce(source: Source, input: Tensor, *, reduce_type: str, cluster_axis: int) -> Tensor:
    return mesh.all_reduce(input, _combining(reduce_type), cluster_axis, source.walker.mesh())


@spells("reduce_scatter")
def reduce_scatter(source: Source, input: Tensor, *, reduce_type: str, scatter_dim: int, cluster_axis: int) -> Tensor:
    return mesh.reduce_scatter(input, _combining(reduce_type), scatter_dim, cluster_axis, source.walker.mesh())


@spells("mesh_partition")
def mesh_partition(source: Source, input: Tensor, *, dim: int, cluster_axis: int | None = None) -> Tensor:
    """With no axis, all the chips share it, row by row."""
    for axis in (0, 1) if cluster_axis is None else (cluster_axis,):
        input = mesh.partition(input, dim, axis, source.walker.mesh())
    return input


@spells("collective_permute")
def collective_permute(source: Source, input: Tensor, *, source_target_pairs: Any) -> Tensor:
    """Chips are numbered row by row. One that is no target gets zeros."""
    return groups.permute_among_chips(source, input)


@spells("collective_broadcast")
def collective_broadcast(source: Source, input: Tensor, *, replica_groups: Any) -> Tensor:
    """From the first chip of each group."""
    require(source.shape == input.shape, f"gives the shape {list(input.shape)}, not {list(source.shape)}")
    return mesh.received(input, [group[0] for group in groups.replica_groups(source)], source.walker.mesh())


@spells("all_to_all")
def all_to_all(
    source: Source, input: Tensor, *, split_dim: int, concat_dim: int, split_count: int, replica_groups: Any
) -> Tensor:
    return groups.exchange_parts(source, input, split_dim, concat_dim, split_count)


def _norm(source: Source, x: Tensor, *others: Maybe, axis: int, epsilon: float, centred: bool) -> Tensor:
    weight, bias, residual = others
    require(x.rank, "needs an input of rank 1 or more")
    require(epsilon > 0, f"needs a positive epsilon, not {epsilon}")
    shapes.require_shape(x.shape, residual=shape_of(residual))
    for name, each in (("weight", weight), ("bias", bias)):
        require(not each or each.shape[-1:] == x.shape[-1:], f"needs its {name} to be as wide as its input")
    chips = source.walker.mesh()

    def mean(x: Tensor) -> Tensor:
        return mesh.all_reduce(x.mean(-1, keep=True), "sum", axis, chips) / chips[axis]

    x = as_float(x)
    x = x + residual.to(x.dtype) if residual else x
    x = x - mean(x) if centred else x
    x = x * apply(ttir.Rsqrt, mean(x * x) + epsilon)
    x = x * weight.to(x.dtype) if weight else x
    return (x + bias.to(x.dtype) if bias else x).to(source.dtype)


@spells("distributed_rms_norm", operands="input weight? residual?")
def distributed_rms_norm(source: Source, x: Tensor, *others: Maybe, cluster_axis: int, epsilon: float = 1e-5) -> Tensor:
    """The chips along the axis share the last dimension, and exchange only their means."""
    weight, residual = others
    return _norm(source, x, weight, None, residual, axis=cluster_axis, epsilon=epsilon, centred=False)


@spells("distributed_layer_norm", operands="input weight? bias? residual?")
def distributed_layer_norm(source: Source, *operands: Any, cluster_axis: int, epsilon: float = 1e-5) -> Tensor:
    return _norm(source, *operands, axis=cluster_axis, epsilon=epsilon, centred=True)
