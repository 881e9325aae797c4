"""A result that the loss does not use has no gradient. AOTAutograd gives it zeros, which is not the same.

Zeros times an infinite slope are NaN, and an optimizer would decay the weights of a head that is never used. So the
backward graph is cut down to what the other gradients reach.
"""

import threading
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg


class Absence(threading.local):
    """Says, to the backward pass that runs next on this thread, that some result had no gradient."""

    is_noted = False


def _is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and node.name.startswith("tangents")


def _without(module: GraphModule, tangents: Collection[Node]) -> GraphModule:
    """A gradient that comes only from those is None."""
    graph, copies = Graph(), dict[Node, Node]()
    flowing, absent = set(filter(_is_tangent, module.graph.nodes)), set(tangents)

    def zeros(node: Node) -> Node:
        if node not in absent:
            return copies[node]
        made = graph.call_function(torch.ops.aten.zeros_like.default, (copies[node],))
        made.meta = dict(node.meta)
        return made

    for node in module.graph.nodes:
        if node.op == "output":
            graph.output(map_arg(node.args[0], lambda each: None if each in absent else copies[each]))
            continue
        sources = flowing.intersection(node.all_input_nodes)
        if sources and isinstance(node.meta.get("val"), torch.Tensor | tuple | list):
            flowing.add(node)
            absent.update([node] * (sources <= absent))
        copies[node] = graph.node_copy(node, zeros if node in flowing and node not in absent else copies.__getitem__)
    graph.eliminate_dead_code()
    return GraphModule(module, graph)


def backward_pass(module: GraphModule, absence: Absence, compiled: Callable[[GraphModule], Any]) -> Callable[..., Any]:
    nodes, variants = module.graph.find_nodes(op="placeholder"), {frozenset[Node](): compiled(module)}
    tangents = {position: node for position, node in enumerate(nodes) if _is_tangent(node)}

    def run(*args: Any) -> Any:
        is_noted, absence.is_noted = absence.is_noted, False
        zero = frozenset(node for n, node in tangents.items() if is_noted and not args[n].any())
        zero = zero if len(zero) < len(tangents) else frozenset()
        if zero not in variants:
            variants[zero] = compiled(_without(module, zero))
        return variants[zero](*args)

    return run
