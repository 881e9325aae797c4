"""The ops that span a mesh. `tenstorrent.meshes` has left only those that ttnn takes."""

from typing import Any

from xdsl.ir import SSAValue

from tilewright.ir import ttir, ttnn
from tilewright.ir.mesh import shard_dims
from tilewright.ir.tensor import Tensor
from tilewright.ir.ttcore import ShardDirection
from tilewright.ir.ttnn import ROW_MAJOR, TILE, TILE_SIDE
from tilewright.targets.tenstorrent.builder import Builder
from tilewright.targets.tenstorrent.lower.table import from_back, lowers


@lowers(ttir.MeshShard)
def mesh_shard(b: Builder, out: Tensor, x: Tensor, **settings: Any) -> SSAValue:
    op = ttnn.Shard if settings["shard_direction"] == ShardDirection.FULL_TO_SHARD else ttnn.Unshard
    return b.insert(op, [b.host(x)], out.value.type, dims=shard_dims(settings), mesh=settings["mesh"])


@lowers(ttir.AllGather)
def all_gather(b: Builder, out: Tensor, x: Tensor, *, all_gather_dim: int, **cluster: Any) -> SSAValue:
    return b.make(ttnn.AllGather, [b.card(x)], out, dim=from_back(all_gather_dim, x), **cluster)


@lowers(ttir.AllReduce)
def all_reduce(b: Builder, out: Tensor, x: Tensor, *, reduce_type: str, **cluster: Any) -> SSAValue:
    return b.make(ttnn.AllReduce, [b.card(x)], out, **cluster)


@lowers(ttir.ReduceScatter)
def reduce_scatter(
    b: Builder, out: Tensor, x: Tensor, *, reduce_type: str, scatter_dim: int, **cluster: Any
) -> SSAValue:
    return b.make(ttnn.ReduceScatter, [b.card(x)], out, dim=from_back(scatter_dim, x), **cluster)


@lowers(ttir.MeshPartition)
def mesh_partition(b: Builder, out: Tensor, x: Tensor, *, dim: int, **cluster: Any) -> SSAValue:
    """ttnn does not cut through a tile."""
    layout = ROW_MAJOR if dim >= x.rank - 2 and out.shape[dim] % TILE_SIDE else TILE
    return b.make(ttnn.MeshPartition, [b.card(x, layout=layout)], out, dim=from_back(dim, x), **cluster)
