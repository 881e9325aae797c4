"""Estimates a kernel's time from its compute, DRAM and NoC work.

Its rates are in ``cost.json``, which `benchmarks/fit_costs.py` fits to timings of real cards.
"""

import json
import math
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

from tilewright.ir.chips import CYCLES_PER_MULTIPLY, LINK_BYTES_PER_SECOND, SPEEDS, Chip
from tilewright.ir.ttnn import DRAM, TILE, TILE_SIDE
from tilewright.targets.tenstorrent.buffers import Buffer, Kernel, divide_up

FIT: dict[str, Any] = json.loads((resources.files("tilewright.targets.tenstorrent") / "cost.json").read_text())
# No profile has transfers. One is taken to cost a call and a pass over its bytes, which the host also converts.
_TRANSFER_SECONDS, _TRANSFER_BYTES_PER_SECOND = 50e-6, 4e9
# Nor has any a collective. One is taken to cost a handshake, and its bytes at the peak of one link.
_COLLECTIVE_SECONDS = 20e-6
#: The families of the products that stream a weight past one row of tiles, from interleaved DRAM or from its banks.
STREAMED, FROM_BANKS = "streamed product", "banked product"
# The share of DRAM's peak that each achieves as a whole: 190 and 240 of Wormhole's 288 GB/s, by section 4.6.1 of
# tt-metal's tech_reports/LLMs/llms.md. It has no figures for Blackhole, which is taken to reach the same shares.
_ACHIEVED = {STREAMED: 190 / 288, FROM_BANKS: 240 / 288}


class Work(NamedTuple):
    """Each term is in cycles, once it has been multiplied by its rate."""

    launch: float
    #: Of one core: the multiplier at its peak, and the tiles that it passes through its other units.
    multiplies: float
    tiles: float
    #: And the rows that it makes of tiles.
    rows: float
    #: All the bytes of DRAM, at its peak.
    dram: float
    #: Of one core, for its reader and for its writer: the bytes at the peak of one link, and the pages.
    read: float
    pages_read: float
    written: float
    pages_written: float


class Estimate(NamedTuple):
    seconds: float
    #: The largest part: compute, dram, noc, launch, ethernet or host.
    bound: str


def form_of(kernel: Kernel) -> str:
    """Its family, and where ttnn has several kernels for that, which."""
    out, x = kernel.writes, kernel.reads[0] if kernel.reads else kernel.writes
    assert out and x
    form = ""
    if kernel.family in ("tilize", "untilize") and (out.shape[-1] % TILE_SIDE or out.shape[-2] % TILE_SIDE):
        form = "ragged"
    elif kernel.family in ("halo", "permute", "concat", "copy") and x.held.layout != TILE:
        form = "rows"
    elif kernel.family == "permute" and sorted(x.shape[-2:]) != sorted(out.shape[-2:]):
        form = "across tiles" if x.shape[-1] == out.shape[-1] else "scattered"
    elif kernel.family == "binary" and [each.shape for each in kernel.reads] != [out.shape] * 2:
        form = "broadcast"
    elif kernel.family == "shard":
        form = "local" if x.place.is_sharded and out.place.is_sharded else "rows" * (out.held.layout != TILE)
    return f"{kernel.family}, {form}" if form else kernel.family


