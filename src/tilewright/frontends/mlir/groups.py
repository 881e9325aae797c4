"""Exchanges within groups of chips, which TTIR's collectives and StableHLO's both describe. Chips count row by row."""

import math
from collections.abc import Sequence

from tilewright.dtypes import Shape
from tilewright.errors import require
from tilewright.frontends.mlir.table import Source
from tilewright.ir import mesh, shapes
from tilewright.ir.tensor import Tensor, concat
from tilewright.options import Mesh


def _chip_lists(source: Source, key: str) -> list[Shape]:
    lists = source.integers(key)
    is_table = all(isinstance(row, list | tuple) and all(isinstance(n, int) for n in row) for row in lists)
    require(is_table, f"needs its {key} to have rank 2")
    require(all(n >= 0 for row in lists for n in row), f"has a negative chip in {key}")
    return [*map(tuple, lists)]


def replica_groups(source: Source) -> list[Shape]:
    """For each chip, the group that it is in."""
    groups = _chip_lists(source, "replica_groups")
    named = [chip for group in groups for chip in group]
    require(len(set(named)) == len(named), "repeats a chip in replica_groups")
    require(max(named, default=-1) < len(named), f"needs replica_groups to hold the chips 0 to {len(named) - 1}")
    chips = math.prod(source.walker.mesh())
    require(len(named) == chips, f"has {len(named)} chips in replica_groups, and the mesh has {chips}")
    return [next(group for group in groups if chip in group) for chip in range(chips)]


def permute_among_chips(source: Source, x: Tensor) -> Tensor:
    """Along the op's ``source_target_pairs``. A chip that is no target gets zeros."""
    pairs = _chip_lists(source, "source_target_pairs")
    require(all(len(pair) == 2 for pair in pairs), "needs two chips in each of source_target_pairs")
    senders = {target: sender for sender, target in pairs}
    require(len(set(senders.values())) == len(pairs), "repeats a source or a target")
    chips, last = math.prod(source.walker.mesh()), max(map(max, pairs), default=0)
    require(last < chips, f"names chip {last}, and the mesh has {chips}")
    return mesh.received(x, [senders.get(chip) for chip in range(chips)], source.walker.mesh())


def from_each_member(x: Tensor, groups: Sequence[Shape], chips: Mesh) -> list[Tensor]:
    """On each chip, the tensors of its group, in the group's order."""
    return [mesh.received(x, senders, chips) for senders in zip(*groups, strict=True)]


def require_even_parts(x: Tensor, dim: int, count: int) -> None:
    require(not x.shape[dim] % count, f"cannot share dimension {dim} of {list(x.shape)} among {count} chips")


def own_part(x: Tensor, dim: int, groups: Sequence[Shape], chips: Mesh) -> Tensor:
    """Each chip keeps the part that its place in its group gives."""
    size, places = x.shape[dim] // len(groups[0]), [group.index(chip) for chip, group in enumerate(groups)]
    return mesh.chosen_by_chip(lambda place: x.narrow(dim, place * size, size), places, chips)


def exchange_parts(source: Source, x: Tensor, split_dim: int, concat_dim: int, split_count: int) -> Tensor:
    """All to all: each chip sends a part to each of its group, and joins those that it gets."""
    split_dim, concat_dim = (shapes.axis_from_front(dim, x.rank) for dim in (split_dim, concat_dim))
    groups, chips = replica_groups(source), source.walker.mesh()
    require(len(groups[0]) == split_count, f"has a split_count of {split_count} for groups of {len(groups[0])}")
    require_even_parts(x, split_dim, split_count)
    stack = concat([each.unsqueeze(0) for each in from_each_member(x, groups, chips)], 0)
    own = own_part(stack, split_dim + 1, groups, chips)
    return own.move(0, concat_dim).reshape(
        *shapes.with_size(own.shape[1:], concat_dim, own.shape[concat_dim + 1] * split_count)
    )
