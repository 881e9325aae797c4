"""The ops that span a mesh. `Legalize` has left only those that ttnn takes."""

from typing import Any

from xdsl.ir import SSAValue

from tilewright.graph.rewrite import kind_of
from tilewright.ir import ttir, ttnn
from tilewright.ir.mesh import shard_dims
from tilewright.ir.tensor import Tensor
from tilewright.ir.ttcore import ShardDirection
from tilewright.ir.ttnn import ROW_MAJOR, TILE, TILE_SIDE
from tilewright.options import Mesh
from tilewright.targets.tenstorrent.lower.lowerer import Lowerer, from_back, lowers


@lowers(ttir.MeshShard)
def mesh_shard(b: Lowerer, out: Tensor, x: Tensor, **settings: Any) -> SSAValue:
    op = ttnn.Shard if settings["shard_direction"] == ShardDirection.FULL_TO_SHARD else ttnn.Unshard
    return b.insert(op, [b.host(x)], out.value.type, dims=shard_dims(settings), mesh=settings["mesh"])


_COLLECTIVES = {ttir.AllGather: ttnn.AllGather, ttir.AllReduce: ttnn.AllReduce, ttir.ReduceScatter: ttnn.ReduceScatter}


@lowers(*_COLLECTIVES)
def collective(b: Lowerer, out: Tensor, x: Tensor, *, cluster_axis: int, mesh: Mesh, **settings: Any) -> SSAValue:
    dim = next((from_back(settings[name], x) for name in ("all_gather_dim", "scatter_dim") if name in settings), None)
    return b.make(_COLLECTIVES[kind_of(out)], [b.card(x)], out, dim=dim, cluster_axis=cluster_axis, mesh=mesh)


@lowers(ttir.MeshPartition)
def mesh_partition(b: Lowerer, out: Tensor, x: Tensor, *, dim: int, **cluster: Any) -> SSAValue:
    """ttnn does not cut through a tile."""
    layout = ROW_MAJOR if dim >= x.rank - 2 and out.shape[dim] % TILE_SIDE else TILE
    return b.make(ttnn.MeshPartition, [b.card(x, layout=layout)], out, dim=from_back(dim, x), **cluster)
