"""Which sizes of a graph's arguments Dynamo has left symbolic."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether it is a module's parameter or buffer, both of which Dynamo marks."""
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def _symbol(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.free_symbols else None


@dataclass(frozen=True)
class Varying:
    #: By position: the dimensions of each tensor that vary.
    dims: dict[int, list[int]] = field(default_factory=dict)
    #: Dynamo passes each symbol as a number too. For those: the tensor and the dimension that have the same size.
    numbers: dict[int, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def of(cls, graph: GraphModule, args: Sequence[Any]) -> "Varying":
        examples = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
        found, places = cls(), dict[Any, tuple[int, int]]()
        for position, (example, arg) in enumerate(zip(examples, args, strict=True)):
            if isinstance(example, torch.Tensor) and example.layout == torch.strided and not is_weight(arg):
                for dim, symbol in enumerate(map(_symbol, example.shape)):
                    if symbol is not None:
                        found.dims.setdefault(position, []).append(dim)
                        places.setdefault(symbol, (position, dim))
        found.numbers.update({n: places[_symbol(each)] for n, each in enumerate(examples) if _symbol(each) in places})
        return found

    def key(self, args: Sequence[Any]) -> Hashable:
        """Equal for calls that one compiled program may serve."""
        return tuple(self._key(position, arg) for position, arg in enumerate(args))

    def _key(self, position: int, arg: Any) -> Hashable:
        if not isinstance(arg, torch.Tensor):
            return None if position in self.numbers else repr(arg) if isinstance(arg, bool | int | float) else id(arg)
        shape, strides = arg.shape, arg.stride() if arg.layout == torch.strided else arg.layout
        if position in self.dims:  # of its strides, only their order stays the same
            sizes = (None if dim in self.dims[position] else size for dim, size in enumerate(shape))
            order = sorted(range(arg.ndim), key=lambda dim: -arg.stride(dim))
            return *sizes, *order, arg.permute(order).is_contiguous() or strides, arg.dtype, arg.device, type(arg)
        return shape, strides, arg.dtype, arg.device, type(arg)


FIXED = Varying()
