"""Decides whether a trace holds only for its arguments' strides.

A program reads its arguments by value. But ``contiguous`` or ``reshape`` gives a view for one layout and a copy for
another, and once either is written, the choice shows.
"""

from collections.abc import Container, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

from tilewright.frontends.torch.geometry import storage_of
from tilewright.frontends.torch.symbols import example_of


class Use(NamedTuple):
    """A call of one of torch's functions, from a tensor to a tensor."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: torch.Tensor


def _gives_view(use: Use, *, scattered: bool) -> bool | None:
    def example(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return example_of(x) if isinstance(x, torch.SymInt) else x
        shape = list(map(example_of, x.shape))
        if not scattered:
            return torch.empty(shape, dtype=x.dtype)
        spread = torch.empty(*shape[::-1], 2, dtype=x.dtype).select(-1, 0)
        return spread.permute(*reversed(range(len(shape)))) if shape else spread

    try:
        args, kwargs = pytree.tree_map(example, (use.args, use.kwargs))
        return storage_of(use.function(*args, **kwargs)) == storage_of(args[0])
    except Exception:  # as `view` does for some layouts; torch raises many kinds
        return None


def _kind(use: Use) -> Hashable:
    leaves = pytree.tree_leaves((use.args, use.kwargs))
    return use.function, repr([(x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in leaves])


def choice_shows(uses: Iterable[Use], written: Container[int | None]) -> bool:
    """Each function that gave or took written memory is tried on the layout least likely to do what it did."""
    suspects = {
        _kind(use): use
        for use in uses
        if (storage_of(use.args[0]) in written or storage_of(use.result) in written)
        and use.result.dtype == use.args[0].dtype
        and str(use.result.numel()) == str(use.args[0].numel())
    }
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        for use in suspects.values():
            is_view = storage_of(use.result) == storage_of(use.args[0])
            if _gives_view(use, scattered=is_view) is (not is_view):
                return True
    return False
