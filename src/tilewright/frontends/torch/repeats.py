"""Remembers what an op gave for operands of one layout. Layers repeat, and torch takes long to work that out."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.frontends.torch.geometry import storage_of

_PLAIN = bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format


def is_plain(x: Any) -> bool:
    """Whether its layout says all that is known of it."""
    if type(x) is not FakeTensor or x.constant is not None or x.layout != torch.strided or x.is_complex() or x.is_neg():
        return False
    if not x._has_symbolic_sizes_strides:
        return x.numel() > 1
    sizes = *x.shape, *x.stride(), x.storage_offset()
    return not all(isinstance(size, int) for size in x.shape) and all(map(_is_given, sizes))


def _is_given(size: Any) -> bool:
    """Whether it follows from the inputs' sizes, and from no tensor's values."""
    return type(size) is int or size.node.hint is not None


def _key(x: Any) -> Any:
    if type(x) is torch.SymInt:
        return x.node.expr
    if type(x) is not FakeTensor:
        return type(x), x
    layout = Layout.of(x)
    if not x._has_symbolic_sizes_strides:
        return layout
    return *map(_key, (*layout.shape, *layout.strides, layout.offset)), layout.dtype, layout.device


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: FakeTensor) -> Self:
        return cls(x.shape, x.stride(), x.storage_offset(), x.dtype, x.fake_device)

    def tensor(self, mode: Any, within: torch.Tensor | None = None) -> FakeTensor:
        """It has memory of its own, or else that of ``within``."""
        with in_kernel_invocation_manager(mode), mode.shape_env.suppress_guards() if mode.shape_env else nullcontext():
            meta = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
            if within is not None:
                meta.set_(within.untyped_storage(), self.offset, self.shape, self.strides)
        return FakeTensor(mode, meta, self.device)


def call_key(op: Any, leaves: Sequence[Any], tree: Hashable) -> tuple[Any, ...] | None:
    """None if more than that may decide the result."""
    if op._schema.is_mutable or op.namespace != "aten" or torch.is_autocast_enabled("cpu"):
        return None
    if not all(type(x) in _PLAIN or is_plain(x) or (type(x) is torch.SymInt and _is_given(x)) for x in leaves):
        return None
    return op, tree, torch.get_default_dtype(), *map(_key, leaves)


def can_repeat(result: Any, leaves: Sequence[Any], *, is_view: bool) -> bool:
    """Whether `Layout.tensor` can make its like: a view of the first operand, or else a tensor of its own."""
    if not is_plain(result) or any(x is result for x in leaves):
        return False
    shared = [storage_of(x) == storage_of(result) for x in leaves]
    if is_view:
        return shared[0]
    sizes = result.storage_offset(), result.untyped_storage().nbytes() - result.numel() * result.itemsize
    return not any(shared) and all(statically_known_true(size == 0) for size in sizes)
