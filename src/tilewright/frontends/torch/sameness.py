"""Compares the values of a pure graph: whether two are computed alike, and what each depends on."""

import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tilewright.frontends.torch.symbols import SYMBOLIC

# These take an operand only for its shape and its type: the first, or the second.
_LIKE, _AS = re.compile(r"aten::(new_\w+|\w+_like)\b"), re.compile(r"aten::(\w+_as|to\.other)\b")


def _is_size(node: Node) -> bool:
    return isinstance(value := node.meta.get("val"), SYMBOLIC) and not free_unbacked_symbols(value)


def is_random(node: Node) -> bool:
    is_drawn = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_drawn and not ("attention" in str(node.target) and not any(isinstance(x, float) and x for x in node.args))


def _operands(node: Node) -> list[Node]:
    name = node.target.name() if isinstance(node.target, torch._ops.OpOverload) else ""
    if _is_size(node) or _LIKE.match(name):
        return [] if _is_size(node) else node.all_input_nodes[1:]
    return node.all_input_nodes[:1] if _AS.match(name) else node.all_input_nodes


def sources(nodes: Iterable[Node]) -> set[Node]:
    """The placeholders and the random draws whose values reach them."""
    seen = set(pending := list(nodes))
    while pending:
        pending += (fresh := set(_operands(pending.pop())) - seen)
        seen |= fresh
    return {node for node in seen if node.op == "placeholder" or is_random(node)}


def value_numbers(module: GraphModule, name_of: Callable[[Node], Hashable]) -> dict[Node, int]:
    """Equal for values that the same ops make from placeholders of the same names."""
    numbers, known = dict[Node, int](), dict[Hashable, int]()
    for node in module.graph.nodes:
        key: Any
        if node.op == "placeholder":
            key = "placeholder", name_of(node)
        elif node.op == "get_attr":
            constant = getattr(module, str(node.target))
            key = repr(constant.tolist()), constant.dtype
        elif _is_size(node):
            key = str(node.meta["val"])
        else:
            key = node.target, repr(map_arg((node.args, node.kwargs), lambda each: f"%{numbers[each]}"))
        numbers[node] = known.setdefault(key, len(known))
    return numbers
