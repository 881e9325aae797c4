"""Max, average and adaptive pools of 1 to 3 dimensions, and their gradients."""

import math
import operator
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright.dtypes import F32, F64, I64, Shape
from tilewright.frontends.torch.ops.convolution import per_dimension
from tilewright.frontends.torch.ops.indexing import take
from tilewright.frontends.torch.ops.resampling import Taps, window_taps
from tilewright.frontends.torch.table import Call, aten, lowers, named
from tilewright.ir import ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.formulas import round_to_even
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.shapes import with_size
from tilewright.ir.tensor import Tensor, apply, apply_all, arange, constant, full, maximum, minimum, repeated, where
from tilewright.ir.windows import image_of, overlapped, taps

_MOST_TAPS = 64


@dataclass(frozen=True)
class PoolAxis:
    """How a pool slides along one dimension. By default it leaves the dimension as it is."""

    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


def _windows(rank: int, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape = (1,)) -> list[PoolAxis]:
    settings = (per_dimension(setting, rank) for setting in (kernel, stride or kernel, padding, dilation))
    return [PoolAxis(*window) for window in zip(*settings, strict=True)]


def _pool_planes(op: type[TableOp], x: Tensor, rows: PoolAxis, columns: PoolAxis, **settings: Any) -> list[Tensor]:
    """Pools the last two dimensions."""
    *outer, height, width = x.shape
    channels = outer[-1] if outer else 1
    image = x.reshape(math.prod(outer[:-1]), channels, height, width).move(1, -1)
    settings |= {name: (getattr(rows, name), getattr(columns, name)) for name in ("kernel", "stride", "dilation")}
    dtypes = (x.dtype, I64)[: op.RESULTS]
    pooled = apply_all(op, [image], *dtypes, padding=(rows.padding, columns.padding) * 2, **settings)
    return [each.move(-1, 1).reshape(*outer, *each.shape[1:3]) for each in pooled]


def _pool(op: type[TableOp], x: Tensor, windows: Sequence[PoolAxis], **settings: Any) -> list[Tensor]:
    if len(windows) == 1:
        lines = _pool_planes(op, x.unsqueeze(-2), PoolAxis(), windows[0], **settings)
        return [line.reshape(*x.shape[:-1], line.shape[-1]) for line in lines]
    planes = _pool_planes(op, x, *windows[-2:], **settings)
    if len(windows) == 2:
        return planes
    # Both kinds of pool are separable, so the depth is pooled next, with each plane as one row.
    *outer, depth, height, width = planes[0].shape
    rows = [plane.reshape(*outer, depth, height * width) for plane in planes]
    pooled = _pool_planes(op, rows[0], windows[0], PoolAxis(), **settings)
    if op.RESULTS == 2:
        level = pooled[1] / (height * width)
        pooled[1] = level * math.prod(x.shape[-2:]) + apply(ttir.Gather, rows[1], level, dim=len(outer))
    return [each.reshape(*each.shape[:-1], height, width) for each in pooled]


def max_pool(rank: int, call: Call, x: Tensor, *settings: Any) -> Any:
    *window, ceil_mode = settings
    if len(call.results) == 1:
        return _pool(ttir.MaxPool2d, x, _windows(rank, *window), ceil_mode=ceil_mode)[0]
    # The values come from their own op, so that the slower one goes if the indices are unused.
    ops = (ttir.MaxPool2d, ttir.MaxPool2dWithIndices)
    return [_pool(op, x, _windows(rank, *window), ceil_mode=ceil_mode)[-1] for op in ops]


def _window_sums(x: Tensor, windows: Sequence[PoolAxis], counts: Shape) -> Tensor:
    for dim, window in enumerate(windows, -len(windows)):
        covered = (counts[dim] - 1) * window.stride + window.kernel
        x = x.pad({dim: (window.padding, covered - window.padding - x.shape[dim])})
    whole = [PoolAxis(window.kernel, window.stride) for window in windows]
    return _pool(ttir.AvgPool2d, x, whole, ceil_mode=False)[0] * math.prod(window.kernel for window in windows)


