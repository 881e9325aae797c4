"""Gives each op of a trace its module and its source line. An op of the backward pass gets those of its forward op."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx import traceback
from torch.overrides import TorchFunctionMode

from tilewright.frontends.torch.importer import is_users_source


def _users_line() -> str:
    frame: Any = sys._getframe()
    while frame and (not is_users_source(frame.f_code.co_filename) or frame.f_globals.get("__name__") is None):
        frame = frame.f_back
    return f'File "{frame.f_code.co_filename}", line {frame.f_lineno}' if frame else ""


class Places(TorchFunctionMode):
    """It also hands each op the stand-ins for the tensors that are traced, however the model came by those."""

    def __init__(self) -> None:
        super().__init__()
        #: Both go by the ids of real tensors. The strangers are those that an op took and that had no stand-in.
        self.stand_ins: dict[int, torch.Tensor] = {}
        self.strangers: dict[int, torch.Tensor] = {}
        self._paths, self.last_path = [""], ""
        #: By the sequence numbers of autograd's nodes.
        self._places: dict[int, dict[str, Any]] = {}

    def _traced(self, x: Any) -> Any:
        is_real = type(x) in (torch.Tensor, torch.nn.Parameter) and not torch._is_functional_tensor(x)
        if is_real and id(x) not in self.stand_ins:
            self.strangers[id(x)], self.stand_ins[id(x)] = x, torch.empty(x.shape, dtype=x.dtype)
        return self.stand_ins.get(id(x), x)

    def calling(self, function: Callable[..., Any], *args: Any) -> Any:
        with self:
            return function(*args)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.last_path = self._paths[-1]
        place = {"nn_module_stack": {"": (self._paths[-1],)}, "stack_trace": _users_line()}
        traceback.get_current_meta().update(place)
        if func is not torch.ops.aten.lift_fresh.default:  # which takes a constant that the model has just made
            args, kwargs = torch.utils._pytree.tree_map(self._traced, (args, kwargs))
        first = torch._C._autograd._get_sequence_nr()
        result = func(*args, **kwargs or {})
        self._places |= dict.fromkeys(range(first, torch._C._autograd._get_sequence_nr()), place)
        return result

    @contextmanager
    def following(self, model: torch.nn.Module) -> Iterator[None]:
        paths = {id(module): path for path, module in model.named_modules()}

        def entered(module: torch.nn.Module, _: Any) -> None:
            self._paths.append(paths.get(id(module), self._paths[-1]))

        def left(*_: Any) -> None:
            self._paths.pop()

        with ExitStack() as stack, self:
            for module in model.modules():
                stack.enter_context(module.register_forward_pre_hook(entered, prepend=True))
                stack.enter_context(module.register_forward_hook(left, always_call=True))
            yield

    def for_backward(self, loss: torch.Tensor) -> list[torch.Tensor]:
        """Gives the leaves that the gradient reaches."""

        def entering(place: dict[str, Any]) -> Callable[[Any], None]:
            return lambda _: traceback.get_current_meta().update(place)

        pending, seen = [loss.grad_fn], set()
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [each for each, _ in node.next_functions]
                node.register_prehook(entering(self._places.get(node._sequence_nr(), {})))
        return [node.variable for node in seen if hasattr(node, "variable")]
