"""What is to be trained, as the model and the optimizer now have it."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewright.frontends.torch import joint
from tilewright.runtime.signature import Signature
from tilewright.training.optimizers import STARTED, STEP, Rule
from tilewright.training.state import OptimizerState


class Cohort(NamedTuple):
    """The parameters of one group that have taken as many steps, and so share the numbers of their update."""

    group: int
    form: tuple[tuple[str, bool], ...]
    members: tuple[str, ...]


def without(cohorts: Sequence[Cohort], idle: Collection[str]) -> list[Cohort]:
    """A parameter that gets no gradient takes no steps, and falls behind its cohort."""
    rest = (each._replace(members=tuple(name for name in each.members if name not in idle)) for each in cohorts)
    return [each for each in rest if each.members]


@dataclass(frozen=True)
class Job:
    model: torch.nn.Module
    loss_fn: Callable[..., Any]
    optimizer: torch.optim.Optimizer
    rule: Rule
    state: OptimizerState
    signature: Signature
    clip_grad_norm: float | None
    clip_grad_value: float | None
    memory_budget: int | None

    def tensors(self) -> dict[str, torch.Tensor]:
        """The model's, the loss's, and any others that the optimizer trains, such as those that a closure holds."""
        named = joint.tensors_of(self.model, self.loss_fn)
        known = set(map(id, named.values()))
        listed = (x for group in self.optimizer.param_groups for x in group["params"] if id(x) not in known)
        return named | {f"optimizer.params.{number}": x for number, x in enumerate(listed)}

    def cohorts(self, tensors: Mapping[str, torch.Tensor]) -> tuple[Cohort, ...]:
        names, found = {id(x): name for name, x in tensors.items()}, []
        for number, group in enumerate(self.optimizer.param_groups):
            form, ages = self.rule.form(group), dict[Hashable, list[str]]()
            for x in (x for x in group["params"] if x.requires_grad):
                state = self.optimizer.state.get(x, {})
                age = float(state.get(STEP, 0)), bool(form.get("dampening")) and self.state.has(x, "momentum_buffer")
                ages.setdefault(age, []).append(names[id(x)])
            found += [Cohort(number, tuple(form.items()), tuple(members)) for members in ages.values()]
        return tuple(found)

    def numbers(self, cohort: Cohort, first: torch.Tensor) -> dict[str, Any]:
        """As they are now, for a cohort with that member."""
        form = dict(cohort.form)
        started = {STARTED: self.state.has(first, "momentum_buffer")} if form.get("dampening") else {}
        return self.rule.numbers(self.optimizer.param_groups[cohort.group], form) | started
