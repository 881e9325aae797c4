"""Turns a recorded graph that writes tensors into one that does not.

Torch's own kernels say what aliases what: values share memory here if their fake tensors do, whichever op made them. So
an op that may or may not give a view needs no rule. Torch's functionalization then gives the pure form of each write,
and the way back from a view to its base. Every other op stays whole.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule, Node, map_arg
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.proxy_tensor import snapshot_fake
from torch.utils import _pytree as pytree

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.geometry import order_matters, repeats_elements, same_type, same_view, storage_of
from tilewright.frontends.torch.places import location_of
from tilewright.frontends.torch.recorder import PLACE, Recorder
from tilewright.frontends.torch.symbols import SYMBOLIC
from tilewright.frontends.torch.table import aten, overloads_of
from tilewright.ir.locations import at

# Torch undoes these as their gradients do, which zeroes what no window covers; or from the wrong base.
_NO_INVERSE = (aten.unfold, aten.as_strided)
_FILLS = (aten.fill_, aten.zero_)
_RESIZES = (aten.resize_, aten.resize_as_)


class Functional(NamedTuple):
    #: It has all the placeholders first. It gives the outputs, and then the new value of each that is written.
    module: GraphModule
    #: Those of the recorded graph, in order; and the ones that are written.
    placeholders: list[Node]
    written: list[Node]
    #: All the storages that are written, those of intermediate values too.
    storages: set[int | None]


def _value(node: Node) -> Any:
    return node.meta.get("val")


def _refusal(node: Node, what: str) -> UnsupportedError:
    return UnsupportedError(f"{node.target}{at(location_of(node))} {what}")


@cache
def _may_write(op: OpOverload) -> bool:
    """Batch norm writes its statistics, though its schema does not say so."""
    return bool(op._schema.is_mutable or torch._C._SchemaInfo(op._schema).is_mutable())


def _changes_view(node: Node) -> bool:
    op = node.target
    return isinstance(op, OpOverload) and torch.Tag.inplace_view in op.tags and op.overloadpacket not in _RESIZES


@cache
def _as_view(op: Any) -> OpOverload:
    """For an op such as ``squeeze_``, the one that gives that view and leaves its operand alone."""
    wanted = [str(each.type) for each in op._schema.arguments]
    overloads = overloads_of(getattr(aten, op.overloadpacket.__name__.removesuffix("_")))
    return next(each for each in overloads if [str(x.type) for x in each._schema.arguments] == wanted)


def written_values(node: Node) -> list[Node]:
    """The values that it writes."""
    if not isinstance(op := node.target, OpOverload) or not _may_write(op) or _changes_view(node):
        return []
    given = dict(zip((each.name for each in op._schema.arguments), node.args, strict=False)) | dict(node.kwargs)
    info = torch._C._SchemaInfo(op._schema)
    info.add_argument_values({name: value for name, value in given.items() if isinstance(value, bool)})
    written = [value for name, value in given.items() if value is not None and info.is_mutable(name)]
    return [each for each in pytree.tree_leaves(written) if isinstance(each, Node)]


@dataclass
class _WrittenStorage:
    """A storage that is written: the recorded value that owns it, and what that now is in the new graph."""

    owner: Node
    contents: Node
    version: int = 0


class _Functionalizer:
    def __init__(self, source: Recorder) -> None:
        self._source, self._new = source, Recorder(source.fake_mode)
        self._targets = {node: targets for node in source.graph.nodes if (targets := written_values(node))}
        self._storages = {storage_of(_value(each)) for targets in self._targets.values() for each in targets}
        self._storages |= {storage_of(_value(node)) for node in source.graph.nodes if _changes_view(node)}
        self._memories: dict[int | None, _WrittenStorage] = {}
        #: Each recorded value's node in the new graph, and the version of its memory that this shows.
        self._copies: dict[Node, tuple[Any, int]] = {}
        #: A value that is another one all over again, such as the result of a write; and the value that a view is of.
        self._same: dict[Node, Node] = {}
        self._bases: dict[Node, Node] = {}

    def _memory(self, node: Node) -> _WrittenStorage | None:
        return self._memories.get(storage_of(_value(node))) if self._memories else None

    def _copy(self, node: Node) -> Node:
        new: Node = self._new.graph.node_copy(node, self._read)
        if _changes_view(node):
            new.target = _as_view(node.target)
        return new

    def _read(self, node: Node) -> Any:
        """A view of memory that has been written since is made again."""
        node = self._same.get(node, node)
        if (memory := self._memory(node)) is None:
            return self._copies[node][0]
        if node is memory.owner:
            return memory.contents
        if self._copies[node][1] != memory.version:
            if node.target is operator.getitem:
                self._copies[node.args[0]] = self._copy(node.args[0]), 0  # type: ignore[index, arg-type]
            self._copies[node] = self._copy(node), memory.version
        return self._copies[node][0]

    def _fake(self, node: Node) -> Any:
        """What torch is to take for the value as it now is."""
        value = _value(node)
        return self._new.bind(snapshot_fake(value), self._read(node)) if isinstance(value, torch.Tensor) else value

    def _apply(self, node: Node, value_of: Callable[[Node], Any]) -> Any:
        if node.target is operator.getitem:
            return self._apply(node.args[0], value_of)[node.args[1]]  # type: ignore[arg-type]
        args, kwargs = map_arg((node.args, node.kwargs), value_of)
        return (_as_view(node.target) if _changes_view(node) else node.target)(*args, **kwargs)  # type: ignore[operator]

    def _through_views(self, views: Sequence[Node], owner: Node, value: torch.Tensor) -> torch.Tensor | None:
        """The owner's contents, once the last of a chain of views holds the value; or None if torch cannot say."""
        makers: list[Any] = [each.args[0] if each.target is operator.getitem else each for each in views]
        lacks_inverse = any(each.target.overloadpacket in _NO_INVERSE for each in makers)
        if lacks_inverse or any(repeats_elements(_value(each)) for each in views):
            return None
        others = [x for each in makers for x in each.all_input_nodes]

        def write(base: torch.Tensor, new: torch.Tensor, *rest: Any) -> torch.Tensor:
            values = dict(zip(others, rest, strict=True)) | {owner: base}
            for view in views:
                values[view] = self._apply(view, lambda x: values[self._same[x] if self._same.get(x) in values else x])
            values[views[-1]].copy_(new)
            return base

        rest, base = list(map(self._fake, others)), self._fake(owner)
        contents: torch.Tensor = dispatch_functionalize(write, FunctionalTensorMode())(base, value, *rest)
        return None if contents is base else contents

    def _store(self, writer: Node, target: Node, value: torch.Tensor) -> None:
        target, memory, views = self._same.get(target, target), self._memory(target), list[Node]()
        assert memory is not None
        if not same_type(value, view := _value(target)):  # `out=` has grown it
            if target is not memory.owner or target.op == "placeholder":
                raise _refusal(writer, "resizes a tensor that the model did not make, which a program cannot repeat")
            if target in self._bases.values():
                raise _refusal(writer, "resizes a tensor that has views, which a program cannot repeat")
            memory.owner, memory.contents = writer, self._new.node_of(value)
            return
        if repeats_elements(view) and writer.target.overloadpacket not in _FILLS:  # type: ignore[union-attr]
            raise _refusal(writer, "writes a view in which several elements share one place")
        while target is not memory.owner:
            views.insert(0, target)
            target = self._bases[target]
        contents = self._through_views(views, memory.owner, value) if views else value
        if contents is None:
            if view.dtype != _value(memory.owner).dtype or view.is_conj() or view.is_neg():
                raise _refusal(writer, "writes a view that has both another type and an unusual layout")
            layout = [*view.shape], [*view.stride()], view.storage_offset()
            operands = pytree.tree_map(self._new.tracer.unwrap_proxy, (self._fake(memory.owner), value, *layout))
            scatter = self._new.tracer.create_proxy("call_function", aten.as_strided_scatter.default, operands, {})
            contents = self._new.bind(self._new.blank(_value(memory.owner)), scatter.node)
        # It keeps the owner's strides, which `as_strided` goes by.
        memory.contents = self._new.graph.call_function(aten.alias.default, (self._new.node_of(contents),))
        memory.contents.meta.update(self._new.tracer.place, val=_value(memory.owner))
        memory.version += 1

    def _write(self, node: Node, targets: list[Node]) -> None:
        operands = node.all_input_nodes
        for target in targets:
            sharing = (x for x in operands if x is not target and self._memory(x) is self._memory(target))
            if any(order_matters(_value(target), _value(each)) for each in sharing):
                raise _refusal(node, "writes memory that it also reads elsewhere; give it a clone")

        def run(*values: Any) -> Any:
            given = dict(zip(operands, values, strict=True))
            return self._apply(node, given.__getitem__), [given[each] for each in targets]

        with self._new.placed({key: node.meta[key] for key in PLACE if key in node.meta}), self._new.recording():
            result, values = dispatch_functionalize(run, FunctionalTensorMode())(*map(self._fake, operands))
            self._copies[node] = pytree.tree_map_only(torch.Tensor, self._new.node_of, result), 0
            for target, value in zip(targets, values, strict=True):
                self._store(node, target, value)

    def _relate(self, node: Node) -> None:
        """Notes what a new value is to the memory that it lies in."""
        value = _value(node)
        if (storage := storage_of(value)) not in self._storages:
            return
        memory = self._memories.setdefault(storage, _WrittenStorage(node, self._copies[node][0]))
        maker: Any = node.args[0] if node.target is operator.getitem else node
        sharing = [x for x in self._targets.get(maker, maker.all_input_nodes) if storage_of(_value(x)) == storage]
        if same := [x for x in sharing if same_view(_value(x), value)] if node is not memory.owner else []:
            self._same[node] = self._same.get(same[0], same[0])
        elif node is not memory.owner:
            # Of several views that go in together, each comes out in its own place.
            is_paired = maker is not node and isinstance(listed := maker.args[0], list) and len(sharing) > 1
            base = listed[node.args[1]] if is_paired else sharing[0]
            self._bases[node] = self._same.get(base, base)
            self._copies[node] = self._copies[node][0], memory.version

    def _add(self, node: Node) -> None:
        if getattr(node.target, "overloadpacket", None) is aten.set_:
            raise _refusal(node, "gives a tensor other memory, which a program cannot repeat")
        source = node.all_input_nodes[0] if _changes_view(node) else None
        is_given = source and self._same.get(source, source).op == "placeholder"
        if source and is_given and not same_view(_value(source), _value(node)):
            raise _refusal(node, "changes the shape or the strides of an argument or a weight")
        if targets := self._targets.get(node):
            self._write(node, targets)
        elif node.target is operator.getitem and node.args[0] in self._targets:
            self._copies[node] = self._copies[node.args[0]][0][node.args[1]], 0  # type: ignore[index]
        else:
            self._copies[node] = self._copy(node), 0
            if self._targets and (node.op == "placeholder" or isinstance(_value(node), SYMBOLIC)):
                self._new.bind(_value(node), self._copies[node][0])  # so that a write can speak of its sizes
        self._relate(node)

    def run(self, outputs: Iterable[Node]) -> Functional:
        nodes = sorted(self._source.graph.nodes, key=lambda node: node.op != "placeholder")
        self._new.tracer.root = self._source.tracer.root
        for node in nodes:
            self._add(node)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        written = [node for node in placeholders if (memory := self._memory(node)) and memory.version]
        self._new.graph.output([self._read(node) for node in (*outputs, *written)])
        module = _LazyGraphModule(self._new.tracer.root, self._new.graph)
        return Functional(module, placeholders, written, self._storages)


def functionalize(recorder: Recorder, outputs: Iterable[Any]) -> Functional:
    """A graph with no writes for all that has been recorded so far. The recording itself is not changed."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return _Functionalizer(recorder).run([recorder.node_of(x) for x in outputs])
