"""A Dynamo graph compiled once: for one set of shapes, or for all that Dynamo has left symbolic.

Dynamo passes parameters as arguments, and uses one graph for every module of the same kind. So the code is compiled
once, and bound to each set of parameters that it meets, for as long as they live.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.export import Dim
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from tilewright.api.compiling import from_imported
from tilewright.api.program import Program
from tilewright.api.specializations import Specializations
from tilewright.api.torch_backend.layouts import (
    Layouts,
    are_plain,
    as_traced,
    by_running,
    order_in_memory,
    permuted_back,
)
from tilewright.api.torch_backend.sizes import Varying, as_tensor, is_weight
from tilewright.frontends.imported import Imported
from tilewright.frontends.torch.convert import convert, weight_of
from tilewright.frontends.torch.examples import describe
from tilewright.frontends.torch.one_thread import TRACING
from tilewright.frontends.torch.replay import GraphTracer
from tilewright.frontends.torch.trace import Held, Traced
from tilewright.ir.definition import INT64
from tilewright.ir.functions import IN_PLACE, add_tags, entries
from tilewright.options import Options, in_part
from tilewright.runtime import structure
from tilewright.runtime.weights import Freezer, Weight
from tilewright.targets import target_for

ORIGIN = "tilewright.origin"
_MOST_LAYOUTS = 64


class _Passing(NamedTuple):
    """A program's tensors are contiguous. One that is a permutation of such a tensor passes as that, with no copy."""

    #: By the arguments' positions, and by the results'.
    arguments: dict[int, tuple[int, ...]]
    results: dict[int, tuple[int, ...]]
    #: For each result that is simply an argument, as a saved weight is: that one's position.
    echoes: dict[int, int]

    def taken(self, position: int, arg: Any) -> torch.Tensor:
        return arg.permute(self.arguments[position]) if position in self.arguments else as_tensor(arg)

    def given(self, results: list[Any], args: Sequence[Any]) -> list[Any]:
        for number, order in self.results.items():
            results[number] = permuted_back(results[number], order).detach()
        for number, position in self.echoes.items():
            results[number] = args[position]
        return results


def _echoes(graph: GraphModule) -> dict[int, int]:
    """Only where each result is one tensor or one number, so that their positions are those of the leaves."""
    positions = {node: n for n, node in enumerate(graph.graph.find_nodes(op="placeholder"))}
    results = pytree.tree_leaves(graph.graph.output_node().args)
    examples = [x.meta.get("example_value", ()) if isinstance(x, Node) else None for x in results]
    if any(isinstance(each, tuple | list | dict) for each in examples):
        return {}
    return {n: positions[x] for n, x in enumerate(results) if isinstance(examples[n], torch.Tensor) and x in positions}


def _in_place(imported: Imported) -> None:
    """A graph that only writes, as an optimizer's does, needs no second copy of what it writes."""
    writes, main = imported.signature.writes, entries(imported.module)[0]
    if writes and not structure.count(imported.signature.results):
        tags = {position: {IN_PLACE: INT64.encode(number)} for number, position in enumerate(writes)}
        add_tags(main, [tags.get(position, {}) for position in range(len(main.args))])


def _trace(
    graph: GraphModule, args: Sequence[Any], weights: Mapping[str, int], varying: Varying, passing: _Passing
) -> Traced:
    """Each weight is traced as a tensor of its own, since another call may not have the same two in one."""
    inputs, others = {n: passing.taken(n, args[n]) for n in varying.tensors(args)}, varying.unwrapped(args)
    own = {n: torch.empty_strided(args[n].shape, args[n].stride(), dtype=args[n].dtype) for n in weights.values()}

    def run(interpret: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        given = {n: permuted_back(x, passing.arguments.get(n)) for n, x in zip(inputs, arguments.values(), strict=True)}
        given |= own | {position: given[at].shape[dim] for position, (at, dim) in varying.numbers.items()}
        leaves, tree = pytree.tree_flatten(interpret(graph, *(given.get(n, arg) for n, arg in enumerate(others))))
        leaves = [None if n in passing.echoes else x for n, x in enumerate(leaves)]
        with torch._C.DisableTorchFunction():  # or the trace would take it that the model reads strides
            passing.results.update({n: order for n, x in enumerate(leaves) if (order := order_in_memory(x))})
        return tree.unflatten(
            [x.permute(passing.results[n]) if n in passing.results else x for n, x in enumerate(leaves)]
        )

    def dims_of(position: int) -> list[int]:
        order = passing.arguments.get(position)
        return [order.index(dim) if order else dim for dim in varying.dims.get(position, ())]

    dims = [dict.fromkeys(dims_of(position), Dim.AUTO) for position in inputs]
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
        self._inputs = list(varying.tensors(args))
        self._passing = _Passing(
            {n: order for n in self._inputs if (order := order_in_memory(args[n]))}, {}, _echoes(graph)
        )
        imported = convert(traced := _trace(graph, args, self._weights, varying, self._passing))
        if target_for(options.target).shares_memory:
            _in_place(imported)
        environment = traced.parameters.environment
        with environment.suppress_guards() if environment else nullcontext():
            plain = all(args[n].is_contiguous() or n in self._passing.arguments for n in tensors) and are_plain(
                traced.module.graph
            )
        self._written = imported.signature.written_weights
        self._graph, self._is_plain = graph, plain and not imported.signature.writes
        self._layouts = Specializations[Layouts](_MOST_LAYOUTS)
        with in_part():
            self._first = from_imported(
                replace(imported, weights=self._bind(imported.weights, args)), options, from_torch=True
            )
        self._blanks = imported.weights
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
        return [self._passing.taken(position, args[position]) for position in self._inputs]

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
        if layouts is None and not (self._passing.results or self._passing.echoes):
            return results
        leaves, tree = pytree.tree_flatten(results)
        leaves = self._passing.given(leaves, args)
        return pytree.tree_unflatten(layouts.restore(leaves, args) if layouts else leaves, tree)
