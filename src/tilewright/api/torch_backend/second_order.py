"""AOTAutograd's backward pass cannot be differentiated. So under ``create_graph`` the graph runs again, eagerly."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from tilewright.api.torch_backend.unused import Absence
from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.geometry import storage_of

_REFUSAL = (
    "a second derivative (create_graph=True) is not compiled, and this graph cannot run again eagerly for one, since "
    "it draws random numbers\n"
    '  hint: call the model itself there, or within torch.compiler.set_stance("force_eager")'
)


@dataclass
class Traced:
    """What AOTAutograd has found of the graph."""

    #: The positions of the arguments that it writes.
    written: list[int] = field(default_factory=list)
    #: Those of the arguments that need a gradient, and that none reaches.
    unreached: list[int] = field(default_factory=list)
    #: Whether the backward pass reads any of its results. The caller then gets copies, and may write those.
    saves_results: bool = False


class _Call(NamedTuple):
    graph: GraphModule
    warn: Callable[[str], None]
    absence: Absence
    #: The positions of the results that need a gradient.
    results: list[int]
    traced: Traced
    is_random: bool


class _Either(torch.autograd.Function):
    """It takes the compiled results and then the arguments. A gradient goes to the first, or straight to the second."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *values: Any) -> Any:
        results, args = values[: len(call.results)], values[len(call.results) :]
        ctx.call, ctx.others = call, [None if isinstance(arg, torch.Tensor) else arg for arg in args]
        ctx.autocast = torch.autocast("cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))
        ctx.save_for_backward(*(arg if isinstance(arg, torch.Tensor) else None for arg in args))
        ctx.set_materialize_grads(False)
        sharers = Counter(map(storage_of, results))
        is_copied = (call.traced.saves_results and sharers[storage_of(result)] == 1 for result in results)
        return tuple(x.clone() if copied else x.detach() for x, copied in zip(results, is_copied, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        call, wanted = ctx.call, ctx.needs_input_grad[1 + len(gradients) :]
        if not torch.is_grad_enabled():
            call.absence.is_noted = any(each is None for each in gradients)
            return None, *gradients, *[None] * len(wanted)
        if call.is_random:
            raise UnsupportedError(_REFUSAL)
        call.warn("a backward pass with create_graph=True, since a second derivative is not compiled")
        # Views, so that no gradient flows from one argument to another that it was computed from.
        args = [other if x is None else x.view_as(x) for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        with ctx.autocast:
            results = pytree.tree_leaves(
                call.graph(*(x.clone() if n in call.traced.written else x for n, x in enumerate(args)))
            )
        used = [(results[n], seed) for n, seed in zip(call.results, gradients, strict=True) if seed is not None]
        used = [pair for pair in used if pair[0].requires_grad]
        outputs, seeds = [output for output, _ in used], [seed for _, seed in used]
        sources = [arg for arg, needed in zip(args, wanted, strict=True) if needed]
        found = iter(torch.autograd.grad(outputs, sources, seeds, create_graph=True, allow_unused=True) if used else ())
        return None, *[None] * len(gradients), *(next(found, None) if needed else None for needed in wanted)


def _nothing_if_differentiated(gradients: Sequence[Any], given: Sequence[Any]) -> Any:
    """Autograd runs the compiled pass even when it is given no gradient."""
    return (None,) * len(gradients) if torch.is_grad_enabled() and all(each is None for each in given) else None


def _compiled_node(result: torch.Tensor) -> Any:
    """Behind any views."""
    node: Any = result.grad_fn
    while node is not None and not hasattr(node, "_forward_cls"):
        node = node.next_functions[0][0] if node.next_functions else None
    return node


def with_second_order(
    compiled: Callable[..., Any],
    graph: GraphModule,
    traced: Traced,
    absence: Absence,
    warn: Callable[[str], None],
) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        if torch._guards.active_fake_mode():  # DistributedDataParallel asks so for the shapes of each of its pieces
            return compiled(*args)
        before = [x.clone() if n in traced.written and isinstance(x, torch.Tensor) else x for n, x in enumerate(args)]
        # Autograd would go on into the history of an argument that the graph only detaches.
        before = [x.detach() if n in traced.unreached else x for n, x in enumerate(before)]
        generator, given = torch.get_rng_state(), {None, *map(storage_of, args)}
        leaves, tree = pytree.tree_flatten(compiled(*args))
        # A view of an argument already has eager's own history.
        if positions := [n for n, x in enumerate(leaves) if storage_of(x) not in given and x.grad_fn]:
            for node in filter(None, {_compiled_node(leaves[n]) for n in positions}):
                node.register_hook(_nothing_if_differentiated)
            call = _Call(graph, warn, absence, positions, traced, not torch.equal(generator, torch.get_rng_state()))
            with torch.enable_grad():
                tracked = _Either.apply(call, *(leaves[n] for n in positions), *before)  # type: ignore[no-untyped-call]
            for position, result in zip(positions, tracked, strict=True):
                leaves[position] = result
        return pytree.tree_unflatten(leaves, tree)

    return run
