"""Sorts what a traced run has assigned in Python, so that each call can do the same.

- A tensor that the run read, and replaced by one of its type, is *state*. So are those of a tuple or a list.
- For anything else, the model runs a second time. That must compute the same and leave the same behind, or the model
  is refused. What it assigns again is *stored* after each call. What only the first run made is a cache: it is dropped.
  But one that is made from parameters would not follow their training, so it is stored, and the model traced again.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.functionalize import Functional, functionalize
from tilewright.frontends.torch.geometry import same_type, storage_of
from tilewright.frontends.torch.interception import Interception
from tilewright.frontends.torch.python.changes import Change, undo
from tilewright.frontends.torch.python.guards import Guards
from tilewright.frontends.torch.python.holders import ABSENT, Member, Opaque, Slot, is_plain, same, same_form
from tilewright.frontends.torch.python.opaque import RANDOM, Remembered, Values, traced_in
from tilewright.frontends.torch.python.reach import Reach
from tilewright.frontends.torch.python.refusals import refusal
from tilewright.frontends.torch.recorder import Recorder
from tilewright.frontends.torch.sameness import sources, value_numbers
from tilewright.frontends.torch.sparse.stand_ins import format_in
from tilewright.runtime import structure
from tilewright.runtime.arrays import is_torch
from tilewright.runtime.signature import Signature
from tilewright.runtime.sparse import is_scipy, is_sparse
from tilewright.runtime.structure import Structure

#: A value's structure, and its tensors in the graph.
Flat = tuple[Structure, list[torch.Tensor]]
#: Where a value goes: a path from an argument's name, or a place in the model.
Store = tuple["list[Any] | Assignment", Flat]
_NOTHING: Flat = ["value", None], []
_AS_STATE = "state must be a tensor that keeps its shape and type"


class Assignment(NamedTuple):
    slot: Slot
    #: Gives the value, if that is one of the model's own objects and so no result of the graph.
    find: Callable[[], Any] | None = None
    #: Whether the trace holds afterwards too.
    is_guarded: bool = True

    def make(self, guards: Guards, value: Any) -> None:
        value = self.find() if self.find else value
        guards.store(self.slot, value) if self.is_guarded else self.slot.put(value)


def _put_all(slots: Sequence[Slot], is_parameter: bool, needs_gradient: bool, tensor: torch.Tensor) -> None:
    if is_parameter and not isinstance(tensor, torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, needs_gradient)
    for slot in slots:
        slot.put(tensor)


class TracedRun:
    """What one run of the model returned and assigned. It is made as the run ends, while ops are still recorded."""

    def __init__(
        self,
        recorder: Recorder,
        interception: Interception,
        reach: Reach,
        nodes: Sequence[Node],
        inputs: Sequence[torch.Tensor],
        result: Any,
        assigned: Sequence[tuple[list[Any], Any]],
        changes: dict[Slot, Change],
    ) -> None:
        """``nodes`` are the placeholders of the inputs, and ``assigned`` has what it assigned within its arguments."""
        self.recorder, self.interception, self.reach, self.nodes = recorder, interception, reach, nodes
        for slot in changes:
            if isinstance(slot.holder.subject, RANDOM):
                raise refusal("draws Python random numbers", hint="draw them with torch")
            if isinstance(slot.holder, Opaque) and id(slot.holder.subject) in reach.iterators:
                raise refusal(f"advances the iterator {slot.name}")
        if any(id(x) in interception.repointed for x in inputs):
            raise refusal("assigns an argument's data", hint="use copy_")
        self._result = self.flat(result, "the result")
        self.stored: list[Store] = [(path, self.flat(value, ".".join(map(str, path)))) for path, value in assigned]
        #: By the id of each real tensor that is replaced: the new value, and what is to put it there.
        self._state: dict[int, torch.Tensor] = {}
        self.assigners: dict[int, Callable[[Any], None]] = {}
        self.others = {slot: each for slot, each in changes.items() if not self._is_state(slot, changes, reach)}
        undo({slot: each for slot, each in changes.items() if slot not in self.others})
        for tensor, data in interception.repointed.values():
            if id(tensor) in recorder.stand_ins and id(tensor) not in self._state:  # or another has taken its place
                if not same_type(tensor, data):
                    raise refusal(f"assigns the data of {reach.finders(tensor)[0][1]}", hint=_AS_STATE)
                self._state[id(tensor)], self.assigners[id(tensor)] = data, partial(setattr, tensor, "data")
        self._placeholders = {id(real): node for node, real in recorder.weights.items() if id(real) in self._state}
        own = {id(x): index for index, x in enumerate([*inputs, *self._result[1]])}
        self.aliases = tuple((self.assigners[key], own[id(x)]) for key, x in self._state.items() if id(x) in own)
        #: The others' new values, as they are now.
        self.left = {slot: self._snapshot(each.new) for slot, each in self.others.items()}
        values = [*self._result[1], *(x for _, flat in self.stored for x in flat[1]), *self._state.values()]
        self.values = [x.clone() for x in values] if self.others else values

    def flat(self, value: Any, name: str) -> Flat:
        form, leaves = structure.flatten(value, name, splits=False)
        if foreign := [path for path, leaf in leaves if not is_torch(leaf) and not is_scipy(leaf)]:
            raise UnsupportedError(f"{foreign[0]} is a NumPy value; a model must compute with torch")
        return form, [self.interception.current(leaf) for _, leaf in leaves]

    def _snapshot(self, value: Any) -> tuple[Structure | None, list[torch.Tensor]]:
        """It has no structure if a call could not make it again."""
        form, tensors = None, [x for x in traced_in(value) if isinstance(x, torch.Tensor)]
        with suppress(UnsupportedError):
            if value is not ABSENT and (tensors or not isinstance(value, torch.nn.Module)):
                form, tensors = self.flat(value, "")
        return form, [x if format_in(x) else x.detach().clone() for x in tensors]

    def _is_state(self, slot: Slot, changes: dict[Slot, Change], reach: Reach) -> bool:
        _, old, new = changes[slot]
        if any(id(x) in self.recorder.stand_ins and is_sparse(x) for x in pytree.tree_leaves(old)):
            raise refusal(f"replaces the sparse tensor {slot.name}", hint="state must be dense")
        if type(old) in (tuple, list):
            return self._are_states(slot, old, new, reach)
        if id(old) not in self.recorder.stand_ins or not same_type(old, new) or id(old) in self.recorder.views:
            return False
        slots = reach.slots[id(old)]
        if len(reach.finders(old)) > len(slots) or any(x not in changes or changes[x].new is not new for x in slots):
            raise refusal(f"assigns {slot.name}, whose tensor also has another name")
        self._state[id(old)] = self.interception.current(new)
        self.assigners[id(old)] = partial(_put_all, slots, isinstance(new, torch.nn.Parameter), new.requires_grad)
        return True

    def _are_states(self, slot: Slot, old: Any, new: Any, reach: Reach) -> bool:
        """Several tensors that are replaced together, as an LSTM's are. None may have another name."""
        before = pytree.tree_leaves(old)
        is_read = any(id(x) in self.recorder.stand_ins for x in before)
        if not is_read or not same_form(old, new) or reach.count_names(old) > 1:
            return False
        leaves = zip(before, pytree.tree_leaves(new), strict=True)
        pairs = {n: pair for n, pair in enumerate(leaves) if is_torch(pair[0])}
        is_own = all(reach.count_names(x) == 1 and id(x) not in self.recorder.views for x, _ in pairs.values())
        if not is_own or not all(starmap(same_type, pairs.values())):
            return False
        for number, (x, value) in pairs.items():
            self.recorder.stand_in(x)
            reach.members[id(x)] = member = Member(slot, number)
            self._state[id(x)], self.assigners[id(x)] = self.interception.current(value), member.put
        return True

    @property
    def results(self) -> Structure:
        return Signature.form_of(self._result[0], [form for _, (form, _) in self.stored])

    def functional(self) -> tuple[Functional, tuple[int, ...]]:
        """Its graph, and the positions of the arguments that get new values."""
        given = [*self._result[1], *(x for _, flat in self.stored for x in flat[1])]
        pure = functionalize(self.recorder, [*given, *self._state.values()])
        output: Any = pure.module.graph.output_node()
        targets = [*map(self._placeholders.__getitem__, self._state), *pure.written]
        values = dict(reversed(list(zip(targets, output.args[0][len(given) :], strict=True))))
        shared = [*map(storage_of, self._state.values())]
        kept = {storage_of(node.meta["val"]) for node in pure.placeholders if node not in self._placeholders.values()}
        inputs = {storage_of(node.meta["val"]) for node in self.nodes}
        if (len(set(shared)) < len(shared) or kept & set(shared) - inputs) and pure.written:
            raise refusal("assigns one tensor to two names, and writes state in place", hint="assign a clone")
        positions = {node: position for position, node in enumerate(pure.placeholders)}
        order = sorted(values, key=positions.__getitem__)
        output.args = ([*output.args[0][: len(given)], *map(values.__getitem__, order)],)
        return pure, tuple(map(positions.__getitem__, order))


