"""Tunes a program: it shares the time among the kernels' searches, then races what they found in the whole model."""

import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import optuna
from xdsl.dialects import func

from tilewright.cpu.schedules import schedule_for
from tilewright.cpu_program import CpuExecutable
from tilewright.errors import ExecutionError
from tilewright.ir import schedule
from tilewright.ir.functions import entries, functions
from tilewright.ir.text import to_text
from tilewright.ir.types import spec_of
from tilewright.loops.kernel import read_kernel
from tilewright.loops.knobs import values_of, with_values
from tilewright.pipeline import exclusively, scheduled
from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Weights
from tilewright.runtime.team import Log
from tilewright.tune import results
from tilewright.tune.judge import agree, is_faster
from tilewright.tune.profile import KernelTime, kernel_times, record
from tilewright.tune.rig import Rig
from tilewright.tune.search import Search

#: Is told the share of the budget that has gone, and what is being done.
Progress = Callable[[float, str], None]
_SMALLEST_SHARE = 0.005
_MOST_KERNELS = 32
_RACE_SHARE = 0.05  # of the budget, for each of the two races of the whole model
_FEWEST_TURNS = 5
_SAVE_SECONDS = 3


class Change(NamedTuple):
    before: KernelTime
    #: In the last race. It is the time before, unless the schedule has changed.
    seconds: float
    trials: int
    #: The knobs that have changed, with their old and new values.
    knobs: dict[str, tuple[int, int]]


class Outcome(NamedTuple):
    executable: CpuExecutable
    kernels: list[Change]
    before: float
    after: float
    #: The schedules of the kernels that were searched, and of any others that the user gave.
    schedules: str


class _Race(NamedTuple):
    """For each turn, the ratio of the new program's time to the old one's: for each kernel, and for the whole."""

    kernels: dict[str, list[float]]
    whole: list[float]


