"""Where a traced tensor lies in its storage. Symbolic sizes count as the example's, which adds no condition to a trace."""

from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from tilewright.frontends.torch.symbols import example_of
from tilewright.runtime.arrays import Array, viewed

_SOMEWHERE = 1 << 20  # no array here is ever read


def storage_of(x: Any) -> int | None:
    is_dense = isinstance(x, torch.Tensor) and x.layout == torch.strided and torch._C._has_storage(x)
    return x.untyped_storage()._cdata if is_dense else None


def same_type(a: Any, b: Any) -> bool:
    """Whether both are tensors, of one shape and element type."""
    is_alike = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and (a.dtype, a.ndim) == (b.dtype, b.ndim)
    return is_alike and statically_known_true(sym_eq(a.shape, b.shape))


def same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    places = [(*x.stride(), x.storage_offset()) for x in (a, b)]
    is_alike = same_type(a, b) and (a.is_conj(), a.is_neg()) == (b.is_conj(), b.is_neg())
    return is_alike and statically_known_true(sym_eq(*places))


def _outline(x: torch.Tensor) -> Array:
    shape, strides = tuple(map(example_of, x.shape)), tuple(example_of(n) * x.itemsize for n in x.stride())
    start = _SOMEWHERE + example_of(x.storage_offset()) * x.itemsize
    return viewed(None, start, shape, np.dtype(f"V{x.itemsize}"), strides)


def _steps(x: Array) -> list[tuple[int, int]]:
    return sorted((stride, size) for size, stride in zip(x.shape, x.strides, strict=True) if size > 1)


def repeats_elements(x: torch.Tensor) -> bool:
    """Whether two of its elements may be one, as in an expanded view or in windows that overlap."""
    reach = x.itemsize
    for stride, size in _steps(outline := _outline(x)):
        if stride < reach:
            return bool(outline.size)
        reach += stride * (size - 1)
    return False


def _is_dense(x: Array) -> bool:
    return x.nbytes == x.itemsize + sum(stride * (size - 1) for stride, size in _steps(x))


def order_matters(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether an op that writes one as it reads the other would be refused by eager, or would read what it has written."""
    written, read = _outline(target), _outline(source)
    if storage_of(target) != storage_of(source) or not np.shares_memory(written, read):
        return False
    ahead = read.ctypes.data - written.ctypes.data
    is_in_step = (written.shape, _steps(written), written.itemsize) == (read.shape, _steps(read), read.itemsize)
    is_in_step &= all(n < 2 or a == b for n, a, b in zip(written.shape, written.strides, read.strides, strict=False))
    return not is_in_step or ahead < 0 or (ahead > 0 and _is_dense(written))
