"""Both passes of a graph that needs gradients, as AOTAutograd traces and splits them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from tilewright.options import Options
from tilewright.torch_backend.graphs import CompiledGraph
from tilewright.torch_backend.second_order import with_second_order


def needs_gradients(graph: GraphModule, examples: Sequence[Any]) -> bool:
    """A graph may itself turn gradients on."""
    results = (node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes)
    tensors = pytree.tree_leaves([*results, *(examples if torch.is_grad_enabled() else ())])
    return any(isinstance(x, torch.Tensor) and x.requires_grad for x in tensors)


def differentiable(
    graph: GraphModule, examples: list[Any], options: Options, warn: Callable[[str], None]
) -> Callable[..., Any]:
    written: list[int] = []

    def one_pass(part: GraphModule, _: Any) -> Any:
        for node in part.graph.nodes:  # Dynamo's name for it
            node.meta["example_value"] = node.meta.get("val")
        return make_boxed_func(CompiledGraph(part, options, warn))

    def forward(part: GraphModule, tensors: Any) -> Any:
        if (context := TracingContext.try_get()) and context.fw_metadata:
            context.fw_metadata.bw_donated_idxs = []  # they would forbid retain_graph, and none is overwritten
            written.extend(n for n, each in enumerate(context.fw_metadata.input_info) if each.mutates_data)
        return one_pass(part, tensors)

    with torch._functorch.config.patch(donated_buffer=False, enable_autograd_cache=False):
        passes = aot_autograd(
            fw_compiler=forward, bw_compiler=one_pass, partition_fn=min_cut_rematerialization_partition
        )
        return with_second_order(passes(graph, examples), graph, written, warn)
