"""Traces a model into a graph with no writes, whatever containers its arguments and results come in.

The model is left as it was. What it assigns in Python becomes state or a stored result, or is refused.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts

from tilewright.errors import Error
from tilewright.frontends.torch.dynamic import Parameters, parameters_of
from tilewright.frontends.torch.effects import TracedRun, repeated_assignments
from tilewright.frontends.torch.examples import Example, Fakes
from tilewright.frontends.torch.functionalize import Functional
from tilewright.frontends.torch.geometry import storage_of
from tilewright.frontends.torch.interception import Interception
from tilewright.frontends.torch.layouts import choice_shows
from tilewright.frontends.torch.one_thread import TRACING, quiet
from tilewright.frontends.torch.places import explain_failure, place_in
from tilewright.frontends.torch.python.changes import changes_in, undo
from tilewright.frontends.torch.python.copies import Copies, EscapedError
from tilewright.frontends.torch.python.guards import Guards
from tilewright.frontends.torch.python.observer import Observer
from tilewright.frontends.torch.python.refusals import refusal
from tilewright.frontends.torch.recorder import Recorder
from tilewright.frontends.torch.sharing import Shared, SharedMemoryError, require_separate
from tilewright.frontends.torch.sparse.aliasing import require_unwritten
from tilewright.frontends.torch.sparse.scipy_arrays import as_model_sees
from tilewright.frontends.torch.sparse.scipy_operands import taking_traced_operands
from tilewright.frontends.torch.sparse.stand_ins import from_parts
from tilewright.frontends.torch.traceable import traceable
from tilewright.runtime import structure
from tilewright.runtime.arrays import view_of
from tilewright.runtime.formats import Format
from tilewright.runtime.memory import uncollected
from tilewright.runtime.signature import Signature

_MOST_PINNED = 3  # after so many attempts, the model itself is traced


@dataclass(frozen=True)
class Held:
    """A tensor that the model holds."""

    name: str
    tensor: torch.Tensor
    find: Callable[[], Any]
    #: For state that the model assigns rather than writes: puts a new tensor in its place.
    assign: Callable[[Any], None] | None = None


@dataclass(frozen=True)
class Traced:
    #: It takes the signature's tensors and then the held ones. It gives the signature's results, and then a new value
    #: for each argument among the signature's ``writes``.
    module: GraphModule
    signature: Signature
    held: Sequence[Held]
    parameters: Parameters = field(default_factory=Parameters)
    guards: Guards | None = None

    @property
    def needed(self) -> dict[int, Held]:
        """The held tensors that it reads or writes, by their positions among its arguments."""
        nodes = self.module.graph.find_nodes(op="placeholder")
        held = enumerate(self.held, len(self.signature.inputs))
        return {position: each for position, each in held if nodes[position].users or position in self.signature.writes}

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        nodes = self.module.graph.find_nodes(op="placeholder")
        return {each.name: node.meta["val"] for each, node in zip(self.signature.inputs, nodes, strict=False)}


class Tracer:
    """Traces a call of the last of its roots. A subclass may override `call` to trace something else."""

    def __init__(self, roots: Mapping[str, Any], example: Example, *, fills_caches: bool = True) -> None:
        """``roots`` are the objects that the trace starts from, each by the path that its weights and ops get."""
        self.roots, self.example, self.fills_caches = roots, example, fills_caches
        self.pinned: Any = set()
        self.shared: list[Shared] = []

    def place(self) -> dict[str, Any]:
        return place_in(self.observer.paths[-1], Tracer.trace.__code__)

    def intercept(self) -> Interception:
        return Interception(self.recorder, self.place)

    def call(self, roots: Sequence[Any], arguments: dict[str, Any]) -> Any:
        with self.observer.observing(), self.interception:
            return self.example.call(roots[-1], arguments)

    def start_run(self) -> None:
        """Each run has stand-ins of its own."""
        self.recorder.stand_ins = {}
        for each in self.shared:
            each.enter(self.recorder)

    def _joined(self, form: structure.Structure, parts: Sequence[torch.Tensor]) -> Any:
        return as_model_sees(from_parts(*Format.from_structure(form), parts, self.recorder))

    def _run(self, roots: Sequence[Any], fakes: Sequence[torch.Tensor]) -> TracedRun:
        self.interception = self.intercept()
        self.start_run()
        inputs = list(map(self.recorder.placeholder, fakes))
        nodes, arguments = list(map(self.recorder.node_of, inputs)), self.example.arguments(inputs, self._joined)
        before, reach = structure.contents(arguments), self.observer.reach
        self.interception.arguments, self.interception.is_on_gpu = set(map(id, inputs)), self.example.is_on_gpu
        for kind in structure.classes(before):
            reach.add(kind)
        with self.recorder.recording():
            result = self.call(roots, arguments)
            if self.interception.failure:
                raise self.interception.failure
            changes = changes_in(reach, self.copies)
            if any(id(key() if isinstance(key, weakref.ref) else key) in self.copies.originals for _, key in changes):
                raise EscapedError(None)
            self.example.require_unread(reach.is_mentioned)
            stored = list(structure.assignments(before))
            return TracedRun(self.recorder, self.interception, reach, nodes, inputs, result, stored, changes)

    def _held(self, real: torch.Tensor, run: TracedRun) -> Held:
        if part := self.recorder.parts.get(id(real)):
            (find, name), *_ = self.observer.reach.finders(part.whole)
            return Held(f"{name or 'weight'}.{part.name}", real, part.finder(find))
        shared = next((each for each in self.shared if each.whole is real), None)
        (find, name), *_ = self.observer.reach.finders(shared.first if shared else real)
        find = partial(shared.around, find) if shared else find
        return Held(name or "weight", real, find, run.assigners.get(id(real)))

    def _require_own_memory(self, pure: Functional, held: Sequence[Held], writes: Sequence[int]) -> None:
        count = len(self.example.signature.inputs)
        in_place = [n - count for n in writes if n >= count and held[n - count].assign is None]
        require_separate([each.tensor for each in held], in_place)
        arrays = [each for each in self.observer.reach.objects.values() if isinstance(each, np.ndarray)]
        for real, copy in self.recorder.lifted:
            if storage_of(copy) in pure.storages and any(np.shares_memory(view_of(real), each) for each in arrays):
                raise refusal("writes a NumPy array")

    def _attempt(self, fakes: Sequence[torch.Tensor]) -> Traced:
        roots, reach = [self.copies(root) for root in self.roots.values()], self.observer.reach
        for path, root in self.roots.items():
            reach.add(root, path)
        blanks = list(map(self.recorder.blank, fakes))
        run = self._run(roots, fakes)
        touched = [real for real, _ in self.recorder.stand_ins.values()]
        if run.others:
            count, weights = len(self.recorder.graph.nodes), dict(self.recorder.weights)
            run.stored += repeated_assignments(run, self._run(roots, blanks), fills_caches=self.fills_caches)
            self.recorder.forget_after(count, weights)
        pure, writes = run.functional()
        require_unwritten(self.recorder.graph)
        held = [self._held(self.recorder.weights[node], run) for node in pure.placeholders[len(fakes) :]]
        self._require_own_memory(pure, held, writes)
        is_written = any(position >= len(fakes) for position in writes)
        guards = Guards(reach, touched, list(self.observer.called.values()), is_written=is_written)
        is_laid_out = run.interception.reads_layout or choice_shows(run.interception.uses, pure.storages)
        assigns_arguments = any(isinstance(target, list) for target, _ in run.stored)
        signature = replace(
            self.example.signature,
            results=run.results,
            writes=writes,
            stores=tuple(each if isinstance(each, list) else partial(each.make, guards) for each, _ in run.stored),
            aliases=run.aliases,
            reached=guards.subjects() if assigns_arguments else frozenset(),
            layouts=self.example.layouts if is_laid_out else (),
        )
        environment = self.recorder.fake_mode.shape_env
        if environment and environment.deferred_runtime_asserts:
            insert_deferred_runtime_asserts(pure.module, environment, "the model", export=True)
        return Traced(pure.module, signature, _make_names_unique(held), guards=guards)

    @contextmanager
    def _left_as_it_was(self, mode: FakeTensorMode) -> Iterator[None]:
        self.copies = Copies(self.pinned)
        self.recorder, self.observer = Recorder(mode), Observer(self.copies)
        try:
            with tracing(TracingContext(mode)), traceable(), taking_traced_operands(self.example.has_arrays):
                yield
        finally:
            undo(changes_in(self.observer.reach, self.copies))
            for holder in self.observer.reach.holders:
                holder.release()

    def faked(self) -> AbstractContextManager[Fakes]:
        return self.example.faked()

    def trace(self) -> Traced:
        with TRACING, uncollected(), quiet(), torch.inference_mode(False), torch.no_grad():
            for attempt in itertools.count(1):
                try:
                    with self.faked() as fakes, self._left_as_it_was(fakes.mode):
                        traced = self._attempt(fakes.tensors)
                    parameters = parameters_of(traced.inputs, self.example.all_dims, fakes.ranges)
                    return replace(traced, parameters=replace(parameters, branches=self.observer.branches))
                except EscapedError as error:
                    is_last = attempt >= _MOST_PINNED or error.original is None
                    self.pinned = _Everything() if is_last else {*self.pinned, id(error.original)}
                except SharedMemoryError as error:
                    if any(id(x) in self.recorder.parts for group in error.groups for x in group):
                        raise refusal("writes memory that a sparse tensor shares") from None
                    self.shared = list(map(Shared, error.groups))
                except Error:
                    raise
                except Exception as error:  # torch and the model raise many kinds
                    raise explain_failure(error, [each.name for each in self.example.signature.inputs]) from error
        raise AssertionError("the attempts do not end")


class _Everything:
    def __contains__(self, _: object) -> bool:
        return True


def _make_names_unique(held: Sequence[Held]) -> list[Held]:
    counts: dict[str, Iterator[int]] = {}
    numbers = [next(counts.setdefault(each.name, itertools.count())) for each in held]
    return [replace(each, name=f"{each.name}_{n}") if n else each for each, n in zip(held, numbers, strict=True)]


def trace(model: Callable[..., Any], example: Example, *, owner: Any = None) -> Traced:
    """``owner`` is the module that a function runs, from which the paths of weights and ops are to start.

    Such a function stands in for the model's own calls, and so leaves its caches empty.
    """
    roots = {"": model} if owner is None else {"": owner, "call": model}
    return Tracer(roots, example, fills_caches=owner is None).trace()
