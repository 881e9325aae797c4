"""One program's way through the three stages.

The first actions run passes. Each of the others gives the current knob its choice of that number.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.learn.timer import Measurement
from tilewright.learn.workload import Workload
from tilewright.loops.knobs import values_of
from tilewright.tune.learned.decisions import MOST_CHOICES, Decision, DecisionStage
from tilewright.tune.learned.knobs import Knobs, Setting

MOST_PASSES = 32


class Episode:
    def __init__(self, workload: Workload, passes: Sequence[str], *, chooses_passes: bool = True) -> None:
        """``passes`` names the first actions."""
        self.workload, self._passes = workload, passes
        self.form = workload.start if chooses_passes else workload.default
        self._ran: set[str] = set()
        self._settings: dict[Knobs, list[Setting]] = {}
        self._failure = ""

    def give_up(self, reason: str) -> None:
        self._failure = self._failure or reason

    @property
    def _current(self) -> tuple[Knobs, list[Setting]] | None:
        """The kernel whose next knob is due, with those that it has set. All loops are settled before any body."""
        kernels = self.form.kernels if self.form.is_scheduled else ()
        pairs = ((each, self._settings.setdefault(each, [])) for each in kernels)
        open_ = ((knobs, settings) for knobs, settings in pairs if len(settings) < len(knobs.order))
        return min(open_, key=lambda pair: pair[0].stages[pair[0].order[len(pair[1])]], default=None)

    @property
    def is_over(self) -> bool:
        return bool(self._failure) or (self.form.is_scheduled and self._current is None)

    def decision(self) -> Decision:
        if current := self._current:
            knobs, settings = current
            return knobs.decision(settings)
        names = {each.move.name for each in self.form.path if each.move}
        return Decision(
            DecisionStage.PASSES, self.form.graph, passes=[n for n, x in enumerate(self._passes) if x in names]
        )

    def _unsuited(self, name: str) -> str | None:
        if (move := self.workload.moves.get(name)) is None:
            return f"this program's pipeline has no pass {name}"
        if stray := self.form.stray(move.run.takes):
            return f"the pass {move.run.name} takes {move.run.takes.name}, and the program has {stray}"
        return None

    def _pass_refusal(self, name: str) -> str | None:
        """A pass runs once. Only where that would leave no way on, may they all run again."""
        if reason := self._unsuited(name):
            return reason
        moves = self.workload.moves
        if moves[name].run.name not in self._ran:
            return None
        is_stuck = all(move.run.name in self._ran or self._unsuited(other) for other, move in moves.items())
        return None if is_stuck else f"the pass {moves[name].run.name} has run already"

    def refusal(self, action: int) -> str | None:
        """The constraint that the action would break."""
        number = action - len(self._passes)
        if self.is_over:
            return "the episode is over"
        if current := self._current:
            knobs, settings = current
            return "passes run before knobs are set" if number < 0 else knobs.refusal(settings, number)
        return self._pass_refusal(self._passes[action]) if number < 0 else "knobs are set after choose-schedules"

    def mask(self) -> Any:
        found = np.zeros(len(self._passes) + MOST_CHOICES, bool)
        if current := self._current:
            knobs, settings = current
            is_legal = knobs.options(settings)[1]
            found[len(self._passes) :][: len(is_legal)] = is_legal
        elif not self.is_over:
            found[: len(self._passes)] = [not self._pass_refusal(each) for each in self._passes]
        return found

    def default_action(self) -> int:
        """What the target would do, in an episode that has so far done as it would."""
        if current := self._current:
            knobs, settings = current
            name = knobs.order[len(settings)]
            distances = abs(np.array(knobs.choices[name]) - values_of(knobs.sequence)[name])
            return len(self._passes) + int(np.where(knobs.options(settings)[1], distances, np.inf).argmin())
        return self._passes.index(self.workload.default_moves[len(self.form.path)].name)

    def take(self, action: int) -> str:
        """For a legal one. Says what it was."""
        if current := self._current:
            knobs, settings = current
            settings.append(chosen := knobs.choose(settings, action - len(self._passes)))
            value = knobs.choices[chosen.name][chosen.number]
            return f"{knobs.sequence.kernel.string_value()}: {chosen.name} = {value}"
        move = self.workload.moves[self._passes[action]]
        self._ran = {move.run.name} | (set() if move.run.name in self._ran else self._ran)
        try:
            self.form = self.form.after(move)
        except Exception as error:  # a pass may be the user's own, and no fault of its may end the training
            self._failure = f"the pass {move.run.name} failed: {error}"
        if len(self.form.path) >= MOST_PASSES and not self.form.is_scheduled:
            self._failure = f"it is not scheduled after {MOST_PASSES} passes"
        return move.name

    @property
    def points(self) -> list[dict[str, int]]:
        return [each.point(self._settings.get(each, [])) for each in self.form.kernels]

    def outcome(self) -> Measurement:
        return Measurement(0, self._failure) if self._failure else self.workload.measure(self.form, self.points)
