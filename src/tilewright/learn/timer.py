"""Runs candidates in a process of their own, so that one which crashes or never ends costs only that process."""

import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, TimeoutError
from typing import Any, NamedTuple

import loky

from tilewright.errors import Error
from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Weights
from tilewright.runtime.weights import ArrayWeight, read
from tilewright.targets import target_for
from tilewright.targets.timing import Log, Timed, Trial
from tilewright.tune.judge import agree, race
from tilewright.tune.profile import record

#: Each turn of a race makes calls for about so long, and at most so many.
_TURN_SECONDS, _MOST_CALLS = 4e-4, 9
#: A candidate may take the timeout, and so many times as long as the default's one call.
_MOST_SLOWDOWN = 100


class Measurement(NamedTuple):
    #: Against the default; and why there is none, if it is 0.
    speedup: float
    failure: str = ""


class _Contest:
    """In the other process."""

    def __init__(self, artifact: Any, arguments: dict[int, Array], weights: dict[int, tuple[Any, ...]]) -> None:
        self._device = target_for(artifact.options.target).device(artifact.options)
        self._arguments, self._weights = arguments, Weights({n: ArrayWeight(*each) for n, each in weights.items()})
        self._default = self._load(artifact)
        self._expected, self._calls = [each.copy() for each in self._call(self._default)], 1
        self.seconds = self._turn(self._default)()
        self._calls = min(int(_TURN_SECONDS / self.seconds) + 1, _MOST_CALLS)

    def _load(self, artifact: Any) -> Timed:
        loaded = self._device.load(artifact)
        assert isinstance(loaded, Timed)
        return loaded

    def _call(self, program: Timed, log: Log | None = None) -> Sequence[Array]:
        written = {position: self._arguments[position].copy() for position in program.written}
        return program(self._arguments | written, self._weights, log)

    def _turn(self, program: Timed) -> Callable[[], float]:
        def seconds() -> float:
            log = record(lambda log: self._call(program, log), program)
            ticks = log.records["end"].max() - log.records["start"].min() if log.count else 0
            return max(float(ticks), 1) * log.seconds_per_tick

        def turn() -> float:
            self._call(program)  # its code and its weights come back into the caches
            return statistics.median(seconds() for _ in range(self._calls))

        return turn

    def measure(self, artifact: Any, turns: int) -> Measurement:
        try:
            if not agree(self._call(candidate := self._load(artifact)), self._expected):
                return Measurement(0, "its values are wrong")
        except Error as error:
            return Measurement(0, f"it failed: {error}")
        ours, theirs = self._turn(candidate), self._turn(self._default)
        return Measurement(1 / statistics.median([ours() / theirs() for _ in range(turns)] or race(ours, theirs)))


_contest: list[_Contest] = []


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
        #: Of one call of the latest trial's own program.
        self.default_seconds = 0.0

    def _take(self, trial: Trial) -> None:
        self._pool, self._trial = self._pool or loky.ProcessPoolExecutor(1), None
        weights = {position: (each.name, each.spec, read(each)) for position, each in trial.weights.items()}
        self.default_seconds = self._pool.submit(_begin, trial.program.artifact, trial.arguments, weights).result()
        self._trial, self._limit = trial, self._timeout + _MOST_SLOWDOWN * self.default_seconds

    def measure(self, trial: Trial, artifact: Any, turns: int = 0) -> Measurement:
        """Checks the artifact's values and races it against the trial's program: briefly, or for so many turns."""
        if trial is not self._trial:
            self._take(trial)
        try:
            return self._pool.submit(_measure, artifact, turns).result(self._limit * (1 + turns / 10))  # type: ignore[no-any-return]
        except (TimeoutError, BrokenExecutor) as error:
            self.close()
            return Measurement(0, "it crashed" if isinstance(error, BrokenExecutor) else "it ran too long")

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)
        self._pool = self._trial = None
