"""``reduce_window`` and ``select_and_scatter``. A body must be associative, but need not commute."""

import functools
import math
from typing import Any, NamedTuple

from xdsl.ir import Region

from tilewright.dtypes import I64
from tilewright.frontends.mlir.table import Source, reads
from tilewright.frontends.stablehlo.bodies import Combine, Group, combiner, neutral, simple_kind
from tilewright.frontends.stablehlo.movement import pad_with
from tilewright.frontends.stablehlo.reductions import inputs_and_starts, is_neutral, slices
from tilewright.frontends.stablehlo.scatter import scatter_flat
from tilewright.ir import ttir
from tilewright.ir.parameters.sizes import ceiling, is_symbolic
from tilewright.ir.tensor import Tensor, apply, arange, full, where

_SCANS = {"sum": ttir.Cumsum, "prod": ttir.Cumprod}
_MOST_TAPS = 16


class WindowAxis(NamedTuple):
    """How windows move along one dimension."""

    taps: int
    stride: int
    spacing: int
    low: int
    high: int
    holes: int

    @property
    def is_idle(self) -> bool:
        settings = self.taps, self.stride, self.low, self.high, self.holes
        return not is_symbolic(settings) and settings == (1, 1, 0, 0, 0)


def axes_of(source: Source, rank: int, padding: Any = None) -> list[WindowAxis]:
    keys = "window_dimensions", "window_strides", "window_dilations", "base_dilations"
    lists = [source.integers(keys[0]), *(source.integers(key, (1,) * rank) for key in keys[1:])]
    return axes_from(lists, padding or source.integers("padding", ((0, 0),) * rank), rank)


def axes_from(lists: list[Any], padding: Any, rank: int) -> list[WindowAxis]:
    """The lists are the windows' sizes, strides and dilations, then the input's dilations."""
    if any(len(each) != rank for each in (*lists, padding)) or any(size < 1 for each in lists for size in each):
        raise ValueError(f"needs {rank} positive window sizes, strides and dilations, and as many paddings")
    return [
        WindowAxis(taps, stride, spacing, low, high, base - 1)
        for taps, stride, spacing, base, (low, high) in zip(*lists, padding, strict=True)
    ]


def _is_small(axes: list[WindowAxis]) -> bool:
    """A small window is folded tap by tap, in order, which is one kernel and rounds as the reference does."""
    return not is_symbolic(taps := math.prod(axis.taps for axis in axes)) and taps <= _MOST_TAPS


