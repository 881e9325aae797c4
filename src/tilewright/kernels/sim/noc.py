"""What a data thread does to memory: transfers over the NoC, and its own loads and stores.

A transfer's bytes move when it starts, but it counts as under way until its barrier. Whatever could tell the difference
is a hazard, and is reported whether or not this schedule would have gone wrong.
"""

from typing import NamedTuple

import numpy as np

from tilewright.ir.chips import DRAM_ALIGNMENT, L1_ALIGNMENT
from tilewright.ir.ttkernel import PACK, UNPACK
from tilewright.kernels.formats import FORMATS, decode_tiles, encode_rows, encode_tiles
from tilewright.kernels.sim.actors import Stream, Waiting, handles
from tilewright.kernels.sim.buffers import RingBuffer
from tilewright.kernels.sim.hazards import Hazard, count
from tilewright.kernels.sim.machine import Core, Processor
from tilewright.kernels.sim.memory import Dram
from tilewright.kernels.tensors import extent

_CYCLES_TO_START, _CYCLES_TO_DRAM, CYCLES_TO_A_CORE, _CYCLES_A_WORD = 40, 400, 100, 2


class InDram(NamedTuple):
    tensor: Dram
    page: int
    offset: int


class OnCores(NamedTuple):
    cores: list[Core]
    address: int
    is_multicast: bool


def _in_l1(t: Processor, core: Core, address: int, size: int, writes: bool) -> tuple[RingBuffer, int]:
    if (cb := core.buffer_at(address)) is None:
        hint = "take addresses from get_write_ptr and get_read_ptr"
        hint = "only the noc_semaphore calls take a semaphore" if address in core.semaphores else hint
        raise t.fault(Hazard.OVERRUN, f"uses the address {address:#x}, which is in no buffer", hint=hint)
    cb.check(t, address - cb.address, size, writes)
    return cb, address - cb.address


def targets(t: Processor, place: InDram | OnCores, cores: int | None = None) -> list[Core]:
    """``cores`` is the count that a multicast is given."""
    if isinstance(place, InDram) or place.is_multicast != (cores is not None):
        needed = "get_noc_addr" if cores is None else "get_noc_multicast_addr"
        raise t.fault(Hazard.BAD_TRANSFER, f"needs an address from {needed} here")
    found = [each for each in place.cores if cores is None or each is not t.core]
    if cores is not None and (cores != len(found) or not found):
        what = f"multicasts to {count(len(found), 'other core')}" + f", and counts on {cores}" * bool(found)
        raise t.fault(Hazard.BAD_TRANSFER, what, hint="the barrier would wait for the wrong number of answers")
    return found


def _remote_ends(
    t: Processor, place: InDram | OnCores, address: int, size: int, writes: bool, cores: int | None = None
) -> list[tuple[Dram | RingBuffer, int]]:
    from_dram = isinstance(place, InDram) and not writes
    alignment = DRAM_ALIGNMENT[t.core.machine.chip.architecture] if from_dram else L1_ALIGNMENT
    if size < 1:
        raise t.fault(Hazard.BAD_TRANSFER, f"moves {size} bytes")
    if ((place.offset if isinstance(place, InDram) else place.address) - address) % alignment:
        raise t.fault(Hazard.BAD_TRANSFER, f"moves bytes between addresses that differ modulo {alignment}")
    if isinstance(place, OnCores) or cores is not None:
        return [_in_l1(t, core, place[1], size, writes) for core in targets(t, place, cores)]
    x, page, offset = place
    if not 0 <= page < x.pages:
        raise t.fault(Hazard.BAD_TRANSFER, f"uses page {page} of {x.name}, which has {count(x.pages, 'page')}")
    if not 0 <= offset <= x.page_bytes - size:
        what = f"uses bytes {offset} to {offset + size} of a page of {x.name}, which has {x.page_bytes}"
        raise t.fault(Hazard.BAD_TRANSFER, what, hint="the next page is in another bank, so move each on its own")
    return [(x, page * x.page_bytes + offset)]


def _check_format(t: Processor, place: InDram | OnCores, cb: RingBuffer, is_computed_on: bool) -> None:
    if is_computed_on and isinstance(place, InDram) and (format := place.tensor.paged.format) != cb.format:
        what = f"moves bytes between {place.tensor.name}, which is {format}, and {cb.name}, which is {cb.format}"
        raise t.fault(Hazard.STALE_FORMAT, what, hint="the NoC converts nothing, so give both one format")


def _schedule(t: Processor, stream: Stream, place: InDram | OnCores, size: int) -> tuple[float, float]:
    """The cycles in which the transfer leaves and lands. A thread's transfers in one direction take turns."""
    machine, is_dram = t.core.machine, isinstance(place, InDram)
    t.cycle += _CYCLES_TO_START
    start = max(t.cycle, t.core.links.get((t.role, stream), 0))
    cycles = size / (machine.dram_bytes_per_cycle if is_dram else machine.speeds.noc_bytes_per_cycle)
    machine.record(t, f"{t.role}'s {'reads' if stream is Stream.READS else 'writes'}", start, cycles)
    t.core.links[t.role, stream] = start + cycles
    return start + cycles, start + cycles + (_CYCLES_TO_DRAM if is_dram else CYCLES_TO_A_CORE)


