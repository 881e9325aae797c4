"""Default schedules for contractions: a tile of sums in registers, under a stretch of one panel in the L1 cache."""

import math
from typing import NamedTuple

from tilewright.ir import schedule
from tilewright.loops.draft import Draft, Formula, ceil, evenly, product, tile_sizes
from tilewright.loops.kernel import FusedKernel
from tilewright.loops.nest import Contraction, Nest, contraction
from tilewright.targets.cpu.machine import Machine

_ENOUGH_TASKS = 16
_TASK_PRODUCTS = 1 << 18
_LONGEST_SUM = 1024  # products added in a row, before the sum is set aside
_SHORTEST_SUM = 16
_MOST_VECTORS = 6
_STREAM_BYTES = 4096
_STREAMS, _WIDE = 16, 256
_SHALLOW = 128  # with no more terms than this, moving a product's operands takes about as long as its arithmetic


class Registers(NamedTuple):
    """A tile of sums."""

    rows: Formula
    vectors: Formula
    lanes: int

    @property
    def width(self) -> str:
        return product(self.vectors, self.lanes)


def as_product(nest: Nest) -> Contraction | None:
    """The nest as a contraction, if a register tile can load its right operand as vectors."""
    found = contraction(nest)
    last = len(nest.shape) - 1
    return found if found and found.right.data.offset.stride(last) in (1, None) else None


def _vectors(nest: Nest, machine: Machine) -> int:
    return machine.panel_width(nest.shape[-1], nest.result.dtype) // machine.lanes(nest.result.dtype)


def register_rows(nest: Nest, machine: Machine) -> int:
    return machine.register_rows(_vectors(nest, machine))


def registers(draft: Draft, nest: Nest, rows: int, machine: Machine, suffix: str = "") -> Registers:
    """For a tile of so many rows."""
    lanes, most = machine.lanes(nest.result.dtype), machine.vector_registers
    needed = ceil(nest.shape[-1], lanes)
    vectors = draft.knob(f"vectors{suffix}", _vectors(nest, machine), range(1, min(needed, _MOST_VECTORS) + 1))
    tall = draft.knob(f"rows{suffix}", evenly(rows, register_rows(nest, machine)), range(1, min(rows, most - 4) + 1))
    because = f"the sums, one row of a panel and one factor must fit in {most} vector registers"
    draft.require(f"{product(tall, vectors)} + {vectors} + 1 <= {most}", because)
    return Registers(tall, vectors, lanes)


