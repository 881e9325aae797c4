"""The ops that enlarge an image."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.dtypes import F32
from tilewright.graph.decompose import subpixel
from tilewright.graph.decompose.table import decomposes
from tilewright.ir import host, shapes, ttir, windows
from tilewright.ir.tensor import Tensor, concat, constant, where


@decomposes(ttir.ConvTranspose2d)
def transposed_convolution(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *, groups: int, **settings: Any
) -> Tensor:
    strides, dilations = (shapes.per_dimension(settings[name], 2) for name in ("stride", "dilation"))
    crops = [low for low, _ in shapes.paddings(settings["padding"], 2)]
    y = subpixel.transposed_convolution(x.widen(), weight.widen(), out.shape, strides, dilations, crops, groups)
    return (y if bias is None else y + bias.reshape(bias.size).to(y.dtype)).to(out.dtype)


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
    return own.expand(*shapes.with_size(own.shape, dim + 1, factor)).reshape(
        *shapes.with_size(x.shape, dim, size * factor)
    )


@decomposes(ttir.Upsample2d)
def upsample(out: Tensor, x: Tensor, *, scale_factor: int | Sequence[int], mode: str) -> Tensor:
    """As torch interpolates without ``align_corners``."""
    linear = mode == "bilinear"
    x = x.to(x.dtype.widened if x.dtype.is_float else F32) if linear else x
    for dim, factor in enumerate(shapes.per_dimension(scale_factor, 2), 1):
        x = _stretched(x, dim, factor, linear)
    return x.to(out.dtype)
