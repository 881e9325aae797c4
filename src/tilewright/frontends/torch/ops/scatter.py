"""Writes at indices, each as a new tensor."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.dtypes import BOOL, I64, U8, Number
from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.ops.indexing import around, merge_indices, take, wrap_index
from tilewright.frontends.torch.ops.promotion import as_type
from tilewright.frontends.torch.ops.reductions import as_vector
from tilewright.frontends.torch.table import Call, aten, lowers
from tilewright.ir import ttir
from tilewright.ir.shapes import with_size
from tilewright.ir.tensor import Operand, Tensor, apply, full, maximum, where

OVERWRITE = "invalid"  # TTIR's name for a scatter that does not reduce
_COMBINES = {"add": "sum", "mean": "sum", "multiply": "prod", "amax": "max", "amin": "min"}


def scatter_at(x: Tensor, dim: int, index: Tensor, source: Operand, reduce: str) -> Tensor:
    """As `torch.scatter`, where a number or a 0-dimensional source is written at every index."""
    if not index.size:
        return x
    target, index, source = as_vector(x), as_vector(index), as_type(source, x.dtype)
    source = source if source.rank else source.expand(*index.shape)
    source = source.pad({each: (0, size - source.shape[each]) for each, size in enumerate(index.shape)})
    settings = {"dim": dim % target.rank, "scatter_reduce_type": _COMBINES.get(reduce, reduce)}
    return apply(ttir.Scatter, target, index, source, dtype=x.dtype, **settings).reshape(*x.shape)


def put(x: Tensor, dim: int, index: Tensor, values: Operand, reduce: str) -> Tensor:
    """The inverse of `take`: the values broadcast to the shape that it would give."""
    dim %= x.rank
    blocks = around(x, dim, dim + 1)
    shape = with_size(blocks.shape, 1, index.size)
    taken, values = (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]), as_type(values, x.dtype)
    # An assignment may also drop leading dimensions of size 1.
    values = values.reshape(*values.shape[max(values.rank - len(taken), 0) :]).expand(*taken).reshape(*shape)
    return scatter_at(blocks, 1, index.reshape(1, index.size, 1).expand(*shape), values, reduce).reshape(*x.shape)


lowers(aten.scatter)(lambda call, x, dim, index, source, reduce=OVERWRITE: scatter_at(x, dim, index, source, reduce))
lowers(aten.scatter_add)(lambda call, x, dim, index, source: scatter_at(x, dim, index, source, "sum"))


@lowers(aten.scatter_reduce)
def scatter_reduce(
    call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    identities = {"sum": 0, "mean": 0, "prod": 1, "amax": x.dtype.lowest, "amin": x.dtype.highest}
    start = x if include_self else scatter_at(x, dim, index, identities[reduce], OVERWRITE)
    total = scatter_at(start.widen(), dim, index, source, reduce)
    if reduce != "mean":
        return total
    count = maximum(scatter_at(full(x.shape, include_self, I64), dim, index, 1, "sum"), 1)
    return total / count.to(total.dtype) if x.dtype.is_float else (total.to(I64) - total.to(I64) % count) / count


@lowers(aten.index_reduce)
def index_reduce(
    call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **settings: Any
) -> Tensor:
    source = as_vector(source)
    return scatter_reduce(call, x, dim, index.along(dim, source.rank).expand(*source.shape), source, reduce, **settings)


def _put_slices(x: Tensor, dim: int, index: Tensor, values: Operand, reduce: str) -> Tensor:
    return put(as_vector(x), dim, as_vector(index), values, reduce).reshape(*x.shape)


lowers(aten.index_copy)(lambda call, x, dim, index, source: _put_slices(x, dim, index, source, OVERWRITE))


@lowers(aten.index_fill)
def index_fill(call: Call, x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    return _put_slices(x, dim, wrap_index(index, as_vector(x).shape[dim]), value, OVERWRITE)


@lowers(aten.index_add)
def index_add(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number) -> Tensor:
    return _put_slices(x.widen(), dim, index, source if alpha == 1 else source.widen() * alpha, "sum")


@lowers(aten.put)
def put_flat(call: Call, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    places, values = wrap_index(index, x.size), source.reshape(*index.shape)
    return put(x.reshape(x.size), 0, places, values, "sum" if accumulate else OVERWRITE).reshape(*x.shape)


def _ranks(mask: Tensor) -> Tensor:
    """For each true element, how many come before it. The others get 0."""
    counts = apply(ttir.Cumsum, mask.reshape(mask.size).to(I64), dim=0).reshape(*mask.shape)
    return where(mask, counts - 1, 0)


def _put_where(x: Tensor, first: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """Writes through a mask over the dimensions from ``first``. Its true places take one slice of the values each."""
    after = x.shape[first + mask.rank :]
    rank = first + 1 + len(after)
    values = values.to(x.dtype).reshape(*values.shape[-rank:]).with_rank(rank)
    if not values.size:
        return x
    if values.shape[first] == 1:
        values = values.reshape(*values.shape[:first], *(1,) * mask.rank, *values.shape[first + 1 :])
    else:
        values = take(values, first, _ranks(mask))
    return where(mask.reshape(*mask.shape, *(1,) * len(after)), x + values if accumulate else values, x)


@lowers(aten.index_put, aten._unsafe_index_put, aten._index_put_impl)
def index_put(call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool, *_: Any) -> Tensor:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if any(index.dtype in (BOOL, U8) for _, index in given):
        if len(given) > 1:
            raise UnsupportedError("a mask beside other indices selects a number of places that depends on its values")
        return _put_where(x, given[0][0], given[0][1].to(BOOL), values, adds)
    found = merge_indices(x, indices)
    written = put(found.merged, found.dim, found.index, values, "sum" if adds else OVERWRITE)
    return written.reshape(*(x.shape[dim] for dim in found.order)).permute(*map(found.order.index, range(x.rank)))


@lowers(aten.masked_scatter)
def masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = x.expand(*call.shape), mask.expand(*call.shape)
    return where(mask, take(source.reshape(source.size), 0, _ranks(mask)), x) if source.size else x


@lowers(aten.masked_scatter_backward)
def masked_scatter_backward(call: Call, grad: Tensor, mask: Tensor, _sizes: object) -> Tensor:
    mask, zeros = mask.expand(*grad.shape), full((math.prod(call.shape),), 0, grad.dtype)
    return put(zeros, 0, _ranks(mask), where(mask, grad, 0), "sum").reshape(*call.shape)
