"""Default schedules for maps that read across the rows that they write, as the packing of a weight does."""

from tilewright.ir import schedule
from tilewright.loops.draft import Draft, Formula, evenly, tile_sizes
from tilewright.loops.expr import loads
from tilewright.loops.kernel import FusedKernel
from tilewright.targets.cpu.machine import Machine

_RUN = 128  # elements in a row that a tile reads, and that it writes
_FEWEST_COLUMNS = 8
_FEWEST_POINTS = 1 << 14


def crossing_strides(kernel: FusedKernel) -> list[int] | None:
    """Those of an operand that has each of a vector's elements in a cache line of its own."""
    nest, *others = kernel.stages
    if others or nest.combiner or nest.result.size < _FEWEST_POINTS or nest.shape[-1] < _FEWEST_COLUMNS:
        return None
    for load in loads(nest.body):
        strides = [abs(load.data.offset.stride(dim) or 0) for dim in range(len(nest.shape))]
        if all(strides) and strides[-1] >= 16 and min(strides) == 1 and not load.args:
            return strides
    return None


def transpose_tiles(draft: Draft, kernel: FusedKernel, strides: list[int], machine: Machine) -> dict[int, Formula]:
    shape, lanes = kernel.rows, machine.lanes(kernel.result.dtype)
    sizes = [1] * len(shape)
    for dims in sorted(range(len(shape)), key=strides.__getitem__), reversed(range(len(shape))):
        wanted = _RUN
        for dim in dims:
            sizes[dim] = max(sizes[dim], min(evenly(shape[dim], wanted, lanes if wanted >= _RUN else 1), shape[dim]))
            wanted = -(-wanted // shape[dim])
    choices = (
        {min(each, extent) for each in tile_sizes(extent, most=16 * size)}
        for extent, size in zip(shape, sizes, strict=True)
    )
    return {
        dim: draft.knob(f"tile_{dim}", size, each) for dim, (size, each) in enumerate(zip(sizes, choices, strict=True))
    }


def transpose_stage(draft: Draft, kernel: FusedKernel, strides: list[int], machine: Machine) -> None:
    """One vector's lines are read to their ends before the next's, since lines so far apart evict each other."""
    last = len(strides) - 1
    width = min(machine.lanes(kernel.result.dtype.widened), kernel.rows[last])
    draft.add(schedule.Vectorize, stage=0, dim=last, width=width)
    if kernel.rows[along := strides.index(1)] >= width:  # a square of them is turned in registers
        draft.add(schedule.Unroll, stage=0, dim=along, factor=width)
    draft.add(
        schedule.Interchange, stage=0, order=sorted(range(last + 1), key=lambda dim: (dim != last, -strides[dim]))
    )