def work_of(kernel: Kernel, chip: Chip) -> Work:
    speeds, out = SPEEDS[chip.architecture], kernel.writes
    assert out is not None
    sharded = [each.place for each in (out, *kernel.reads) if each.place.is_sharded]
    if kernel.family == "shard" and not out.place.is_sharded:  # it may write only a band of its result
        out = out._replace(shape=kernel.reads[0].shape)
    cores = kernel.cores or (sharded[0].rows * sharded[0].columns if sharded else min(chip.cores, out.pages))
    sides: list[list[tuple[Buffer, float]]] = [
        list(zip(kernel.reads, kernel.passes or (1,) * len(kernel.reads), strict=True)),
        [(out, 1)],
    ]
    tiles = max(math.ceil(each.bytes * times / each.tile_bytes / cores) for side in sides for each, times in side)
    dram: float = sum(each.bytes * times for side in sides for each, times in side if each.place == DRAM)
    moved = []
    for side in sides:
        # A core works on its own shard where it lies.
        pages = [(x, divide_up(x.pages, cores) * times) for x, times in side if x.place not in sharded[:1]]
        moved.append(sum(count * x.bytes / x.pages for x, count in pages) / speeds.noc_bytes_per_cycle)
        moved.append(sum(count for _, count in pages))
    dram *= speeds.hertz / speeds.dram_bytes_per_second
    untilized = [x for x in kernel.reads[:1] if x.held.layout == TILE and out.held.layout != TILE]
    rows = sum(divide_up(x.tile_grid[0], cores) * TILE_SIDE * times for x, times in sides[0] if x in untilized)
    return Work(1, kernel.multiplies * CYCLES_PER_MULTIPLY, tiles, rows, dram, *moved)


def parts_of(work: Any, rates: Any) -> dict[str, Any]:
    """In cycles. The arguments are `Work`, of numbers or of arrays."""
    reader = rates.read * work.read + rates.pages_read * work.pages_read
    writer = rates.written * work.written + rates.pages_written * work.pages_written
    return {
        "launch": rates.launch * work.launch,
        "compute": rates.multiplies * work.multiplies + rates.tiles * work.tiles + rates.rows * work.rows,
        "dram": rates.dram * work.dram,
        "noc": _overlapped(reader, writer),
    }


def _overlapped(*cycles: Any) -> Any:
    """Things that go on at once take a little longer than the longest."""
    return sum(each**2 for each in cycles) ** 0.5


def cycles_of(parts: Mapping[str, Any]) -> Any:
    return parts["launch"] + _overlapped(parts["compute"], parts["dram"], parts["noc"])


def _streaming(kernel: Kernel, chip: Chip) -> Estimate:
    """The achieved bandwidth includes what overlapping loses, so only the longest part counts."""
    rates = Work(*FIT["rates"]["product"])._replace(dram=1 / _ACHIEVED[kernel.family])
    if kernel.family == FROM_BANKS:  # a core reads its bank in long bursts, and not tile by tile
        rates = rates._replace(tiles=0, read=0, pages_read=0)
    parts = parts_of(work_of(kernel, chip), rates)
    cycles = parts["launch"] + max(parts["compute"], parts["dram"], parts["noc"])
    return Estimate(cycles / SPEEDS[chip.architecture].hertz, max(parts, key=parts.__getitem__))


def estimate(kernel: Kernel, chip: Chip) -> Estimate:
    """Without the gap before it, which is `dispatch_seconds`."""
    if kernel.is_transfer:
        moved = kernel.writes or kernel.reads[0]
        return Estimate(_TRANSFER_SECONDS + moved.bytes / _TRANSFER_BYTES_PER_SECOND, "host")
    if kernel.sent:
        return Estimate(_COLLECTIVE_SECONDS + kernel.sent / LINK_BYTES_PER_SECOND[chip.architecture], "ethernet")
    if kernel.family in _ACHIEVED:
        return _streaming(kernel, chip)
    known = FIT["rates"]
    parts = parts_of(work_of(kernel, chip), Work(*known.get(form_of(kernel), known.get(kernel.family, known[""]))))
    return Estimate(cycles_of(parts) / SPEEDS[chip.architecture].hertz, max(parts, key=parts.__getitem__))


def is_fitted(kernel: Kernel) -> bool:
    """Whether any profile has its family."""
    return kernel.family in FIT["rates"]


def dispatch_seconds(kernel: Kernel, *, traced: bool) -> float:
    return 0.0 if kernel.is_transfer else float(FIT["gap_seconds"]["traced" if traced else "dispatched"])
