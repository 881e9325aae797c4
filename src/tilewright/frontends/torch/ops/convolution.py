"""Convolutions of 1 to 3 dimensions and their gradients, on TTIR's channels-last ops."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.dtypes import Shape
from tilewright.frontends.torch.ops.layout import spread_out
from tilewright.frontends.torch.table import Call, aten, lowers
from tilewright.ir import host, ttir
from tilewright.ir.tensor import Tensor, apply, full


def per_dimension(setting: int | Sequence[int], rank: int) -> Shape:
    """ATen lets one number stand for every dimension."""
    values = (setting,) if isinstance(setting, int) else tuple(setting)
    return values * rank if len(values) == 1 else values


@dataclass(frozen=True)
class Geometry:
    """How a kernel slides. ``extra`` is the output padding of a transposed convolution, and None for a plain one."""

    stride: Shape
    before: Shape
    after: Shape
    dilation: Shape
    groups: int
    extra: Shape | None = None

    def with_height(self) -> "Geometry":
        extra = self.extra and (0, *self.extra)
        return Geometry((1, *self.stride), (0, *self.before), (0, *self.after), (1, *self.dilation), self.groups, extra)

    def reach(self, weight: Tensor) -> Shape:
        """The distance from the kernel's first tap to its last."""
        return tuple(step * (size - 1) for step, size in zip(self.dilation, weight.shape[2:], strict=True))


