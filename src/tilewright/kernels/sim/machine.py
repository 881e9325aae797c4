"""The state of a grid of cores that runs one program."""

from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Operation

from tilewright.ir import ttkernel
from tilewright.ir.chips import SPEEDS, Chip
from tilewright.ir.locations import describe
from tilewright.ir.ttkernel import COMPUTE, SINGLE, TRISCS, declared, name_of
from tilewright.kernels.configuration import AT_START, Need
from tilewright.kernels.formats import POISON
from tilewright.kernels.sim.actors import Actor, Event, Stamp, Stream
from tilewright.kernels.sim.buffers import RingBuffer
from tilewright.kernels.sim.dst import Dst
from tilewright.kernels.sim.hazards import Hazard
from tilewright.kernels.sim.memory import Dram
from tilewright.kernels.sim.semaphores import L1Semaphore, TensixSemaphore
from tilewright.kernels.tensors import paged, to_pages
from tilewright.runtime.arrays import Array
from tilewright.runtime.perfetto import Slice

_FIRST_BUFFER, _BUFFER_ALIGNMENT, _SEMAPHORE_BYTES = 0x10000, 64, 16


class Unpacked(NamedTuple):
    """What waits for math in SrcA and SrcB."""

    tiles: list[Array]
    stamp: Stamp
    op: Operation


def _addresses(buffers: Sequence[ttkernel.Op], chip: Chip) -> list[int]:
    sizes = [-(-op["pages"] * op["page_bytes"] // _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT for op in buffers]
    if sum(sizes) > chip.l1_bytes:
        largest = buffers[sizes.index(max(sizes))]
        message = f"the buffers need {sum(sizes):,} bytes, and a core of {chip.name} has {chip.l1_bytes:,}"
        raise Hazard.L1_OVERFLOW.at(largest, message, hint=f"{name_of(largest)} is the largest, at {max(sizes):,}")
    return [_FIRST_BUFFER + sum(sizes[:position]) for position in range(len(sizes))]


def _semaphore_address(op: ttkernel.Op) -> int:
    return int(op["index"] + 1) * _SEMAPHORE_BYTES


class Processor(Actor):
    """One of a core's five threads."""

    def __init__(self, core: "Core", role: str, thread: ttkernel.Op, slot: int, slots: int) -> None:
        name = "the thread" if role == SINGLE else f"the {role} thread"
        name += f" of core ({core.x}, {core.y})" * (len(core.machine.cores) > 1)
        super().__init__(name, (core.x, core.y), role, thread, slot, slots)
        self.core, self.configuration = core, dict(AT_START)
        #: The call that last set each part of the configuration.
        self.configured_at: dict[str, Operation] = {}

    def work(self, cycles: float) -> None:
        self.core.machine.record(self, self.role, self.cycle, cycles)
        self.cycle += cycles


class Core:
    def __init__(self, machine: "Machine", x: int, y: int) -> None:
        self.machine, self.x, self.y = machine, x, y
        self.threads: list[Processor] = []
        self.buffers = {op: RingBuffer(op, (x, y), start, machine.poison) for op, start in machine.addresses.items()}
        self._in_order, self._starts = list(self.buffers.values()), list(machine.addresses.values())
        self.semaphores = {
            _semaphore_address(op): L1Semaphore(name_of(op), op["initial"])
            for op in declared(machine.program, ttkernel.Semaphore)
        }
        # The NoC, by the role of the thread that uses it.
        self.links: dict[tuple[str, Stream], float] = {}
        self.multicasts: dict[str, Event] = {}
        self.unanswered: dict[str, Operation] = {}
        self.in_flight: defaultdict[str, deque[tuple[Core, Callable[[], None]]]] = defaultdict(deque)
        # Between its threads.
        self.mailboxes: defaultdict[tuple[str, str], deque[tuple[int, Stamp, Operation]]] = defaultdict(deque)
        self.tensix_semaphores: dict[str, TensixSemaphore] = {}
        self.src: deque[Unpacked] = deque()
        self.dst = Dst(machine.computing)
        self.unpack_address: tuple[RingBuffer, int] | None = None
        self.late_write: Operation | None = None

    def buffer_at(self, address: int) -> RingBuffer | None:
        position = bisect(self._starts, address)
        return self._in_order[position - 1] if position else None

    def send(self, t: Processor, to: "Core", land: Callable[[], None]) -> None:
        """It lands when the scheduler chooses, after all that the thread sent before."""
        self.in_flight[t.role].append((to, land))
        self.machine.senders.append(t)

    def value_of(self, op: ttkernel.Op) -> Any:
        """What a declaration stands for here."""
        if type(op) is ttkernel.RuntimeArg:
            return self.machine.runtime_args[op][self.y * self.machine.columns + self.x]
        if type(op) is ttkernel.Semaphore:
            return _semaphore_address(op)
        return op["value"] if type(op) is ttkernel.CompileTimeArg else self.buffers.get(op) or self.machine.tensors[op]


class Machine:
    def __init__(
        self,
        program: ttkernel.Op,
        chip: Chip,
        inputs: Sequence[Array],
        say: Callable[[str], None],
        *,
        poisoned: bool = True,
        traced: bool = False,
    ) -> None:
        self.program, self.chip, self.say, self.speeds = program, chip, say, SPEEDS[chip.architecture]
        self.poison, self.undefined = (POISON, np.nan) if poisoned else (0, 0.0)
        self.slices: list[Slice] | None = [] if traced else None
        self.columns, self.rows = int(program["columns"]), int(program["rows"])
        share = self.speeds.dram_bytes_per_second / self.speeds.hertz / (self.columns * self.rows)
        self.dram_bytes_per_cycle = min(share, self.speeds.noc_bytes_per_cycle)
        buffers, threads = declared(program, ttkernel.CircularBuffer), declared(program, ttkernel.Thread)
        self.addresses = dict(zip(buffers, _addresses(buffers, chip), strict=True))
        self.computing = next((each for each in threads if each["kind"] in (COMPUTE, SINGLE)), threads[0])
        self.fidelity = str(self.computing["math_fidelity"])
        self.runtime_args = {op: op["values"] for op in declared(program, ttkernel.RuntimeArg)}
        given = iter(inputs)
        self.tensors = {
            op: Dram(op, None if op["is_result"] else to_pages(paged(op), next(given), poisoned), self.poison)
            for op in declared(program, ttkernel.Tensor)
        }
        #: A thread for each signal that has been sent, until the scheduler takes it.
        self.senders: list[Processor] = []
        #: The first reduction that took in NaN.
        self.suspect: Operation | None = None
        self.effects: dict[Operation, dict[str, Hashable]] = {}
        self.needs: dict[tuple[Operation, str], list[Need]] = {}
        self.cores = [Core(self, x, y) for y in range(self.rows) for x in range(self.columns)]
        roles = [(each, role) for each in threads for role in (TRISCS if each["kind"] == COMPUTE else [each["kind"]])]
        widths, slot = [1 if role in TRISCS else len(Stream) for _, role in roles], 0
        for core in self.cores:
            for (thread, role), width in zip(roles, widths, strict=True):
                core.threads.append(Processor(core, role, thread, slot, sum(widths) * len(self.cores)))
                slot += width

    def record(self, t: Processor, track: str, start: float, cycles: float) -> None:
        """In a trace, each core is a process and each thread a track."""
        if self.slices is not None:
            name, hertz = t.op.name.removeprefix("ttkernel."), self.speeds.hertz
            details = {"cycles": round(cycles), "source": describe(t.op.location)}
            self.slices.append(Slice(f"core {t.place}", track, name, start / hertz, cycles / hertz, details))
