"""Reads and writes of slices whose starts are data. A start is clamped, so that its slice fits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.dtypes import I64, U64, Shape, strides_of
from tilewright.errors import require
from tilewright.frontends.mlir.attributes import (
    ANY_KIND,
    INTEGERS,
    listed,
    require_dimensions,
    require_kind,
    sizes,
    structure,
)
from tilewright.frontends.mlir.table import Source, reads
from tilewright.graph.simplify import splat
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor, apply, arange, full, maximum, minimum, rows_at

_FIELDS = ("offset_dims", "collapsed_slice_dims", "operand_batching_dims", "start_indices_batching_dims")


def _clamp_start(start: Tensor, last: int) -> Tensor:
    return minimum(start, last).to(I64) if start.dtype is U64 else minimum(maximum(start.to(I64), 0), last)


def _positions(shape: Shape, starts: Mapping[int, Tensor], batch: Shape, window: Shape) -> Tensor:
    """Where each element of each window lies in the flattened shape. The starts broadcast to ``batch``."""
    strides, rank = strides_of(shape), len(batch) + len(window)
    terms = [(start * strides[dim]).reshape(*start.shape, *(1,) * len(window)) for dim, start in starts.items()]
    terms += [arange(n, step=strides[dim]).along(len(batch) + dim, rank) for dim, n in enumerate(window) if n != 1]
    return (sum(terms[1:], terms[0]) if terms else full((), 0, I64)).expand(*batch, *window)


def _windows(x: Tensor, starts: Mapping[int, Tensor], batch: Shape, window: Shape) -> Tensor:
    """The window at each start, shaped as ``batch`` and then ``window``. What is contiguous is read as one row."""
    if 0 in batch or 0 in window:
        return full((*batch, *window), 0, x.dtype)
    if not starts:
        return x.pad({dim: (0, size - x.shape[dim]) for dim, size in enumerate(window)}).expand(*batch, *window)
    split = 1 + max(dim for dim in range(x.rank) if dim in starts or window[dim] != x.shape[dim])
    table = x.reshape(math.prod(x.shape[:split]), math.prod(x.shape[split:]))
    rows = _positions(x.shape[:split], starts, batch, window[:split])
    return rows_at(table, rows).reshape(*batch, *window)


def _require_fit(window: Sequence[int], x: Tensor) -> None:
    fits = len(window) == x.rank and all(0 <= size <= have for size, have in zip(window, x.shape, strict=True))
    require(fits, f"has a slice of {list(window)} that does not fit in {list(x.shape)}")


def gather(operand: Tensor, indices: Tensor, numbers: dict[str, Any], slice_sizes: Sequence[int]) -> Tensor:
    """``numbers`` has the fields of ``#stablehlo.gather``."""
    offsets, collapsed, batched, paired = (listed(numbers, key) for key in _FIELDS)
    indexed, vector, window = listed(numbers, "start_index_map"), numbers.get("index_vector_dim", 0), tuple(slice_sizes)
    require_kind(INTEGERS, indices)
    _require_fit(window, operand)
    require(vector in range(indices.rank + 1), f"has no index_vector_dim {vector} at rank {indices.rank}")
    require_dimensions(collapsed + batched, operand.rank, "collapsed_slice_dims and operand_batching_dims")
    require_dimensions(indexed + batched, operand.rank, "start_index_map and operand_batching_dims")
    require_dimensions(paired, indices.rank, "start_indices_batching_dims")
    matched = [operand.shape[dim] for dim in batched] == [indices.shape[dim] for dim in paired]
    require(matched and vector not in paired, "needs batching dimensions of the same sizes on both sides")
    require(all(window[dim] <= 1 for dim in collapsed + batched), "can only drop a dimension whose slice size is 1")
    indices = indices.unsqueeze(-1) if vector == indices.rank else indices.move(vector, -1)
    batch, kept = indices.shape[:-1], [size for dim, size in enumerate(window) if dim not in collapsed + batched]
    require(indices.shape[-1] == len(indexed), f"has {indices.shape[-1]} indices for {len(indexed)} dimensions")
    rank = len(batch) + len(kept)
    require_dimensions(offsets, rank, "offset_dims")
    require(len(offsets) == len(kept) and list(offsets) == sorted(offsets), f"needs {len(kept)} offset_dims in order")

    starts = {
        dim: _clamp_start(indices.slice(-1, n, n + 1).reshape(*batch), operand.shape[dim] - window[dim])
        for n, dim in enumerate(indexed)
        if window[dim] != operand.shape[dim]
    }
    for dim, partner in zip(batched, paired, strict=True):
        starts[dim] = arange(operand.shape[dim]).along(partner - (partner > vector), len(batch))
    taken = _windows(operand, starts, batch, window).reshape(*batch, *kept) if 0 not in window else None
    places = [*(dim for dim in range(rank) if dim not in offsets), *offsets]
    return (taken or full((*batch, *kept), 0, operand.dtype)).permute(*map(places.index, range(rank)))


@reads("stablehlo.gather")
def read_gather(source: Source, operand: Tensor, indices: Tensor) -> Tensor:
    return gather(operand, indices, structure(source, "dimension_numbers"), sizes(source, "slice_sizes", operand.rank))


def _starts(x: Tensor, given: Sequence[Tensor], window: Shape) -> dict[int, Tensor]:
    """The clamped starts, but for those that can only be zero."""
    _require_fit(window, x)
    scalars = len(given) == x.rank and all(not each.shape and each.dtype.kind in INTEGERS for each in given)
    require(scalars, f"needs {x.rank} starts that are each one integer")
    free = (dim for dim in range(x.rank) if window[dim] != x.shape[dim] and splat(given[dim]) != 0)
    return {dim: _clamp_start(given[dim], x.shape[dim] - window[dim]) for dim in free}


def slice_at(x: Tensor, starts: Sequence[Tensor], window: Shape) -> Tensor:
    return _windows(x, _starts(x, starts, window), (), window)


def update_at(x: Tensor, update: Tensor, starts: Sequence[Tensor]) -> Tensor:
    """One scatter into the flat operand, which the back end does in place."""
    require_kind(ANY_KIND, x, update)
    clamped = _starts(x, starts, update.shape)
    if update.shape == x.shape or not update.size:
        return update if update.size else x
    places = _positions(x.shape, clamped, (), update.shape)
    flat = (each.reshape(each.size) for each in (x, places, update))
    return apply(ttir.Scatter, *flat, dim=0, scatter_reduce_type="invalid").reshape(*x.shape)


@reads("stablehlo.dynamic_slice")
def dynamic_slice(source: Source, x: Tensor, *starts: Tensor) -> Tensor:
    return slice_at(x, starts, sizes(source, "slice_sizes", x.rank))


@reads("stablehlo.dynamic_update_slice")
def dynamic_update_slice(source: Source, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    return update_at(x, update, starts)
