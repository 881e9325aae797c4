"""A Dynamo graph compiled for one set of shapes.

Dynamo passes parameters as arguments, and uses one graph for every module of the same kind. So the code is compiled
once, and bound to each set of parameters that it meets, for as long as they live.
"""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter
from torch.fx.traceback import preserve_node_meta
from torch.utils import _pytree as pytree

from tilewright import api
from tilewright.frontends.torch.convert import convert
from tilewright.frontends.torch.export import TRACING, export
from tilewright.options import Options, in_part
from tilewright.program import Program
from tilewright.runtime.weights import TorchWeight, Weight
from tilewright.torch_backend.layouts import Layouts, are_plain

ORIGIN = "tilewright.origin"


class _Holder(torch.nn.Module):
    """The graph as a model that owns its weights."""

    def __init__(self, graph: GraphModule, args: Sequence[Any], inputs: list[int], weights: dict[str, int]) -> None:
        super().__init__()
        for name, position in weights.items():
            self.register_buffer(name, args[position].detach())

        def run(tensors: Sequence[torch.Tensor]) -> Any:
            given = dict(zip(inputs, tensors, strict=True)) | {at: getattr(self, name) for name, at in weights.items()}
            return Interpreter(graph).run(*(given.get(position, arg) for position, arg in enumerate(args)))

        self.run = run

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.run(tensors)


def _is_weight(tensor: torch.Tensor) -> bool:
    """Whether it is a module's parameter or buffer, both of which Dynamo marks."""
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


class Variant:
    def __init__(self, graph: GraphModule, args: Sequence[Any], options: Options) -> None:
        names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
        tensors = [position for position, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
        self._inputs = [position for position in tensors if not _is_weight(args[position])]
        self._weights = {f"weight_{names[position]}": position for position in tensors if _is_weight(args[position])}
        holder = _Holder(graph, args, self._inputs, self._weights)
        for node in graph.graph.nodes:  # export copies this to each op that the node becomes
            node.meta["custom"] = node.meta.get("custom", {}) | {ORIGIN: node.name}
        with TRACING:
            with preserve_node_meta():
                exported = export(holder, tuple(args[position] for position in self._inputs), {})
            imported = convert(exported)
            plain = all(args[position].is_contiguous() for position in tensors) and are_plain(exported.program.graph)
            self._layouts = None if plain and not imported.signature.writes else Layouts(graph, args)
        self.is_pure = not (imported.signature.writes or imported.signature.seeded)
        with in_part():
            self._first = api.from_imported(
                replace(imported, weights=self._bind(imported.weights, args)), options, from_torch=True
            )
        self._programs: dict[tuple[int, ...], Program] = {}
        self._remember(args, self._first)
        self._first = self._first._with_weights(self._first._source.weights)  # a copy that holds nothing prepared

    def _bind(self, weights: Sequence[Weight], args: Sequence[Any]) -> tuple[Weight, ...]:
        def bound(weight: Weight) -> Weight:
            position = self._weights.get(weight.name)
            return weight if position is None else TorchWeight(weight.name, weight.spec, weakref.ref(args[position]))

        return tuple(map(bound, weights))

    def _identity(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple(id(args[position]) for position in self._weights.values())

    def _remember(self, args: Sequence[Any], program: Program) -> Program:
        identity, owner = self._identity(args), weakref.ref(self)
        for position in self._weights.values():
            weakref.finalize(args[position], lambda: (variant := owner()) and variant._programs.pop(identity, None))
        self._programs[identity] = program
        return program

    def __call__(self, *args: Any) -> Any:
        program = self._programs.get(self._identity(args))
        if program is None:
            program = self._remember(args, self._first._with_weights(self._bind(self._first._source.weights, args)))
        results = program(*(args[position] for position in self._inputs))
        if self._layouts is None:
            return results
        leaves, tree = pytree.tree_flatten(results)
        return pytree.tree_unflatten(self._layouts.restore(leaves, args), tree)
