"""A program has no derivative. Autograd is told so, or it would take the results for constants."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.runtime.arrays import Array, is_torch, owned_by_torch


@cache
def _barrier() -> Any:
    class NoDerivative(sys.modules["torch"].autograd.Function):  # type: ignore[misc, name-defined]
        @staticmethod
        def forward(ctx: Any, results: list[Any], *_: Any) -> Any:
            ctx.mark_non_differentiable(*(x for x in results if not x.is_floating_point()))
            return tuple(results)

        @staticmethod
        def backward(*_: Any) -> Any:
            raise UnsupportedError(
                "a gradient has reached a program, which has no derivative\n"
                '  hint: use torch.compile(model, backend="tilewright") to pass it on, or detach() the argument to stop it'
            )

    return NoDerivative


def needs_gradient(tensor: Any) -> bool:
    return is_torch(tensor) and tensor.requires_grad and sys.modules["torch"].is_grad_enabled()


def torch_results(results: Sequence[Array], arguments: Iterable[Any]) -> Iterator[Any]:
    tensors, sources = list(map(owned_by_torch, results)), list(filter(needs_gradient, arguments))
    return iter(_barrier().apply(tensors, *sources) if sources and tensors else tensors)