def _sum_in_stretches(draft: Draft, number: int, nest: Nest, tile: Registers, passes: int, machine: Machine) -> Formula:
    """Tiles the reduction, so that each pass over rows finds a stretch of the panel in L1. Gives its last extent."""
    rank, size = len(nest.shape), nest.result.dtype.bytes
    terms = min(machine.l1_bytes * 3 // 4 // (draft.value(tile.width) * size), _LONGEST_SUM)
    terms = max(terms, 2 * _SHORTEST_SUM) if passes > 2 else _LONGEST_SUM
    dim = next(dim for dim in range(len(nest.reduction)) if math.prod(nest.reduction[dim + 1 :]) <= terms)
    extent, inner = nest.reduction[dim], math.prod(nest.reduction[dim + 1 :])
    multiple = 1 if inner > 1 or extent % 4 else 4
    best = min(evenly(extent, terms // inner, multiple), extent)
    sizes = (each for each in tile_sizes(extent, multiple, _LONGEST_SUM // inner) if each * inner >= _SHORTEST_SUM)
    depth = draft.knob(f"depth_{number}", best, sizes)
    stretch = product(depth, tile.vectors, inner * tile.lanes * size)
    draft.fit(stretch, machine.l2_bytes // 4, "two stretches of a panel must leave half of L2")
    for outer in range(dim):
        draft.add(schedule.Tile, stage=number, dim=rank + outer, size=1)
    if depth != extent:
        draft.add(schedule.Tile, stage=number, dim=rank + dim, size=depth)
    return depth if inner == 1 else nest.reduction[-1]


def _streams(nest: Nest, kernel: FusedKernel) -> bool:
    """Whether its right operand is large and is not packed. Then it is best read a few long rows at a time."""
    is_large = len(nest.reduction) == 1 and min(nest.shape[-1], *nest.reduction) >= _WIDE
    return is_large and not nest.panel and nest.shape == kernel.rows


def product_stage(draft: Draft, number: int, kernel: FusedKernel, tile: Registers, rows: int, machine: Machine) -> None:
    """For a task that has so many rows by default."""
    nest = kernel.stages[number]
    found, last = as_product(nest), len(nest.shape) - 1
    assert found
    if nest.panel == draft.value(tile.width):
        draft.add(schedule.Pack, stage=number, width=tile.width)
    depth: Formula = _STREAMS
    if _streams(nest, kernel):
        draft.add(schedule.Tile, stage=number, dim=last + 1, size=depth)
    else:
        draft.add(schedule.Tile, stage=number, dim=last, size=tile.width)
        depth = _sum_in_stretches(draft, number, nest, tile, ceil(rows, draft.value(tile.rows)), machine)
    draft.add(schedule.Vectorize, stage=number, dim=last, width=tile.lanes)
    draft.add(schedule.Unroll, stage=number, dim=last, factor=tile.vectors)
    if found.rows:
        draft.add(schedule.Unroll, stage=number, dim=found.rows[-1], factor=tile.rows)
    steps = [each for each in (1, 2, 3, 4) if nest.reduction[-1] % each == 0]
    unroll = draft.knob(f"unroll_{number}", 2 if 2 in steps and draft.value(depth) % 2 == 0 else 1, steps)
    draft.require(f"{depth} % {unroll} == 0", "a remainder would need a second copy of the register tile")
    draft.add(schedule.Unroll, stage=number, dim=len(nest.extents) - 1, factor=unroll)
    size, whole = found.sum_type.bytes, nest.shape == kernel.rows
    shallow = whole and math.prod(nest.reduction) <= _SHALLOW
    wanted = {
        "right": nest.panel and found.right.data.array.size * size > machine.l2_bytes // 4,
        "later": shallow and nest.result.size * size > machine.l2_bytes // 2,
    }
    offered = {"right": nest.panel, "later": whole and found.rows}
    flags = {
        what: draft.knob(f"prefetch_{what}_{number}", int(bool(wanted[what])), (0, 1))
        for what in wanted
        if offered[what]
    }
    if flags and nest.panel and rows <= draft.value(tile.rows):
        # A panel that is read once only streams. A whole stretch ahead, much of it would be another thread's.
        terms = ceil(_STREAM_BYTES, nest.panel * found.right.dtype.bytes)
        flags["ahead"] = draft.knob(f"ahead_{number}", terms, (ceil(terms, 4), ceil(terms, 2), terms * 2, terms * 4))
    if flags:
        draft.add(schedule.Prefetch, stage=number, **{"right": 0} | flags)


def panel_schedule(
    draft: Draft, kernel: FusedKernel, nest: Nest, machine: Machine
) -> tuple[Registers, dict[int, Formula]]:
    """Tasks of a block of rows by some panels. The block stays in the L2 cache while the panels stream past it."""
    found, last = as_product(nest), len(nest.shape) - 1
    assert found
    rows, size, depth = nest.shape[last - 1] if found.rows else 1, found.sum_type.bytes, math.prod(nest.reduction)
    width = _vectors(nest, machine) * machine.lanes(nest.result.dtype)
    count = ceil(nest.shape[last], width)
    row_bytes = min(depth, found.left.data.array.size // rows + 1) * size
    most = min(max(machine.l2_bytes // 2 // row_bytes, 128), machine.l1_bytes * 2 // (width * size))
    others = math.prod(nest.shape[: found.rows.start]) * count
    most = min(most, max(ceil(rows, ceil(_ENOUGH_TASKS, others)), _TASK_PRODUCTS // (depth * width), 24))
    block = evenly(rows, most, register_rows(nest, machine))
    tile = registers(draft, nest, min(block, rows), machine)
    tiles: dict[int, Formula] = dict.fromkeys(range(found.rows.start), 1)
    if found.rows:
        wanted = draft.knob("block", min(block, rows), tile_sizes(rows, most=4096) - {1, 2, 3})
        tiles[last - 1] = f"ceildiv({wanted}, {tile.rows}) * {tile.rows}"
    usual = evenly(count, min(ceil(count, 4), _STREAM_BYTES // (width * size))) if _streams(nest, kernel) else 1
    panels = draft.knob("panels", usual, tile_sizes(count, most=16))
    tiles[last] = product(tile.vectors, panels, tile.lanes)
    draft.fit(
        product(tiles.get(last - 1, 1), tiles[last], size),
        machine.l2_bytes // 2,
        "a task's sums must fit in half of L2",
    )
    return tile, tiles
