"""The rules for ops that slide a window over a channels-last image."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.dtypes import Shape
from tilewright.errors import require
from tilewright.ir.parameters.sizes import Symbolic, same
from tilewright.ir.shapes.basic import require_rank


def per_dimension(setting: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """A stride, dilation or kernel size for each spatial dimension."""
    return (setting,) * rank if isinstance(setting, int | Symbolic) else tuple(setting)


def paddings(setting: int | Sequence[int], rank: int) -> list[tuple[int, int]]:
    """The padding before and after each spatial dimension. The long form lists all befores, then all afters."""
    values = per_dimension(setting, rank)
    return list(zip(values[:rank], values[-rank:], strict=True))


def _require_window(rank: int, settings: dict[str, Any]) -> None:
    for name in ("kernel", "stride", "dilation", "padding", "output_padding", "scale_factor"):
        values, least = per_dimension(settings.get(name, 1), rank), int("padding" not in name)
        counts = (rank, 2 * rank) if name == "padding" else (rank,)
        if len(values) not in counts:
            raise ValueError(f"needs one integer or {' or '.join(map(str, counts))} for {name}, not {len(values)}")
        require(all(value >= least for value in values), f"needs {name} to be at least {least}, not {list(values)}")


def window_count(size: int, kernel: int, stride: int, dilation: int, padding: tuple[int, int], ceil: bool) -> int:
    reach = dilation * (kernel - 1) + 1
    slack = sum(padding) - reach
    if ceil:  # the last window is dropped unless it starts inside the input or its leading padding
        slack = max(min(slack + stride - 1, padding[0] - 1), slack - 1)
    count = (size + slack) // stride + 1
    require(count > 0, f"has a window of {reach} that does not fit in a padded size of {size + sum(padding)}")
    return count


def image(shape: Shape, flattened_compat_info: Any = None, **_: Any) -> Shape:
    """The channels-last shape of an input that may be flattened to 1×1×NHW×C."""
    if flattened_compat_info is None:
        return shape
    pixels = math.prod(shape[:-1])
    fits = len(flattened_compat_info) == 3 and min(flattened_compat_info) > 0
    fits = fits and pixels == math.prod(flattened_compat_info)
    require(fits, f"has {pixels} pixels flattened from {flattened_compat_info}")
    return (*flattened_compat_info, shape[-1])


def _slide(shape: Shape, kernel: Shape, channels: int, settings: dict[str, Any]) -> Shape:
    batch, *sizes, _ = image(shape, **settings)
    rank = len(kernel)
    strides, dilations = per_dimension(settings["stride"], rank), per_dimension(settings.get("dilation", 1), rank)
    windows = zip(sizes, kernel, strides, dilations, paddings(settings["padding"], rank), strict=True)
    result = (batch, *(window_count(*window, settings.get("ceil_mode", False)) for window in windows), channels)
    return result if settings.get("flattened_compat_info") is None else (1, 1, math.prod(result[:-1]), channels)


def pool(shape: Shape, **settings: Any) -> Shape:
    require_rank(4, input=shape)
    _require_window(2, settings)
    return _slide(shape, per_dimension(settings["kernel"], 2), shape[-1], settings)


def require_groups(groups: int, **channels: int) -> None:
    for side, count in channels.items():
        require(groups > 0 and count % groups == 0, f"cannot share {count} {side} channels among {groups} groups")


def _require_bias(bias: Shape | None, channels: int) -> None:
    if bias is not None and (bias[-1], math.prod(bias)) != (channels, channels):
        raise ValueError(f"has a bias of {list(bias)} for {channels} output channels")


def convolution(shape: Shape, weight: Shape, bias: Shape | None, *, rank: int, groups: int, **settings: Any) -> Shape:
    require_rank(rank + 2, input=shape, weight=weight, bias=bias)
    _require_window(rank, settings | {"kernel": weight[2:]})
    require_groups(groups, input=shape[-1], output=weight[0])
    require(shape[-1] == weight[1] * groups, f"has {shape[-1]} channels for weights that take {weight[1] * groups}")
    _require_bias(bias, weight[0])
    return _slide(shape, weight[2:], weight[0], settings)


def transposed_convolution(shape: Shape, weight: Shape, bias: Shape | None, *, groups: int, **settings: Any) -> Shape:
    require_rank(4, input=shape, weight=weight, bias=bias)
    _require_window(2, settings | {"kernel": weight[2:]})
    require_groups(groups, input=shape[-1])
    require(shape[-1] == weight[0], f"has {shape[-1]} channels for weights that take {weight[0]}")
    _require_bias(bias, weight[1] * groups)
    steps = (per_dimension(settings[name], 2) for name in ("stride", "dilation", "output_padding"))
    axes = zip(shape[1:-1], weight[2:], paddings(settings["padding"], 2), *steps, strict=True)
    sizes = [
        (size - 1) * stride - sum(padding) + dilation * (kernel - 1) + extra + 1
        for size, kernel, padding, stride, dilation, extra in axes
    ]
    require(all(size >= 0 for size in sizes), f"has so much padding that its output would be {sizes[0]} by {sizes[1]}")
    return (shape[0], *sizes, weight[1] * groups)


def weight_gradient(image: Shape, grad: Shape, *, kernel: Shape, groups: int, **settings: Any) -> Shape:
    require_groups(groups, input=image[-1], output=grad[-1])
    shape = pool(image, kernel=kernel, padding=0, **settings)
    require(same(shape[:-1], grad[:-1]), f"has a gradient of {list(grad)} for windows of {list(shape[:-1])}")
    return *kernel, image[-1] // groups, grad[-1]


def upsample(shape: Shape, *, scale_factor: int | Sequence[int], mode: str) -> Shape:
    require_rank(4, input=shape)
    _require_window(2, {"scale_factor": scale_factor})
    require(mode in ("nearest", "bilinear"), f"needs the mode nearest or bilinear, not {mode!r}")
    down, across = per_dimension(scale_factor, 2)
    return shape[0], shape[1] * down, shape[2] * across, shape[3]
