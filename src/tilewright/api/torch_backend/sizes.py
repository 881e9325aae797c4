"""Which sizes and numbers among a graph's arguments may vary without another export."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether it is a module's parameter or buffer, both of which Dynamo marks."""
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def as_tensor(arg: Any) -> torch.Tensor:
    """A number that is no tensor's size becomes that of an empty one."""
    return arg if isinstance(arg, torch.Tensor) else torch.empty(arg, 0)


def _symbol(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.free_symbols else None


def _is_float(node: Node, arg: Any) -> bool:
    """Dynamo wraps a float that it takes to be dynamic in a tensor."""
    is_scalar = isinstance(arg, torch.Tensor) and arg.shape == () and arg.dtype is torch.float64
    return is_scalar and all(user.target == "item" for user in node.users)


@dataclass(frozen=True)
class Varying:
    """Each field goes by the arguments' positions."""

    #: The dimensions of each tensor that vary.
    dims: dict[int, list[int]] = field(default_factory=dict)
    #: Dynamo passes each symbol as a number too. For those: the tensor and the dimension that have the same size.
    numbers: dict[int, tuple[int, int]] = field(default_factory=dict)
    #: The wrapped floats whose values are compiled in, since an op such as dropout takes only a constant.
    floats: frozenset[int] = frozenset()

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
        for position, symbol in enumerate(map(_symbol, examples)):
            if symbol is not None and symbol not in places and args[position] > 1:  # `tensors` gives it a tensor
                found.dims[position], places[symbol] = [0], (position, 0)
            if symbol in places:
                found.numbers[position] = places[symbol]
        return found

    def fixed(self) -> "Varying":
        return Varying(floats=self.floats)

    def for_call(self, args: Sequence[Any]) -> "Varying":
        """A number below 1 cannot stand as a size, and a weight's shape is fixed."""
        can_vary = all(args[position] > 0 for position in self.numbers) and not any(
            is_weight(args[n]) for n in self.dims
        )
        return self if can_vary else self.fixed()

    def with_fixed_floats(self, graph: GraphModule, args: Sequence[Any]) -> "Varying":
        pairs = enumerate(zip(graph.graph.find_nodes(op="placeholder"), args, strict=True))
        return replace(self, floats=frozenset(position for position, pair in pairs if _is_float(*pair)))

    def tensors(self, args: Sequence[Any]) -> dict[int, torch.Tensor]:
        """What a program takes."""
        return {
            position: as_tensor(arg)
            for position, arg in enumerate(args)
            if position in self.dims
            or (isinstance(arg, torch.Tensor) and not is_weight(arg) and position not in self.floats)
        }

    def unwrapped(self, args: Sequence[Any]) -> list[Any]:
        """With each fixed float as a number that has ``item``."""
        return [np.float64(arg.item()) if position in self.floats else arg for position, arg in enumerate(args)]

    def key(self, args: Sequence[Any]) -> Hashable:
        """Equal for calls that one compiled program may serve."""
        return tuple(self.key_of(position, arg) for position, arg in enumerate(args))

    def key_of(self, position: int, arg: Any) -> Hashable:
        if not isinstance(arg, torch.Tensor):
            return None if position in self.numbers else repr(arg) if isinstance(arg, bool | int | float) else id(arg)
        if position in self.floats:
            return repr(arg.item())
        shape, strides = arg.shape, arg.stride() if arg.layout == torch.strided else arg.layout
        if position in self.dims:  # of its strides, only their order stays the same
            sizes = (None if dim in self.dims[position] else size for dim, size in enumerate(shape))
            order = sorted(range(arg.ndim), key=lambda dim: -arg.stride()[dim])
            return *sizes, *order, arg.permute(order).is_contiguous() or strides, arg.dtype, arg.device, type(arg)
        return shape, strides, arg.dtype, arg.device, type(arg), is_weight(arg)


def autocast_type() -> Any:
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")


class Likeness:
    """A quick test that arguments have the key that these had. Only a yes is certain."""

    def __init__(self, varying: Varying, args: Sequence[Any]) -> None:
        loose = varying.dims.keys() | varying.floats
        self._are_fixed = [isinstance(arg, torch.Tensor) and n not in loose for n, arg in enumerate(args)]
        firsts = {id(arg): n for n, arg in reversed(list(enumerate(args))) if self._are_fixed[n]}
        self._are_fixed = [firsts.get(id(arg)) == n for n, arg in enumerate(args)]  # the guards refuse a tensor twice
        self._varying, self._others = varying, [n for n, is_fixed in enumerate(self._are_fixed) if not is_fixed]
        guards = torch._C._dynamo.guards.TensorGuards
        self._check = guards(*compress(args, self._are_fixed), dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self._rest = self._describe(args)

    def _describe(self, args: Sequence[Any]) -> Any:
        if not self._others:
            return autocast_type()
        tensors = (args[n] for n in self._others if isinstance(args[n], torch.Tensor))
        modes = autocast_type(), torch._guards.active_fake_mode(), *map(torch._C._has_storage, tensors)
        is_positive = all(args[position] > 0 for position in self._varying.numbers)
        return *modes, is_positive, *(self._varying.key_of(n, args[n]) for n in self._others)

    def holds_for(self, args: Sequence[Any]) -> bool:
        return bool(self._check(*compress(args, self._are_fixed))) and self._describe(args) == self._rest
