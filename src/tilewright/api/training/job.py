"""What is to be trained, as the optimizer now has it."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewright.api.training.optimizers import STARTED, STEP, Rule
from tilewright.api.training.state import OptimizerState
from tilewright.errors import UnsupportedError


class Cohort(NamedTuple):
    """The parameters of one group that have taken as many steps, and so share the numbers of their update."""

    group: int
    form: tuple[tuple[str, bool], ...]
    #: Their ids.
    members: tuple[int, ...]


def members_of(cohorts: Iterable[Cohort]) -> list[int]:
    return [member for cohort in cohorts for member in cohort.members]


def without(cohorts: Sequence[Cohort], idle: Collection[int]) -> list[Cohort]:
    """A parameter that gets no gradient takes no steps, and falls behind its cohort."""
    rest = (each._replace(members=tuple(x for x in each.members if x not in idle)) for each in cohorts)
    return [each for each in rest if each.members]


@dataclass(frozen=True)
class Job:
    model: torch.nn.Module
    loss_fn: Callable[..., Any]
    optimizer: torch.optim.Optimizer
    rule: Rule
    state: OptimizerState
    clip_grad_norm: float | None
    clip_grad_value: float | None
    memory_budget: int | None

    def trained(self) -> dict[int, torch.Tensor]:
        """By their ids."""
        listed = [x for group in self.optimizer.param_groups for x in group["params"] if x.requires_grad]
        if len(trained := {id(x): x for x in listed}) < len(listed):
            raise UnsupportedError("the optimizer lists a parameter twice, and would step it twice; list it once")
        return trained

    def cohorts(self) -> tuple[Cohort, ...]:
        found = []
        for number, group in enumerate(self.optimizer.param_groups):
            form, ages = self.rule.form(group), dict[Hashable, list[int]]()
            for x in (x for x in group["params"] if x.requires_grad):
                state = self.optimizer.state.get(x, {})
                age = float(state.get(STEP, 0)), bool(form.get("dampening")) and self.state.has(x, "momentum_buffer")
                ages.setdefault(age, []).append(id(x))
            found += [Cohort(number, tuple(form.items()), tuple(members)) for members in ages.values()]
        return tuple(found)

    def numbers(self, cohort: Cohort, first: torch.Tensor) -> dict[str, Any]:
        """As they are now, for a cohort with that member."""
        form = dict(cohort.form)
        started = {STARTED: self.state.has(first, "momentum_buffer")} if form.get("dampening") else {}
        return self.rule.numbers(self.optimizer.param_groups[cohort.group], form) | started
