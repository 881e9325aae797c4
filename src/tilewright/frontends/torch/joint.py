"""Traces a model, its loss and autograd's backward pass as one graph with no writes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.traceback import preserve_node_meta
from torch.nn.utils.stateless import _reparametrize_module

from tilewright.errors import Error, OptionError, UnsupportedError
from tilewright.frontends.torch.assignment import left_as_it_was
from tilewright.frontends.torch.export import explain, quiet
from tilewright.frontends.torch.places import Places
from tilewright.frontends.torch.table import aten, to_torch
from tilewright.runtime import structure
from tilewright.runtime.signature import Signature

_COPIES = (aten.clone.default, aten.detach.default, aten.alias.default)
_SECOND_DERIVATIVE = (
    "the loss takes a gradient, so a step would need a second derivative, which is not compiled\n"
    "  hint: train such a model with loss.backward(), eagerly or under torch.compile"
)


class _Places(Places):
    def __torch_function__(self, func: Any, *rest: Any, **named: Any) -> Any:
        if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            raise UnsupportedError(_SECOND_DERIVATIVE)
        return super().__torch_function__(func, *rest, **named)


def tensors_of(model: torch.nn.Module, loss_fn: Any) -> dict[str, torch.Tensor]:
    """The parameters and buffers, each under its first name."""
    owners = [("", model), *[("loss_fn.", loss_fn)] * isinstance(loss_fn, torch.nn.Module)]
    named = [(at + name, x) for at, owner in owners for name, x in (*owner.named_parameters(), *owner.named_buffers())]
    first = {id(x): name for name, x in reversed(named)}
    return {name: x for name, x in named if first[id(x)] == name}


def _require_loss(loss: Any) -> None:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        found = f"{loss.dtype} {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
        raise OptionError(f"loss_fn must give a tensor of one float, not {found}")
    if not loss.requires_grad:
        raise OptionError("the loss depends on none of the parameters that the optimizer trains")


def trace(
    model: torch.nn.Module,
    loss_fn: Callable[..., Any],
    signature: Signature,
    tensors: dict[str, torch.Tensor],
    trained: Sequence[str],
) -> GraphModule:
    """The signature's last argument is the target, and the others are the model's.

    The graph takes the inputs and then the tensors. It gives the loss, each trained tensor's gradient or None, and then
    each tensor's value afterwards.
    """
    owners = [model, *[loss_fn] * isinstance(loss_fn, torch.nn.Module)]
    root: Any = torch.nn.ModuleList(owners)  # type: ignore[arg-type]
    names = {id(x): name for name, x in tensors.items()}
    everywhere = (*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False))
    paths = {path: names[id(x)] for path, x in everywhere}

    def step(*flat: torch.Tensor) -> list[torch.Tensor | None]:
        given = iter([x.clone() for x in flat])  # the model may write what it is given
        *inputs, target = (structure.rebuild(each, given) for each in signature.parameters.values())
        own = {name: x.requires_grad_(name in trained) for name, x in zip(tensors, given, strict=True)}
        held = {path: own[name] for path, name in paths.items()}
        places = _Places({id(x): own[name] for name, x in tensors.items()})
        with torch.enable_grad(), _reparametrize_module(root, held):
            with places.following(model):
                loss = loss_fn(model(*inputs), target)
            _require_loss(loss)
            places.for_backward(loss)
            gradients = torch.autograd.grad(loss, [own[name] for name in trained], allow_unused=True)
        assigned = {name: held[path] for path, name in paths.items() if held[path] is not own[name]}
        return [loss.detach(), *gradients, *(x.detach() for x in (own | assigned).values())]

    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True):
        examples = [torch.empty(each.shape, dtype=to_torch(each._spec.dtype)) for each in signature.inputs]
        examples += [torch.empty(x.shape, dtype=x.dtype) for x in tensors.values()]
    try:
        with (
            quiet(),
            left_as_it_was(root),
            _compiling_state_context(),
            enable_python_dispatcher(),
            preserve_node_meta(),
        ):
            graph = make_fx(dispatch_functionalize(step), tracing_mode="fake")(*examples)
    except Error:
        raise
    except Exception as error:  # torch and the model raise many kinds
        raise explain(error) from error
    graph.graph.eliminate_dead_code()
    return graph


class Roles(NamedTuple):
    """Names of the tensors of a trace."""

    with_gradient: set[str]
    #: By the model itself, as batch norm does its statistics.
    written: set[str]
    used: set[str]


def _source(node: Any) -> Any:
    while node.target in _COPIES:
        node = node.args[0]
    return node


def roles(graph: GraphModule, tensors: Mapping[str, torch.Tensor], trained: Sequence[str]) -> Roles:
    """It leaves the graph giving None for a tensor that does not change."""
    output: Any = graph.graph.output_node()
    (loss, *results), before = output.args[0], graph.graph.find_nodes(op="placeholder")[-len(tensors) :]
    gradients, after = results[: len(trained)], results[len(trained) :]
    after = [None if _source(new) is old else new for old, new in zip(before, after, strict=True)]
    output.args = ([loss, *gradients, *after],)
    graph.graph.eliminate_dead_code()
    with_gradient = {name for name, each in zip(trained, gradients, strict=True) if each is not None}
    written = {name for name, each in zip(tensors, after, strict=True) if each is not None}
    for name, new in zip(tensors, after, strict=True):
        if new is not None and (name in with_gradient or new.meta["val"].shape != tensors[name].shape):
            what = "a parameter that is trained" if name in with_gradient else "with another shape"
            raise UnsupportedError(f"the model writes {name}, {what}, which a step cannot repeat")
    used = {name for name, node in zip(tensors, before, strict=True) if node.users}
    return Roles(with_gradient, written, used | with_gradient | written)


def finder(model: torch.nn.Module, loss_fn: Any, name: str, tensor: torch.Tensor) -> Callable[[], Any]:
    """A model may put a new tensor in a buffer's place."""
    for owner in (model, *[loss_fn] * isinstance(loss_fn, torch.nn.Module)):
        for module in () if isinstance(tensor, torch.nn.Parameter) else owner.modules():
            if module._buffers.get(key := name.rpartition(".")[2]) is tensor:
                return partial(module._buffers.get, key)
    return lambda: tensor
