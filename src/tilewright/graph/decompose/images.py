"""The ops that enlarge an image."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import F32
from tilewright.graph.decompose.table import decomposes
from tilewright.ir import host, shapes, ttir, windows
from tilewright.ir.tensor import Tensor, apply, concat, constant, where


class _Phases(NamedTuple):
    """``width`` neighbouring phases from tap ``first``, each with ``taps`` taps ``period`` apart."""

    first: int
    width: int
    taps: int
    period: int


def _phases(kernel: int, stride: int, dilation: int) -> list[_Phases]:
    period = stride // math.gcd(stride, dilation)
    taps, longer = divmod(kernel, period)
    single = [(first, 1) for first in range(min(period, kernel))]
    runs = [(0, longer), (longer, period - longer)] if dilation == 1 else single
    found = [_Phases(first, count, taps + (first < longer), period) for first, count in runs]
    return [each for each in found if each.width and each.taps]


def _taps(weight: Tensor, dim: int, phases: _Phases) -> Tensor:
    """The dimension becomes two: the taps in reverse, and the phases."""
    padded, after = weight.pad({dim: (0, -weight.shape[dim] % phases.period)}), weight.shape[dim + 1 :]
    grid = padded.reshape(*weight.shape[:dim], padded.shape[dim] // phases.period, phases.period, *after)
    return grid.slice(dim, 0, phases.taps).slice(dim + 1, phases.first, phases.first + phases.width).flip(dim)


def _margins(size: int, reach: int, stride: int, start: int, length: int) -> tuple[int, int, int]:
    """The padding on each side that gives no rows only to be cropped, and where in the output the first row lies."""
    skipped = min(max(-start, 0) // stride, reach)
    start += skipped * stride
    wanted = max(-((start - length) // stride), 1)
    return reach - skipped, min(max(wanted - size + skipped, 0), reach), start


@decomposes(ttir.ConvTranspose2d)
def transposed_convolution(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *, groups: int, **settings: Any
) -> Tensor:
    """As plain convolutions. Each gives some phases of the stride as channels, which are then interleaved.

    Only the kernel's real taps are used: a tap of zero would carry an infinity or a NaN to outputs it does not reach.
    """
    strides, dilations = (shapes.per_dimension(settings[name], 2) for name in ("stride", "dilation"))
    crops = [low for low, _ in shapes.paddings(settings["padding"], 2)]
    x, weight, shape = x.widen(), weight.widen(), out.shape
    channels, outputs, *kernel = weight.shape
    spacing = [dilation // math.gcd(stride, dilation) for stride, dilation in zip(strides, dilations, strict=True)]
    total = None
    for down, across in product(*map(_phases, kernel, strides, dilations)):
        taps = _taps(_taps(weight, 3, across), 2, down)
        taps = taps.reshape(groups, channels // groups, *taps.shape[1:]).permute(0, 4, 6, 2, 1, 3, 5)
        taps = taps.reshape(groups * down.width * across.width * outputs, channels // groups, down.taps, across.taps)
        reach = (down.taps - 1) * spacing[0], (across.taps - 1) * spacing[1]
        firsts = down.first * dilations[0] - crops[0], across.first * dilations[1] - crops[1]
        lows, highs, starts = zip(*map(_margins, x.shape[1:3], reach, strides, firsts, shape[1:3]), strict=True)
        y = apply(ttir.Conv2d, x, taps, stride=1, dilation=tuple(spacing), groups=groups, padding=lows + highs)
        batch, height, width, _ = y.shape
        y = y.reshape(batch, height, width, groups, down.width, across.width, outputs).permute(0, 1, 4, 2, 5, 3, 6)
        y = y.pad({2: (0, strides[0] - down.width), 4: (0, strides[1] - across.width)})
        y = y.reshape(batch, height * strides[0], width * strides[1], groups * outputs)
        for dim, before in enumerate(starts, 1):
            y = y.pad({dim: (before, shape[dim] - before - y.shape[dim])})
        total = y if total is None else total + y
    assert total and total.shape == shapes.with_size(shape, -1, groups * outputs)
    return (total if bias is None else total + bias.reshape(bias.size).to(total.dtype)).to(out.dtype)


@decomposes(host.WeightGradient)
def weight_gradient(out: Tensor, image: Tensor, grad: Tensor, **settings: Any) -> Tensor:
    return windows.weight_gradient(image, grad, **settings)


def _stretched(x: Tensor, dim: int, factor: int, linear: bool) -> Tensor:
    """Each pixel becomes ``factor`` of them, which lean towards its nearer neighbour if ``linear``."""
    size, own = x.shape[dim], x.unsqueeze(dim + 1)
    if linear and factor > 1:
        offsets = constant(((np.arange(factor) + 0.5) / factor - 0.5).astype(x.dtype.numpy)).along(dim + 1, own.rank)
        before = concat([own.slice(dim, 0, 1), own.slice(dim, 0, -1)], dim)
        after = concat([own.slice(dim, 1, None), own.slice(dim, -1, None)], dim)
        own = own * (1 - abs(offsets)) + where(offsets < 0, before, after) * abs(offsets)
    own = own.expand(*shapes.with_size(own.shape, dim + 1, factor))
    return own.reshape(*shapes.with_size(x.shape, dim, size * factor))


@decomposes(ttir.Upsample2d)
def upsample(out: Tensor, x: Tensor, *, scale_factor: int | Sequence[int], mode: str) -> Tensor:
    """As torch interpolates without ``align_corners``."""
    linear = mode == "bilinear"
    x = x.to(x.dtype.widened if x.dtype.is_float else F32) if linear else x
    for dim, factor in enumerate(shapes.per_dimension(scale_factor, 2), 1):
        x = _stretched(x, dim, factor, linear)
    return x.to(out.dtype)
