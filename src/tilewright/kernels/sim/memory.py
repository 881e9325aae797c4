"""Bytes that remember who has touched them, so that a race shows under any schedule."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tilewright.errors import KernelError
from tilewright.ir import ttkernel
from tilewright.kernels.sim.actors import Actor, Event, Stream
from tilewright.kernels.sim.hazards import Hazard
from tilewright.kernels.tensors import paged
from tilewright.runtime.arrays import Array

#: Accesses are filed under runs of so many bytes. They are still compared byte for byte.
LINE = 2048
_BARRIERS = {
    Stream.READS: "noc_async_read_barrier",
    Stream.DEPARTURES: "noc_async_writes_flushed or noc_async_write_barrier",
    Stream.WRITES: "noc_async_write_barrier",
    Stream.MULTICASTS: "noc_async_write_barrier",
}


class _Access(NamedTuple):
    start: int
    end: int
    writes: bool
    event: Event


class History:
    def __init__(self, name: str) -> None:
        self.name = name
        self._lines: defaultdict[int, list[_Access]] = defaultdict(list)

    def _conflict(self, t: Actor, verb: str, writes: bool, earlier: _Access) -> KernelError:
        by, stream = earlier.event.by, earlier.event.stream
        did = "writes" if earlier.writes else "reads"
        if stream is Stream.OWN:
            what = f"{verb} {self.name}, and nothing orders that after {by}, which {did} the same place"
            return t.fault(Hazard.RACE, what, (earlier.event.op, f"{by} {did} it here"))
        hazard = Hazard.READ_BEFORE_BARRIER if stream is Stream.READS and not writes else Hazard.RACE
        hint = f"{by} must first call {_BARRIERS[stream]}" + ", and then signal this one" * (by is not t)
        what = f"{verb} {self.name} while a transfer that {did} it may be under way"
        return t.fault(hazard, what, (earlier.event.op, f"{by} starts the transfer here"), hint=hint)

    def touch(self, t: Actor, start: int, end: int, writes: bool, event: Event | None = None, verb: str = "") -> None:
        """Records an access, and raises if it races with an earlier one. ``event`` is its NoC transfer, if any."""
        new, seen = _Access(start, end, writes, event or t.now()), t.clock.item
        for line in range(start // LINE, (end - 1) // LINE + 1):
            kept = [new]
            for old in self._lines[line]:
                if old.start < end and start < old.end:
                    if (writes or old.writes) and seen(old.event.slot) < old.event.number:
                        raise self._conflict(t, verb or ("writes" if writes else "reads"), writes, old)
                    is_covered = start <= max(old.start, line * LINE) and min(old.end, (line + 1) * LINE) <= end
                    if is_covered and (writes or (not old.writes and old.event.slot == new.event.slot)):
                        continue
                kept.append(old)
            self._lines[line] = kept


class Memory(History):
    def __init__(self, name: str, size: int, poison: int) -> None:
        super().__init__(name)
        self.data, self.is_written, self._poison = np.full(size, poison, np.uint8), np.zeros(size, np.bool_), poison

    def read(self, t: Actor, start: int, size: int, event: Event | None = None) -> Array:
        """A part of it may be poison, as in the last tile of a row."""
        self.touch(t, start, start + size, False, event)
        if not self.is_written[start] and not self.is_written[start : start + size].any():
            raise t.fault(Hazard.UNINITIALIZED_READ, f"reads a part of {self.name} that nothing has written")
        return self.data[start : start + size]

    def write(self, t: Actor, start: int, data: Array, event: Event | None = None) -> None:
        self.touch(t, start, end := start + data.size, True, event)
        self.data[start:end], self.is_written[start:end] = data.reshape(-1), True

    def forget(self, t: Actor, start: int, size: int) -> None:
        self.touch(t, start, end := start + size, True, verb="frees a page of")
        self.data[start:end], self.is_written[start:end] = self._poison, False


class Dram:
    """A tensor. An argument cannot be written, so it needs no history."""

    def __init__(self, op: ttkernel.Op, pages: Array | None, poison: int) -> None:
        self.op, self.name, self.paged = op, ttkernel.name_of(op), paged(op)
        self.pages, self.page_bytes = self.paged.pages, self.paged.page_bytes
        self.result = Memory(self.name, self.pages * self.page_bytes, poison) if pages is None else None
        self.data: Array = self.result.data if self.result else np.reshape(pages, -1)  # type: ignore[arg-type]

    def read(self, t: Actor, start: int, size: int, event: Event) -> Array:
        return self.result.read(t, start, size, event) if self.result else self.data[start : start + size]

    def write(self, t: Actor, start: int, data: Array, event: Event) -> None:
        if self.result is None:
            hint = "make a result with empty(), and write to that"
            raise t.fault(Hazard.BAD_TRANSFER, f"writes to {self.name}, which is an argument", hint=hint)
        self.result.write(t, start, data, event)
