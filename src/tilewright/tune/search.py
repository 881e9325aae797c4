"""The search for one kernel's best knobs."""

import hashlib
import math
import random
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import optuna

from tilewright.errors import InvalidIRError, UnsupportedError
from tilewright.ir import schedule
from tilewright.ir.text import to_text
from tilewright.loops.knobs import choices_of, knobs_with, values_of, with_values
from tilewright.tune.judge import agree, is_faster, race
from tilewright.tune.rig import Candidate, Rig
from tilewright.tune.track import WholeProgram

Point = dict[str, int]
_NEAR_THE_BEST = 0.8  # the share of the points that are a step or two from the best, rather than from Optuna's model
_DRAWS = 40  # in vain, before the search counts as finished
#: How many of a policy's points are tried.
ADVISED = 10
_KEPT_POINTS = 400


def _quiet_study(seed: int) -> optuna.Study:
    """Optuna announces each study, and its verbosity is the whole process's."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=4, seed=seed))
    finally:
        optuna.logging.set_verbosity(verbosity)


class Search:
    """A point's score is its time over the first point's. Each is raced against the best, so a slow spell cancels."""

    def __init__(self, sequence: schedule.Sequence, rig: Rig | WholeProgram, searches: dict[str, Any]) -> None:
        """``searches`` has what earlier ones have stored, for this kernel."""
        self.sequence, self._rig = sequence, rig
        self._choices, self.start = choices_of(sequence), values_of(sequence)
        blank = with_values(sequence, dict.fromkeys(self.start, 0))
        self.problem = hashlib.sha256("".join(map(to_text, blank.body.block.ops)).encode()).hexdigest()[:16]
        self._ranges = {
            name: optuna.distributions.IntDistribution(0, len(each) - 1) for name, each in self._choices.items()
        }
        self._timed: list[tuple[float, Point]] = []
        self._seen = {self._key(self.start)}
        #: The latest best point of another kernel, which is worth trying here.
        self.lesson: Point | None = None
        self.best, self._first_score = self.start, 1.0
        self._losses: Counter[str] = Counter()
        self._champion: Candidate | None = None
        self._advice: Iterator[Point] = iter(())
        self._explores = True
        self.trials, self.wrong, self.finished = 0, 0, not self.start
        earlier = searches.get(self.problem, {"knobs": [], "points": []})
        points = [(score, dict(zip(earlier["knobs"], values, strict=True))) for score, *values in earlier["points"]]
        self._random = random.Random(len(points))
        self._study = _quiet_study(seed=len(points))
        self._resume(sorted(points, key=lambda pair: pair[0]))

    def _resume(self, points: list[tuple[float, Point]]) -> None:
        """The best few must win their races again. The other scores hold only if the start is among them."""
        self._hints = [point for _, point in points[:3]]
        known = next((score for score, point in points if point == self.start), None)
        self._score = self._first_score = known or 1.0
        self._note(self.start, self._score)
        for score, point in points[3:] if known else []:
            if self._is_new(point):
                self._note(point, score)

    @property
    def gain(self) -> float:
        return self._first_score / self._score

    def to_json(self) -> dict[str, Any]:
        others = sorted(self._timed[1:], key=lambda pair: pair[0])[:_KEPT_POINTS]
        rows = [
            [float(f"{score:.4g}"), *(point[name] for name in self.start)] for score, point in (self._timed[0], *others)
        ]
        return {self.problem: {"knobs": list(self.start), "points": rows}}

    def _key(self, point: Point) -> str | None:
        """The same for points that give the same loops, and None for one that breaks a constraint."""
        try:
            return repr(self._rig.plan(self.sequence, point))
        except InvalidIRError:
            return None

    def _is_new(self, point: Point) -> bool:
        key = self._key(point) if point.keys() == self.start.keys() else None
        new = key is not None and key not in self._seen
        self._seen.add(key)
        return new

    def _nearest(self, name: str, value: int) -> int:
        return min(range(len(choices := self._choices[name])), key=lambda index: abs(choices[index] - value))

    def _note(self, point: Point, score: float) -> None:
        self._timed.append((score, point))
        indices = {name: self._nearest(name, value) for name, value in point.items()}
        self._study.add_trial(
            optuna.trial.create_trial(params=indices, distributions=dict(self._ranges), value=math.log(score))
        )

    def _like(self, other: Point) -> Point:
        """The best point, with the knobs that another kernel has too set as near as can be to that one's."""
        shared = {name: self._choices[name][self._nearest(name, other[name])] for name in other if name in self.start}
        return self.best | shared

    def suggest(self, point: Point) -> None:
        self._hints.append(
            self.start | {name: value for name, value in point.items() if value in self._choices.get(name, ())}
        )

    def advise(self, points: Iterable[Point], *, explores: bool) -> None:
        """The first few that are new are tried after the known ones. Unless it ``explores``, the search then ends."""
        self._advice = islice((each for each in points if self._key(each) not in {None, *self._seen}), ADVISED)
        self._explores = explores

    def _moved(self, point: Point, name: str, steps: int) -> Point:
        choices = self._choices[name]
        return point | {name: choices[min(max(self._nearest(name, point[name]) + steps, 0), len(choices) - 1)]}

    def _neighbour(self) -> Point:
        """One knob moves; those that have lately lost do so less. If that breaks a constraint, another gives way."""
        names = list(self.start)
        weights = [math.sqrt(len(self._choices[name])) / (1 + self._losses[name]) ** 2 for name in names]
        (name,) = self._random.choices(names, weights)
        steps = math.ceil(self._random.expovariate(2.5 / len(self._choices[name])))
        moves = [moved for sign in (-1, 1) if (moved := self._moved(self.best, name, sign * steps)) != self.best]
        point, others = self._random.choice(moves or [self.best]), knobs_with(self.sequence, name)
        repairs = (self._moved(point, other, sign * far) for far in range(16) for other in others for sign in (-1, 1))
        return next(filter(self._key, repairs), point)

    def _proposals(self) -> Iterator[Point]:
        while self._hints:
            yield self._hints.pop(0)
        yield from self._advice
        if not self._explores:
            return
        if lesson := self.lesson:
            self.lesson = None
            yield self._like(lesson)
        for _ in range(_DRAWS):
            if self._random.random() < _NEAR_THE_BEST:
                yield self._neighbour()
                continue
            trial = self._study.ask(dict(self._ranges))
            point = {name: self._choices[name][index] for name, index in trial.params.items()}
            if self._key(point):  # once it is timed, it comes back as a trial of its own
                self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
            else:
                self._study.tell(trial, math.inf)
            yield point

    def step(self) -> bool:
        """Tries one new point, and says whether it is now the best."""
        if (point := next(filter(self._is_new, self._proposals()), None)) is None:
            self.finished = True
            return False
        champion = self._champion = self._champion or self._rig.build(self.sequence, self.best)
        self.trials += 1
        try:
            candidate = self._rig.build(self.sequence, point)
        except (UnsupportedError, InvalidIRError):  # only its code shows that the device cannot hold it
            return False
        if not agree(candidate.results, champion.results):
            self.wrong += 1
            return False
        ratios = race(candidate.time, champion.time)
        self._note(point, score := self._score * statistics.median(ratios))
        steps = {name: self._nearest(name, point[name]) - self._nearest(name, self.best[name]) for name in point}
        steps = {name: count for name, count in steps.items() if count}
        if not (won := is_faster(ratios)):
            self._losses.update(steps.keys() if len(steps) <= 2 else ())
        else:
            self._losses = Counter({name: count // 2 for name, count in self._losses.items()})
            self._hints += [self._moved(point, *move) for move in steps.items() if len(steps) == 1]  # press on
            self.best, self._score, self._champion = point, score, candidate
        return won
