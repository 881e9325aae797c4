"""Searches in sorted rows, and ops that count."""

from typing import Any

from tilewright.dtypes import BOOL, I64, Number, strides_of
from tilewright.frontends.torch.ops.indexing import take
from tilewright.frontends.torch.ops.promotion import promote
from tilewright.frontends.torch.ops.reductions import sort_along
from tilewright.frontends.torch.ops.scatter import OVERWRITE, put, scatter_at
from tilewright.frontends.torch.table import Call, aten, lowers
from tilewright.ir import ttir
from tilewright.ir.parameters.sizes import ceiling
from tilewright.ir.tensor import Operand, Tensor, apply, arange, concat, full, minimum, where


def _insertion_points(rows: Tensor, values: Tensor, right: bool) -> Tensor:
    """A binary search that settles one bit of the answer at each step, from the highest."""
    size, count = rows.shape[-1], full(values.shape, 0, I64)
    for step in (1 << level for level in reversed(range(ceiling(size).bit_length()))):
        probe = minimum(count + step, size) - 1
        met = take(rows, 0, probe) if rows.rank == 1 else apply(ttir.Gather, rows, probe, dim=rows.rank - 1)
        count = where(met > values if right else met >= values, count, probe + 1)
    return count


@lowers(aten.searchsorted)
def searchsorted(call: Call, rows: Tensor, values: Operand, *, right: bool, side: Any, sorter: Any, **_: Any) -> Tensor:
    rows = rows if sorter is None else apply(ttir.Gather, rows, sorter, dim=rows.rank - 1)
    rows, values = promote(rows, values)
    return _insertion_points(rows, values, right or side == "right")


@lowers(aten.bucketize)
def bucketize(call: Call, values: Operand, boundaries: Tensor, *, right: bool, **_: Any) -> Tensor:
    return searchsorted(call, boundaries, values, right=right, side=None, sorter=None)


@lowers(aten.one_hot)
def one_hot(call: Call, classes: Tensor, _count: int) -> Tensor:
    return scatter_at(full(call.shape, 0, I64), -1, classes.unsqueeze(-1), 1, OVERWRITE)


@lowers(aten.repeat_interleave.Tensor)
def repeated_indices(call: Call, repeats: Tensor, **_: Any) -> Tensor:
    """Each place belongs to the run after all those that have ended."""
    ends = put(full((call.shape[0] + 1,), 0, I64), 0, apply(ttir.Cumsum, repeats.to(I64), dim=0), 1, "sum")
    return apply(ttir.Cumsum, ends.slice(0, 0, -1), dim=0)


@lowers(aten.mode.default)
def mode(call: Call, x: Tensor, dim: int, _keep: bool) -> list[Tensor]:
    """The smallest of the commonest values, and its last place."""
    values, places = (each.move(dim, -1) for each in sort_along(x, dim))
    counts = _insertion_points(values, values, right=True) - _insertion_points(values, values, right=False)
    last = counts.reduce(ttir.Argmax, -1, keep=True) + counts.max(-1, keep=True) - 1
    return [apply(ttir.Gather, each, last, dim=each.rank - 1).reshape(*call.shape) for each in (values, places)]


@lowers(aten.histc)
def histc(call: Call, x: Tensor, bins: int, start: Number, end: Number) -> Tensor:
    """Equal limits stand for the data's own."""
    x = x.reshape(x.size).widen()
    low, high = full((), start, x.dtype), full((), end, x.dtype)
    if start == end:
        low, high = x.reduce(ttir.Min), x.max()
        low, high = where(low.eq(high), low - 1, low), where(low.eq(high), high + 1, high)
    inside = (x >= low) & (x <= high)
    places = minimum(where(inside, (x - low) * bins / (high - low), 0).to(I64), bins - 1)
    return put(full((bins,), 0, I64), 0, places, inside, "sum")


@lowers(aten.nonzero_static)
def nonzero_static(call: Call, x: Tensor, *, size: int, fill_value: int) -> Tensor:
    if not x.size:
        return full(call.shape, fill_value, I64)
    seen = apply(ttir.Cumsum, x.reshape(x.size).to(BOOL).to(I64), dim=0)
    flat = _insertion_points(seen, arange(size).unsqueeze(1), right=True)
    places = concat([flat / stride % count for stride, count in zip(strides_of(x.shape), x.shape, strict=True)], 1)
    return where(flat < x.size, places, fill_value)
