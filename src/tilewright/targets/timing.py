"""What ``bench``, the profile and the tuner need of an executable."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Executable, Weights
from tilewright.targets.schedules import Schedules

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from tilewright.ir import schedule
    from tilewright.loops.kernel import FusedKernel


class KernelFacts(NamedTuple):
    name: str
    #: Equal for kernels that compute the same, however they are scheduled. A procedure has none.
    fingerprint: str
    #: What it works on, such as ``128x768 / 3072`` for a product that sums 3,072 terms.
    extents: str
    flops: int
    #: What one call must read and write.
    bytes: int


class Log:
    """Where and when each run of tasks ran, in one call."""

    RECORD = np.dtype([(name, np.int64) for name in ("call", "thread", "start", "end")])
    WHOLE = -1  # the thread of the record that covers a kernel from its start to its last task's end

    def __init__(self, room: int) -> None:
        self.records = np.zeros(room, self.RECORD)
        #: How many there would have been, with room for all.
        self.count = 0
        self.seconds_per_tick = 0.0


class Roofline(NamedTuple):
    flops: float
    #: Bytes a second, read from memory.
    memory: float

    def share(self, flops: float, bytes: float) -> float:
        """How near to the roof those rates are. It is above 1 for a kernel that works within the caches."""
        return max(flops / self.flops, bytes / self.memory)


class Timed(Executable):
    """Its artifact is a `ScheduledArtifact`."""

    threads: int
    kernels: Sequence[KernelFacts]
    #: For each call of a kernel in the program's text: the kernel's position, and the module that it came from.
    calls: Sequence[tuple[int, str]]
    #: The multiplications and additions of the main function's sums of products.
    flops: int
    #: The positions of the arguments that a call writes over.
    written: Collection[int]
    schedules: Schedules
    #: Names the device in the tuning file.
    device_key: str

    @abstractmethod
    def __call__(self, arguments: dict[int, Array], weights: Weights, log: Log | None = None) -> Sequence[Array]: ...

    @abstractmethod
    def peak_flops(self) -> float:
        """This and `memory_speed` are measured now, per second."""

    @abstractmethod
    def memory_speed(self) -> float: ...

    @abstractmethod
    def with_schedules(self, schedules: Schedules) -> "Timed": ...

    def wait(self) -> None:
        """Until the device has done all that calls have asked of it."""

    def scheduled_module(self) -> "ModuleOp":
        """The program at the stage ``schedule``."""
        return self.artifact.recipe.lower(self.artifact.module(), "schedule")  # type: ignore[no-any-return]

    def default_schedule(self, name: str, kernel: "FusedKernel") -> "schedule.Sequence":
        from tilewright.loops.choose_schedules import sequence_of

        return sequence_of(name, kernel, self.artifact.recipe.default_schedule(kernel))

    @abstractmethod
    def load_scheduled(self, module: "ModuleOp") -> Callable[[dict[int, Array], Weights, Log | None], Sequence[Array]]:
        """Compiles another module of that stage, for the same device. It may refuse a schedule as unsupported."""


class Trial(NamedTuple):
    """A program, with a call to time it on."""

    program: Timed
    arguments: dict[int, Array]
    weights: Weights
    #: Cuts the parts of sparse results to the entries that they hold.
    trim: Callable[[Sequence[Array]], Sequence[Array]] = list

    def call(self, program: Timed, log: Log | None = None) -> Sequence[Array]:
        """Of its own program or a rival. The arguments stay as they are."""
        written = {position: self.arguments[position].copy() for position in program.written}
        return self.trim(program(self.arguments | written, self.weights, log))
