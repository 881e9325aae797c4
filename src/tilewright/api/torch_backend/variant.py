"""A Dynamo graph compiled once: for one set of shapes, or for all that Dynamo has left symbolic.

Dynamo passes parameters as arguments, and uses one graph for every module of the same kind. So the code is compiled
once, and bound to each set of parameters that it meets, for as long as they live.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from tilewright.api.compiling import from_imported
from tilewright.api.program import Program
from tilewright.api.specializations import Specializations
from tilewright.api.torch_backend.layouts import Layouts, are_plain, as_traced, by_running
from tilewright.api.torch_backend.sizes import Varying, as_tensor, is_weight
from tilewright.frontends.torch.convert import convert, weight_of
from tilewright.frontends.torch.examples import describe
from tilewright.frontends.torch.one_thread import TRACING
from tilewright.frontends.torch.replay import GraphTracer
from tilewright.frontends.torch.trace import Held, Traced
from tilewright.options import Options, in_part
from tilewright.runtime.weights import Freezer, Weight

ORIGIN = "tilewright.origin"
_MOST_LAYOUTS = 64


def _trace(graph: GraphModule, args: Sequence[Any], weights: Mapping[str, int], varying: Varying) -> Traced:
    """Each weight is traced as a tensor of its own, since another call may not have the same two in one."""
    inputs, others = varying.tensors(args), varying.unwrapped(args)
    own = {n: torch.empty_strided(args[n].shape, args[n].stride(), dtype=args[n].dtype) for n in weights.values()}

    def run(interpret: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        given = dict(zip(inputs, arguments.values(), strict=True)) | own
        given |= {position: given[at].shape[dim] for position, (at, dim) in varying.numbers.items()}
        return interpret(graph, *(given.get(position, arg) for position, arg in enumerate(others)))

    dims = [dict.fromkeys(varying.dims.get(position, ()), Dim.AUTO) for position in inputs]
    example = describe({f"arg{number}": x for number, x in enumerate(inputs.values())}, len(inputs), dims)
    traced = GraphTracer(example, {name: own[position] for name, position in weights.items()}, run).trace()
    held = [replace(x, tensor=x.tensor.to("meta"), find=type(None)) if x.name in weights else x for x in traced.held]
    return replace(traced, held=held, guards=None)


class Variant:
    def __init__(self, graph: GraphModule, args: Sequence[Any], options: Options, varying: Varying) -> None:
        names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
        tensors = [position for position, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
        self.varying, self._is_frozen = varying, bool(options.freeze)
        self._weights = {f"weight_{names[position]}": position for position in tensors if is_weight(args[position])}
        for node in graph.graph.nodes:  # each op that the node becomes gets this too
            node.meta["custom"] = node.meta.get("custom", {}) | {ORIGIN: node.name}
        imported = convert(traced := _trace(graph, args, self._weights, varying))
        environment = traced.parameters.environment
        with environment.suppress_guards() if environment else nullcontext():
            plain = all(args[position].is_contiguous() for position in tensors) and are_plain(traced.module.graph)
        self._written = imported.signature.written_weights
        self._graph, self._is_plain = graph, plain and not imported.signature.writes
        self._layouts = Specializations[Layouts](_MOST_LAYOUTS)
        with in_part():
            self._first = from_imported(
                replace(imported, weights=self._bind(imported.weights, args)), options, from_torch=True
            )
        self._blanks, self._inputs = imported.weights, list(varying.tensors(args))
        self._programs: dict[tuple[int, ...], Program] = {}
        self._remember(args, self._first)
        self._first = self._first._with_weights(imported.weights)  # a copy that holds nothing prepared

    def _bind(self, weights: Sequence[Weight], args: Sequence[Any]) -> tuple[Weight, ...]:
        def bound(weight: Weight) -> Weight:
            position = self._weights.get(weight.name)
            return (
                weight
                if position is None
                else weight_of(Held(weight.name, args[position], weakref.ref(args[position])))
            )

        live = tuple(map(bound, weights))
        return Freezer()(live, self._written) if self._is_frozen else live

    def _identity(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(id, map(args.__getitem__, self._weights.values())))

    def _tensors(self, args: Sequence[Any]) -> list[Any]:
        return [as_tensor(args[position]) for position in self._inputs]

    def _remember(self, args: Sequence[Any], program: Program) -> Program:
        identity, owner = self._identity(args), weakref.ref(self)
        for position in self._weights.values():
            weakref.finalize(args[position], lambda: (variant := owner()) and variant._programs.pop(identity, None))
        self._programs[identity] = program
        return program

    def serves(self, args: Sequence[Any]) -> bool:
        return self._first._serves([tuple(x.shape) for x in self._tensors(args)])

    def _layouts_for(self, args: Sequence[Any]) -> Layouts:
        def find() -> Layouts:
            with TRACING:
                given = self.varying.unwrapped(args)
                return Layouts(
                    *((self.varying.dims and as_traced(self._graph, given)) or by_running(self._graph, given))
                )

        strides = ((x.shape, x.stride()) for x in self._tensors(args))
        return self._layouts.get((*strides, *(args[position] for position in self.varying.numbers)), find)

    def __call__(self, *args: Any) -> Any:
        program = self._programs.get(self._identity(args))
        if program is None:
            program = self._remember(args, self._first._with_weights(self._bind(self._blanks, args)))
        layouts = None if self._is_plain else self._layouts_for(args)
        results = program(*self._tensors(args))
        if layouts is None:
            return results
        leaves, tree = pytree.tree_flatten(results)
        return pytree.tree_unflatten(layouts.restore(leaves, args), tree)
