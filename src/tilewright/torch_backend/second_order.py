"""AOTAutograd's backward pass cannot be differentiated. So under ``create_graph`` the graph runs again, eagerly."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from tilewright.errors import UnsupportedError

_REFUSAL = (
    "a second derivative (create_graph=True) is not compiled, and this graph cannot run again eagerly for one, since "
    "it draws random numbers\n"
    '  hint: call the model itself there, or within torch.compiler.set_stance("force_eager")'
)


class _Call(NamedTuple):
    graph: GraphModule
    warn: Callable[[str], None]
    #: The positions of the results that need a gradient, and of the arguments that the graph writes.
    results: list[int]
    written: Sequence[int]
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
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        call, wanted = ctx.call, ctx.needs_input_grad[1 + len(gradients) :]
        if not torch.is_grad_enabled():
            return None, *gradients, *[None] * len(wanted)
        if call.is_random:
            raise UnsupportedError(_REFUSAL)
        call.warn("a backward pass with create_graph=True, since a second derivative is not compiled")
        # Views, so that no gradient flows from one argument to another that it was computed from.
        args = [other if x is None else x.view_as(x) for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        with ctx.autocast:
            results = pytree.tree_leaves(
                call.graph(*(x.clone() if n in call.written else x for n, x in enumerate(args)))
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


def with_second_order(
    compiled: Callable[..., Any], graph: GraphModule, written: Sequence[int], warn: Callable[[str], None]
) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        before = [x.clone() if n in written and isinstance(x, torch.Tensor) else x for n, x in enumerate(args)]
        generator = torch.get_rng_state()
        leaves, tree = pytree.tree_flatten(compiled(*args))
        # Results that share memory keep the history that autograd has given them, or a write to one would not show.
        tensors = [x for x in (*args, *leaves) if isinstance(x, torch.Tensor) and x.layout == torch.strided]
        sharers = Counter(x.untyped_storage()._cdata for x in tensors)
        alone = {id(x) for x in tensors if x.grad_fn and sharers[x.untyped_storage()._cdata] == 1}
        if positions := [n for n, x in enumerate(leaves) if id(x) in alone]:
            for node in {leaves[n].grad_fn for n in positions}:
                node.register_hook(_nothing_if_differentiated)
            call = _Call(graph, warn, positions, written, not torch.equal(generator, torch.get_rng_state()))
            with torch.enable_grad():
                tracked = _Either.apply(call, *(leaves[n] for n in positions), *before)  # type: ignore[no-untyped-call]
            for position, result in zip(positions, tracked, strict=True):
                leaves[position] = result
        return pytree.tree_unflatten(leaves, tree)

    return run
