"""Overlapping views: `as_strided`, sliding windows, and pads that repeat the input's edge."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from tilewright.dtypes import I64, Number, Shape, strides_of
from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.geometry import storage_of
from tilewright.frontends.torch.ops.convolution import per_dimension
from tilewright.frontends.torch.ops.indexing import take
from tilewright.frontends.torch.ops.layout import constant_pad, pad_widths
from tilewright.frontends.torch.ops.reductions import as_vector
from tilewright.frontends.torch.ops.scatter import OVERWRITE, put
from tilewright.frontends.torch.symbols import read_size, read_sizes
from tilewright.frontends.torch.table import Call, aten, lowers, named
from tilewright.ir.shapes import window_count, with_size
from tilewright.ir.tensor import Tensor, arange, concat, full


def _offsets(shape: Sequence[int], strides: Sequence[int], start: int = 0) -> Tensor:
    steps = (arange(size) * stride for size, stride in zip(shape, strides, strict=True))
    return sum((step.along(dim, len(shape)) for dim, step in enumerate(steps)), full((), start, I64))


def _owner(node: Any) -> Node:
    """The first of the chain of views that ends in the node."""
    view, storage = node.args[0] if node.target is operator.getitem else node, storage_of(node.meta["val"])
    base = next((each for each in view.all_input_nodes if storage_of(each.meta.get("val")) == storage), None)
    assert isinstance(node, Node)
    return node if base is None else _owner(base)


def _end(shape: Sequence[int], strides: Sequence[int], start: int) -> int:
    """One past the last offset that a layout reaches."""
    return start + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _memory(x: Tensor, example: torch.Tensor) -> Tensor:
    """The vector that torch would keep the tensor in."""
    strides, start = read_sizes(example.stride()), read_size(example.storage_offset())
    ordered = x.permute(*sorted(range(x.rank), key=lambda dim: -strides[dim]))
    steps = zip(ordered.shape, sorted(strides, reverse=True), strides_of(ordered.shape), strict=True)
    if all(size == 1 or stride == dense for size, stride, dense in steps):
        return ordered.reshape(x.size).pad({0: (start, 0)})
    return put(full((_end(x.shape, strides, start),), 0, x.dtype), 0, _offsets(x.shape, strides, start), x, OVERWRITE)


def _view_memory(call: Call, shape: Shape, strides: Shape, start: int | None) -> tuple[Tensor, Tensor]:
    """The memory behind the op's first argument, and the offsets of a view of it."""
    source: Any = call.node.args[0]
    owner, example = _owner(source), source.meta["val"]
    if owner.meta["val"].dtype != example.dtype:
        raise UnsupportedError("it views memory that holds another type")
    if any(x.is_conj() or x.is_neg() for x in (example, owner.meta["val"])):
        raise UnsupportedError("it views memory through a lazy conjugate or negation")
    memory = _memory(call.value_of(owner), owner.meta["val"])
    start = read_size(example.storage_offset()) if start is None else start
    if 0 not in shape and _end(shape, strides, start) > memory.size:
        raise UnsupportedError("it reaches memory outside the tensor")
    return memory, _offsets(shape, strides, start)


@lowers(*named("as_strided as_strided_copy"))
def as_strided(call: Call, _x: Tensor, shape: Shape, strides: Shape, start: int | None) -> Tensor:
    memory, offsets = _view_memory(call, shape, strides, start)
    return take(memory, 0, offsets)


@lowers(*named("as_strided_scatter"))
def as_strided_scatter(call: Call, x: Tensor, new: Tensor, shape: Shape, strides: Shape, start: int | None) -> Tensor:
    memory, offsets = _view_memory(call, shape, strides, start)
    example = call.node.all_input_nodes[0].meta["val"]
    own = _offsets(x.shape, read_sizes(example.stride()), read_size(example.storage_offset()))
    return take(put(memory, 0, offsets, new, OVERWRITE), 0, own)