def avg_pool(rank: int, call: Call, x: Tensor, *settings: Any) -> Tensor:
    kernel, stride, padding, ceil_mode, counts_padding = settings[:5]
    divisor: int | None = settings[5] if rank > 1 else None
    windows = _windows(rank, kernel, stride, padding)
    pool = partial(_pool, ttir.AvgPool2d, windows=windows, ceil_mode=ceil_mode, count_include_pad=counts_padding)
    if x.dtype.is_float:
        if divisor is None:
            return pool(x if rank < 3 else x.widen())[0]
        return _window_sums(x.widen(), windows, call.shape) / divisor
    total = round_to_even(_window_sums(x.to(F64), windows, call.shape)).to(x.dtype)
    if divisor is None:
        ones = full(x.shape[-rank:], 1, F64)
        return total / round_to_even(_window_sums(ones, windows, call.shape) / pool(ones)[0]).to(x.dtype)
    return total / divisor


def avg_pool_backward(rank: int, call: Call, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    kernel, stride, padding, _, counts_padding, divisor = settings
    grad = grad.widen() / (divisor or 1)
    grad = grad.move(channels := -rank - 1, -1)
    for dim, window in enumerate(_windows(rank, kernel, stride, padding), x.rank - rank - 1):
        size = x.shape[dim + 1]
        starts = arange(grad.shape[dim]) * window.stride - window.padding
        margin = window.padding if counts_padding else 0
        counts = minimum(starts + window.kernel, size + margin) - maximum(starts, -margin)
        share = grad if divisor else grad * (1 / counts.to(grad.dtype)).along(dim, grad.rank)
        grad = overlapped([share] * window.kernel, dim, window.stride, 1, window.padding, size)
    return grad.move(-1, channels)


def _planes(x: Tensor, rank: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:]))


def unpool(rank: int, reduce: str, call: Call, values: Tensor, indices: Tensor) -> Tensor:
    """Sends each value to the place that a max pool took it from."""
    operands = (_planes(each, rank) for each in (full(call.shape, 0, values.dtype), indices, values))
    return apply(ttir.Scatter, *operands, dim=1, scatter_reduce_type=reduce).reshape(*call.shape)


def max_pool_backward(rank: int, call: Call, grad: Tensor, *others: Any) -> Tensor:
    return unpool(rank, "sum", call, grad, others[-1])