def _text(form: Any) -> str:
    return re.sub(r"\bu\d+\b", "u", repr(form))


def _steady_store(run: TracedRun, slot: Slot) -> Store | None:
    """The store for a value that both runs left in the slot. None if the first run made it, as a cache."""
    new, reach = run.others[slot].new, run.reach
    if id(new) in run.assigners:
        return Assignment(slot), run.left[slot]  # type: ignore[return-value]
    if isinstance(new, torch.Tensor) and id(new) in reach.objects:
        return Assignment(slot, reach.finders(new)[0][0]), _NOTHING
    if isinstance(slot.holder, Values | Remembered) or not (is_plain(new) or id(new) in reach.objects):
        return None
    return Assignment(slot, lambda: new), _NOTHING


def repeated_assignments(first: TracedRun, second: TracedRun, *, fills_caches: bool) -> list[Store]:
    """Those of the first run's assignments that each call is to make."""
    for slot in first.others | second.others:
        forms = [_text(run.left.get(slot, (ABSENT,))[0]) for run in (first, second)]
        if forms[0] != forms[1]:
            raise refusal(f"changes {slot.name} at each call", hint=_AS_STATE)
    recorder, runs = first.recorder, (first, second)
    groups = [[run.values, *(run.left[slot][1] for slot in first.others)] for run in runs]
    pure = functionalize(recorder, [x for each in groups for group in each for x in group])
    outputs: Iterator[Node] = iter(pure.module.graph.output_node().args[0])  # type: ignore[arg-type]
    before, after = ([[next(outputs) for _ in group] for group in each] for each in groups)
    recorded = dict(zip(pure.module.graph.find_nodes(op="placeholder"), pure.placeholders, strict=True))
    inputs = {node: position for run in runs for position, node in enumerate(run.nodes)}
    names = {node: recorder.constants.get(id(real), (id(real),)) for node, real in recorder.weights.items()} | inputs
    numbers = value_numbers(pure.module, lambda node: names[recorded[node]])
    updates = dict(zip(pure.written, outputs, strict=True))
    changing = {id(recorder.weights.get(node)) for node in pure.written} | first.assigners.keys()

    constant = {node for node, real in recorder.weights.items() if id(real) not in changing}
    steady = {new for new, old in recorded.items() if old in constant}

    def varying(nodes: Sequence[Node]) -> set[Node]:
        """The sources that are not the same at each call."""
        return sources(nodes) - steady

    # Each placeholder that is written must have a twin in the other run, which gets the same.
    written = [numbers[node] for node in updates.values()]
    is_alike = _text(first.results) == _text(second.results) and all(written.count(n) % 2 == 0 for n in written)
    is_alike &= [[numbers[x] for x in group] for group in before] == [[numbers[x] for x in group] for group in after]
    if not is_alike or varying([x for group in before for x in group]) & varying([x for group in after for x in group]):
        listed = ", ".join(slot.name for slot in list(first.others)[:3])
        raise refusal(f"reads {listed} and then assigns it", hint=_AS_STATE)

    stored, once, is_snapshot = list[Store](), dict[Slot, Store | None](), False
    for (slot, change), nodes in zip(first.others.items(), before[1:], strict=True):
        form, tensors = first.left[slot]
        if same(change.new, second.others[slot].new):
            once[slot] = _steady_store(first, slot)
            weights = [recorder.weights.get(recorded.get(node)) for node in sources(nodes)]  # type: ignore[arg-type]
            is_snapshot |= once[slot] is None and any(isinstance(x, torch.nn.Parameter) for x in weights)
        elif form is None or isinstance(slot.holder, Opaque):
            raise refusal(f"changes {slot.name} at each call", hint=_AS_STATE)
        elif varying(nodes) or not _is_derived_weight(slot, change, sources(nodes)):
            stored.append((Assignment(slot), (form, tensors)))
    caches = {slot: first.left[slot] for slot, store in once.items() if store is None}
    if caches:
        can_store = all(form is not None and not isinstance(x.holder, Opaque) for x, (form, _) in caches.items())
        if not (fills_caches and is_snapshot and can_store):
            return stored  # a flag must not be set without the cache that it speaks of
        stored += [(Assignment(slot, is_guarded=False), flat) for slot, flat in caches.items()]  # type: ignore[misc]
    return stored + list(filter(None, once.values()))


def _is_derived_weight(slot: Slot, change: Change, weights: set[Node]) -> bool:
    """As pruning and weight norm assign before each use, in the place of a parameter that they have split up.

    Storing it would copy a whole weight at each call, and the module makes it again before it is next used.
    """
    parts = slot.holder.before.get("_parameters", ())
    is_split = isinstance(slot.key, str) and any(name.startswith(f"{slot.key}_") for name in parts)
    return is_split and bool(weights) and same_type(change.old, change.new)
