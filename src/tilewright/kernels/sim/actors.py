"""A thread's place in the order of events, and the table of what a thread does for each call.

Order is tracked with vector clocks. A thread counts its own steps in one slot. A data thread also counts each kind of
transfer that it starts in a slot of its own, and its clock takes up that count only at the matching barrier.
"""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import numpy as np
from xdsl.ir import Operation

from tilewright.errors import KernelError
from tilewright.ir import ttkernel
from tilewright.kernels.sim.hazards import Hazard
from tilewright.runtime.arrays import Array

_F = TypeVar("_F", bound=Callable[..., Any])


class Stream(IntEnum):
    OWN = 0
    READS = 1
    #: Writes, as they leave L1 and as they land.
    DEPARTURES = 2
    WRITES = 3
    MULTICASTS = 4
    #: Changes to other cores' semaphores.
    SIGNALS = 5


class Stamp(NamedTuple):
    """A thread's vector clock and cycle at a release. A thread that acquires it is ordered after that release."""

    clock: Array
    cycle: float


class Event(NamedTuple):
    """An access that a thread made, or a transfer that it started, with its count in a slot of the clock."""

    slot: int
    number: int
    by: "Actor"
    op: Operation

    @property
    def stream(self) -> Stream:
        return Stream(self.slot - self.by.slot)


class Waiting(NamedTuple):
    what: str
    #: The threads of the same core that could end the wait. Empty if that is not known.
    on: Iterable[str] = ()


class Actor:
    """A thread as memories, buffers and semaphores see it. `machine.Processor` adds the core around it."""

    def __init__(
        self, name: str, place: tuple[int, int], role: str, thread: ttkernel.Op, slot: int, slots: int
    ) -> None:
        self.name, self.place, self.role, self.thread, self.slot = name, place, role, thread, slot
        self.clock, self.cycle = np.zeros(slots, np.int32), 0.0
        self.clock[slot] = 1
        #: The call that it is at.
        self.op: Any = thread
        #: The last transfer of each kind that it started, and the cycle in which that ends.
        self.started: dict[Stream, tuple[Event, float]] = {}

    def __str__(self) -> str:
        return self.name

    def now(self) -> Event:
        return Event(self.slot, self.clock.item(self.slot), self, self.op)

    def start(self, stream: Stream, ends: float) -> Event:
        number = self.started[stream][0].number + 1 if stream in self.started else 1
        self.started[stream] = (event := Event(self.slot + stream, number, self, self.op)), ends
        return event

    def finish(self, *streams: Stream) -> None:
        for event, ends in (self.started[each] for each in streams if each in self.started):
            self.clock[event.slot], self.cycle = event.number, max(self.cycle, ends)

    def release(self) -> Stamp:
        stamp = Stamp(self.clock.copy(), self.cycle)
        self.clock[self.slot] += 1
        return stamp

    def acquire(self, stamp: Stamp | None) -> None:
        if stamp is not None:
            np.maximum(self.clock, stamp.clock, out=self.clock)
            self.cycle = max(self.cycle, stamp.cycle)

    def fault(self, hazard: Hazard, what: str, *notes: tuple[Operation, str], hint: str = "") -> KernelError:
        return hazard.at(self.op, f"{self} {what}", *notes, hint=hint)


class Handler(NamedTuple):
    #: Both take the thread, and then the call's arguments.
    run: Callable[..., Any]
    wait: Callable[..., Waiting | None] | None


#: By the call's name and the thread's role. A role of None stands for each thread that has no entry of its own.
HANDLERS: dict[tuple[str, str | None], Handler] = {}


def handles(
    *names: str, role: str | None = None, wait: Callable[..., Waiting | None] | None = None
) -> Callable[[_F], _F]:
    """By default a function handles the call that has its name. The call is not made while ``wait`` gives a reason."""

    def enter(function: _F) -> _F:
        HANDLERS.update({(name, role): Handler(function, wait) for name in names or [function.__name__]})
        return function

    return enter
