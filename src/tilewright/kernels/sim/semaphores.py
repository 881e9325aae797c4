"""The state of a semaphore, with enough of its history to find a race on it."""

from dataclasses import dataclass, field

import numpy as np

from tilewright.kernels.sim.actors import Event, Stamp
from tilewright.kernels.sim.hazards import Hazard


def _join(a: Stamp | None, b: Stamp) -> Stamp:
    return b if a is None else Stamp(np.maximum(a.clock, b.clock), max(a.cycle, b.cycle))


@dataclass
class L1Semaphore:
    name: str
    value: int
    #: Each value that it has had since it was last set, with all that came before that.
    history: list[tuple[int, Stamp | None]] = field(default_factory=list)
    last_set: Event | None = None
    #: Since the last set, by slot: the additions, and the multicasts that copy it.
    additions: dict[int, Event] = field(default_factory=dict)
    copies: dict[int, Event] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.history.append((self.value, None))

    def _check(self, event: Event, stamp: Stamp, verb: str, earlier: Event | None, did: str) -> None:
        if earlier is not None and stamp.clock[earlier.slot] < earlier.number:
            message = f"{event.by} {verb} {self.name}, and nothing orders that after {earlier.by}, which {did} it"
            raise Hazard.RACE.at(event.op, message, (earlier.op, "here"), hint="one of the two can be lost")

    def add(self, event: Event, stamp: Stamp, amount: int) -> None:
        self._check(event, stamp, "adds to", self.last_set, "sets")
        self.additions[event.slot] = event
        self._become(self.value + amount, stamp)

    def set(self, event: Event, stamp: Stamp, value: int) -> None:
        if value != self.value:
            self._check(event, stamp, "sets", self.last_set, "also sets")
            for did, earlier in ("adds to", self.additions), ("multicasts", self.copies):
                for each in earlier.values():
                    self._check(event, stamp, "sets", each, did)
            self.additions, self.copies, self.history = {}, {}, []
        self.last_set = event
        self._become(value, stamp)
        del self.history[:-1]

    def _become(self, value: int, stamp: Stamp) -> None:
        self.history.append((value, _join(self.history[-1][1] if self.history else None, stamp)))
        self.value = value

    def since(self, least: int) -> Stamp | None:
        """The stamp from when it first reached ``least``. A wait is not ordered after any later change."""
        del self.history[: next(n for n, (value, _) in enumerate(self.history) if value >= least)]
        return self.history[0][1]


@dataclass
class TensixSemaphore:
    most: int
    #: One for each post that has not been taken.
    posts: list[Stamp | None]
    taken: Stamp | None = None
