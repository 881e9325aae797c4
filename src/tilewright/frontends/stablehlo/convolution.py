"""``convolution`` of any rank and layout, on TTIR's channels-last ops."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.dtypes import DType, Shape
from tilewright.errors import require
from tilewright.frontends.mlir.attributes import integer, listed, sizes
from tilewright.frontends.mlir.table import Source, reads
from tilewright.frontends.stablehlo.movement import pad_with
from tilewright.frontends.stablehlo.products import promote_for
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor, apply, arange, full


class Layout(NamedTuple):
    """The orders that make an image (batch, *space, feature), and a kernel (output, input, *space)."""

    input: Shape
    kernel: Shape
    output: Shape


class KernelAxis(NamedTuple):
    """How the kernel moves along one dimension. ``spread`` dilates the image, and ``spacing`` the kernel."""

    stride: int = 1
    low: int = 0
    high: int = 0
    spread: int = 1
    spacing: int = 1

    def reach(self, taps: int) -> int:
        return (taps - 1) * self.spacing

    def positions(self, size: int, taps: int) -> int:
        extent = (size and (size - 1) * self.spread + 1) + self.low + self.high
        return max((extent - (taps and self.reach(taps) + 1)) // self.stride + 1, 0) if extent > 0 else 0


def named_layout(fields: dict[str, Any], suffix: str = "") -> Layout:
    def one(key: str) -> int:
        return int(fields.get(key + suffix, 0))

    image, kernel, result = (listed(fields, f"{side}_spatial_dimensions") for side in Layout._fields)
    return Layout(
        (one("input_batch"), *image, one("input_feature")),
        (one("kernel_output_feature"), one("kernel_input_feature"), *kernel),
        (one("output_batch"), *result, one("output_feature")),
    )


def _layout(numbers: Any) -> Layout:
    if isinstance(numbers, dict):
        return named_layout(numbers, "_dimension")
    lists = [each.replace(",", " ").split() for each in re.findall(r"\[([^\]]*)\]", str(numbers))]
    require(len(lists) == 3, "needs dimension numbers for its input, its kernel and its result")
    space = [str(n) for n in range(len(lists[0]) - 2)]
    orders = list(zip(lists, (["b", *space, "f"], ["o", "i", *space], ["b", *space, "f"]), strict=True))
    for given, wanted in orders:
        require(sorted(given) == sorted(wanted), f"needs the dimensions {', '.join(wanted)}, not {', '.join(given)}")
    return Layout(*(tuple(map(given.index, wanted)) for given, wanted in orders))


def _dilate_and_pad(x: Tensor, axes: Sequence[KernelAxis]) -> Tensor:
    """With its dilation and its padding written out."""
    low, high, holes = zip((0, 0, 0), *((a.low, a.high, a.spread - 1) for a in axes), (0, 0, 0), strict=True)
    return pad_with(x, full((), 0, x.dtype), low, high, holes)


def _as_transposed(x: Tensor, kernel: Tensor, axes: Sequence[KernelAxis], groups: int) -> Tensor:
    """A dilated image, whose holes are never multiplied. Padding beyond the kernel's reach only adds zeros."""
    outputs, inputs, *taps = kernel.shape
    swapped = kernel.flip(2, 3).reshape(groups, outputs // groups, inputs, *taps).transpose(1, 2)
    crops = [(axis.reach(n) - axis.low, axis.reach(n) - axis.high) for axis, n in zip(axes, taps, strict=True)]
    result = apply(
        ttir.ConvTranspose2d,
        x,
        swapped.reshape(groups * inputs, outputs // groups, *taps),
        stride=tuple(axis.spread for axis in axes),
        dilation=tuple(axis.spacing for axis in axes),
        padding=tuple(max(crop[side], 0) for side in (0, 1) for crop in crops),
        output_padding=(0, 0),
        groups=groups,
    )
    return result.pad({dim: (max(-low, 0), max(-high, 0)) for dim, (low, high) in enumerate(crops, 1)})


def _one_rank_lower(x: Tensor, kernel: Tensor, axes: Sequence[KernelAxis], groups: int) -> Tensor:
    """Along the first dimension, the windows become more batch and their taps more features."""
    (outputs, inputs, taps, *others), first = kernel.shape, axes[0]
    count, x = first.positions(x.shape[1], taps), _dilate_and_pad(x, [first, *[KernelAxis()] * len(others)])
    batch, _, *space, _ = x.shape
    places = (arange(count, step=first.stride).unsqueeze(1) + arange(taps, step=first.spacing)).reshape(count * taps)
    planes = apply(ttir.Gather, x, places.along(1, x.rank).expand(batch, count * taps, *x.shape[2:]), dim=1)
    image = planes.reshape(batch * count, taps, *x.shape[2:]).move(1, -1)
    image = image.reshape(batch * count, *space, groups * inputs * taps)
    result = _convolve(image, kernel.reshape(outputs, inputs * taps, *others), axes[1:], groups)
    return result.reshape(batch, count, *result.shape[1:])


def _convolve(x: Tensor, kernel: Tensor, axes: Sequence[KernelAxis], groups: int) -> Tensor:
    if len(axes) < 2:
        result = _convolve(x.unsqueeze(1), kernel.unsqueeze(2), [KernelAxis(), *axes], groups)
        return result.reshape(result.shape[0], *result.shape[2:])
    if len(axes) > 3 or (len(axes) == 3 and any(axis.spacing > 1 for axis in axes)):
        return _one_rank_lower(x, kernel, axes, groups)
    if any(axis.spread > 1 or axis.low < 0 or axis.high < 0 for axis in axes):
        if len(axes) == 2 and all(axis.stride == 1 and axis.low >= 0 and axis.high >= 0 for axis in axes):
            return _as_transposed(x, kernel, axes, groups)
        x, axes = _dilate_and_pad(x, axes), [KernelAxis(axis.stride, spacing=axis.spacing) for axis in axes]
    stride, low, high, _, spacing = zip(*axes, strict=True)
    if len(axes) == 3:
        return apply(ttir.Conv3d, x, kernel, stride=stride, padding=low + high, groups=groups)
    return apply(ttir.Conv2d, x, kernel, stride=stride, padding=low + high, dilation=spacing, groups=groups)


def convolve(
    x: Tensor, kernel: Tensor, layout: Layout, axes: Sequence[KernelAxis], flips: Shape, groups: Shape, dtype: DType
) -> Tensor:
    """``groups`` holds the count of feature groups, then that of batch groups."""
    rank = len(axes) + 2
    valid = x.rank == kernel.rank == rank and all(sorted(order) == list(range(rank)) for order in layout)
    require(valid, f"needs operands of rank {rank}, and dimension numbers that name each dimension once")
    require(all(min(a.stride, a.spread, a.spacing) > 0 for a in axes), "needs positive strides and dilations")
    require(min(groups) == 1, "needs positive group counts, of which one is 1")
    x, kernel = promote_for(dtype, x.permute(*layout.input), kernel.permute(*layout.kernel))
    kernel = kernel.flip(*(dim for dim, flipped in enumerate(flips, 2) if flipped))
    (batch, *space, features), (outputs, inputs, *taps), count = x.shape, kernel.shape, math.prod(groups)
    require(features == inputs * groups[0], f"has {features} features for a kernel that takes {inputs * groups[0]}")
    require(outputs % count == 0, f"cannot share {outputs} output features among {count} groups")
    require(batch % groups[1] == 0, f"cannot share a batch of {batch} among {count} groups")
    if groups[1] > 1:
        batch //= count
        x = x.reshape(count, batch, *space, features).move(0, -2).reshape(batch, *space, count * features)
    shape = (batch, *map(KernelAxis.positions, axes, space, taps), outputs)
    empty = 0 in (*shape, x.size, kernel.size)
    result = full(shape, 0, dtype) if empty else _convolve(x, kernel, axes, count).to(dtype)
    return result.permute(*map(layout.output.index, range(rank)))


@reads("stablehlo.convolution")
def convolution(source: Source, x: Tensor, kernel: Tensor, *, padding: Any = None) -> Tensor:
    layout = _layout(source.settings["dimension_numbers"])
    rank = len(layout.input) - 2
    padding = padding or source.integers("padding", ()) or ((0, 0),) * rank
    pairs = len(padding) == rank and all(not isinstance(pair, int) and len(pair) == 2 for pair in padding)
    require(pairs, f"needs {rank} pairs for its padding")
    steps = (sizes(source, key, rank, 1) for key in ("window_strides", "lhs_dilation", "rhs_dilation"))
    axes = [KernelAxis(stride, pair[0], pair[1], *rest) for pair, stride, *rest in zip(padding, *steps, strict=True)]
    groups = integer(source, "feature_group_count", 1), integer(source, "batch_group_count", 1)
    return convolve(x, kernel, layout, axes, sizes(source, "window_reversal", rank, 0), groups, source.dtype)
