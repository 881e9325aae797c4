"""Writes at indices, each as a new tensor."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.dtypes import BOOL, I64, U8, Number
from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.ops.indexing import around, indexed, take, wrapped
from tilewright.frontends.torch.ops.promotion import as_type
from tilewright.frontends.torch.ops.reductions import as_vector, norm
from tilewright.frontends.torch.table import Call, aten, lowers
from tilewright.ir import ttir
from tilewright.ir.shapes import with_size
from tilewright.ir.tensor import Operand, Tensor, apply, arange, full, maximum, where

OVERWRITE = "invalid"  # TTIR's name for a scatter that does not reduce
_COMBINES = {"add": "sum", "mean": "sum", "multiply": "prod", "amax": "max", "amin": "min"}


def scattered(x: Tensor, dim: int, index: Tensor, source: Operand, reduce: str) -> Tensor:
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
    values = _fitted(as_type(values, x.dtype), *x.shape[:dim], *index.shape, *x.shape[dim + 1 :]).reshape(*shape)
    return scattered(blocks, 1, index.reshape(1, index.size, 1).expand(*shape), values, reduce).reshape(*x.shape)


def _fitted(values: Tensor, *shape: int) -> Tensor:
    """Broadcasts as an assignment does, which may also drop leading dimensions of size 1."""
    return values.reshape(*values.shape[max(values.rank - len(shape), 0) :]).expand(*shape)


@lowers(aten.scatter)
def scatter(call: Call, x: Tensor, dim: int, index: Tensor, source: Operand, reduce: str = OVERWRITE) -> Tensor:
    return scattered(x, dim, index, source, reduce)


lowers(aten.scatter_add)(partial(scatter, reduce="sum"))


@lowers(aten.scatter_reduce)
def scatter_reduce(
    call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    identities = {"sum": 0, "mean": 0, "prod": 1, "amax": x.dtype.lowest, "amin": x.dtype.highest}
    start = x if include_self else scattered(x, dim, index, identities[reduce], OVERWRITE)
    total = scattered(start.widen(), dim, index, source, reduce)
    if reduce != "mean":
        return total
    count = maximum(scattered(full(x.shape, include_self, I64), dim, index, 1, "sum"), 1)
    return total / count.to(total.dtype) if x.dtype.is_float else (total.to(I64) - total.to(I64) % count) / count


@lowers(aten.index_reduce)
def index_reduce(
    call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **settings: Any
) -> Tensor:
    source = as_vector(source)
    return scatter_reduce(call, x, dim, index.along(dim, source.rank).expand(*source.shape), source, reduce, **settings)


def _put_slices(x: Tensor, dim: int, index: Tensor, values: Operand, reduce: str) -> Tensor:
    return put(as_vector(x), dim, as_vector(index), values, reduce).reshape(*x.shape)


@lowers(aten.index_copy)
def index_copy(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _put_slices(x, dim, index, source, OVERWRITE)


@lowers(aten.index_fill)
def index_fill(call: Call, x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    return _put_slices(x, dim, wrapped(index, as_vector(x).shape[dim]), value, OVERWRITE)


@lowers(aten.index_add)
def index_add(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number) -> Tensor:
    return _put_slices(x.widen(), dim, index, source if alpha == 1 else source.widen() * alpha, "sum")


@lowers(aten.put)
def put_flat(call: Call, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    places, values = wrapped(index, x.size), source.reshape(*index.shape)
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
    found = indexed(x, indices)
    written = put(found.merged, found.dim, found.index, values, "sum" if adds else OVERWRITE)
    return written.reshape(*(x.shape[dim] for dim in found.order)).permute(*map(found.order.index, range(x.rank)))


@lowers(aten.masked_scatter)
def masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = x.expand(*call.shape), mask.expand(*call.shape)
    return where(mask, take(source.reshape(source.size), 0, _ranks(mask)), x) if source.size else x


@lowers(aten.embedding_dense_backward)
def embedding_backward(call: Call, grad: Tensor, indices: Tensor, rows: int, padding: int, by_count: bool) -> Tensor:
    grad = where(indices.eq(padding).unsqueeze(-1), 0, grad.widen()) if padding >= 0 else grad.widen()
    total = put(full(call.shape, 0, grad.dtype), 0, indices, grad, "sum")
    if by_count:
        total = total / maximum(put(full((rows, 1), 0, grad.dtype), 0, indices, 1, "sum"), 1)
    return total


@lowers(aten.embedding_renorm)
def embedding_renorm(call: Call, table: Tensor, indices: Tensor, limit: float, order: float) -> Tensor:
    rows = take(table, 0, indices).widen()
    length = norm(rows, order, [-1], keep=True)
    return put(table, 0, indices, where(length > limit, rows * (limit / (length + 1e-7)), rows), OVERWRITE)


@lowers(aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(call: Call, table: Tensor, indices: Tensor, offsets: Tensor, *settings: Any) -> list[Tensor | None]:
    """The bags, then what the gradient needs: each index's bag, each bag's size, and which row gave each maximum."""
    mode, weights, padding = settings[1], settings[3], settings[5] if len(settings) > 5 else None
    (bags, width), count = call.shape, indices.size
    indices, reduce = indices.reshape(count).to(I64), ("sum", "mean", "max")[mode]
    begun = apply(ttir.Cumsum, put(full((count + 1,), 0, I64), 0, offsets, 1, "sum"), dim=0).slice(0, 0, count)
    # One more bag collects the padding and whatever follows the last offset.
    bag = begun - 1
    if padding is not None:
        # The public op counts a negative index from the end; in the others, -1 means no padding.
        wraps = call.node.target is aten.embedding_bag.padding_idx
        bag = where(indices.eq(padding % table.shape[0] if wraps else padding), bags, bag)
    rows = take(table, 0, indices).widen()
    rows = rows if weights is None else rows * weights.widen().reshape(count, 1)
    sizes = put(full((bags + 1, 1), 0, I64), 0, bag, 1, "sum")
    total = put(full((bags + 1, width), -math.inf if reduce == "max" else 0, rows.dtype), 0, bag, rows, reduce)
    winners = sizes
    if reduce == "max" and count:
        attaining = where(rows.eq(take(total, 0, bag)), arange(count).unsqueeze(1), count - 1)
        first = put(full(total.shape, count - 1, I64), 0, bag, attaining, "min")
        winners = where(sizes.eq(0), 0, take(indices, 0, first))
    total = where(sizes.eq(0), 0, total / sizes.to(total.dtype) if reduce == "mean" else total)
    results = (total, begun - 1, sizes, winners)
    return [
        spec and each.reshape(each.size).pad({0: (0, spec.size - each.size)}).reshape(*spec.shape)
        for each, spec in zip(results, call.results, strict=True)
    ]
