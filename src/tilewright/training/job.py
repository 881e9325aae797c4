"""What is to be trained, as the model and the optimizer now have it."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tilewright.frontends.torch.holdings import Holding, holdings, modules_of, settings_of
from tilewright.training.optimizers import STARTED, STEP, Rule
from tilewright.training.state import OptimizerState


class Cohort(NamedTuple):
    """The parameters of one group that have taken as many steps, and so share the numbers of their update."""

    group: int
    form: tuple[tuple[str, bool], ...]
    members: tuple[str, ...]


def members_of(cohorts: Iterable[Cohort]) -> list[str]:
    return [name for cohort in cohorts for name in cohort.members]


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
    clip_grad_norm: float | None
    clip_grad_value: float | None
    memory_budget: int | None
    #: The tensors that tracing has met outside the modules, such as those of a teacher that the loss calls.
    others: list[torch.Tensor] = field(default_factory=list)

    def now(self) -> tuple[dict[str, Holding], Hashable]:
        """Each tensor under its first name, and all else that a trace depends on."""
        modules = modules_of(self.model, self.loss_fn)
        listed = (x for group in self.optimizer.param_groups for x in group["params"])
        loose = ((f"outside.{number}", Holding(x)) for number, x in enumerate((*listed, *self.others)))
        first: dict[int, tuple[str, Holding]] = {}
        for each in (*holdings(modules), *loose):
            first.setdefault(id(each[1].tensor), each)

        def facts(name: str, x: torch.Tensor) -> Hashable:
            if isinstance(x, torch.nn.Parameter):
                return name, id(x), x.requires_grad, *(x._backward_hooks or ()), *(x._post_accumulate_grad_hooks or ())
            return name, x.shape, x.dtype

        return dict(first.values()), (*settings_of(modules), *(facts(name, x.tensor) for name, x in first.values()))

    def cohorts(self, held: Mapping[str, Holding]) -> tuple[Cohort, ...]:
        names, found = {id(x.tensor): name for name, x in held.items()}, []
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
