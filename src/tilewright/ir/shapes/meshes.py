"""The rules for ops that span a mesh. A shape is that of one chip's tensor."""

from collections.abc import Sequence
from typing import Any

from tilewright.dtypes import Shape
from tilewright.errors import require
from tilewright.ir.shapes.basic import axis, require_count, with_size


def chips_along(mesh: Sequence[int], cluster_axis: int) -> int:
    require_count(2, mesh=mesh)
    require(cluster_axis in (0, 1), f"needs the cluster axis 0 or 1, not {cluster_axis}")
    require(mesh[cluster_axis] > 0, "needs a mesh that has chips")
    return mesh[cluster_axis]


def _join(shape: Shape, dim: int, chips: int) -> Shape:
    return with_size(shape, dim, shape[axis(dim, len(shape))] * chips)


def _split(shape: Shape, dim: int, chips: int) -> Shape:
    size = shape[axis(dim, len(shape))]
    require(size % chips == 0, f"cannot share dimension {dim} of {list(shape)} among {chips} chips")
    return with_size(shape, dim, size // chips)


def mesh_shard(
    shape: Shape, *, shard_direction: str, shard_dims: Sequence[int], mesh: Sequence[int], **_: Any
) -> Shape:
    for cluster_axis, dim in enumerate(shard_dims):
        if dim >= 0:
            change = _split if shard_direction == "full_to_shard" else _join
            shape = change(shape, dim, chips_along(mesh, cluster_axis))
    return shape


def all_gather(shape: Shape, *, all_gather_dim: int, cluster_axis: int, mesh: Sequence[int]) -> Shape:
    return _join(shape, all_gather_dim, chips_along(mesh, cluster_axis))


def all_reduce(shape: Shape, *, cluster_axis: int, mesh: Sequence[int], **_: Any) -> Shape:
    chips_along(mesh, cluster_axis)
    return shape


def reduce_scatter(shape: Shape, *, scatter_dim: int, cluster_axis: int, mesh: Sequence[int], **_: Any) -> Shape:
    return _split(shape, scatter_dim, chips_along(mesh, cluster_axis))


def mesh_partition(shape: Shape, *, dim: int, cluster_axis: int, mesh: Sequence[int]) -> Shape:
    return _split(shape, dim, chips_along(mesh, cluster_axis))