@dataclass
class Tuner:
    start: CpuExecutable
    arguments: dict[int, Array]
    weights: Weights
    budget: float
    progress: Progress = lambda share, doing: None

    def __post_init__(self) -> None:
        self.start.require_runnable()
        self._began, self._cpu = time.perf_counter(), results.cpu_key(self.start.build.machine, self.start.threads)

    @property
    def _spent(self) -> float:
        return time.perf_counter() - self._began

    def _say(self, doing: str) -> None:
        self.progress(min(self._spent / self.budget, 1), doing)

    def _call(self, program: CpuExecutable, log: Log | None = None) -> Sequence[Array]:
        written = {position: self.arguments[position].copy() for _, position in program.image.updates}
        return program(self.arguments | written, self.weights, log)

    def _times(self, program: CpuExecutable, runs: int = 1) -> dict[str, KernelTime]:
        logs = [record(lambda log: self._call(program, log), program.image, program.threads) for _ in range(runs)]
        times = kernel_times(program.image, logs, program.threads)
        return {each.kernel.fingerprint or each.kernel.name: each for each in times}

    def _searches(self, times: dict[str, KernelTime]) -> dict[str, Search]:
        build, total = self.start.build, sum(each.seconds for each in times.values())
        module, earlier = scheduled(build.module(), build.machine, build.chosen), results.stored(self._cpu)
        main, named = entries(module)[0], {function.sym_name.data: function for function in functions(module)}
        fixed = {arg for arg in main.args if arg.first_use and arg.index not in self.arguments}
        calls = {
            op.callee.string_value(): op
            for op in module.walk()
            if isinstance(op, func.CallOp) and op.parent_op() is main
        }
        sequences = {op.fingerprint: op for op in module.ops if isinstance(op, schedule.Sequence)}
        weight_bytes, searches = sum(spec_of(arg).bytes for arg in fixed), {}
        for key, timed in list(times.items())[:_MOST_KERNELS]:
            if key in sequences and timed.seconds >= _SMALLEST_SHARE * total:
                with exclusively():
                    kernel = read_kernel(named[name := sequences[key].kernel.string_value()])
                assert kernel
                passed = zip(kernel.arguments, calls[name].operands if name in calls else (), strict=False)
                weights = {array.storage for array, operand in passed if operand in fixed}
                rig = Rig(kernel, weights, build.machine, self.start.threads, timed.seconds / timed.calls, weight_bytes)
                searches[key] = Search(kernel, sequences[key], rig, earlier.get(key, {}).get("searches", {}))
                searches[key].suggest(values_of(schedule_for(name, kernel, build.machine, {})))
        return searches

    def _save(self, searches: dict[str, Search]) -> None:
        results.store(
            self._cpu, {key: {"searches": search.to_json()} for key, search in searches.items() if search.trials}
        )

    def _search(self, searches: dict[str, Search], times: dict[str, KernelTime], until: float) -> None:
        """Each kernel gets time in proportion to what it now takes. One that improves tells the others how."""
        spent, saved = dict.fromkeys(searches, 0.1), self._spent
        try:
            while (open_ := [key for key in searches if not searches[key].finished]) and self._spent < until:
                key = max(open_, key=lambda key: times[key].seconds / searches[key].gain / spent[key])
                search, began, trials = searches[key], self._spent, sum(each.trials for each in searches.values())
                self._say(f"trial {trials + 1}: {times[key].kernel.name}, {search.gain:.2f}x so far")
                try:
                    improved = search.step()
                except ExecutionError:  # seeded values fail one of its checks
                    improved, search.finished = False, True
                for other in searches.values() if improved else ():
                    other.lesson = search.best if other is not search else None
                spent[key] += self._spent - began
                if self._spent > saved + _SAVE_SECONDS:
                    self._save(searches)
                    saved = self._spent
        finally:
            self._save(searches)

    def _with(self, texts: dict[str, str]) -> CpuExecutable:
        build = self.start.build
        users = {key: texts.get(key) or to_text(sequence) for key, sequence in build.users.items()}
        tuned = {**build.tuned, **{key: text for key, text in texts.items() if key not in users}}
        build = replace(build, given=build.given and ("".join(users.values()), build.given[1]), tuned=tuned)
        return CpuExecutable(build, build.image(), self.start.threads)

    def _race(self, rival: CpuExecutable) -> _Race:
        race, until = _Race({}, []), self._spent + self.budget * _RACE_SHARE
        while len(race.whole) < _FEWEST_TURNS or self._spent < until:
            self._say("racing the whole model")
            order = 1 if len(race.whole) % 2 else -1
            new, old = [self._times(program) for program in (rival, self.start)[::order]][::order]
            for key in new.keys() & old.keys():
                race.kernels.setdefault(key, []).append(new[key].seconds / old[key].seconds)
            race.whole.append(sum(each.seconds for each in new.values()) / sum(each.seconds for each in old.values()))
        return race

    def _winners(self, texts: dict[str, str]) -> tuple[CpuExecutable, _Race, dict[str, str]]:
        """Those that win in the model go on to a fresh race, which the whole must win. Otherwise nothing changes."""
        rival, compiled, expected = self.start, dict[str, str](), self._call(self.start)
        for final in (False, True) if texts else ():
            self._say("compiling the model with the new schedules")
            rival, compiled = rival if texts == compiled else self._with(texts), texts
            if not agree(self._call(rival), expected):
                warnings.warn("the tuned model's results differ from its own, so nothing is changed", stacklevel=2)
                break
            race = self._race(rival)
            if final and statistics.median(race.whole) < 1:
                return rival, race, texts
            if not (texts := {key: text for key, text in texts.items() if is_faster(race.kernels.get(key, [1]))}):
                break
        return self.start, _Race({}, [1]), {}

    def run(self) -> Outcome:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._say("profiling")
        self._call(self.start)
        times, began = self._times(self.start, runs=3), self._spent
        before, searches = sum(each.seconds for each in times.values()), self._searches(times)
        # Each race may follow a compile, which takes about as long as getting to the searches did.
        races = 2 * (self._spent - began + max(self.budget * _RACE_SHARE, 2 * _FEWEST_TURNS * before))
        self._search(searches, times, max(self.budget - races, self._spent + self.budget / 4))
        texts = {key: to_text(with_values(search.sequence, search.best)) for key, search in searches.items()}
        best, race, kept = self._winners({key: texts[key] for key, each in searches.items() if each.best != each.start})
        if shared := {key: {"schedule": text} for key, text in kept.items() if key not in self.start.build.users}:
            results.store(self._cpu, shared)  # one that beat a user's own may yet be slower than the default
        changes = []
        for key, search in searches.items():
            moved = {
                name: (old, search.best[name])
                for name, old in search.start.items()
                if key in kept and old != search.best[name]
            }
            ratio = statistics.median(race.kernels.get(key, [1])) if moved else 1
            changes.append(Change(times[key], times[key].seconds * ratio, search.trials, moved))
            if search.wrong:
                warnings.warn(f"{search.wrong} schedules of {times[key].kernel.name} gave other values", stacklevel=2)
        sequences = {**self.start.build.users, **{key: search.sequence for key, search in searches.items()}}
        text = "".join(kept.get(key) or to_text(sequence) for key, sequence in sequences.items())
        return Outcome(best, changes, before, before * statistics.median(race.whole), text)
