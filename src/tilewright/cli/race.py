"""Times runtimes in turns, so that a noisy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

_SETTLE_SECONDS = 0.1  # a runtime's threads spin for a while after its turn
_TURN_SECONDS = 0.2


@dataclass
class Runner:
    name: str
    run: Callable[[], Sequence[Any]]
    compile_seconds: float
    #: The largest difference from the reference, as a share of the reference's largest value.
    error: float | None = None
    agrees: bool = True
    seconds: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def take_turn(self) -> None:
        time.sleep(_SETTLE_SECONDS)
        self.run()  # refills the caches that the last turn emptied
        end = time.perf_counter() + _TURN_SECONDS
        while (start := time.perf_counter()) < end:
            self.run()
            self.seconds.append(time.perf_counter() - start)
