"""Ops that move elements, within a chip or across a mesh. `Legalize` has left only the collectives that ttnn takes."""

from typing import Any

from xdsl.ir import SSAValue

from tilewright.dtypes import Shape
from tilewright.graph.rewrite import kind_of
from tilewright.ir import shapes, ttir, ttnn
from tilewright.ir.mesh import shard_dims
from tilewright.ir.tensor import Tensor
from tilewright.ir.ttcore import ShardDirection
from tilewright.ir.ttnn import ROW_MAJOR, TILE, TILE_SIDE, Held
from tilewright.options import Mesh
from tilewright.targets.tenstorrent.lower.lowerer import Lowerer, finite_on_card, from_back, lowers, on_card


@lowers(ttir.Reshape)
def reshape(b: Lowerer, out: Tensor, x: Tensor, **_: Any) -> SSAValue:
    return b.card(x, layout=b.layout_of(x))


@lowers(ttir.Permute)
def permute(b: Lowerer, out: Tensor, x: Tensor, *, permutation: Shape) -> SSAValue:
    return b.make(ttnn.Permute, [b.card(x)], out, dims=permutation)


@lowers(ttir.Broadcast)
def broadcast(b: Lowerer, out: Tensor, x: Tensor, *, broadcast_dimensions: Shape) -> SSAValue:
    return b.make(ttnn.Repeat, [b.card(x)], out, repeats=on_card(broadcast_dimensions))


@lowers(ttir.Concat)
def concat(b: Lowerer, out: Tensor, *parts: Tensor, dim: int) -> SSAValue:
    return b.make(ttnn.Concat, [b.card(x) for x in parts], out, dim=from_back(dim, out))


@lowers(ttir.SliceStatic)
def slice_static(b: Lowerer, out: Tensor, x: Tensor, *, begins: Shape, ends: Shape, step: Shape) -> SSAValue:
    taken = [*[range(1)] * (2 - x.rank), *shapes.slice_ranges(x.shape, begins, ends, step)]
    bounds = [(each[0], each[-1] + 1, each.step if len(each) > 1 else 1) for each in taken]
    starts, stops, steps = zip(*bounds, strict=True)
    return b.make(ttnn.Slice, [b.card(x)], out, starts=starts, ends=stops, steps=steps)


@lowers(ttir.Pad)
def pad(b: Lowerer, out: Tensor, x: Tensor, *, padding: Shape, value: float) -> SSAValue:
    """In tiles, ttnn pads only at the end."""
    padding = (0, 0) * (2 - x.rank) + padding
    return b.make(ttnn.Pad, [b.card(x, layout=ROW_MAJOR)], out, padding=padding, value=finite_on_card(value))


@lowers(ttir.Embedding)
def embedding(b: Lowerer, out: Tensor, indices: Tensor, table: Tensor) -> SSAValue:
    operands = [b.card(indices, "u32", ROW_MAJOR), b.card(table, "bf16", ROW_MAJOR)]
    return b.make(ttnn.Embedding, operands, out, (*on_card(indices.shape), table.shape[1]), Held("bf16"))


@lowers(ttir.Gather)
def gather(b: Lowerer, out: Tensor, x: Tensor, indices: Tensor, *, dim: int) -> SSAValue:
    return b.make(ttnn.Gather, [b.card(x), b.card(indices, "u32")], out, dim=from_back(dim, x))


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
