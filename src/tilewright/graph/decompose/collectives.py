"""The collectives, as work on all the chips' tensors together. So ``mesh_shard`` is the one op that spans a mesh."""

from collections.abc import Callable

from tilewright.graph.decompose.table import decomposes
from tilewright.ir import ttir
from tilewright.ir.mesh import WHOLE, all_reduce, on_axis, partition, sharded, unsharded
from tilewright.ir.tensor import Tensor
from tilewright.options import Mesh

REDUCTIONS = {"sum": ttir.Sum, "max": ttir.Max, "min": ttir.Min, "prod": ttir.Prod}


def _together(x: Tensor, dim: int, axis: int, mesh: Mesh, work: Callable[[Tensor], Tensor]) -> Tensor:
    """``work`` gets the tensors along the axis joined in ``dim``, behind a first dimension for the other axis."""
    whole = unsharded(x.unsqueeze(0), on_axis(axis, dim + 1, 0), mesh)
    return sharded(work(whole), on_axis(axis, WHOLE, 0), mesh)


@decomposes(ttir.AllGather)
def gathered(out: Tensor, x: Tensor, *, all_gather_dim: int, cluster_axis: int, mesh: Mesh) -> Tensor:
    return _together(x, all_gather_dim, cluster_axis, mesh, lambda whole: whole).reshape(*out.shape)


@decomposes(ttir.AllReduce)
def reduced(out: Tensor, x: Tensor, *, reduce_type: str, cluster_axis: int, mesh: Mesh) -> Tensor:
    combined = _together(x.unsqueeze(0), 0, cluster_axis, mesh, lambda whole: whole.reduce(REDUCTIONS[reduce_type], 1))
    return combined.reshape(*out.shape)


@decomposes(ttir.ReduceScatter)
def scattered(out: Tensor, x: Tensor, *, reduce_type: str, scatter_dim: int, cluster_axis: int, mesh: Mesh) -> Tensor:
    return partition(all_reduce(x, reduce_type, cluster_axis, mesh), scatter_dim, cluster_axis, mesh)


@decomposes(ttir.MeshPartition)
def partitioned(out: Tensor, x: Tensor, *, dim: int, cluster_axis: int, mesh: Mesh) -> Tensor:
    return sharded(x, on_axis(cluster_axis, dim), mesh)
