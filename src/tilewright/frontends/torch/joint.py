"""Traces a model, its loss and autograd's backward pass as one graph with no writes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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

from tilewright.errors import Error, OptionError, UnsupportedError
from tilewright.frontends.torch.assignment import left_as_it_was
from tilewright.frontends.torch.decompose import without_onednn
from tilewright.frontends.torch.export import explain, quiet
from tilewright.frontends.torch.holdings import holdings, modules_of
from tilewright.frontends.torch.places import Places
from tilewright.frontends.torch.table import aten, to_torch
from tilewright.frontends.torch.traceable import arguments_for, traceable_in_training
from tilewright.runtime import structure
from tilewright.runtime.signature import Signature

_COPIES = (aten.clone.default, aten.detach.default, aten.alias.default)
_WAY_ROUND = "\n  hint: train such a model with loss.backward(), eagerly or under torch.compile"
_REFUSED: dict[Any, str] = dict.fromkeys(
    (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward),
    f"the loss takes a gradient, so a step would need a second derivative, which is not compiled{_WAY_ROUND}",
)
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
_REFUSED[_SET_DATA] = "the model assigns a tensor's .data, which a step cannot repeat\n  hint: use copy_"


class Joint(NamedTuple):
    #: It takes the inputs and then the tensors. It gives the loss, each trained tensor's gradient or None, and then
    #: each tensor's new value or None.
    graph: GraphModule
    #: The names of the tensors that it writes or gives a gradient for, and of all that it needs.
    changed: set[str]
    used: set[str]
    #: Those that it met and was not given, such as a closure's. If there are any, the graph is of no use.
    strangers: list[torch.Tensor]


class _Places(Places):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in _REFUSED:
            raise UnsupportedError(_REFUSED[func])
        return super().__torch_function__(func, types, *arguments_for(func, args, kwargs))


@contextmanager
def _as_for_a_step(root: torch.nn.Module) -> Iterator[None]:
    with (
        quiet(),
        torch.inference_mode(False),
        torch.compiler.set_stance("force_eager"),
        left_as_it_was(root),
        without_onednn(),
        traceable_in_training(),
        _compiling_state_context(),
        enable_python_dispatcher(),
        preserve_node_meta(),
    ):
        yield


def _require_loss(loss: Any) -> None:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        found = f"{loss.dtype} {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
        raise OptionError(f"loss_fn must give a tensor of one float, not {found}")
    if not loss.requires_grad:
        raise OptionError("the loss depends on none of the parameters that the optimizer trains")


def _source(node: Any) -> Any:
    while node.target in _COPIES:
        node = node.args[0]
    return node


class _Tracer:
    def __init__(
        self,
        model: torch.nn.Module,
        loss_fn: Callable[..., Any],
        tensors: Mapping[str, torch.Tensor],
        trained: Sequence[str],
    ) -> None:
        self._model, self._loss_fn, self._tensors, self._trained = model, loss_fn, tensors, trained
        self._names, self.modules = {id(x): name for name, x in tensors.items()}, modules_of(model, loss_fn)
        self.places = _Places()
        #: The tensors in whose places the model puts others, but for the buffers that can be written instead.
        self.replaced: set[str] = set()

    def _stand_in(self, name: str, x: torch.Tensor) -> torch.Tensor:
        real = self._tensors[name]
        self.places.stand_ins[id(real)] = x.requires_grad_(name in self._trained)
        if x.requires_grad and real._post_accumulate_grad_hooks:
            raise UnsupportedError(f"{name} has a hook on its .grad, which a step does not set{_WAY_ROUND}")
        for hook in (real._backward_hooks or {}).values() if x.requires_grad else ():
            x.register_hook(partial(self.places.calling, hook))
        return x

    def _gradients(self, loss: torch.Tensor, own: Mapping[str, torch.Tensor]) -> Sequence[torch.Tensor | None]:
        _require_loss(loss)
        for leaf in self.places.for_backward(loss):
            if (name := self._names.get(id(leaf))) in self._trained:
                problem = f"{name} reaches an autograd.Function other than as an attribute of its module"
                raise UnsupportedError(f"{problem}, so a step would miss its gradient{_WAY_ROUND}")
        return torch.autograd.grad(loss, [own[name] for name in self._trained], allow_unused=True)

    def run(self, signature: Signature, *flat: torch.Tensor) -> list[torch.Tensor | None]:
        given = iter([x.clone() for x in flat])  # the model may write what it is given
        *inputs, target = (structure.rebuild(each, given) for each in signature.parameters.values())
        own = {name: self._stand_in(name, x) for name, x in zip(self._tensors, given, strict=True)}
        held: list[tuple[Any, str, str]] = [
            (x.holder, x.key, self._names[id(x.tensor)]) for _, x in holdings(self.modules)
        ]
        after, buffers = dict(own), {id(module._buffers) for module in self.modules.values()}
        try:
            for holder, key, name in held:
                holder[key] = own[name]
            with torch.enable_grad():
                with self.places.following(self._model):
                    loss = self._loss_fn(self._model(*inputs), target)
                gradients = self._gradients(loss, own)
        finally:
            for holder, key, name in held:
                new, holder[key] = holder.get(key), self._tensors[name]
                fits = id(holder) in buffers and isinstance(new, torch.Tensor) and new.shape == own[name].shape
                if new is not own[name]:
                    after.update({name: new}) if fits else self.replaced.add(name)
        return [loss.detach(), *gradients, *(x.detach() for x in after.values())]

    def joint(self, graph: GraphModule) -> Joint:
        output: Any = graph.graph.output_node()
        (loss, *results), count = output.args[0], len(self._trained)
        before = dict(zip(self._tensors, graph.graph.find_nodes(op="placeholder")[-len(self._tensors) :], strict=True))
        pairs = zip(before.items(), results[count:], strict=True)
        written = {name: new for (name, old), new in pairs if _source(new) is not old}
        output.args = ([loss, *results[:count], *map(written.get, before)],)
        graph.graph.eliminate_dead_code()
        trained = {name for name, each in zip(self._trained, results, strict=False) if each is not None}
        used = {name for name, node in before.items() if node.users} | trained | written.keys()
        for name in sorted(trained & written.keys()):
            raise UnsupportedError(f"the model writes {name}, which is also trained; a step cannot do both{_WAY_ROUND}")
        for name in sorted(self.replaced & used):
            hint = "state must be a buffer (register_buffer) that keeps its shape"
            raise UnsupportedError(
                f"the model reads {name} and then assigns it, which a step cannot repeat\n  hint: {hint}"
            )
        return Joint(graph, trained | written.keys(), used, [*self.places.strangers.values()])


def trace(
    model: torch.nn.Module,
    loss_fn: Callable[..., Any],
    signature: Signature,
    tensors: Mapping[str, torch.Tensor],
    trained: Sequence[str],
) -> Joint:
    """The signature's last argument is the target, and the others are the model's."""
    tracer = _Tracer(model, loss_fn, tensors, trained)
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True):
        examples = [torch.empty(each.shape, dtype=to_torch(each._spec.dtype)) for each in signature.inputs]
        examples += [torch.empty(x.shape, dtype=x.dtype) for x in tensors.values()]
    try:
        with _as_for_a_step(torch.nn.ModuleList(tracer.modules.values())):
            graph = make_fx(dispatch_functionalize(partial(tracer.run, signature)), tracing_mode="fake")(*examples)
    except Error:
        raise
    except Exception as error:  # torch and the model raise many kinds
        raise explain(error, module=tracer.places.last_path) from error
    return tracer.joint(graph)
