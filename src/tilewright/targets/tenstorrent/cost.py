"""Estimates a kernel's time from its compute, DRAM and NoC work, and roughly that of a hoisted function.

Its rates are in ``cost.json``, which `benchmarks/fit_costs.py` fits to timings of real cards.
"""

import json
import math
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Operation
from xdsl.traits import SymbolTable

from tilewright.graph.algebra.costs import product_sizes
from tilewright.ir.chips import CYCLES_PER_MULTIPLY, LINK_BYTES_PER_SECOND, SPEEDS, Chip
from tilewright.ir.host import REASON
from tilewright.ir.ttnn import DRAM, TILE, TILE_SIDE
from tilewright.ir.types import spec_of
from tilewright.targets.tenstorrent.buffers import DeviceLaunch, divide_up

FIT: dict[str, Any] = json.loads((resources.files("tilewright.targets.tenstorrent") / "cost.json").read_text())
# No profile has transfers. One is taken to cost a call and a pass over its bytes, which the host also converts.
_TRANSFER_SECONDS, _TRANSFER_BYTES_PER_SECOND = 50e-6, 4e9
# No profile has a collective either. One is taken to cost a handshake, and its bytes at the peak of one link.
_COLLECTIVE_SECONDS = 20e-6
# The host's rates are assumptions too: a few cores running torch.
_OP_SECONDS, _BYTES_PER_SECOND, _FLOPS = 5e-6, 10e9, 100e9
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


def form_of(kernel: DeviceLaunch) -> str:
    """The launch's family, and which of its kernels this is if ttnn has several."""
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


def work_of(kernel: DeviceLaunch, chip: Chip) -> Work:
    speeds, out = SPEEDS[chip.architecture], kernel.writes
    assert out is not None
    sharded = [each.place for each in (out, *kernel.reads) if each.place.is_sharded]
    if kernel.family == "shard" and not out.place.is_sharded:  # it may write only a band of its result
        out = out._replace(shape=kernel.reads[0].shape)
    cores = kernel.cores or (sharded[0].rows * sharded[0].columns if sharded else min(chip.cores, out.pages))
    sides: Any = [[*zip(kernel.reads, kernel.passes or (1,) * len(kernel.reads), strict=True)], [(out, 1)]]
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


def estimate(kernel: DeviceLaunch, chip: Chip) -> Estimate:
    """The launch's own time, without the gap before it, which is `dispatch_seconds`."""
    if kernel.is_transfer:
        moved = kernel.writes or kernel.reads[0]
        return Estimate(_TRANSFER_SECONDS + moved.bytes / _TRANSFER_BYTES_PER_SECOND, "host")
    if kernel.sent:
        return Estimate(_COLLECTIVE_SECONDS + kernel.sent / LINK_BYTES_PER_SECOND[chip.architecture], "ethernet")
    known, is_streamed = FIT["rates"], kernel.family in _ACHIEVED
    rates = Work(*known.get(form_of(kernel), known.get(kernel.family, known[""])))
    if is_streamed:
        rates = Work(*known["product"])._replace(dram=1 / _ACHIEVED[kernel.family])
    if kernel.family == FROM_BANKS:  # a core reads its bank in long bursts, and not tile by tile
        rates = rates._replace(tiles=0, read=0, pages_read=0)
    parts = parts_of(work_of(kernel, chip), rates)
    # A stream's achieved bandwidth includes what overlapping loses, so only its longest part counts.
    cycles = parts["launch"] + max(parts["compute"], parts["dram"], parts["noc"]) if is_streamed else cycles_of(parts)
    return Estimate(cycles / SPEEDS[chip.architecture].hertz, max(parts, key=parts.__getitem__))


def dispatch_seconds(kernel: DeviceLaunch, *, traced: bool) -> float:
    return 0.0 if kernel.is_transfer else float(FIT["gap_seconds"]["traced" if traced else "dispatched"])


def total_seconds(kernels: Sequence[DeviceLaunch], chip: Chip, *, traced: bool) -> float:
    return sum(estimate(each, chip).seconds + dispatch_seconds(each, traced=traced) for each in kernels)


def hoisted_ops(call: func.CallOp) -> list[Operation]:
    callee = SymbolTable.lookup_symbol(call, call.callee)
    assert isinstance(callee, func.FuncOp)
    ops = (op for op in callee.body.block.ops if REASON in op.attributes)
    return [op for op in ops if op.results and isinstance(op.result_types[0], TensorType)]


def op_seconds(op: Operation) -> float:
    """A loop counts as one pass over its operands."""
    flops = 2 * math.prod(product_sizes(op) or [0])
    moved = sum(spec_of(value).bytes for value in (*op.operands, *op.results) if isinstance(value.type, TensorType))
    return _OP_SECONDS + max(moved / _BYTES_PER_SECOND, flops / _FLOPS)


def host_seconds(call: func.CallOp) -> float:
    return sum(map(op_seconds, hoisted_ops(call)))
