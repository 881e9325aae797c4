"""One graph of Dynamo's: compiled for the shapes that it meets, and split around what cannot be compiled."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.split_module import split_module
from torch.utils import _pytree as pytree

from tilewright.api.specializations import Specializations
from tilewright.api.torch_backend.sizes import Likeness, Varying, autocast_type, is_weight
from tilewright.api.torch_backend.variant import ORIGIN, Variant
from tilewright.errors import CallError, ExportError, UnsupportedError
from tilewright.frontends.torch.complex_ops import is_complex
from tilewright.frontends.torch.convert import MissingOpsError
from tilewright.frontends.torch.places import location_of
from tilewright.frontends.torch.table import from_torch
from tilewright.ir.locations import at
from tilewright.options import Options
from tilewright.targets import target_for

_MOST_VARIANTS = 64
_MODE_SWITCHES = (
    "_set_grad_enabled",
    "_enter_autocast",
    "_exit_autocast",
    "_enter_inference_mode",
    "_exit_inference_mode",
)


def _passes_complex(graph: GraphModule, args: tuple[Any, ...]) -> bool:
    """Whether an argument that is no weight, or a result, is complex. Only the values in between may be."""
    results = [node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes]
    return any(map(is_complex, pytree.tree_leaves([results, [x for x in args if not is_weight(x)]])))


def _device_of(graph: GraphModule, wanted: str) -> str:
    """A target for a GPU takes a graph that is all on the CPU too."""
    return wanted if wanted in device_types(graph) else "cpu"


def device_types(graph: GraphModule) -> set[str]:
    examples = pytree.tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    return {x.device.type for x in examples if isinstance(x, torch.Tensor)}


def _obstacle(node: Node, takes_complex: bool, device: str) -> str | None:
    """What is wrong with the tensors that a node takes or gives."""
    for example in pytree.tree_leaves([each.meta.get("example_value") for each in (node, *node.all_input_nodes)]):
        if isinstance(example, torch.Tensor):
            if example.device.type != device or example.layout != torch.strided:
                return f"it works on a {example.layout} tensor on {example.device}"
            try:
                from_torch(example.dtype.to_real() if takes_complex else example.dtype)
            except UnsupportedError as reason:
                return str(reason)
    return None


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _with_tensors_passed(module: GraphModule) -> tuple[GraphModule, tuple[torch.Tensor, ...]]:
    """Dynamo leaves some tensors in the graph, such as an optimizer's state. Here they come after the arguments."""
    nodes = module.graph.find_nodes(op="get_attr")
    held = {node: x for node in nodes if isinstance(x := attrgetter(str(node.target))(module), torch.Tensor)}
    if not held:
        return module, ()
    graph, copies = Graph(), dict[Node, Node]()
    for node in (*module.graph.find_nodes(op="placeholder"), *held):
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    graph.output(graph.graph_copy(module.graph, copies))
    return GraphModule(module, graph), tuple(held.values())