@lowers(aten.unfold, aten.unfold_copy)
def unfold(call: Call, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    x = as_vector(x)
    dim %= x.rank
    windows = take(x, dim, _offsets(((x.shape[dim] - size) // step + 1, size), (step, 1)))
    return windows.move(dim + 1, -1).reshape(*call.shape)


def _patches(size: Shape, *settings: Shape) -> tuple[Shape, Tensor]:
    """The size of the padded plane, and the offset in it of each tap of each window."""
    kernel, dilation, padding, stride = (per_dimension(setting, 2) for setting in settings)
    counts = [window_count(size[n], kernel[n], stride[n], dilation[n], (padding[n],) * 2, False) for n in range(2)]
    height, width = (size[n] + 2 * padding[n] for n in range(2))
    strides = dilation[0] * width, dilation[1], stride[0] * width, stride[1]
    return (height, width), _offsets((*kernel, *counts), strides)


def _resize_planes(x: Tensor, size: Shape) -> Tensor:
    """Pads or crops the planes evenly."""
    return x.pad({dim: ((size[dim] - x.shape[dim]) // 2,) * 2 for dim in (-2, -1)})


@lowers(aten.im2col)
def im2col(call: Call, x: Tensor, *settings: Shape) -> Tensor:
    (height, width), offsets = _patches(x.shape[-2:], *settings)
    planes = _resize_planes(x, (height, width)).reshape(*x.shape[:-2], height * width)
    return take(planes, -1, offsets).reshape(*call.shape)


@lowers(aten.col2im)
def col2im(call: Call, x: Tensor, _size: Shape, *settings: Shape) -> Tensor:
    (height, width), offsets = _patches(call.shape[-2:], *settings)
    outer, x = call.shape[:-2], x.widen()
    planes = put(full((*outer, height * width), 0, x.dtype), -1, offsets, x.reshape(*outer, *offsets.shape), "sum")
    return _resize_planes(planes.reshape(*outer, height, width), call.shape)


# What goes before a tensor along a dimension, to a given width. What goes after it is the mirror image.
Margin = Callable[[Tensor, int, int], Tensor]
MARGINS: dict[str, Margin] = {
    "reflect": lambda x, dim, width: x.narrow(dim, 1, width).flip(dim),
    "replicate": lambda x, dim, width: x.narrow(dim, 0, 1).expand(*with_size(x.shape, dim, width)),
    "circular": lambda x, dim, width: x.narrow(dim, x.shape[dim] - width, width),
}


def pad_with_margins(mode: str, call: Call, x: Tensor, widths: Sequence[int]) -> Tensor:
    margin = MARGINS[mode]
    for dim, (low, high) in pad_widths(widths).items():
        crop = {dim: (min(low, 0), min(high, 0))}
        x = x.pad(crop) if mode == "circular" else x
        before = [margin(x, dim, low)] if low > 0 else []
        after = [margin(x.flip(dim), dim, high).flip(dim)] if high > 0 else []
        x = concat([*before, x, *after], dim)
        x = x if mode == "circular" else x.pad(crop)
    return x


def pad_backward(mode: str, call: Call, grad: Tensor, x: Tensor, widths: Sequence[int]) -> Tensor:
    grad = grad.widen()
    for dim, pair in pad_widths(widths).items():
        sources = pad_with_margins(mode, call, arange(x.shape[dim]), pair)
        grad = put(full(with_size(grad.shape, dim, x.shape[dim]), 0, grad.dtype), dim, sources, grad, "sum")
    return grad


for _mode, _name in ("reflect", "reflection"), ("replicate", "replication"):
    for _rank in 1, 2, 3:
        lowers(*named(f"{_name}_pad{_rank}d"))(partial(pad_with_margins, _mode))
        lowers(*named(f"{_name}_pad{_rank}d_backward"))(partial(pad_backward, _mode))


@lowers(aten.pad)
def pad(call: Call, x: Tensor, widths: Sequence[int], mode: str, value: Number | None) -> Tensor:
    return constant_pad(call, x, widths, value or 0) if mode == "constant" else pad_with_margins(mode, call, x, widths)
