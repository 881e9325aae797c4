"""Remembers what an op gave for operands of one layout. Layers repeat, and torch takes long to work that out."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager

from tilewright.frontends.torch.geometry import storage_of

_PLAIN = bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format


def is_plain(x: Any) -> bool:
    """Whether its layout says all that is known of it."""
    is_known = type(x) is FakeTensor and x.constant is None and not x._has_symbolic_sizes_strides
    return is_known and x.layout == torch.strided and not (x.is_complex() or x.is_neg()) and x.numel() > 1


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
        with in_kernel_invocation_manager(mode):
            meta = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
            if within is not None:
                meta.set_(within.untyped_storage(), self.offset, self.shape, self.strides)
        return FakeTensor(mode, meta, self.device)


def call_key(op: Any, leaves: Sequence[Any], tree: Hashable) -> tuple[Any, ...] | None:
    """None if more than that may decide the result."""
    if op._schema.is_mutable or op.namespace != "aten" or torch.is_autocast_enabled("cpu"):
        return None
    if not all(type(x) in _PLAIN or is_plain(x) for x in leaves):
        return None
    return op, tree, torch.get_default_dtype(), *((type(x), x) if type(x) in _PLAIN else Layout.of(x) for x in leaves)


def can_repeat(result: Any, leaves: Sequence[Any], *, is_view: bool) -> bool:
    """Whether `Layout.tensor` can make its like: a view of the first operand, or else a tensor of its own."""
    if not is_plain(result) or any(x is result for x in leaves):
        return False
    shared = [storage_of(x) == storage_of(result) for x in leaves]
    owns_all = not result.storage_offset() and result.untyped_storage().nbytes() == result.nbytes
    return shared[0] if is_view else owns_all and not any(shared)