class CompiledGraph(torch.nn.Module):
    def __init__(self, graph: GraphModule, options: Options, warn: Callable[[str], None]) -> None:
        super().__init__()
        (self._graph, self._held), self._options, self._warn = _with_tensors_passed(graph), options, warn
        #: The graph may end in another mode than it began in, as the one before an optimizer's step does.
        self._modes = [node.args[0] for node in graph.graph.nodes if _name(node) == "_set_grad_enabled"][-1:]
        self._variants = Specializations[Callable[..., Any]](_MOST_VARIANTS)
        self._varying: Varying | None = None
        self._last: tuple[Likeness, Variant] | None = None

    def _variant(self, args: tuple[Any, ...], varying: Varying) -> Callable[..., Any]:
        cast = autocast_type()

        def compile() -> tuple[Hashable, Callable[..., Any]]:
            """It may have had to fix some floats, which are then part of its key."""
            variant = self._compile(args, varying)
            floats = variant.varying.floats if isinstance(variant, Variant) else varying.floats
            if floats != varying.floats:
                self._varying = replace(self._varying or varying, floats=floats)
            return (cast, replace(varying, floats=floats).key(args)), variant

        key = cast, varying.key(args)
        return self._variants.find_or_make(lambda entry: entry[0] == key, compile)

    def forward(self, *args: Any) -> Any:
        args += self._held
        if (last := self._last) and last[0].holds_for(args) and (not last[1].varying.dims or last[1].serves(args)):
            return self._call(last[1], args)
        if torch._guards.active_fake_mode():
            return self._graph(*args)
        if any(
            isinstance(x, torch.Tensor) and x.layout == torch.strided and not torch._C._has_storage(x) for x in args
        ):
            self._warn("a call on batched tensors, as under vmap")
            return self._graph(*args)
        self._varying = self._varying or Varying.of(self._graph, args)
        variant = self._variant(args, varying := self._varying.for_call(args))
        if varying.dims and isinstance(variant, Variant) and not variant.serves(args):  # export fixed more than Dynamo
            variant = self._variant(args, self._varying.fixed())
        if not isinstance(variant, Variant):
            return variant(*args)
        self._last = Likeness(variant.varying, args), variant
        return self._call(variant, args)

    def _call(self, variant: Variant, args: tuple[Any, ...]) -> Any:
        try:
            results = variant(*args)
        except CallError as reason:  # raised before anything is written
            self._warn(str(reason))
            return self._graph(*args)
        for mode in self._modes:
            torch._C._set_grad_enabled(mode)
        return results

    def _most_general(self, args: tuple[Any, ...], varying: Varying) -> Variant:
        """What does not export as it is may with its floats fixed, or then with its shapes too."""
        *attempts, last = varying, (floats := varying.with_fixed_floats(self._graph, args)), floats.fixed()
        for attempt, following in zip(attempts, (floats, last), strict=True):
            with suppress(ExportError, UnsupportedError):
                if attempt != following:
                    return Variant(self._graph, args, self._options, attempt)
        return Variant(self._graph, args, self._options, last)

    def _compile(self, args: tuple[Any, ...], varying: Varying) -> Callable[..., Any]:
        calls = [node for node in self._graph.graph.nodes if node.op.startswith("call_")]
        device = _device_of(self._graph, target_for(self._options.target).tensor_device)
        takes_complex = not _passes_complex(self._graph, args)
        eager = {
            node.name: f"{_name(node)} ({reason})"
            for node in calls
            if (reason := _obstacle(node, takes_complex, device))
        }
        if transform := next(
            (node for node in calls if "_functorch" in str(getattr(node.target, "__module__", ""))), None
        ):
            eager = {"": f"a whole graph, since it uses torch.func ({_name(transform)})"}
        if not eager:
            try:
                return self._most_general(args, varying)
            except MissingOpsError as error:
                eager = {each.node.meta.get("custom", {}).get(ORIGIN): str(each.node.target) for each in error.missing}
            except (ExportError, UnsupportedError) as error:
                eager = {"": f"a whole graph, since {str(error).partition(chr(10))[0]}"}
        places = {node.name: at(location_of(node)) for node in calls if node.name in eager}
        self._warn("; ".join(what + places.get(name, "") for what, name in {v: k for k, v in eager.items()}.items()))
        return self._split(set(eager)) if set(eager) <= {node.name for node in calls} else self._graph

    def _split(self, eager: set[str]) -> GraphModule:
        """Each run of nodes between the eager ones becomes a graph of its own. Odd parts are the eager ones."""
        parts, part = {}, 0
        for node in self._graph.graph.nodes:
            if node.op.startswith("call_"):
                part += (node.name in eager or _name(node) in _MODE_SWITCHES) != part % 2
                parts[node] = part
        try:
            split = split_module(self._graph, self._graph, parts.__getitem__, keep_original_order=True)
        except (
            RuntimeError,
            KeyError,
        ):  # a size that depends on values can tie the parts in a cycle, or have no source
            return self._graph
        for name, child in list(split.named_children()):
            if (
                isinstance(child, GraphModule)
                and name.startswith("submod_")
                and int(name.removeprefix("submod_")) % 2 == 0
            ):
                setattr(split, name, CompiledGraph(child, self._options, self._warn))
        return split
