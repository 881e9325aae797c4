"""The default schedule of a kernel on a CPU."""

from collections.abc import Iterable

from xdsl.ir import Operation

from tilewright.ir import schedule
from tilewright.loops.draft import Draft, Formula, listed
from tilewright.loops.kernel import FusedKernel
from tilewright.loops.nest import contraction
from tilewright.loops.sizes import at_least
from tilewright.targets.cpu.machine import Machine
from tilewright.targets.cpu.schedules.plain import plain_stage, row_tiles
from tilewright.targets.cpu.schedules.products import as_product, panel_schedule, product_stage, registers
from tilewright.targets.cpu.schedules.transposes import crossing_strides, transpose_stage, transpose_tiles


def _tasks(draft: Draft, kernel: FusedKernel, tiles: dict[int, Formula]) -> None:
    tiles = {
        dim: size for dim, size in tiles.items() if not isinstance(size, int) or not at_least(size, kernel.rows[dim])
    }
    for dim, size in tiles.items():
        draft.add(schedule.Tile, dim=dim, size=size)
    if (loops := len(tiles)) > 1:
        draft.add(schedule.Interchange, order=listed(draft.order("innermost", loops, range(loops))))
    draft.add(schedule.Parallelize, loops=draft.knob("parallel", loops, range(loops + 1)))


def default_schedule(real: FusedKernel, machine: Machine) -> Iterable[Operation]:
    """A schedule is right for any sizes. Where those come at run time, it is the one that suits typical ones."""
    draft, kernel = Draft(), real.typical
    if strides := crossing_strides(kernel):
        _tasks(draft, real, transpose_tiles(draft, kernel, strides, machine))
        transpose_stage(draft, kernel, strides, machine)
        return draft.ops
    whole = next((stage for stage in kernel.stages if stage.shape == kernel.rows and as_product(stage)), None)
    shared, tiles = panel_schedule(draft, kernel, whole, machine) if whole else (None, row_tiles(draft, real, machine))
    _tasks(draft, real, tiles)
    for number, stage in enumerate(kernel.stages):
        tile = tuple(min(draft.value(tiles.get(dim, extent)), extent) for dim, extent in enumerate(stage.extents))
        if found := as_product(stage):
            rows = tile[found.rows[-1]] if found.rows else 1
            own = shared or registers(draft, stage, rows, machine, f"_{number}")
            product_stage(draft, number, kernel, own, rows, machine)
        else:
            plain_stage(draft, number, kernel, tile, machine)
    if any(map(contraction, kernel.products)):
        draft.add(schedule.FlushDenormals)
    return draft.ops
