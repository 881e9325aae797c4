"""Builds the ops that span a mesh. An argument is the same on every chip, and a result is the first chip's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import Block, Operation, SSAValue

from tilewright.ir import shapes, ttir
from tilewright.ir.control import outside_values
from tilewright.ir.tensor import Tensor, apply, concat, constant, full, where
from tilewright.ir.ttcore import ShardDirection
from tilewright.options import Mesh

#: In place of a dimension: each chip along that axis has all of the tensor.
WHOLE = -1


def _mesh_shard(x: Tensor, dims: Sequence[int], mesh: Mesh, direction: str) -> Tensor:
    dims = [dim if chips > 1 else WHOLE for dim, chips in zip(dims, mesh, strict=True)]
    settings: dict[str, Any] = {"shard_type": "replicate", "shard_shape": (1,), "shard_dims": (WHOLE,)}
    if max(dims) != WHOLE:
        counts = [math.prod(n for n, each in zip(mesh, dims, strict=True) if each == dim) for dim in range(x.rank)]
        settings = {"shard_type": "devices", "shard_shape": counts, "shard_dims": dims}
    elif direction == ShardDirection.FULL_TO_SHARD or math.prod(mesh) == 1:
        return x
    return apply(ttir.MeshShard, x, shard_direction=direction, mesh=mesh, **settings)


def sharded(x: Tensor, dims: Sequence[int], mesh: Mesh) -> Tensor:
    """Each chip's part. ``dims`` has the dimension that the mesh's rows share, and then its columns'."""
    return _mesh_shard(x, dims, mesh, ShardDirection.FULL_TO_SHARD)


def unsharded(x: Tensor, dims: Sequence[int], mesh: Mesh) -> Tensor:
    """The chips' parts as one tensor. Along an axis that has no dimension, only the first chips count."""
    return _mesh_shard(x, dims, mesh, ShardDirection.SHARD_TO_FULL)


def shard_dims(settings: dict[str, Any]) -> tuple[int, int]:
    """Of a ``mesh_shard``, for both axes."""
    rows, columns = (*settings["shard_dims"], WHOLE)[:2]
    return rows, columns


def on_axis(axis: int, dim: int, other: int = WHOLE) -> tuple[int, int]:
    return (other, dim) if axis else (dim, other)


def _collective(op: Any, x: Tensor, axis: int, mesh: Mesh, **settings: Any) -> Tensor:
    return x if shapes.chips_along(mesh, axis) == 1 else apply(op, x, cluster_axis=axis, mesh=mesh, **settings)


def all_gather(x: Tensor, dim: int, axis: int, mesh: Mesh) -> Tensor:
    return _collective(ttir.AllGather, x, axis, mesh, all_gather_dim=shapes.axis(dim, x.rank))


def all_reduce(x: Tensor, how: str, axis: int, mesh: Mesh) -> Tensor:
    return _collective(ttir.AllReduce, x, axis, mesh, reduce_type=how)


def reduce_scatter(x: Tensor, how: str, dim: int, axis: int, mesh: Mesh) -> Tensor:
    return _collective(ttir.ReduceScatter, x, axis, mesh, reduce_type=how, scatter_dim=shapes.axis(dim, x.rank))


def partition(x: Tensor, dim: int, axis: int, mesh: Mesh) -> Tensor:
    """Each chip keeps its own part of its tensor, and sends nothing."""
    return _collective(ttir.MeshPartition, x, axis, mesh, dim=shapes.axis(dim, x.rank))


def from_list(parts: Sequence[Tensor], mesh: Mesh) -> Tensor:
    """Each chip takes the tensor that is listed for it."""
    return sharded(concat([x.unsqueeze(0) for x in parts], 0), (0, 0), mesh).reshape(*parts[0].shape)


def to_list(x: Tensor, mesh: Mesh) -> list[Tensor]:
    """Each chip's tensor."""
    stack = unsharded(x.unsqueeze(0), (0, 0), mesh)
    return [stack.narrow(0, chip, 1).reshape(*x.shape) for chip in range(math.prod(mesh))]


def by_chip(values: NDArray[Any], mesh: Mesh) -> Tensor:
    """A scalar that each chip has its own of. Chips are numbered row by row."""
    return sharded(constant(values), (0, 0), mesh).reshape()


def chip_number(mesh: Mesh) -> Tensor:
    return by_chip(np.arange(math.prod(mesh), dtype=np.int32), mesh)


def chosen_by_chip(option: Callable[[int], Tensor], choices: Sequence[int], mesh: Mesh) -> Tensor:
    """Each chip takes the option that is listed for it."""
    first, *others = dict.fromkeys(choices)
    result = option(first)
    for choice in others:
        result = where(by_chip(np.equal(choices, choice), mesh), option(choice), result)
    return result


def received(x: Tensor, senders: Sequence[int | None], mesh: Mesh) -> Tensor:
    """Each chip gets the tensor of the chip that is listed for it, or zeros. Only the axes that are crossed gather."""
    routes = [(divmod(sender, mesh[1]), divmod(n, mesh[1])) for n, sender in enumerate(senders) if sender is not None]
    rows, columns = (mesh[axis] if any(a[axis] != b[axis] for a, b in routes) else 1 for axis in (0, 1))
    stack = x.unsqueeze(0)
    for axis, chips in ((1, columns), (0, rows)):
        stack = all_gather(stack, 0, axis, mesh) if chips > 1 else stack

    def option(slot: int) -> Tensor:
        return full(x.shape, 0, x.dtype) if slot < 0 else stack.narrow(0, slot, 1).reshape(*x.shape)

    slots = [-1 if n is None else n // mesh[1] % rows * columns + n % columns for n in senders]
    return chosen_by_chip(option, slots, mesh)


def mesh_of(op: Operation) -> Mesh | None:
    """The mesh that the ops within it span."""
    return next((each.settings["mesh"] for each in op.walk() if isinstance(each, ttir.MESH_OPS)), None)


def deals_shards(op: Operation) -> bool:
    return isinstance(op, ttir.MeshShard) and op.settings["shard_direction"] == ShardDirection.FULL_TO_SHARD


def per_chip(block: Block) -> set[SSAValue]:
    """The values that may differ from chip to chip."""
    found = set[SSAValue]()
    for op in block.ops:
        if isinstance(op, ttir.MeshShard):
            differs = deals_shards(op)
        else:
            reads = (*op.operands, *(outside_values(op) if op.regions else ()))
            differs = isinstance(op, ttir.MeshPartition | ttir.ReduceScatter) or not found.isdisjoint(reads)
        found.update(op.results if differs else ())
    return found
