"""The state of a grid of cores that runs one program."""

from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Operation

from tilewright.ir import ttkernel
from tilewright.ir.chips import SPEEDS, Chip
from tilewright.ir.ttkernel import COMPUTE, SINGLE, TRISCS, declared, name_of
from tilewright.kernels.configuration import Need
from tilewright.kernels.formats import POISON
from tilewright.kernels.sim.buffers import Buffer
from tilewright.kernels.sim.dst import Dst
from tilewright.kernels.sim.hazards import Hazard
from tilewright.kernels.sim.memory import Dram
from tilewright.kernels.sim.processors import Event, Processor, Stamp, Stream
from tilewright.kernels.sim.signals import Semaphore, TensixSemaphore
from tilewright.kernels.sim.tensix import Unpacked
from tilewright.kernels.tensors import paged, to_pages
from tilewright.runtime.arrays import Array

_FIRST_BUFFER, _BUFFER_ALIGNMENT, _SEMAPHORE_BYTES = 0x10000, 64, 16


class Slice(NamedTuple):
    """A stretch of time in a trace."""

    core: tuple[int, int]
    track: str
    op: Operation
    start: float
    cycles: float


def _addresses(buffers: Sequence[ttkernel.Op], chip: Chip) -> list[int]:
    sizes = [-(-op["pages"] * op["page_bytes"] // _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT for op in buffers]
    if sum(sizes) > chip.l1_bytes:
        largest = buffers[sizes.index(max(sizes))]
        message = f"the buffers need {sum(sizes):,} bytes, and a core of {chip.name} has {chip.l1_bytes:,}"
        raise Hazard.L1_OVERFLOW.at(largest, message, hint=f"{name_of(largest)} is the largest, at {max(sizes):,}")
    return [_FIRST_BUFFER + sum(sizes[:position]) for position in range(len(sizes))]


def _semaphore_address(op: ttkernel.Op) -> int:
    return int(op["index"] + 1) * _SEMAPHORE_BYTES


class Core:
    def __init__(self, machine: "Machine", x: int, y: int) -> None:
        self.machine, self.x, self.y = machine, x, y
        self.threads: list[Processor] = []
        self.buffers = {op: Buffer(op, address, machine.poison) for op, address in machine.addresses.items()}
        self._in_order, self._starts = list(self.buffers.values()), list(machine.addresses.values())
        self.semaphores = {
            _semaphore_address(op): Semaphore(name_of(op), op["initial"])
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
        self.unpack_address: tuple[Buffer, int] | None = None
        self.late_write: Operation | None = None

    def buffer_at(self, address: int) -> Buffer | None:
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
        if self.slices is not None:
            self.slices.append(Slice((t.core.x, t.core.y), track, t.op, start, cycles))