@handles()
def noc_async_read(t: Processor, source: InDram | OnCores, address: int, size: int) -> None:
    ((memory, start),) = _remote_ends(t, source, address, size, False)
    if landing := t.core.buffer_at(address):
        _check_format(t, source, landing, UNPACK in landing.front.roles)
    cb, offset = _in_l1(t, t.core, address, size, True)
    event = t.start(Stream.READS, _schedule(t, Stream.READS, source, size)[1])
    cb.write(t, offset, memory.read(t, start, size, event), event)


@handles("noc_async_write", "noc_async_write_multicast")
def _write(t: Processor, address: int, destination: InDram | OnCores, size: int, cores: int | None = None) -> None:
    ends = _remote_ends(t, destination, address, size, True, cores)
    cb, offset = _in_l1(t, t.core, address, size, False)
    _check_format(t, destination, cb, PACK in cb.back.roles)
    leaves, lands = _schedule(t, Stream.WRITES, destination, size)
    data = cb.read(t, offset, size, departure := t.start(Stream.DEPARTURES, leaves))
    event = t.start(Stream.WRITES if cores is None else Stream.MULTICASTS, lands)
    for memory, start in ends:
        memory.write(t, start, data, event)
    if cores is not None:
        t.core.multicasts[t.role] = departure


handles("noc_async_read_page")(lambda t, page, x, address: noc_async_read(t, InDram(x, page, 0), address, x.page_bytes))
handles("noc_async_write_page")(lambda t, page, x, address: _write(t, address, InDram(x, page, 0), x.page_bytes))
handles("noc_async_read_barrier")(lambda t: t.finish(Stream.READS))
handles("noc_async_writes_flushed")(lambda t: t.finish(Stream.DEPARTURES))


def until_signals_land(t: Processor) -> Waiting | None:
    return Waiting("its signals to land") if t.core.in_flight[t.role] else None


@handles(wait=until_signals_land)
def noc_async_write_barrier(t: Processor) -> None:
    t.finish(Stream.DEPARTURES, Stream.WRITES, Stream.MULTICASTS)


@handles()
def get_noc_multicast_addr(t: Processor, x0: int, y0: int, x1: int, y1: int, address: int) -> OnCores:
    machine = t.core.machine
    for x, y in (x0, y0), (x1, y1):
        if not (0 <= x < machine.columns and 0 <= y < machine.rows):
            raise t.fault(Hazard.BAD_TRANSFER, f"names core ({x}, {y}) of a {machine.columns}×{machine.rows} grid")
    if x0 > x1 or y0 > y1:
        raise t.fault(Hazard.BAD_TRANSFER, "must name a rectangle's lowest corner first")
    places = (y * machine.columns + x for y in range(y0, y1 + 1) for x in range(x0, x1 + 1))
    return OnCores([machine.cores[each] for each in places], address, True)


@handles()
def get_noc_addr(t: Processor, x: int, y: int, address: int) -> OnCores:
    return get_noc_multicast_addr(t, x, y, x, y, address)._replace(is_multicast=False)


handles("get_page_noc_addr")(lambda t, tensor, page, offset: InDram(tensor, page, offset or 0))
handles("get_absolute_logical_x")(lambda t: t.core.x)
handles("get_absolute_logical_y")(lambda t: t.core.y)


def _local_word(t: Processor, address: int, size: int, writes: bool) -> tuple[RingBuffer, int]:
    if address % 4:
        raise t.fault(Hazard.BAD_TRANSFER, f"uses the address {address:#x}, which is not a multiple of 4")
    return _in_l1(t, t.core, address, size, writes)


@handles()
def fill_page(t: Processor, like: RingBuffer, address: int, value: float) -> None:
    cb, offset = _local_word(t, address, like.page_bytes, True)
    word = np.zeros(4, np.uint8) if FORMATS[like.format].block_bits else encode_rows(np.full(4, value), like.format)
    cb.write(t, offset, np.resize(word, like.page_bytes))
    t.work(like.page_bytes // 4 * _CYCLES_A_WORD)


@handles()
def fill_padding(t: Processor, tensor: Dram, page: int, address: int, value: float) -> None:
    cb, offset = _local_word(t, address, tensor.page_bytes, True)
    rows, columns = extent(tensor.paged, page)
    (tile,) = decode_tiles(cb.read(t, offset, tensor.page_bytes), tensor.paged.format)
    if padding := tile.size - rows * columns:
        tile[rows:], tile[:, columns:] = value, value
        cb.write(t, offset, encode_tiles(tile, tensor.paged.format))
        t.work(padding * _CYCLES_A_WORD)


@handles()
def l1_load(t: Processor, address: int) -> int:
    cb, offset = _local_word(t, address, 4, False)
    t.cycle += _CYCLES_A_WORD
    return int(cb.read(t, offset, 4).view(np.int32)[0])


@handles()
def l1_store(t: Processor, address: int, value: int) -> None:
    cb, offset = _local_word(t, address, 4, True)
    t.cycle += _CYCLES_A_WORD
    cb.write(t, offset, np.array([value], np.int32).view(np.uint8))
