"""Reads at indices. An index out of range reaches a TTIR op still out of range, so that the program reports it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.dtypes import BOOL, I64, U8, Shape
from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.ops.reductions import as_vector
from tilewright.frontends.torch.table import Call, aten, lowers
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor, apply, rows_at, where


def around(x: Tensor, first: int, end: int) -> Tensor:
    """As rank 3, with the dimensions from ``first`` to ``end`` in the middle."""
    return x.reshape(math.prod(x.shape[:first]), math.prod(x.shape[first:end]), math.prod(x.shape[end:]))


def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices at the indices, whose shape replaces the dimension."""
    dim %= x.rank
    blocks = around(x, dim, dim + 1)
    before, size, after = blocks.shape
    if before == 1:
        taken = rows_at(x.reshape(size, after), index)
    else:
        taken = apply(ttir.Gather, blocks, index.reshape(1, index.size, 1).expand(before, index.size, after), dim=1)
    return taken.reshape(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])


def wrap_index(index: Tensor, size: int) -> Tensor:
    index = index.to(I64)
    return where(index < 0, index + size, index)


def flat_index(indices: Sequence[Tensor], sizes: Shape) -> Tensor:
    """The row-major offset, or -1 where any one index is out of its range."""
    flat, *rest = [wrap_index(index, size) for index, size in zip(indices, sizes, strict=True)]
    if not rest:
        return flat
    inside = (flat >= 0) & (flat < sizes[0])
    for index, size in zip(rest, sizes[1:], strict=True):
        flat, inside = flat * size + index, inside & (index >= 0) & (index < size)
    return where(inside, flat, -1)


@dataclass(frozen=True)
class Indexed:
    """Advanced indexing as one index into one dimension of ``merged``."""

    #: The permutation that makes the indexed dimensions adjacent.
    order: tuple[int, ...]
    merged: Tensor
    dim: int
    index: Tensor


def merge_indices(x: Tensor, indices: Sequence[Tensor | None]) -> Indexed:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    first, order = min(given), tuple(range(x.rank))
    if max(given) - first >= len(given):
        first, order = 0, (*given, *(dim for dim in order if dim not in given))
    shape, end = (moved := x.permute(*order)).shape, first + len(given)
    merged = moved.reshape(*shape[:first], math.prod(shape[first:end]), *shape[end:])
    return Indexed(order, merged, first, flat_index(list(given.values()), shape[first:end]))


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if any(each and each.dtype in (BOOL, U8) for each in indices):  # even where torch knows how many places it selects
        raise UnsupportedError("a mask selects a number of places that depends on its values")
    found = merge_indices(x, indices)
    return take(found.merged, found.dim, found.index)


lowers(aten.embedding)(lambda call, table, indices, *_: take(table, 0, indices))
lowers(aten.index_select.default)(lambda call, x, dim, indices: take(as_vector(x), dim, indices).reshape(*call.shape))
lowers(aten.take)(lambda call, x, indices: take(x.reshape(x.size), 0, wrap_index(indices, x.size)))


@lowers(aten.gather.default)
def gather(call: Call, x: Tensor, dim: int, indices: Tensor, **_: Any) -> Tensor:
    x = as_vector(x)
    return apply(ttir.Gather, x, as_vector(indices), dim=dim % x.rank).reshape(*call.shape)
