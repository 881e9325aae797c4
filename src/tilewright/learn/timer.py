"""Runs candidates in a process of their own, so that one which crashes or never ends costs only that process."""

import multiprocessing
import os
import statistics
import threading
import time
from concurrent.futures import BrokenExecutor, TimeoutError
from itertools import cycle, islice
from typing import Any, NamedTuple

import loky

from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Weights
from tilewright.runtime.weights import ArrayWeight, read
from tilewright.targets import target_for
from tilewright.targets.timing import Timed, Trial
from tilewright.tune.judge import agree
from tilewright.tune.profile import record

#: Each turn of a race makes calls for about so long, and at most so many.
_TURN_SECONDS, _MOST_CALLS = 4e-4, 9
#: A candidate may take the timeout, and so many times as long as the default's one call.
_MOST_SLOWDOWN = 100
_BRIEFLY = 4  # turns


class Measurement(NamedTuple):
    #: Against the default; and why there is none, if it is 0.
    speedup: float
    failure: str = ""


class _Contest:
    """In the other process."""

    def __init__(self, artifact: Any, arguments: dict[int, Array], weights: dict[int, Any], trim: Any) -> None:
        self._device = target_for(artifact.options.target).device(artifact.options)
        held = Weights({position: ArrayWeight(*each) for position, each in weights.items()})
        self._trial, self._calls = Trial(default := self._load(artifact), arguments, held, trim), 1
        self._expected, self.seconds = [each.copy() for each in self._trial.call(default)], self._turn(default)
        self._calls = min(int(_TURN_SECONDS / self.seconds) + 1, _MOST_CALLS)

    def _load(self, artifact: Any) -> Timed:
        loaded = self._device.load(artifact)
        assert isinstance(loaded, Timed)
        return loaded

    def _seconds(self, program: Timed) -> float:
        log = record(lambda log: self._trial.call(program, log), program)
        ticks = log.records["end"].max() - log.records["start"].min() if log.count else 0
        return max(float(ticks), 1) * log.seconds_per_tick

    def _turn(self, program: Timed) -> float:
        self._trial.call(program)  # its code and its weights come back into the caches
        return statistics.median(self._seconds(program) for _ in range(self._calls))

    def measure(self, artifact: Any, turns: int) -> Measurement:
        """The two take turns to go first. No race ends early, since that would let only the unlucky times stand."""
        if not agree(self._trial.call(candidate := self._load(artifact)), self._expected):
            return Measurement(0, "its values are wrong")
        pair, orders = (self._trial.program, candidate), islice(cycle((1, -1)), turns)
        times = ([self._turn(each) for each in pair[::order]][::order] for order in orders)
        return Measurement(statistics.median(theirs / ours for theirs, ours in times))


_contest: list[_Contest] = []


def _end_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _begin(*arguments: Any) -> float:
    _contest.clear()
    _contest.append(_Contest(*arguments))
    return _contest[0].seconds


def _measure(artifact: Any, turns: int) -> Measurement:
    return _contest[0].measure(artifact, turns)


class Timer:
    def __init__(self, timeout: float) -> None:
        self._timeout, self._limit = timeout, timeout
        self._pool: Any = None
        self._trial: Trial | None = None

    def _take(self, trial: Trial) -> None:
        multiprocessing.current_process().daemon = False  # or a vector environment's worker could have none of its own
        self._pool = self._pool or loky.ProcessPoolExecutor(1, initializer=_end_with, initargs=(os.getpid(),))
        self._trial = None
        weights = {position: (each.name, each.spec, read(each)) for position, each in trial.weights.items()}
        seconds = self._pool.submit(_begin, trial.program.artifact, trial.arguments, weights, trial.trim).result()
        self._trial, self._limit = trial, self._timeout + _MOST_SLOWDOWN * seconds

    def measure(self, trial: Trial, artifact: Any, turns: int = _BRIEFLY) -> Measurement:
        """Checks the artifact's values, and races it against the trial's program. A fault of that one's is raised."""
        if trial is not self._trial:
            self._take(trial)
        try:
            return self._pool.submit(_measure, artifact, turns).result(self._limit * turns / _BRIEFLY)  # type: ignore[no-any-return]
        except (TimeoutError, BrokenExecutor) as error:
            self.close()
            return Measurement(0, "it crashed" if isinstance(error, BrokenExecutor) else "it ran too long")
        except Exception as error:  # no fault of a candidate's may end the training
            return Measurement(0, f"it failed: {error}")

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)
        self._pool = self._trial = None
