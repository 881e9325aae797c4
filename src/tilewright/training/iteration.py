"""Builds the TTIR of one iteration: the loss, its gradients, and every parameter's update."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import UNKNOWN_LOC, UnitAttr
from xdsl.ir import Operation

from tilewright.dtypes import F64, Spec
from tilewright.errors import UnsupportedError
from tilewright.frontends.imported import Imported
from tilewright.frontends.torch.convert import Entry
from tilewright.frontends.torch.holdings import Holding
from tilewright.frontends.torch.joint import Joint
from tilewright.frontends.torch.table import spec_of_tensor
from tilewright.ir import host
from tilewright.ir.definition import INT64
from tilewright.ir.functions import IN_PLACE, MEMORY_BUDGET, RESIDENT, entries
from tilewright.ir.locations import located
from tilewright.ir.tensor import Tensor, building, full
from tilewright.ir.ttcore import ArgumentType
from tilewright.ir.ttnn import Held, HeldAttr
from tilewright.runtime.arrays import Array
from tilewright.runtime.signature import Signature
from tilewright.runtime.weights import ArrayWeight, TorchWeight, Weight
from tilewright.training.job import Cohort, Job, members_of, without
from tilewright.training.optimizers import STARTED, STEP, clipped
from tilewright.training.state import Arrangement, Staged


class Iteration(NamedTuple):
    imported: Imported
    #: Those of the parameters that have a gradient, each with the arrays that hold its numbers.
    cohorts: dict[Cohort, dict[str, Array]]
    #: Those that need a gradient and get none, as a head that the loss does not use.
    idle: frozenset[str]


def _in_f32(ops: Iterator[Operation]) -> None:
    for op in ops:
        op.attributes[host.IN_F32] = UnitAttr()


class _Builder:
    def __init__(self, job: Job, batch: Signature, held: Mapping[str, Holding], on_card: bool) -> None:
        self._job, self._batch, self._held, self._on_card, self._entry = job, batch, held, on_card, Entry()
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

    def _arranged(self, x: Tensor) -> Tensor:
        """Arranged as state is."""
        return Arrangement(x.shape).to_card(x) if self._on_card else x

    def _write(self, argument: Tensor, new: Tensor, *, stays: bool = True) -> None:
        tags = self._entry.tags[argument.value]
        tags[IN_PLACE] = INT64.encode(1 + len(self._writes))
        if self._on_card and stays and argument.dtype.is_float and argument.dtype.bits <= 32 and argument.size:
            tags[RESIDENT] = HeldAttr(Held("f32"))
        self._writes.append((argument, new.to(argument.dtype)))

    def _update(self, cohort: Cohort, number: int, pairs: Mapping[str, tuple[Tensor, Tensor]]) -> dict[str, Array]:
        """``pairs`` has each parameter and its gradient. Gives the arrays for the cohort's numbers."""
        job, held, form = self._job, self._held, dict(cohort.form)
        arrays = {name: np.array(float(x)) for name, x in job.numbers(cohort, held[cohort.members[0]].tensor).items()}
        numbers = {
            name: self._weight(ArrayWeight(f"optimizer.{number}.{name}", Spec((), F64), array))
            for name, array in arrays.items()
        }
        shared: dict[str, Tensor] = {}
        for name in cohort.members:
            with building(self._entry.end, located(name.rpartition(".")[0])):
                finders = {key: partial(job.state.find, held[name].tensor, key) for key in job.rule.state(form)}
                state = {key: self._tensor(f"{name}.{key}", find, is_written=True) for key, find in finders.items()}
                weight, grad = pairs[name]
                shared = shared or {key: state[key] for key in state.keys() & {STEP}}
                given = {key: x.widen() for key, x in state.items()} | shared
                grad = -grad if form["maximize"] else grad
                new_weight, new_state = job.rule.update(form, numbers, weight.widen(), grad, given)
                for key, new in new_state.items():
                    self._write(state[key], new, stays=key != STEP)
                self._write(weight, new_weight)
        if STARTED in numbers:
            self._write(numbers[STARTED], full((), 1, F64))
        return arrays

    def _passes(self, traced: Joint, trained: list[str]) -> tuple[Tensor, dict[str, tuple[Tensor, Tensor]]]:
        """Builds both passes. Gives the loss, and each parameter that has a gradient, with that."""
        entry, inputs = self._entry, self._batch.inputs
        values: list[Tensor | None] = [entry.argument(each.name, each._spec, ArgumentType.INPUT) for each in inputs]
        own: dict[str, Tensor] = {}
        for name, x in self._held.items():
            if name in traced.used:
                own[name] = self._tensor(name, x.find, is_written=name in traced.changed)
            is_arranged = name in traced.changed and self._on_card
            values.append(Arrangement(tuple(x.tensor.shape)).from_card(own[name]) if is_arranged else own.get(name))
        loss, *results = entry.run(traced.graph, values)
        for name, new in zip(self._held, results[len(trained) :], strict=True):
            if new is not None:
                self._write(own[name], self._arranged(new))
        gradients = zip(trained, results, strict=False)
        return loss, {name: (own[name], self._arranged(grad).widen()) for name, grad in gradients if grad is not None}

    def build(self, cohorts: Sequence[Cohort], traced: Joint) -> Iteration:
        job, entry, trained = self._job, self._entry, members_of(cohorts)
        with building(entry.end, UNKNOWN_LOC):
            loss, pairs = self._passes(traced, trained)
            passes, idle = set(entry.ops), frozenset(trained) - pairs.keys()
            gradients = clipped([grad for _, grad in pairs.values()], job.clip_grad_norm, job.clip_grad_value)
            pairs = {name: (weight, grad) for (name, (weight, _)), grad in zip(pairs.items(), gradients, strict=True)}
            numbers = {each: self._update(each, n, pairs) for n, each in enumerate(without(cohorts, idle))}
        _in_f32(op for op in entry.ops if op not in passes)
        imported = entry.finish(self._batch, [loss], self._writes, self._weights)
        if job.memory_budget is not None:
            entries(imported.module)[0].attributes[MEMORY_BUDGET] = INT64.encode(job.memory_budget)
        return Iteration(imported, numbers, idle)


def iteration(
    job: Job, batch: Signature, held: Mapping[str, Holding], cohorts: Sequence[Cohort], traced: Joint, *, on_card: bool
) -> Iteration:
    return _Builder(job, batch, held, on_card).build(cohorts, traced)