def _geometry(
    weight: Tensor, stride: Shape, padding: Shape | str, dilation: Shape, groups: int, extra: Any
) -> Geometry:
    rank = weight.rank - 2
    widths = per_dimension(0 if isinstance(padding, str) else padding, rank)
    extra = None if extra is None else per_dimension(extra, rank)
    geometry = Geometry(per_dimension(stride, rank), widths, widths, per_dimension(dilation, rank), groups, extra)
    if padding == "same":
        reach = geometry.reach(weight)
        return replace(geometry, before=tuple(n // 2 for n in reach), after=tuple(n - n // 2 for n in reach))
    return geometry


def _swap_within_groups(x: Tensor, groups: int) -> Tensor:
    """From (G×A, B, ...) to (G×B, A, ...)."""
    rows, columns, *rest = x.shape
    swapped = x.reshape(groups, rows // groups, columns, *rest).transpose(1, 2)
    return swapped.reshape(groups * columns, rows // groups, *rest)


def _transposed_as_plain(x: Tensor, weight: Tensor, bias: Tensor | None, how: Geometry, extra: Shape) -> Tensor:
    for dim, (stride, reach) in enumerate(zip(how.stride, how.reach(weight), strict=True)):
        widths = (reach - how.before[dim], reach - how.after[dim] + extra[dim])
        x = spread_out(x, dim + 2, stride).pad({dim + 2: widths})
    weight = _swap_within_groups(weight, how.groups).flip(*range(2, x.rank))
    return convolve(x, weight, bias, _geometry(weight, (1,), (0,), how.dilation, how.groups, None))


def _plane_by_plane(x: Tensor, weight: Tensor, bias: Tensor | None, how: Geometry) -> Tensor:
    """TTIR's 3-D convolution has no dilation, so each plane of the kernel is a 2-D one, with depth as more batch."""
    flat = Geometry(how.stride[1:], how.before[1:], how.after[1:], how.dilation[1:], how.groups)
    padded, reach = x.widen().pad({2: (how.before[0], how.after[0])}).move(2, 1), how.reach(weight)[0]
    total = bias and bias.to(padded.dtype).along(1, 4)
    for tap in range(weight.shape[2]):
        start = tap * how.dilation[0]
        planes = padded.slice(1, start, padded.shape[1] - reach + start, how.stride[0])
        kernel = weight.widen().slice(2, tap, tap + 1).reshape(*weight.shape[:2], *weight.shape[3:])
        part = convolve(planes.reshape(planes.shape[0] * planes.shape[1], *planes.shape[2:]), kernel, None, flat)
        total = total + part if total else part
    assert total
    return total.reshape(*planes.shape[:2], *total.shape[1:]).move(1, 2).to(x.dtype)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, how: Geometry) -> Tensor:
    """Takes and gives channels-first tensors."""
    if x.rank < weight.rank:
        batched = convolve(x.unsqueeze(0), weight, bias, how)
        return batched.reshape(*batched.shape[1:])
    if x.rank == 3:
        flat = convolve(x.unsqueeze(2), weight.unsqueeze(2), bias, how.with_height())
        return flat.reshape(*flat.shape[:2], flat.shape[3])
    settings: dict[str, Any] = {"stride": how.stride, "padding": how.before + how.after, "groups": how.groups}
    if x.rank == 4 and how.extra is None:
        op, settings["dilation"] = ttir.Conv2d, how.dilation
    elif x.rank == 4:
        op, settings["dilation"], settings["output_padding"] = ttir.ConvTranspose2d, how.dilation, how.extra
    elif how.extra is not None:
        return _transposed_as_plain(x, weight, bias, how, how.extra)
    elif set(how.dilation) != {1}:
        return _plane_by_plane(x, weight, bias, how)
    else:
        op = ttir.Conv3d
    bias = bias and bias.to(x.dtype).with_rank(x.rank)
    return apply(op, x.move(1, -1), weight, bias, **settings).move(-1, 1)


@lowers(aten.conv1d, aten.conv2d, aten.conv3d)
def conv(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, dilation, groups = settings
    return convolve(x, weight, bias, _geometry(weight, stride, padding, dilation, groups, None))


@lowers(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def conv_transpose(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, extra, groups, dilation = settings
    return convolve(x, weight, bias, _geometry(weight, stride, padding, dilation, groups, extra))


def _general(weight: Tensor, settings: Sequence[Any]) -> Geometry:
    stride, padding, dilation, transposed, extra, groups, *_ = settings
    return _geometry(weight, stride, padding, dilation, groups, extra if transposed else None)


@lowers(aten.convolution.default, aten._convolution.default)
def convolution(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    return convolve(x, weight, bias, _general(weight, settings))


def _crop(x: Tensor, shape: Shape) -> Tensor:
    return x.pad({dim: (0, want - have) for dim, (have, want) in enumerate(zip(x.shape, shape, strict=True))})


def _input_gradient(grad: Tensor, x: Tensor, weight: Tensor, how: Geometry) -> Tensor:
    if how.extra is not None:
        return _crop(convolve(grad, weight, None, replace(how, extra=None)), x.shape)
    spans = zip(x.shape[2:], how.before, how.reach(weight), how.stride, strict=True)
    unreached = tuple((size + 2 * padding - reach - 1) % stride for size, padding, reach, stride in spans)
    return convolve(grad, weight, None, replace(how, extra=unreached))


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, how: Geometry) -> Tensor:
    """In 3-D, a convolution of the image by the other tensor, which contracts the batch as if it were channels."""
    image, kernel = (x, grad) if how.extra is None else (grad, x)
    if not kernel.size:
        return full(weight.shape, 0, weight.dtype)
    if x.rank == 3:
        flat = _weight_gradient(grad.unsqueeze(2), x.unsqueeze(2), weight.unsqueeze(2), how.with_height())
        return flat.reshape(*weight.shape)
    if x.rank == 4:
        spans = zip(kernel.shape[2:], how.stride, how.reach(weight), how.before, image.shape[2:], strict=True)
        widths = [(low, (count - 1) * stride + reach + 1 - low - size) for count, stride, reach, low, size in spans]
        padded = image.move(1, -1).pad(dict(enumerate(widths, 1)))
        window: dict[str, Any] = {"kernel": weight.shape[2:], "stride": how.stride, "dilation": how.dilation}
        return apply(host.WeightGradient, padded, kernel.move(1, -1), **window, groups=how.groups).permute(3, 2, 0, 1)
    image = _swap_within_groups(image.transpose(0, 1), how.groups).transpose(0, 1)
    exchanged = replace(how, stride=how.dilation, dilation=how.stride, extra=None)
    return _crop(convolve(image, kernel.transpose(0, 1), None, exchanged).transpose(0, 1), weight.shape)


@lowers(aten.convolution_backward)
def convolution_backward(call: Call, grad: Tensor, x: Tensor, weight: Tensor, _bias: object, *settings: Any) -> Any:
    how, wanted = _general(weight, settings), call.results
    return [
        wanted[0] and _input_gradient(grad, x, weight, how),
        wanted[1] and _weight_gradient(grad, x, weight, how),
        wanted[2] and grad.sum([0, *range(2, grad.rank)]),
    ]
