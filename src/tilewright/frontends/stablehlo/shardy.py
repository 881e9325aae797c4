"""Readers of Shardy's ops. A manual computation is what each chip runs, on its own tile of each operand."""

import math
import re
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import Shape
from tilewright.errors import UnsupportedError, require
from tilewright.frontends.mlir.meshes import named_meshes
from tilewright.frontends.mlir.table import Source, reads, text_of
from tilewright.ir import mesh
from tilewright.ir.tensor import Tensor, concat
from tilewright.options import Mesh

_SHARDING = re.compile(r"<@([\w.$-]+), ?\[([^\]]*)\]([^>]*)>")
_NAME = re.compile(r'"([^"]*)"')


class _Sharding(NamedTuple):
    #: The tiles along each dimension.
    counts: Shape
    #: Which of them each chip has.
    tiles: list[Shape]


def _sharding(sizes: dict[Any, int], splits: list[list[Any]]) -> _Sharding:
    """``splits`` has the mesh's axes that share each dimension, the slowest first."""

    def tile(chip: dict[Any, int], axes: list[Any]) -> int:
        return sum(chip[axis] * math.prod(sizes[each] for each in axes[n + 1 :]) for n, axis in enumerate(axes))

    chips = (dict(zip(sizes, each, strict=True)) for each in np.ndindex(*sizes.values()))
    counts = tuple(math.prod(sizes[axis] for axis in axes) for axes in splits)
    return _Sharding(counts, [tuple(tile(chip, axes) for axes in splits) for chip in chips])


def _shardings(source: Source, key: str) -> list[_Sharding]:
    """Only the manual axes split a tensor. Along the others, each chip has all of it."""
    text, meshes, found = text_of(source.op, key), named_meshes(source.op), []
    manual, chips = _NAME.findall(text_of(source.op, "manual_axes")), math.prod(source.walker.mesh())
    if "mesh<" in text:
        raise UnsupportedError("its shardings must name their mesh")
    for name, dims, others in _SHARDING.findall(text):
        require(name in meshes, f"is for the mesh @{name}, which the file does not define")
        if "unreduced" in others:
            raise UnsupportedError("unreduced axes are not supported")
        if math.prod((sizes := meshes[name]).values()) != chips:
            raise UnsupportedError(f"it is for {math.prod(sizes.values())} devices, and the mesh has {chips} chips")
        splits = [[axis for axis in _NAME.findall(dim) if axis in manual] for dim in re.findall(r"\{[^}]*\}", dims)]
        require(all(axis in sizes for axes in splits for axis in axes), f"names an axis that @{name} lacks")
        found.append(_sharding(sizes, splits))
    return found


def _shard_dims(tiling: _Sharding, chips: Mesh) -> Shape | None:
    """The ``shard_dims`` with which ``mesh_shard`` gives each chip the same tile, if there are any."""
    dims, sizes = range(len(tiling.counts)), dict(enumerate(chips))
    for pair in product((mesh.WHOLE, *dims), repeat=2):
        if _sharding(sizes, [[axis for axis in sizes if pair[axis] == dim] for dim in dims]) == tiling:
            return pair
    return None


def _deal(x: Tensor, tiling: _Sharding, chips: Mesh) -> Tensor:
    if (dims := _shard_dims(tiling, chips)) is not None:
        return mesh.sharded(x, dims, chips)

    def cut(tile: Shape) -> Tensor:
        part = x
        for dim, (index, count) in enumerate(zip(tile, tiling.counts, strict=True)):
            part = part.narrow(dim, index * (size := x.shape[dim] // count), size)
        return part

    return mesh.from_list([*map(cut, tiling.tiles)], chips)


def _join(x: Tensor, tiling: _Sharding, chips: Mesh) -> Tensor:
    """Of the chips that have the same tile, the first counts."""
    if (dims := _shard_dims(tiling, chips)) is not None:
        return mesh.unsharded(x, dims, chips)
    parts = mesh.to_list(x, chips)

    def block(*tile: int) -> Tensor:
        if len(tile) == x.rank:
            return parts[tiling.tiles.index(tile)]
        return concat([block(*tile, index) for index in range(tiling.counts[len(tile)])], len(tile))

    return block()


def _with_shardings(values: list[Tensor], source: Source, key: str) -> list[tuple[Tensor, _Sharding]]:
    tilings = _shardings(source, key)
    ranks = [len(each.counts) for each in tilings]
    require(ranks == [x.rank for x in values], f"needs {key} to have an entry for each dimension of each tensor")
    return list(zip(values, tilings, strict=True))


@reads("sdy.manual_computation")
def manual_computation(source: Source, *operands: Tensor) -> list[Tensor]:
    walker = source.walker
    if walker.is_manual:
        raise UnsupportedError("one manual computation within another is not supported")
    chips = walker.mesh()
    tiles = [_deal(*each, chips) for each in _with_shardings([*operands], source, "in_shardings")]
    walker.is_manual = True
    results = walker.region(source.op.regions[0], tiles)
    walker.is_manual = False
    if not all(isinstance(each, Tensor) for each in results):
        raise UnsupportedError("complex values and tuples cannot leave a manual computation")
    return [_join(*each, chips) for each in _with_shardings(results, source, "out_shardings")]


@reads("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier", any_value=True)
def placement(source: Source, x: Any) -> Any:
    """It says where a value should live, and does not change it."""
    return x


@reads("sdy.sharding_group", any_value=True)
def sharding_group(source: Source, x: Any) -> None:
    """It asks for values to be placed alike."""


@reads("@SPMDFullToShardShape", "@SPMDShardToFullShape")
def gspmd_manual_sharding(source: Source, x: Tensor) -> None:
    raise UnsupportedError("GSPMD's manual sharding is not supported; lower with Shardy, as JAX does by default")
