"""Builds the TTIR of one iteration: the loss, its gradients, and every parameter's update."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from xdsl.dialects.builtin import UNKNOWN_LOC, UnitAttr
from xdsl.ir import Operation, SSAValue

from tilewright.dtypes import F64, Spec
from tilewright.errors import OptionError, UnsupportedError
from tilewright.frontends.imported import Imported
from tilewright.frontends.torch import joint
from tilewright.frontends.torch.convert import Entry
from tilewright.frontends.torch.table import spec_of_tensor
from tilewright.ir import host, ttir
from tilewright.ir.definition import INT64
from tilewright.ir.functions import IN_PLACE, MEMORY_BUDGET, RESIDENT, entries
from tilewright.ir.locations import located
from tilewright.ir.tensor import Tensor, building, full
from tilewright.ir.ttcore import ArgumentType
from tilewright.ir.ttnn import Held, HeldAttr
from tilewright.runtime.signature import Signature
from tilewright.runtime.weights import ArrayWeight, TorchWeight, Weight
from tilewright.training.optimizers import STARTED, STEP, Rule, clipped
from tilewright.training.state import Arrangement, OptimizerState, Staged


class Cohort(NamedTuple):
    """The parameters of one group that have taken as many steps, and so share the numbers of their update."""

    group: int
    form: tuple[tuple[str, bool], ...]
    members: tuple[str, ...]


@dataclass(frozen=True)
class Job:
    """What is to be trained, and how."""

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


class Iteration(NamedTuple):
    imported: Imported
    #: Those of the parameters that have a gradient, each with the arrays that hold its numbers.
    cohorts: dict[Cohort, dict[str, Any]]
    #: The ids of the tensors that need a gradient and get none, as a head that the loss does not use.
    idle: frozenset[int]


def _in_f32(ops: Iterator[Operation]) -> None:
    for op in ops:
        op.attributes[host.IN_F32] = UnitAttr()


def _elementwise_from(value: SSAValue) -> Iterator[Operation]:
    pending, seen = [value], set[Operation]()
    while pending:
        for op in {use.operation for use in pending.pop().uses if type(use.operation) in ttir.ELEMENTWISE} - seen:
            seen.add(op)
            pending += op.results
    return iter(seen)


class _Builder:
    def __init__(self, job: Job, on_card: bool) -> None:
        self._job, self._on_card, self._entry = job, on_card, Entry()
        self._weights: list[Weight] = []
        self._writes: list[tuple[Tensor, Tensor]] = []

    def _weight(self, weight: Weight, kind: ArgumentType = ArgumentType.INPUT) -> Tensor:
        self._weights.append(weight)
        return self._entry.argument(weight.name, weight.spec, kind)

    def _tensor(self, name: str, find: Callable[[], Any], *, is_written: bool) -> Tensor:
        try:
            weight = TorchWeight(name, spec_of_tensor(find()), find)
        except UnsupportedError as reason:
            raise UnsupportedError(f"the weight {name} cannot be compiled: {reason}") from None
        if not is_written:
            return self._weight(weight, ArgumentType.PARAMETER)
        return self._weight(Staged(weight) if self._on_card else weight)

    def _held(self, x: Tensor) -> Tensor:
        """Arranged as state is."""
        return Arrangement(x.shape).to_card(x) if self._on_card else x

    def _write(self, argument: Tensor, new: Tensor, *, stays: bool = True) -> None:
        tags = self._entry.tags[argument.value]
        tags[IN_PLACE] = INT64.encode(1 + len(self._writes))
        if self._on_card and stays and argument.dtype.is_float and argument.dtype.bits <= 32 and argument.size:
            tags[RESIDENT] = HeldAttr(Held("f32"))
        self._writes.append((argument, new.to(argument.dtype)))

    def _update(
        self, cohort: Cohort, number: int, tensors: Mapping[str, Any], pairs: Mapping[str, tuple[Tensor, Tensor]]
    ) -> Any:
        """``pairs`` has each parameter and its gradient. Gives the arrays for the cohort's numbers."""
        job, form = self._job, dict(cohort.form)
        arrays = {name: np.array(float(x)) for name, x in job.numbers(cohort, tensors[cohort.members[0]]).items()}
        numbers = {
            name: self._weight(ArrayWeight(f"optimizer.{number}.{name}", Spec((), F64), array))
            for name, array in arrays.items()
        }
        shared: dict[str, Tensor] = {}
        for name in cohort.members:
            with building(self._entry.end, located(name.rpartition(".")[0])):
                finders = {key: partial(job.state.find, tensors[name], key) for key in job.rule.state(form)}
                state = {key: self._tensor(f"{name}.{key}", find, is_written=True) for key, find in finders.items()}
                weight, grad = pairs[name]
                shared = shared or {key: state[key] for key in state.keys() & {STEP}}
                given = {key: x.widen() for key, x in state.items()} | shared
                new_weight, new_state = job.rule.update(
                    form, numbers, weight.widen(), -grad if form["maximize"] else grad, given
                )
                for key, new in new_state.items():
                    self._write(state[key], new, stays=key != STEP)
                self._write(weight, new_weight)
        if STARTED in numbers:
            self._write(numbers[STARTED], full((), 1, F64))
        return arrays

    def build(self, tensors: dict[str, torch.Tensor], cohorts: tuple[Cohort, ...]) -> Iteration:
        job, entry = self._job, self._entry
        trained = [name for cohort in cohorts for name in cohort.members]
        if not trained:
            raise OptionError("the optimizer has no parameter that needs a gradient")
        graph = joint.trace(job.model, job.loss_fn, job.signature, tensors, trained)
        updated, changed, used = joint.roles(graph, tensors, trained)
        values = [entry.argument(each.name, each._spec, ArgumentType.INPUT) for each in job.signature.inputs]
        own = {
            name: self._tensor(
                name, joint.finder(job.model, job.loss_fn, name, x), is_written=name in updated | changed
            )
            for name, x in tensors.items()
            if name in used
        }
        seen = {
            name: x if x.shape == tensors[name].shape else Arrangement(tuple(tensors[name].shape)).from_card(x)
            for name, x in own.items()
        }
        loss, *results = entry.run(graph, [*values, *map(seen.get, tensors)])
        gradients, after = (
            dict(zip(trained, results, strict=False)),
            dict(zip(tensors, results[len(trained) :], strict=True)),
        )
        for name in changed:
            _in_f32(_elementwise_from(own[name].value))
        names = [name for name in trained if name in updated]
        slopes, weights = [self._held(gradients[name]) for name in names], [own[name] for name in names]
        earlier = set(entry.ops)
        slopes = clipped([x.widen() for x in slopes], job.clip_grad_norm, job.clip_grad_value)
        pairs = dict(zip(names, zip(weights, slopes, strict=True), strict=True))
        active = (each._replace(members=tuple(x for x in each.members if x in updated)) for each in cohorts)
        numbers = {each: self._update(each, n, tensors, pairs) for n, each in enumerate(x for x in active if x.members)}
        _in_f32(op for op in entry.ops if op not in earlier)
        for name in sorted(changed):
            self._write(own[name], self._held(after[name]))
        imported = entry.finish(job.signature, [loss], self._writes, self._weights)
        if job.memory_budget is not None:
            entries(imported.module)[0].attributes[MEMORY_BUDGET] = INT64.encode(job.memory_budget)
        return Iteration(imported, numbers, frozenset(id(tensors[name]) for name in trained if name not in updated))

    def run(self, tensors: dict[str, torch.Tensor], cohorts: tuple[Cohort, ...]) -> Iteration:
        with building(self._entry.end, UNKNOWN_LOC):
            return self.build(tensors, cohorts)


def iteration(job: Job, tensors: dict[str, torch.Tensor], cohorts: tuple[Cohort, ...], *, on_card: bool) -> Iteration:
    return _Builder(job, on_card).run(tensors, cohorts)
