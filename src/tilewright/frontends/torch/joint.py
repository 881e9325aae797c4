"""Traces a model, its loss and autograd's backward pass as one graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tilewright.errors import OptionError, UnsupportedError
from tilewright.frontends.torch.examples import Example
from tilewright.frontends.torch.interception import SET_DATA, Interception
from tilewright.frontends.torch.trace import Traced, Tracer

WAY_ROUND = "\n  hint: train such a model with loss.backward(), eagerly or under torch.compile"
_REFUSED: dict[Any, str] = dict.fromkeys(
    (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward),
    f"the loss takes a gradient, so a step would need a second derivative, which is not compiled{WAY_ROUND}",
)
_REFUSED[SET_DATA] = "the model assigns a tensor's .data, which a step cannot repeat\n  hint: use copy_"


class _Forward(Interception):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        #: The place of each of autograd's nodes, by its sequence number.
        self.places: dict[int, dict[str, Any]] = {}

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        first = torch._C._autograd._get_sequence_nr()
        result = super()._call(func, args, kwargs)
        self.places |= dict.fromkeys(range(first, torch._C._autograd._get_sequence_nr()), self.last_place)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in _REFUSED:
            raise UnsupportedError(_REFUSED[func])
        return super().__torch_function__(func, types, args, kwargs)


def _require_loss(loss: Any) -> None:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        found = f"{loss.dtype} {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
        raise OptionError(f"loss_fn must give a tensor of one float, not {found}")
    if not loss.requires_grad:
        raise OptionError("the loss depends on none of the parameters that the optimizer trains")


class _JointTracer(Tracer):
    interception: _Forward

    def __init__(self, model: Any, loss_fn: Any, example: Example, trained: Sequence[torch.Tensor]) -> None:
        super().__init__({"": model, "loss_fn": loss_fn}, example)
        self._trained = trained

    def intercept(self) -> Interception:
        return _Forward(self.recorder, self.place)

    def _name(self, parameter: torch.Tensor) -> str:
        return self.observer.reach.finders(parameter)[0][1]

    def _run_hook(self, hook: Callable[[Any], Any], gradient: torch.Tensor) -> Any:
        with self.interception:
            return hook(gradient)

    def _stand_in(self, parameter: torch.Tensor) -> torch.Tensor:
        if parameter._post_accumulate_grad_hooks:
            what = f"{self._name(parameter)} has a hook on its .grad, which a step does not set"
            raise UnsupportedError(what + WAY_ROUND)
        with torch._C.DisableTorchFunction():
            x = self.recorder.weight(parameter).requires_grad_()
            for hook in (parameter._backward_hooks or {}).values():
                self.observer.reach.add(hook, self._name(parameter))
                x.register_hook(partial(self._run_hook, hook))
        return x

    def start_run(self) -> None:
        self.recorder.makers |= {id(x): partial(self._stand_in, x) for x in self._trained}
        super().start_run()
        for x in self._trained:
            if id(x) in self.recorder.views:
                raise UnsupportedError(f"the model writes memory that a trained parameter shares{WAY_ROUND}")

    def _leaves(self, loss: torch.Tensor) -> list[torch.Tensor]:
        """The leaf tensors that the gradient reaches. It also gives each backward op its forward op's location."""
        pending, seen = [loss.grad_fn], dict[Any, None]()
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen[node] = None
                pending += [each for each, _ in node.next_functions]
                place = self.interception.places.get(node._sequence_nr(), {})
                if not hasattr(node, "variable"):  # which would outlive the trace
                    node.register_prehook(lambda _, place=place: setattr(self.recorder.tracer, "place", place))
        return [node.variable for node in seen if hasattr(node, "variable")]

    def _gradients(self, loss: torch.Tensor) -> list[torch.Tensor | None]:
        """An ``autograd.Function`` takes a real parameter, so a gradient may reach that as well as its stand-in."""
        reals, found = self.recorder.reals, {id(x): list[torch.Tensor]() for x in self._trained}
        leaves = [x for x in self._leaves(loss) if id(reals.get(id(x), x)) in found]
        if not leaves:
            raise OptionError("the loss depends on none of the parameters that the optimizer trains")
        for leaf, gradient in zip(leaves, torch.autograd.grad(loss, leaves, allow_unused=True), strict=True):
            found[id(reals.get(id(leaf), leaf))] += [] if gradient is None else [gradient]
        for x in self._trained:
            if len(found[id(x)]) > 1 and x._backward_hooks:
                raise UnsupportedError(f"{self._name(x)} has a hook, and also enters an autograd.Function{WAY_ROUND}")
            if found[id(x)]:
                self.recorder.stand_in(x)
        return [sum(parts[1:], parts[0]) if parts else None for parts in found.values()]

    def call(self, roots: Sequence[Any], arguments: dict[str, Any]) -> Any:
        (model, loss_fn), (*inputs, target) = roots, arguments.values()
        with torch.enable_grad(), self.observer.observing(), self.recorder.placed({}):
            with self.interception:
                loss = self.interception.current(loss_fn(model(*inputs), target))
            _require_loss(loss)
            gradients = self._gradients(loss)
        return loss, gradients


def trace_joint(model: torch.nn.Module, loss_fn: Any, example: Example, trained: Sequence[torch.Tensor]) -> Traced:
    """The example's last argument is the target, and the others are the model's.

    The result is the loss, and a list of each trained tensor's gradient or None.
    """
    traced = _JointTracer(model, loss_fn, example, trained).trace()
    traced.module.graph.eliminate_dead_code()
    return traced
