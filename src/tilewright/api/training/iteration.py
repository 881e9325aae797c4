"""Builds the TTIR of one iteration: the loss, its gradients, and every parameter's update."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from xdsl.dialects.builtin import UNKNOWN_LOC, UnitAttr
from xdsl.ir import Operation

from tilewright.api.training.job import Cohort, Job, without
from tilewright.api.training.optimizers import STARTED, STEP, clipped
from tilewright.api.training.state import Staged
from tilewright.dtypes import F64, Spec
from tilewright.errors import UnsupportedError
from tilewright.frontends.imported import Imported
from tilewright.frontends.torch.convert import Entry, weight_of, with_sizes_read
from tilewright.frontends.torch.joint import WAY_ROUND
from tilewright.frontends.torch.trace import Held, Traced
from tilewright.ir import host
from tilewright.ir.definition import INT64
from tilewright.ir.functions import IN_PLACE, MEMORY_BUDGET, entries
from tilewright.ir.locations import located
from tilewright.ir.tensor import Tensor, building, full
from tilewright.ir.ttcore import ArgumentType
from tilewright.runtime import structure
from tilewright.runtime.arrays import Array
from tilewright.runtime.signature import Signature
from tilewright.runtime.weights import Freezer, LiveWeight, Weight
from tilewright.targets.interface import StateLayout


class Iteration(NamedTuple):
    imported: Imported
    #: Those of the parameters that have a gradient, each with the arrays that hold its numbers.
    cohorts: dict[Cohort, dict[str, Array]]
    #: Those that need a gradient and get none, as a head that the loss does not use.
    idle: frozenset[int]


def _in_f32(ops: Iterator[Operation]) -> None:
    for op in ops:
        op.attributes[host.IN_F32] = UnitAttr()


class IterationBuilder:
    def __init__(
        self,
        job: Job,
        traced: Traced,
        trained: Mapping[int, torch.Tensor],
        layout: StateLayout | None,
        freezer: Freezer | None,
    ) -> None:
        """``trained`` has the parameters that the trace was given, by their ids."""
        self._job, self._traced, self._trained, self._entry = job, traced, trained, Entry()
        self._layout, self._freezer = layout, freezer
        self._names = {id(each.tensor): each.name for each in traced.held}
        self._weights: list[Weight] = []
        self._writes: list[tuple[Tensor, Tensor]] = []
        #: The loss and the values to store come before the writes.
        self._results: list[Tensor] = []

    def _weight(self, weight: Weight, kind: ArgumentType = ArgumentType.INPUT) -> Tensor:
        self._weights.append(weight)
        return self._entry.argument(weight.name, weight.spec, kind)

    def _tensor(self, held: Held, *, is_written: bool) -> Tensor:
        weight = weight_of(held)
        if not is_written:
            return self._weight(self._freezer.copy_of(weight) if self._freezer else weight, ArgumentType.PARAMETER)
        return self._weight(Staged(weight, self._layout, is_frozen=bool(self._freezer)) if self._layout else weight)

    def _arranged(self, x: Tensor) -> Tensor:
        """Arranged as state is."""
        return self._layout.to_device(x) if self._layout else x

    def _write(self, argument: Tensor, new: Tensor, *, stays: bool = True) -> None:
        tags = self._entry.tags[argument.value]
        tags[IN_PLACE] = INT64.encode(len(self._results) + len(self._writes))
        if self._layout and stays:
            tags.update(self._layout.tags(Spec(argument.shape, argument.dtype)))
        self._writes.append((argument, new.to(argument.dtype)))

    def _update(self, cohort: Cohort, number: int, pairs: Mapping[int, tuple[Tensor, Tensor]]) -> dict[str, Array]:
        """``pairs`` has each parameter and its gradient. Gives the arrays for the cohort's numbers."""
        job, form, first = self._job, dict(cohort.form), self._trained[cohort.members[0]]
        arrays = {name: np.array(float(x)) for name, x in job.numbers(cohort, first).items()}
        numbers = {
            name: self._weight(LiveWeight(f"optimizer.{number}.{name}", Spec((), F64), partial(arrays.get, name)))
            for name in arrays
        }
        shared: dict[str, Tensor] = {}
        for member in cohort.members:
            name, (weight, grad) = self._names[member], pairs[member]
            with building(self._entry.end, located(name.rpartition(".")[0])):
                finders = {key: partial(job.state.find, self._trained[member], key) for key in job.rule.state(form)}
                held = {key: Held(f"{name}.{key}", find(), find) for key, find in finders.items()}
                state = {key: self._tensor(each, is_written=True) for key, each in held.items()}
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

    def _passes(self) -> tuple[Signature, dict[int, tuple[Tensor, Tensor]]]:
        """Builds both passes. Gives the step's signature, and each parameter that has a gradient, with that."""
        entry, traced, signature = self._entry, self._traced, with_sizes_read(self._traced)
        (loss, gradients), *stored = (form[3] if n == 0 else form for n, form in enumerate(signature.forms))
        active = [key for key, form in zip(self._trained, gradients[3], strict=True) if structure.count(form)]
        own = {n: entry.argument(each.name, each._spec, ArgumentType.INPUT) for n, each in enumerate(signature.inputs)}
        values, parameters, needed = dict(own), {}, traced.needed
        for position, held in enumerate(traced.held, len(own)):
            is_trained, is_written = id(held.tensor) in active, position in signature.writes
            if is_trained and is_written:
                raise UnsupportedError(
                    f"the model writes {held.name}, which is also trained; a step cannot do both{WAY_ROUND}"
                )
            if is_trained or position in needed:
                x = parameters[id(held.tensor)] = own[position] = self._tensor(
                    held, is_written=is_trained or is_written
                )
                layout = self._layout if is_trained or is_written else None
                values[position] = layout.from_device(x, tuple(held.tensor.shape)) if layout else x
        given = list(map(values.get, range(len(signature.inputs) + len(traced.held))))
        results = iter(entry.run(traced.module, given))
        self._results.append(next(results))
        pairs = {key: (parameters[key], self._arranged(next(results)).widen()) for key in active}
        self._results += [next(results) for _ in range(sum(map(structure.count, stored)))]
        count = len(signature.inputs)
        for position, new in zip(signature.writes, results, strict=True):
            if position < count or (needed[position].assign and not self._layout):
                self._writes.append((own[position], new))
            else:
                self._write(own[position], self._arranged(new))
        aliases = tuple((assign, index) for assign, index in signature.aliases if index < count)
        return replace(signature, results=Signature.form_of(loss, stored), aliases=aliases), pairs

    def build(self, cohorts: Sequence[Cohort]) -> Iteration:
        job, entry = self._job, self._entry
        with building(entry.end, UNKNOWN_LOC):
            signature, pairs = self._passes()
            passes, idle = set(entry.ops), frozenset(self._trained) - pairs.keys()
            gradients = clipped([grad for _, grad in pairs.values()], job.clip_grad_norm, job.clip_grad_value)
            pairs = {key: (weight, grad) for (key, (weight, _)), grad in zip(pairs.items(), gradients, strict=True)}
            numbers = {each: self._update(each, n, pairs) for n, each in enumerate(without(cohorts, idle))}
        _in_f32(op for op in entry.ops if op not in passes)
        imported = entry.finish(signature, self._results, self._writes, self._weights)
        if job.memory_budget is not None:
            entries(imported.module)[0].attributes[MEMORY_BUDGET] = INT64.encode(job.memory_budget)
        return Iteration(imported, numbers, idle)
