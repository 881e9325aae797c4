"""What a model and its loss hold: tensors, which a step reads at each call, and settings, which it is compiled for."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Holding:
    tensor: torch.Tensor
    #: The dict of the module that has it, and its key there. A model may put a new tensor in its place.
    holder: dict[str, Any] | None = None
    key: str = ""

    @property
    def find(self) -> Callable[[], Any]:
        tensor, holder, key = self.tensor, self.holder, self.key
        return (lambda: tensor) if holder is None else lambda: holder.get(key)


def modules_of(model: torch.nn.Module, loss_fn: Any) -> dict[str, torch.nn.Module]:
    of_loss = loss_fn.named_modules(prefix="loss_fn") if isinstance(loss_fn, torch.nn.Module) else ()
    return dict([*model.named_modules(), *of_loss])


def holdings(modules: dict[str, torch.nn.Module]) -> Iterator[tuple[str, Holding]]:
    """Parameters, buffers and plain attributes, under each name that they have."""
    for path, module in modules.items():
        for holder in (module._parameters, module._buffers, vars(module)):
            for key, x in holder.items():
                if type(x) not in _PLAIN and isinstance(x, torch.Tensor):
                    yield f"{path}.{key}" if path else key, Holding(x, holder, key)


def settings_of(modules: dict[str, torch.nn.Module]) -> Iterator[Hashable]:
    """Each module, with its hooks and its plain attributes. One of those is its mode."""
    for module in modules.values():
        hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
        plain = (each for each in vars(module).items() if type(each[1]) in _PLAIN and each[0][0] != "_")
        yield id(module), type(module), *plain, *map(tuple, hooks)