def max_pool2d_backward(call: Call, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    """Finds each window's maximum again, with no indices, so that it vectorizes and a card can run it."""
    windows = _windows(2, *settings[:4])
    kernel, stride, corner, dilation = zip(*map(astuple, windows), strict=True)
    if math.prod(kernel) > _MOST_TAPS or is_symbolic(x.shape) or not _has_its_own_indices(call):
        return max_pool_backward(2, call, grad, x, *settings)
    image, slopes = (each.with_rank(4).move(1, -1) for each in (x, grad.widen()))
    counts, size = slopes.shape[1:3], image.shape[1:3]
    reaches = ((w.kernel - 1) * w.dilation + 1 for w in windows)
    ends = ((n - 1) * w.stride + reach - w.padding for n, w, reach in zip(counts, windows, reaches, strict=True))
    widths = [(low, end - n) for low, end, n in zip(corner, ends, size, strict=True)]
    seen = taps(image.pad(dict(enumerate(widths, 1)), -math.inf), kernel, stride, dilation, counts)
    largest, winner = reduce(maximum, seen), full((), len(seen) - 1, F32)
    for number in reversed(range(len(seen) - 1)):
        winner = where(seen[number].eq(largest) | seen[number].ne(seen[number]), number, winner)
    parts = [where(winner.eq(number), slopes, 0) for number in range(len(seen))]
    return image_of(parts, kernel, stride, dilation, corner, size).move(-1, 1).reshape(*x.shape)


def _has_its_own_indices(call: Call) -> bool:
    """Whether the indices are known to be of this same pool. Autograd's always are."""
    _, x, *window, indices = call.node.args
    pool = indices.args[0] if getattr(indices, "target", None) is operator.getitem else None  # type: ignore[union-attr]
    is_pool = getattr(pool, "target", None) is aten.max_pool2d_with_indices.default
    return is_pool and pool.args[0] is x and all(a == b for a, b in zip(pool.args[1:], window, strict=False))  # type: ignore[union-attr]


def _adaptive(size: int, count: int) -> Taps:
    starts, ends = np.arange(count) * size // count, -(np.arange(1, count + 1) * -size // count)
    return window_taps(starts, ends, ends - starts)


def _adaptive_windows(x: Tensor, dim: int, count: int, filler: float) -> tuple[Tensor, Tensor, Tensor]:
    """For sizes that vary: a copy of the dimension for each window, filled outside it; then its start and its end."""
    size, number = x.shape[dim], arange(count).along(dim, x.rank)
    starts, ends = number * size / count, ((number + 1) * size + (count - 1)) / count
    place = arange(size).along(dim + 1, x.rank + 1)
    inside = (place >= starts.unsqueeze(dim + 1)) & (place < ends.unsqueeze(dim + 1))
    return where(inside, x.unsqueeze(dim), filler), starts, ends


def adaptive_avg_pool(rank: int, call: Call, x: Tensor, _sizes: Shape) -> Tensor:
    dims = range(x.rank - rank, x.rank)
    if all(call.shape[dim] == 1 for dim in dims):
        return x.mean(dims, keep=True)
    if is_symbolic((*x.shape[-rank:], *call.shape[-rank:])):
        for dim in (dim for dim in dims if x.shape[dim] != call.shape[dim]):
            windows, starts, ends = _adaptive_windows(x.widen(), dim, call.shape[dim], 0)
            x = windows.sum(dim + 1) / (ends - starts).to(windows.dtype)
        return x
    if all(x.shape[dim] % call.shape[dim] == 0 for dim in dims):
        steps = [x.shape[dim] // call.shape[dim] for dim in dims]
        return _pool(ttir.AvgPool2d, x.widen(), [PoolAxis(step, step) for step in steps], ceil_mode=False)[0]
    for dim in dims:
        x = _adaptive(x.shape[dim], call.shape[dim]).apply(x.widen(), dim)
    return x


def adaptive_avg_pool_backward(rank: int, call: Call, grad: Tensor, x: Tensor) -> Tensor:
    for dim in range(-rank, 0):
        if (times := x.shape[dim] // grad.shape[dim]) * grad.shape[dim] == x.shape[dim]:
            grad = repeated(grad.widen() / times, dim, times)
            continue
        grad = _adaptive(x.shape[dim], grad.shape[dim]).transposed(grad.widen(), dim, x.shape[dim])
    return grad


def adaptive_max_pool(rank: int, call: Call, x: Tensor, _sizes: Shape) -> list[Tensor]:
    """Pools one dimension at a time, from the last, so that the first of equal maxima wins."""
    places, stride = full(x.shape, 0, I64), 1
    for dim in reversed(range(x.rank - rank, x.rank)):
        size, count = x.shape[dim], call.shape[dim]
        shape = with_size(x.shape, dim, count)
        if is_symbolic((size, count)):
            windows, starts, _ = _adaptive_windows(x, dim, count, x.dtype.lowest)
            winner = maximum(windows.reduce(ttir.Argmax, dim + 1), starts)
        else:
            windows = take(x, dim, index := constant(_adaptive(size, count).index))
            winner = index.slice(1, 0, 1).along(dim, x.rank) + windows.reduce(ttir.Argmax, dim + 1)
        x, places = windows.max(dim + 1), apply(ttir.Gather, places, winner.expand(*shape), dim=dim) + winner * stride
        stride *= size
    return [x, places]


# The lowering, with its ops' names and the numbers of dimensions that they come in.
POOLS: list[tuple[Any, str, Shape]] = [
    (max_pool, "max_pool{n}d max_pool{n}d_with_indices", (1, 2, 3)),
    (max_pool_backward, "max_pool{n}d_with_indices_backward adaptive_max_pool{n}d_backward", (2, 3)),
    (lambda rank, call, x, indices, *_: unpool(rank, "invalid", call, x, indices), "max_unpool{n}d", (2, 3)),
    (avg_pool, "avg_pool{n}d", (1, 2, 3)),
    (avg_pool_backward, "avg_pool{n}d_backward", (2, 3)),
    (adaptive_avg_pool, "adaptive_avg_pool{n}d", (1, 2, 3)),
    (adaptive_avg_pool, "_adaptive_avg_pool{n}d", (2, 3)),
    (adaptive_avg_pool_backward, "_adaptive_avg_pool{n}d_backward", (2, 3)),
    (adaptive_max_pool, "adaptive_max_pool{n}d", (1, 2, 3)),
]
for _lowering, _names, _ranks in POOLS:
    for _rank in _ranks:
        lowers(*named(_names.format(n=_rank)))(partial(_lowering, _rank))
lowers(aten.max_pool2d_with_indices_backward)(max_pool2d_backward)
