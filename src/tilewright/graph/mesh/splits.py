"""How a tensor lies on a mesh, and the collectives that change that."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.dtypes import Shape
from tilewright.ir import shapes
from tilewright.ir.mesh import WHOLE, all_gather, partition
from tilewright.ir.tensor import Tensor
from tilewright.options import Mesh


class Cut(NamedTuple):
    """How the chips along one axis share a tensor."""

    dim: int
    #: The dimension is so many equal runs, and a chip has its part of each: with 8 rows in 2 runs, the first of two
    #: chips has rows 0, 1, 4 and 5. Split heads that merge with the batch before them leave a run for each sample.
    runs: int = 1

    def lies_within(self, other: "Cut", chips: int) -> bool:
        """Whether each part that so many chips make by the other cut holds whole runs of this one."""
        return self.dim == other.dim and self.runs % (other.runs * chips) == 0


#: A cut for each axis. Of two in one dimension, one lies within the other; or they are equal, and then the columns
#: share out what each row has.
Split = tuple[Cut, ...]
UNCUT = Cut(WHOLE)
NO_SPLIT: Split = UNCUT, UNCUT


def dims_of(split: Split) -> list[int]:
    return [cut.dim for cut in split]


def is_plain(split: Split) -> bool:
    """Whether ``mesh_shard`` can deal it out and join it."""
    return all(cut.runs == 1 for cut in split)


def local_shape(shape: Sequence[int], split: Split, mesh: Mesh) -> Shape:
    return shapes.mesh_shard(tuple(shape), shard_direction="full_to_shard", shard_dims=dims_of(split), mesh=mesh)


def _in_each_run(collective: Callable[..., Tensor], x: Tensor, cut: Cut, other: Cut, axis: int, mesh: Mesh) -> Tensor:
    """``other`` is how the other axis has cut ``x``, which may leave a chip only some of the runs."""
    runs = cut.runs // mesh[1 - axis] if cut.lies_within(other, mesh[1 - axis]) else cut.runs
    if runs == 1:
        return collective(x, cut.dim, axis, mesh)
    before, after = x.shape[: cut.dim], x.shape[cut.dim + 1 :]
    x = collective(x.reshape(*before, runs, x.shape[cut.dim] // runs, *after), cut.dim + 1, axis, mesh)
    return x.reshape(*before, runs * x.shape[cut.dim + 1], *after)


def resplit(x: Tensor, split: Split, wanted: Split, mesh: Mesh) -> Tensor:
    stays = [split[0] == wanted[0], split[1] == wanted[1] and (split[1] == split[0]) == (wanted[1] == wanted[0])]
    now = [*split]
    for axis in (1, 0):
        if not stays[axis] and now[axis] != UNCUT:
            x, now[axis] = _in_each_run(all_gather, x, now[axis], now[1 - axis], axis, mesh), UNCUT
    for axis in (0, 1):
        if now[axis] != wanted[axis]:
            x, now[axis] = _in_each_run(partition, x, wanted[axis], now[1 - axis], axis, mesh), wanted[axis]
    return x
