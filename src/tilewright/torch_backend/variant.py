"""A Dynamo graph compiled once: for one set of shapes, or for all that Dynamo has left symbolic.

Dynamo passes parameters as arguments, and uses one graph for every module of the same kind. So the code is compiled
once, and bound to each set of parameters that it meets, for as long as they live.
"""

import weakref
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim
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
from tilewright.torch_backend.sizes import Varying, is_weight

ORIGIN = "tilewright.origin"
_MOST_LAYOUTS = 64


class _Holder(torch.nn.Module):
    """The graph as a model that owns its weights."""

    def __init__(
        self, graph: GraphModule, args: Sequence[Any], inputs: list[int], weights: dict[str, int], varying: Varying
    ) -> None:
        super().__init__()
        for name, position in weights.items():
            self.register_buffer(name, args[position].detach())

        # The export outlives the tensors.
        others = [None if isinstance(arg, torch.Tensor) else arg for arg in varying.unwrapped(args)]

        def run(tensors: Sequence[torch.Tensor]) -> Any:
            given = dict(zip(inputs, tensors, strict=True)) | {at: getattr(self, name) for name, at in weights.items()}
            given |= {position: given[at].shape[dim] for position, (at, dim) in varying.numbers.items()}
            return Interpreter(graph).run(*(given.get(position, arg) for position, arg in enumerate(others)))

        self.run = run

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.run(tensors)


class Variant:
    def __init__(self, graph: GraphModule, args: Sequence[Any], options: Options, varying: Varying) -> None:
        names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
        tensors = [position for position, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
        self.varying, inputs = varying, varying.tensors(args)
        self._weights = {f"weight_{names[position]}": position for position in tensors if is_weight(args[position])}
        holder = _Holder(graph, args, list(inputs), self._weights, varying)
        dims = [dict.fromkeys(varying.dims.get(position, ()), Dim.AUTO) for position in inputs]
        for node in graph.graph.nodes:  # export copies this to each op that the node becomes
            node.meta["custom"] = node.meta.get("custom", {}) | {ORIGIN: node.name}
        with TRACING:
            with preserve_node_meta():
                exported = export(holder, tuple(inputs.values()), {}, dims)
            imported = convert(exported)
            environment = exported.parameters.environment
            with environment.suppress_guards() if environment else nullcontext():
                plain = all(args[position].is_contiguous() for position in tensors) and are_plain(
                    exported.program.graph
                )
        self._graph, self._is_plain = graph, plain and not imported.signature.writes
        self._layouts: dict[Hashable, Layouts] = {}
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

    def serves(self, args: Sequence[Any]) -> bool:
        return self._first._serves([tuple(x.shape) for x in self.varying.tensors(args).values()])

    def _layouts_for(self, args: Sequence[Any]) -> Layouts:
        if (found := self._layouts.get(key := self.varying.fixed().key(args))) is None:
            with TRACING:
                found = Layouts(self._graph, self.varying.unwrapped(args))
            self._layouts = dict([*self._layouts.items(), (key, found)][-_MOST_LAYOUTS:])
        return found

    def __call__(self, *args: Any) -> Any:
        program = self._programs.get(self._identity(args))
        if program is None:
            program = self._remember(args, self._first._with_weights(self._bind(self._first._source.weights, args)))
        layouts = None if self._is_plain else self._layouts_for(args)
        results = program(*self.varying.tensors(args).values())
        if layouts is None:
            return results
        leaves, tree = pytree.tree_flatten(results)
        return pytree.tree_unflatten(layouts.restore(leaves, args), tree)
