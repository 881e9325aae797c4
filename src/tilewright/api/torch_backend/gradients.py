"""Both passes of a graph that needs gradients, as AOTAutograd traces and splits them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchDynamoException
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from tilewright.api.torch_backend.graphs import CompiledGraph, device_types
from tilewright.api.torch_backend.second_order import Traced, with_second_order
from tilewright.api.torch_backend.unused import Absence, backward_pass
from tilewright.frontends.torch.geometry import storage_of
from tilewright.frontends.torch.sequences import RECURRENT_FUNCTIONS, layer_by_layer
from tilewright.options import Options
from tilewright.runtime.memory import without_recycling
from tilewright.targets import target_for


def needs_gradients(graph: GraphModule, examples: Sequence[Any]) -> bool:
    """A graph may itself turn gradients on."""
    results = (node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes)
    tensors = pytree.tree_leaves([*results, *(examples if torch.is_grad_enabled() else ())])
    return any(isinstance(x, torch.Tensor) and x.requires_grad for x in tensors)


def _as_input(x: Any) -> Any:
    """A trained parameter changes between backward passes, so a packed copy of it would be kept for nothing."""
    return x.detach() if isinstance(x, torch.nn.Parameter) and x.requires_grad else x


def _with_loops(graph: GraphModule) -> GraphModule:
    """A copy in which the recurrent layers stay loops, if it has any."""
    if not any(node.target in RECURRENT_FUNCTIONS for node in graph.graph.nodes):
        return graph
    copy = deepcopy(graph.graph)
    for node in (each for each in copy.nodes if each.target in RECURRENT_FUNCTIONS):
        node.target = partial(layer_by_layer, node.target)
        node.target.__name__ = node.name
    return GraphModule(graph, copy)


def differentiable(
    graph: GraphModule, examples: list[Any], options: Options, warn: Callable[[str], None]
) -> Callable[..., Any]:
    traced, absence, options = Traced(), Absence(), options.replace(freeze=False)  # training changes the weights

    def compiled(part: GraphModule) -> CompiledGraph:
        for node in part.graph.nodes:  # Dynamo's name for it
            node.meta["example_value"] = node.meta.get("val")
        return CompiledGraph(part, options, warn)

    def forward(part: GraphModule, _: Any) -> Any:
        if (context := TracingContext.try_get()) and context.fw_metadata:
            context.fw_metadata.bw_donated_idxs = []  # they would forbid retain_graph, and none is overwritten
            traced.written.extend(n for n, each in enumerate(context.fw_metadata.input_info) if each.mutates_data)
            results = [getattr(node, "meta", {}).get("val") for node in part.graph.output_node().args[0]]  # type: ignore[union-attr]
            memory, count = list(map(storage_of, results)), context.fw_metadata.num_forward
            traced.saves_results = not (set(memory[:count]) - {None}).isdisjoint(memory[count:])
        # The optimizer needs the memory of the activations next.
        return make_boxed_func(without_recycling()(compiled(part).forward))

    def backward(part: GraphModule, _: Any) -> Any:
        run = backward_pass(part, absence, compiled)
        return make_boxed_func(
            (lambda *args: run(*map(_as_input, args))) if target_for(options.target).shares_memory else run
        )

    def partition(*args: Any, **kwargs: Any) -> Any:
        with torch._functorch.config.patch(recompute_views=True):  # a program would copy a view to save it
            parts = min_cut_rematerialization_partition(*args, **kwargs)
        if len(gradients := parts[1].graph.output_node().args[0]) == len(examples):  # type: ignore[arg-type]
            pairs = enumerate(zip(examples, gradients, strict=True))  # type: ignore[arg-type]
            traced.unreached += [n for n, (x, each) in pairs if each is None and getattr(x, "requires_grad", False)]
        return parts

    split = aot_autograd(fw_compiler=forward, bw_compiler=backward, partition_fn=partition)
    # On a GPU, attention would otherwise be traced as a call of one of torch's own kernels.
    attention = sdpa_kernel(SDPBackend.MATH) if "cuda" in device_types(graph) else nullcontext()
    try:
        with torch._functorch.config.patch(donated_buffer=False, enable_autograd_cache=False), attention:
            return with_second_order(split(_with_loops(graph), examples), graph, traced, absence, warn)
    except TorchDynamoException:  # Dynamo's own signals
        raise
    except (
        RuntimeError,
        AssertionError,
    ) as error:  # such as no derivative, in a call that may never need one
        warn(f"a whole graph, since its backward pass cannot be traced: {str(error).partition(chr(10))[0]}")
        return graph.forward
