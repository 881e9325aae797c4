"""Runs a whole model: to profile it, and to race it against itself with other schedules."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.errors import warn
from tilewright.ir import schedule
from tilewright.ir.text import to_text
from tilewright.loops.knobs import Point, with_values
from tilewright.targets.timing import Timed, Trial
from tilewright.tune.judge import agree, is_faster
from tilewright.tune.profile import KernelTime, kernel_times, record
from tilewright.tune.rig import Candidate

FEWEST_TURNS = 5


class Race(NamedTuple):
    """For each turn, the ratio of the new program's time to the old one's: for each kernel, and for the whole."""

    kernels: dict[str, list[float]]
    whole: list[float]


@dataclass(frozen=True)
class Track:
    trial: Trial
    #: How long one race lasts.
    seconds: float
    say: Callable[[str], None]

    def times(self, program: Timed, runs: int = 1) -> dict[str, KernelTime]:
        logs = [record(lambda log: self.trial.call(program, log), program) for _ in range(runs)]
        times = kernel_times(program, logs)
        return {each.kernel.fingerprint or each.kernel.name: each for each in times}

    def _race(self, rival: Timed) -> Race:
        race, until = Race({}, []), time.perf_counter() + self.seconds
        while len(race.whole) < FEWEST_TURNS or time.perf_counter() < until:
            self.say("racing the whole model")
            order = 1 if len(race.whole) % 2 else -1
            new, old = [self.times(program) for program in (rival, self.trial.program)[::order]][::order]
            for key in new.keys() & old.keys():
                race.kernels.setdefault(key, []).append(new[key].seconds / old[key].seconds)
            race.whole.append(sum(each.seconds for each in new.values()) / sum(each.seconds for each in old.values()))
        return race

    def winners(self, texts: dict[str, str]) -> tuple[Timed, Race, dict[str, str]]:
        """Those that win in the model go on to a fresh race, which the whole must win. Otherwise nothing changes."""
        rival, compiled, expected = self.trial.program, dict[str, str](), self.trial.call(self.trial.program)
        for final in (False, True) if texts else ():
            self.say("compiling the model with the new schedules")
            rival, compiled = (
                rival
                if texts == compiled
                else self.trial.program.with_schedules(self.trial.program.schedules.changed(texts)),
                texts,
            )
            if not agree(self.trial.call(rival), expected):
                warn("the tuned model's results differ from its own, so nothing is changed")
                break
            race = self._race(rival)
            if final and is_faster(race.whole, by=0):
                return rival, race, texts
            if not (texts := {key: text for key, text in texts.items() if is_faster(race.kernels.get(key, [1]))}):
                break
        return self.trial.program, Race({}, [1]), {}


@dataclass(frozen=True)
class WholeProgram:
    """A sparse kernel is timed where it stands, since its speed depends on the user's own entries."""

    track: Track

    def plan(self, sequence: schedule.Sequence, point: Point) -> object:
        return sorted(point.items())

    def build(self, sequence: schedule.Sequence, point: Point) -> Candidate:
        start, texts = self.track.trial.program, {sequence.fingerprint: to_text(with_values(sequence, point))}
        program = start.with_schedules(start.schedules.changed(texts))

        def time() -> float:
            return sum(each.seconds for each in self.track.times(program, runs=3).values())

        return Candidate(time, self.track.trial.call(program))