def _count(group: Group, dim: int, axis: WindowAxis) -> int:
    return max((group[0].shape[dim] - (axis.taps - 1) * axis.spacing - 1) // axis.stride + 1, 0)


def _tap(group: Group, dim: int, axis: WindowAxis, tap: int, count: int) -> Group:
    start = tap * axis.spacing
    return slices(group, dim, start, start + max((count - 1) * axis.stride + 1, 0), axis.stride)


def _fold_windows(group: Group, dim: int, axis: WindowAxis, combine: Combine) -> Group:
    """By doubling: each element of ``group`` folds ``width`` taps, and a window takes the widths that it needs."""
    count, total, done, width = _count(group, dim, axis), None, 0, 1
    while done < axis.taps:
        if int(axis.taps) & width:
            piece = _tap(group, dim, axis, done, count)
            total, done = combine(total, piece) if total else piece, done + width
        if done < axis.taps:
            reach = width * axis.spacing
            group, width = combine(slices(group, dim, 0, -reach), slices(group, dim, reach, None)), 2 * width
    assert total
    return total


def _windows(group: Group, fills: Group, axes: list[WindowAxis], combine: Combine) -> Group:
    if not _is_small(axes) and (scanned := _scan_by_doubling(group, _moving(axes), combine)):
        return scanned
    widths = [[getattr(axis, side) for axis in axes] for side in ("low", "high", "holes")]
    group = [pad_with(x, fill, *widths) for x, fill in zip(group, fills, strict=True)]
    if _is_small(axes):
        taps = [group]
        for dim, axis in enumerate(axes):
            taps = [_tap(each, dim, axis, tap, _count(each, dim, axis)) for each in taps for tap in range(axis.taps)]
        return functools.reduce(combine, taps)
    for dim in reversed(range(len(axes))):
        group = _fold_windows(group, dim, axes[dim], combine)
    return group


def _scan(x: Tensor, kind: str, moving: dict[int, WindowAxis]) -> Tensor | None:
    (dim, axis), *others = moving.items()
    size = x.shape[dim]
    if others or kind not in _SCANS or (axis.taps, axis.stride, axis.spacing, axis.holes) != (size, 1, 1, 0):
        return None
    if not is_symbolic(axis.low) and (axis.low, axis.high) == (0, size - 1):
        return apply(_SCANS[kind], x.flip(dim), dim=dim).flip(dim)
    return apply(_SCANS[kind], x, dim=dim) if (axis.low, axis.high) == (size - 1, 0) else None


def _scan_by_doubling(group: Group, moving: dict[int, WindowAxis], combine: Combine) -> Group | None:
    """A cumulative window as a scan in log2(size) steps. It takes any body, along a dimension whose size varies."""
    (dim, axis), *others = moving.items()
    size = group[0].shape[dim]
    if others or not is_symbolic(size) or (axis.taps, axis.stride, axis.spacing, axis.holes) != (size, 1, 1, 0):
        return None
    backwards = is_symbolic(axis.high)
    if ((axis.low, axis.high) if backwards else (axis.high, axis.low)) != (0, size - 1):
        return None
    place = arange(size).along(dim, group[0].rank)
    for step in (1 << level for level in range((ceiling(size) - 1).bit_length())):
        beside = [x.pad({dim: (-step, step) if backwards else (step, -step)}) for x in group]
        joined = combine(group, beside) if backwards else combine(beside, group)
        alone = place + step >= size if backwards else place < step
        group = [where(alone, old, new) for old, new in zip(group, joined, strict=True)]
    return group


def _moving(axes: list[WindowAxis]) -> dict[int, WindowAxis]:
    return {dim: axis for dim, axis in enumerate(axes) if not axis.is_idle}


def _max_pool(x: Tensor, moving: dict[int, WindowAxis]) -> Tensor | None:
    def fits(dim: int, axis: WindowAxis) -> bool:
        padding_is_small = all(0 <= width <= axis.taps // 2 for width in (axis.low, axis.high))
        reach = (axis.taps - 1) * axis.spacing
        return padding_is_small and not axis.holes and reach < x.shape[dim] + axis.low + axis.high

    if x.rank != 4 or len(moving) != 2 or not x.dtype.is_float or not all(fits(*each) for each in moving.items()):
        return None
    batch, channels = (dim for dim in range(4) if dim not in moving)
    order = batch, *moving, channels
    kernel, stride, dilation, low, high, _ = zip(*moving.values(), strict=True)
    settings = {"kernel": kernel, "stride": stride, "dilation": dilation, "padding": low + high, "ceil_mode": False}
    return apply(ttir.MaxPool2d, x.permute(*order), **settings).permute(*(order.index(dim) for dim in range(4)))  # type: ignore[arg-type]


def pool(x: Tensor, kind: str, axes: list[WindowAxis], combine: Combine) -> Tensor:
    """Folds each window by a simple body, from its neutral value."""
    moving, start = _moving(axes), neutral(kind, x.dtype)
    if kind == "max" and x.size and (largest := _max_pool(x, moving)):
        return largest
    if not _is_small(axes) and (scanned := _scan(x, kind, moving)):
        return scanned
    if not _is_small(axes) and kind == "sum" and x.dtype.widened is not x.dtype:  # a long sum of halves rounds once
        return pool(x.widen(), kind, axes, lambda a, b: [a[0] + b[0]]).to(x.dtype)
    return _windows([x], [full((), abs(start) if kind == "sum" else start, x.dtype)], axes, combine)[0]


def reduce_windows(source: Source, body: Region, inputs: Group, starts: Group, axes: list[WindowAxis]) -> Group:
    x, combine = inputs[0], combiner(source, body)
    kind = simple_kind(source, body, x.dtype)
    if kind and is_neutral(starts[0], kind):
        return [pool(x, kind, axes, combine)]
    return combine(starts, _windows(inputs, starts, axes, combine))


@reads("stablehlo.reduce_window")
def reduce_window(source: Source, *operands: Tensor) -> Group:
    inputs, starts = inputs_and_starts(body := source.op.regions[0], operands)
    return reduce_windows(source, body, inputs, starts, axes_of(source, inputs[0].rank))


@reads("stablehlo.select_and_scatter")
def select_and_scatter(source: Source, x: Tensor, updates: Tensor, start: Tensor) -> Tensor:
    select, scatter = source.op.regions

    def choose(first: Group, second: Group) -> Group:
        """Each is a value and its offset, which is negative in the padding."""
        (prefers,) = source.walker.elementwise(select, [first[0], second[0]])
        keeps = (second[1] < 0) | ((first[1] >= 0) & prefers)
        return [where(keeps, a, b) for a, b in zip(first, second, strict=True)]

    fills = [full((), 0, x.dtype), full((), -1, I64)]
    _, chosen = _windows([x, arange(x.size).reshape(*x.shape)], fills, axes_of(source, x.rank), choose)
    if chosen.shape != updates.shape or start.shape:
        raise ValueError(f"needs a source of the shape {list(chosen.shape)}, and a scalar initial value")
    target = start.to(source.dtype).expand(*x.shape)
    body = simple_kind(source, scatter, source.dtype) or combiner(source, scatter)
    return scatter_flat(body, [target], chosen, chosen >= 0, [updates.to(source.dtype)])[0]
