"""Tunes a program: it shares the time among the kernels' searches, then races what they found in the whole model."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from xdsl.dialects import func

from tilewright.errors import ExecutionError, FileError, warn
from tilewright.ir import schedule
from tilewright.ir.functions import entries, functions
from tilewright.ir.text import to_text
from tilewright.ir.types import spec_of
from tilewright.loops.kernel import kernel_of
from tilewright.loops.knobs import values_of, with_values
from tilewright.targets import tuning_file
from tilewright.targets.timing import Timed, Trial
from tilewright.tune.profile import KernelTime
from tilewright.tune.rig import Rig
from tilewright.tune.search import Search
from tilewright.tune.track import FEWEST_TURNS, Track, WholeProgram

#: Is told the share of the budget that has gone, and what is being done.
Progress = Callable[[float, str], None]
#: Takes a kernel, its schedule, the number of threads, and what gives the best point so far.
Adviser = Callable[[func.FuncOp, schedule.Sequence, int, Callable[[], Any]], Iterable[Any]]
_SMALLEST_SHARE = 0.005
_MOST_KERNELS = 32
_RACE_SHARE = 0.05  # of the budget, for each of the two races of the whole model
_SAVE_SECONDS = 3


class Change(NamedTuple):
    before: KernelTime
    #: In the last race. It is the time before, unless the schedule has changed.
    seconds: float
    trials: int
    #: The knobs that have changed, with their old and new values.
    knobs: dict[str, tuple[int, int]]


class Outcome(NamedTuple):
    executable: Timed
    kernels: list[Change]
    before: float
    after: float
    #: The schedules of the kernels that were searched, and of any others that the user gave.
    schedules: str


@dataclass
class Tuner:
    trial: Trial
    budget: float
    progress: Progress = lambda share, doing: None
    #: Proposes each kernel's first points; and whether the search goes on after those.
    adviser: Adviser | None = None
    explores: bool = True

    def __post_init__(self) -> None:
        self.start = self.trial.program
        self.start.warm_up()
        self._began = time.perf_counter()

    @property
    def _spent(self) -> float:
        return time.perf_counter() - self._began

    def _say(self, doing: str) -> None:
        self.progress(min(self._spent / self.budget, 1), doing)

    def _searches(self, track: Track, times: dict[str, KernelTime]) -> dict[str, Search]:
        module, earlier = self.start.scheduled_module(), tuning_file.stored(self.start.device_key)
        total = sum(each.seconds for each in times.values())
        main, named = entries(module)[0], {function.sym_name.data: function for function in functions(module)}
        fixed = {arg for arg in main.args if arg.first_use and arg.index not in self.trial.arguments}
        calls = {
            op.callee.string_value(): op
            for op in module.walk()
            if isinstance(op, func.CallOp) and op.parent_op() is main
        }
        sequences = {op.fingerprint: op for op in module.ops if isinstance(op, schedule.Sequence)}
        weight_bytes, searches = sum(spec_of(arg).bytes for arg in fixed), dict[str, Search]()
        for key, timed in list(times.items())[:_MOST_KERNELS]:
            if key in sequences and timed.seconds >= _SMALLEST_SHARE * total:
                kernel = kernel_of(named[name := sequences[key].kernel.string_value()])
                known = earlier.get(key, {}).get("searches", {})
                if kernel is None:  # a policy knows nothing of sparse kernels
                    searches |= {key: Search(sequences[key], WholeProgram(track), known)} if self.explores else {}
                    continue
                passed = zip(kernel.arguments, calls[name].operands if name in calls else (), strict=False)
                weights = {array.storage for array, operand in passed if operand in fixed}
                rig = Rig(kernel, weights, self.start, timed.seconds / timed.calls, weight_bytes)
                searches[key] = Search(sequences[key], rig, known)
                searches[key].suggest(values_of(self.start.default_schedule(name, kernel)))
                if self.adviser:
                    best = partial(getattr, searches[key], "best")
                    advice = self.adviser(named[name], sequences[key], self.start.threads, best)
                    searches[key].advise(advice, explores=self.explores)
        return searches

    def _store(self, changes: tuning_file.Kernels) -> None:
        try:
            tuning_file.store(self.start.device_key, changes)
        except FileError as error:
            warn(f"{error}; later compiles will not have them")

    def _save(self, searches: dict[str, Search]) -> None:
        self._store({key: {"searches": search.to_json()} for key, search in searches.items() if search.trials})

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

    def run(self) -> Outcome:
        # A file that cannot be written is refused before the time is spent.
        tuning_file.store(self.start.device_key, {})
        self._say("profiling")
        track = Track(self.trial, self.budget * _RACE_SHARE, self._say)
        self.trial.call(self.start)
        times, began = track.times(self.start, runs=3), self._spent
        before, searches = sum(each.seconds for each in times.values()), self._searches(track, times)
        # Each race may follow a compile, which takes about as long as getting to the searches did.
        races = 2 * (self._spent - began + max(track.seconds, 2 * FEWEST_TURNS * before))
        self._search(searches, times, max(self.budget - races, self._spent + self.budget / 4))
        texts = {key: to_text(with_values(search.sequence, search.best)) for key, search in searches.items()}
        best, race, kept = track.winners({key: texts[key] for key, each in searches.items() if each.best != each.start})
        if shared := {key: {"schedule": text} for key, text in kept.items() if key not in self.start.schedules.users}:
            self._store(shared)  # one that beat a user's own may yet be slower than the default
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
                warn(f"{search.wrong} schedules of {times[key].kernel.name} gave other values")
        sequences = {**self.start.schedules.users, **{key: search.sequence for key, search in searches.items()}}
        text = "".join(kept.get(key) or to_text(sequence) for key, sequence in sequences.items())
        return Outcome(best, changes, before, before * statistics.median(race.whole), text)
