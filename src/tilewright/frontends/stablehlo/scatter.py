"""``scatter``. As in XLA, a window that does not lie wholly inside the operand is dropped."""

from functools import partial
from typing import Any

from tilewright.dtypes import BOOL, I64, strides_of
from tilewright.frontends.mlir.attributes import structure
from tilewright.frontends.mlir.table import Source, reads, storage_type
from tilewright.frontends.stablehlo.bodies import Combine, Group, combiner, neutral, require_alike, simple_kind
from tilewright.ir import ttir
from tilewright.ir.control import repeat
from tilewright.ir.tensor import Tensor, apply, arange, full, maximum, where


def _take(x: Tensor, offsets: Tensor) -> Tensor:
    return apply(ttir.Gather, x, offsets, dim=0)


def _put(x: Tensor, offsets: Tensor, values: Tensor, kind: str = "invalid") -> Tensor:
    return apply(ttir.Scatter, x, offsets, values, dim=0, scatter_reduce_type=kind)


def _overwrite(targets: Group, offsets: Tensor, valid: Tensor, values: Group) -> Group:
    """A dropped update repeats the last one that is kept, so that the target need not grow a spare element."""
    last = where(valid, arange(valid.size), -1).max(0, keep=True)
    some, last = last >= 0, maximum(last, 0)
    offsets = where(valid, offsets, _take(offsets, last))
    spares = (where(some, _take(new, last), old.slice(0, 0, 1)) for old, new in zip(targets, values, strict=True))
    kept = (where(valid, new, spare) for new, spare in zip(values, spares, strict=True))
    return [_put(old, offsets, new) for old, new in zip(targets, kept, strict=True)]


def scatter_flat(
    body: str | Combine, targets: Group, offsets: Tensor, valid: Tensor, updates: Group, *, unique: bool = False
) -> Group:
    """Combines each valid update with the element at its row-major offset. A simple body is given by its kind."""
    shape, count = targets[0].shape, updates[0].size
    if not count or not targets[0].size:
        return targets
    offsets, valid = (x.expand(*updates[0].shape).reshape(count) for x in (where(valid, offsets, 0), valid))
    targets, updates = ([x.reshape(x.size) for x in group] for group in (targets, updates))

    def one(combine: Combine, number: Tensor, current: Group) -> Group:
        at, kept, *new = (_take(x, number.reshape(1)) for x in (offsets, valid, *updates))
        old = [_take(x, at) for x in current]
        return [_put(x, at, where(kept, b, a)) for x, a, b in zip(current, old, combine(old, new), strict=True)]

    if body == "second":
        results = _overwrite(targets, offsets, valid, updates)
    elif isinstance(body, str):
        results = [_put(targets[0], offsets, where(valid, updates[0], neutral(body, updates[0].dtype)), body)]
    elif unique:
        results = _overwrite(targets, offsets, valid, body([_take(x, offsets) for x in targets], updates))
    else:
        results = repeat(count, partial(one, body), targets)
    return [x.reshape(*shape) for x in results]


def places(numbers: dict[str, Any], x: Tensor, indices: Tensor, updates: Tensor) -> tuple[Tensor, Tensor]:
    """Where each update goes, and whether its window is inside. Both broadcast to the updates' shape."""
    keys = "update_window_dims inserted_window_dims input_batching_dims scatter_indices_batching_dims"
    window, inserted, batching, index_batching = (list(numbers.get(key, ())) for key in keys.split())
    started, vector = list(numbers.get("scatter_dims_to_operand_dims", ())), numbers.get("index_vector_dim", 0)
    scattered = [dim for dim in range(updates.rank) if dim not in window]
    spanned = [dim for dim in range(x.rank) if dim not in inserted + batching]
    if indices.dtype.is_float or indices.dtype is BOOL or vector not in range(indices.rank + 1):
        raise ValueError("needs integer indices, and an index_vector_dim within their rank")
    indices = (indices.unsqueeze(-1) if vector == indices.rank else indices.move(vector, -1)).to(I64)
    if (
        [updates.shape[dim] for dim in scattered] != list(indices.shape[:-1])
        or len(scattered) + len(window) != updates.rank
        or len(spanned) != len(window)
        or len(set(started + batching) & set(range(x.rank))) != indices.shape[-1] + len(index_batching)
    ):
        raise ValueError("has dimension numbers that do not fit its operands")
    # The dimension of the updates along which each dimension of the operand counts up.
    counting = dict(zip(spanned, window, strict=True))
    counting |= {dim: scattered[of - (of > vector)] for dim, of in zip(batching, index_batching, strict=True)}
    offset, valid = full((), 0, I64), full((), True, BOOL)
    for dim, stride in enumerate(strides_of(x.shape)):
        extent = updates.shape[counting[dim]] if dim in counting else 1
        if extent > x.shape[dim] and x.size:
            raise ValueError(f"has updates of {extent} for a dimension of {x.shape[dim]}")
        if extent not in (0, 1):
            offset += arange(extent, step=stride).along(counting[dim], updates.rank)
        if dim in started:
            start = indices.slice(-1, started.index(dim), started.index(dim) + 1)
            start = start.reshape(*(1 if each in window else size for each, size in enumerate(updates.shape)))
            offset, valid = offset + start * stride, valid & (start >= 0) & (start <= x.shape[dim] - extent)
    return offset, valid


@reads("stablehlo.scatter")
def scatter(source: Source, *operands: Tensor) -> Group:
    count, region = len(operands) // 2, source.op.regions[0]
    if not count or len(operands) != 2 * count + 1 or len(region.block.args) != 2 * count:
        raise ValueError("needs indices, as many updates as inputs, and a body that takes both")
    given = zip((*operands[:count], *operands[count + 1 :]), region.block.args, strict=True)
    promoted = [x.to(storage_type(argument.type)) for x, argument in given]
    targets, updates = promoted[:count], promoted[count:]
    require_alike(targets, "inputs")
    require_alike(updates, "updates")
    offsets, valid = places(structure(source, "scatter_dimension_numbers"), targets[0], operands[count], updates[0])
    body = simple_kind(source, region, targets[0].dtype) or combiner(source, region)
    return scatter_flat(body, targets, offsets, valid, updates, unique=bool(source.settings.get("unique_indices")))
