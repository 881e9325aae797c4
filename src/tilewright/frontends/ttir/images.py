"""Convolutions, pooling and upsampling."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

from tilewright.dtypes import I32, Shape
from tilewright.errors import require
from tilewright.frontends.mlir.attributes import integer, require_dimensions
from tilewright.frontends.mlir.table import Source
from tilewright.frontends.ttir.table import Window, as_declared, for_result, promote, require_indices, shape_of, spells
from tilewright.ir import shapes, ttir
from tilewright.ir.tensor import Tensor, apply, apply_all, concat

_CONVOLVED = "input weight bias?"
_AXES = {3: ("length_dim",), 4: ("height_dim", "width_dim"), 5: ("depth_dim", "height_dim", "width_dim")}


class _Convolving(TypedDict):
    stride: Window
    padding: Window
    dilation: Window
    groups: int


class _Pooling(TypedDict):
    kernel: Window
    stride: Window
    dilation: Window
    padding: Window
    ceil_mode: bool


def _flat_sizes(source: Source) -> Shape | None:
    fields = source.settings.get("flattened_compat_info")
    return fields and tuple(fields[key] for key in ("batch_size", "input_height", "input_width"))


def _order(source: Source, rank: int) -> Shape:
    """Where the batch, each spatial dimension and the channels are."""
    order = tuple(source.settings.get(key, n) for n, key in enumerate(("batch_dim", *_AXES[rank], "channel_dim")))
    require_dimensions(order, rank, "its batch, spatial and channel dimensions")
    return order


def _operands(source: Source, rank: int, operands: Sequence[Any]) -> list[Any]:
    """The image, the weight and the bias of a convolution, with the channels last."""
    x, weight, bias = operands
    shapes.require_rank(rank, input=x.shape, weight=weight.shape, bias=shape_of(bias))
    dtype, order = promote(x.dtype, weight.dtype, source.dtype), _order(source, rank)
    channels_last = bias and bias.shape[-1] == bias.size
    return [x.to(dtype).permute(*order), weight.to(dtype), bias if channels_last else bias and bias.permute(*order)]


def _restore_layout(source: Source, y: Tensor) -> Tensor:
    return y.permute(*map(_order(source, y.rank).index, range(y.rank))).to(source.dtype)


@spells("conv1d", operands=_CONVOLVED)
def conv1d(source: Source, *operands: Any, **window: Unpack[_Convolving]) -> Tensor:
    x, weight, bias = _operands(source, 3, operands)
    shape = shapes.convolution(x.shape, weight.shape, bias and bias.shape, rank=1, **window)
    ((low, high),) = shapes.paddings(window["padding"], 1)
    stride, dilation = ((1, *shapes.per_dimension(each, 1)) for each in (window["stride"], window["dilation"]))
    planar = x.unsqueeze(1), weight.unsqueeze(2), bias and bias.unsqueeze(1)
    window |= {"stride": stride, "padding": (0, low, 0, high), "dilation": dilation}
    return _restore_layout(source, apply(ttir.Conv2d, *planar, **window).reshape(*shape))


@spells("conv2d", operands=_CONVOLVED)
def conv2d(source: Source, *operands: Any, **window: Unpack[_Convolving]) -> Tensor:
    y = apply(ttir.Conv2d, *_operands(source, 4, operands), **window, flattened_compat_info=_flat_sizes(source))
    return _restore_layout(source, y)


@spells("conv3d", operands=_CONVOLVED)
def conv3d(
    source: Source, *operands: Any, stride: Window, padding: Window, groups: int, padding_mode: str = "zeros"
) -> Tensor:
    require(padding_mode in ("zeros", "replicate"), f"needs the padding_mode zeros or replicate, not {padding_mode!r}")
    shapes.require_count(3, padding=shapes.per_dimension(padding, 3))
    x, weight, bias = _operands(source, 5, operands)
    if padding_mode == "replicate":
        shapes.convolution(x.shape, weight.shape, None, rank=3, groups=groups, stride=stride, padding=padding)
        for dim, (low, high) in enumerate(shapes.paddings(padding, 3), 1):
            edges = (x.slice(dim, 0, 1), low), (x, x.shape[dim]), (x.slice(dim, -1, None), high)
            x = concat([part.expand(*shapes.with_size(x.shape, dim, size)) for part, size in edges if size], dim)
        padding = 0
    return _restore_layout(source, apply(ttir.Conv3d, x, weight, bias, stride=stride, padding=padding, groups=groups))


@spells("conv_transpose2d", operands=_CONVOLVED)
def conv_transpose2d(
    source: Source,
    *operands: Any,
    stride: Window,
    padding: Window,
    output_padding: Window,
    dilation: Window,
    groups: int,
) -> Tensor:
    """The weight is (C, O/G, H, W)."""
    window: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
    window["output_padding"] = output_padding
    x, weight, bias = _operands(source, 4, operands)
    x = x.reshape(*shapes.image(x.shape, _flat_sizes(source)))
    # A weight's second size counts one group's channels. If it counts them all, the bias is not what is wrong.
    channels = shapes.transposed_convolution(x.shape, weight.shape, None, groups=groups, **window)[-1]
    if len(source.shape) == 4:
        declared = source.shape[_order(source, 4)[-1]]
        shapes.require_groups(groups, output=declared)
        require(declared == channels, f"has {declared} output channels for weights that give {channels}")
    y = apply(ttir.ConvTranspose2d, x, weight, bias, groups=groups, **window)
    return _restore_layout(source, y.reshape(1, 1, math.prod(y.shape[:3]), y.shape[3]) if _flat_sizes(source) else y)


def _pool(source: Source, x: Tensor, **settings: Any) -> list[Tensor]:
    settings["flattened_compat_info"] = _flat_sizes(source)
    if source.name == "ttir.avg_pool2d":
        settings["count_include_pad"] = bool(source.settings.get("count_include_pad", True))
        return as_declared(source, apply(ttir.AvgPool2d, for_result(source, x), **settings))
    if source.name == "ttir.max_pool2d":
        return as_declared(source, apply(ttir.MaxPool2d, x, **settings))
    values, indices = as_declared(source, *apply_all(ttir.MaxPool2dWithIndices, [x], x.dtype, I32, **settings))
    require_indices(indices=indices)
    return [values, indices]


@spells("avg_pool2d", "max_pool2d")
def pool(source: Source, input: Tensor, **window: Unpack[_Pooling]) -> list[Tensor]:
    """An average counts the padding unless ``count_include_pad`` is false."""
    return _pool(source, input, **window)


@spells("max_pool2d_with_indices")
def pool_with_indices(source: Source, input: Tensor, *_output: Tensor, **window: Unpack[_Pooling]) -> list[Tensor]:
    """An index counts the pixels of one image, row by row."""
    return _pool(source, input, **window)


@spells("avg_pool2d", "max_pool2d", having="kernel_height")
def pool_by_sides(source: Source, input: Tensor, *, ceil_mode: bool) -> list[Tensor]:
    """With an attribute for each side, such as ``kernel_height`` and ``padding_top``."""
    window = {
        key: tuple(integer(source, f"{key}_{side}") for side in ("height", "width"))
        for key in ("kernel", "stride", "dilation")
    }
    padding = tuple(integer(source, f"padding_{side}") for side in ("top", "left", "bottom", "right"))
    return _pool(source, input, **window, padding=padding, ceil_mode=ceil_mode)


@spells("global_avg_pool2d")
def global_average(source: Source, input: Tensor) -> Tensor:
    require(input.rank >= 3, f"needs an input of rank 3 or more, not {input.rank}")
    require(input.rank > 3 or input.shape[0] == 1, f"would average over its batch of {input.shape[0]}")
    return for_result(source, input).mean((-3, -2), keep=True).to(source.dtype)


@spells("upsample2d")
def upsample(source: Source, input: Tensor, *, scale_factor: Window, mode: str = "nearest") -> Tensor:
    """``bilinear`` is torch's, without ``align_corners``."""
    return apply(ttir.Upsample2d, for_result(source, input), scale_factor=scale_factor, mode=mode).to(source.dtype)
