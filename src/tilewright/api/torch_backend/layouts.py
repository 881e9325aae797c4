"""A program's results are contiguous and share no memory, but code after a graph break may count on eager's views."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
from torch.utils import _pytree as pytree

from tilewright.frontends.torch.geometry import storage_of


def order_in_memory(x: Any) -> tuple[int, ...] | None:
    """For a tensor that is a permutation of a contiguous one, but is not contiguous: the permutation back to that."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
        return None
    strides = [getattr(getattr(each, "node", None), "hint", each) for each in x.stride()]
    if None in strides or _is_row_major(x, range(x.ndim)):
        return None
    order = tuple(sorted(range(x.ndim), key=lambda dim: -strides[dim]))
    return order if _is_row_major(x, order) else None


def _is_row_major(x: torch.Tensor, order: Sequence[int]) -> bool:
    wanted: Any = 1
    for dim in reversed(order):
        if not statically_known_true(x.shape[dim] == 1) and not statically_known_true(x.stride(dim) == wanted):
            return False
        wanted *= x.shape[dim]
    return True


def permuted_back(x: Any, order: Sequence[int] | None) -> Any:
    return x if order is None else x.permute(*map(order.index, range(len(order))))


def are_plain(graph: Graph) -> bool:
    """Whether the results of an exported graph are contiguous, and none is a view of an argument or of another."""
    results = [node for node in pytree.tree_leaves(graph.output_node().args) if isinstance(node, torch.fx.Node)]
    arguments = {storage_of(node.meta.get("val")) for node in graph.find_nodes(op="placeholder")}
    storages = [storage_of(node.meta.get("val")) for node in results]
    contiguous = all(node.meta["val"].is_contiguous() for node in results)
    return contiguous and len(set(storages)) == len(storages) and arguments.isdisjoint(storages)


def by_running(graph: GraphModule, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The arguments and the results of an eager run, as tensors with no values."""
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()), torch.no_grad():
        arguments = [
            torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype) if isinstance(arg, torch.Tensor) else arg
            for arg in args
        ]
        return arguments, pytree.tree_leaves(graph(*arguments))


def as_traced(graph: GraphModule, args: Sequence[Any]) -> tuple[list[Any], list[Any]] | None:
    """The same, far sooner, from the graph's own formulas; or None if those are not for such arguments."""
    ends = graph.graph.find_nodes(op="placeholder"), pytree.tree_leaves(graph.graph.output_node().args)
    given, made = ([x.meta.get("example_value", ...) if isinstance(x, Node) else x for x in each] for each in ends)
    symbols, storages, tensors = dict[Any, Any](), dict[Any, Any](), dict[int, torch.Tensor]()
    for example, arg in zip(given, args, strict=True):
        both = isinstance(example, torch.Tensor) and isinstance(arg, torch.Tensor)
        pairs = (
            zip((*example.shape, *example.stride()), (*arg.shape, *arg.stride()), strict=False)
            if both
            else [(example, arg)]
        )
        symbols |= {size.node.expr: value for size, value in pairs if isinstance(size, torch.SymInt)}

    def value(size: Any) -> int:
        return size if isinstance(size, int) else int(size.node.expr.xreplace(symbols))

    def concrete(x: Any) -> Any:
        if isinstance(x, torch.Tensor) and id(x) not in tensors:
            if storage_of(x) not in storages:
                storages[storage_of(x)] = torch.UntypedStorage(value(x.untyped_storage().nbytes()), device="meta")
            layout = value(x.storage_offset()), [*map(value, x.shape)], [*map(value, x.stride())]
            tensors[id(x)] = torch.empty(0, dtype=x.dtype, device="meta").set_(storages[storage_of(x)], *layout)
        return tensors.get(id(x), x)

    with suppress(TypeError, RuntimeError, AttributeError):  # a size that no argument gives
        if not any(x is ... or isinstance(x, tuple | list) for x in (*given, *made)):
            arguments, results = ([*map(concrete, each)] for each in (given, made))
            passed = ((x, arg) for x, arg in zip(arguments, args, strict=True) if isinstance(arg, torch.Tensor))
            if all((x.shape, x.stride(), x.storage_offset()) == (arg.shape, arg.stride(), 0) for x, arg in passed):
                return arguments, results
    return None


class Layouts:
    """How the results of an eager run would lie in memory."""

    def __init__(self, arguments: list[Any], results: list[Any]) -> None:
        self._arguments, self._results = arguments, results
        self._owners = {storage_of(arg): position for position, arg in enumerate(self._arguments)}
        self._sharers = Counter(map(storage_of, self._results))

    def restore(self, results: list[Any], args: Sequence[Any]) -> list[Any]:
        shared: dict[int, torch.Tensor] = {}

        def restored(result: Any, eager: Any) -> Any:
            storage = storage_of(eager)
            if storage is None or not eager.numel():
                return result
            if storage in self._owners:
                source = args[self._owners[storage]]
                if eager is self._arguments[self._owners[storage]]:
                    return source
                offset = source.storage_offset() * source.itemsize // eager.itemsize + eager.storage_offset()
                if source.dtype == eager.dtype:
                    return source.as_strided(eager.shape, eager.stride(), offset)
                return torch.empty(0, dtype=eager.dtype).set_(
                    source.untyped_storage(), offset, eager.shape, eager.stride()
                )
            is_alike = eager.stride() == result.stride() or (eager.is_contiguous() and result.is_contiguous())
            if self._sharers[storage] == 1 and is_alike:
                return result
            memory = shared.setdefault(storage, torch.empty(eager.untyped_storage().nbytes(), dtype=torch.uint8))
            view = memory.view(eager.dtype).as_strided(eager.shape, eager.stride(), eager.storage_offset())
            once = tuple(slice(None if stride else 1) for stride in eager.stride())  # an expanded view repeats elements
            view[once] = result[once]
            return view

        return [restored(result, eager) for result, eager in zip(results, self._results, strict=True)]
