"""The ops that span a mesh."""

from tilewright.dtypes import Shape
from tilewright.errors import UnsupportedError
from tilewright.frontends.mlir.attributes import require
from tilewright.frontends.mlir.table import Source
from tilewright.frontends.ttir.table import spells
from tilewright.graph.decompose.collectives import REDUCTIONS
from tilewright.ir import mesh
from tilewright.ir.tensor import Tensor


@spells("mesh_shard")
def mesh_shard(
    source: Source, input: Tensor, *, shard_type: str, shard_direction: str, shard_shape: Shape, shard_dims: Shape
) -> Tensor:
    """``identity`` and ``manual`` are for a tensor that the caller has sharded. Here the caller gives it whole."""
    require(shard_direction in ("full_to_shard", "shard_to_full"), f"has no shard direction {shard_direction}")
    require(shard_type in ("replicate", "devices", "identity", "manual"), f"cannot have the shard type {shard_type}")
    dims = (mesh.WHOLE,) * 2 if shard_type == "replicate" or set(shard_dims) <= {mesh.WHOLE} else shard_dims
    require(len(dims) == 2 and min(dims) >= mesh.WHOLE, "needs a dimension or -1 in shard_dims for each of two axes")
    change = mesh.sharded if shard_direction == "full_to_shard" else mesh.unsharded
    return change(input, dims, source.walker.mesh())


def _combining(reduce_type: str) -> str:
    if reduce_type not in REDUCTIONS:
        raise UnsupportedError(f"it has no reduce type {reduce_type}; it has {', '.join(REDUCTIONS)}")
    return reduce_type


@spells("all_gather")
def all_gather(source: Source, input: Tensor, *, all_gather_dim: int, cluster_axis: int) -> Tensor:
    return mesh.all_gather(input, all_gather_dim, cluster_axis, source.walker.mesh())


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
