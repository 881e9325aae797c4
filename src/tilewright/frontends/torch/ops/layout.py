"""Ops that move elements and compute nothing: views, joins and pads."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.dtypes import BOOL, U8, Number
from tilewright.frontends.bitcasts import reinterpret
from tilewright.frontends.torch.ops.indexing import take
from tilewright.frontends.torch.table import Call, Lowering, aten, lowers, lowers_each, named, prims
from tilewright.ir.parameters.assumptions import in_force
from tilewright.ir.parameters.expression import literal, make
from tilewright.ir.parameters.sizes import expression_of, is_symbolic
from tilewright.ir.shapes import slice_span, with_size
from tilewright.ir.tensor import Tensor, arange, concat, full, where

SAME_VALUES = """alias alias_copy clone contiguous detach detach_copy lift_fresh lift_fresh_copy positive resolve_conj
    resolve_neg view_of device_put copy_strided _to_copy type_as convert_element_type"""
SAME_ORDER = """reshape reshape_as view_as _unsafe_view _reshape_alias flatten unflatten ravel
    unsqueeze unsqueeze_copy collapse collapse_view split_dim"""


@lowers(*named("squeeze squeeze_copy"))
def squeeze(call: Call, x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    """The trace keeps a dimension whose size varies, and does not note that eager would drop it at 1."""
    asked = range(x.rank) if dims is None or not x.rank else [dims] if isinstance(dims, int) else dims
    for size in filter(is_symbolic, (x.shape[dim] for dim in asked)):
        in_force().require(make("!=", expression_of(size), literal(1)), "squeeze would give a result of another rank")
    return x.reshape(*call.shape)


@lowers(aten.view.dtype, aten.view_copy.dtype, prims.view_of_dtype)
def view_as_type(call: Call, x: Tensor, _dtype: object) -> Tensor:
    """Between widths, the last dimension grows or shrinks. A bool is a byte."""
    source, target = (U8 if dtype is BOOL else dtype for dtype in (x.dtype, call.dtype))
    x = x.reshape(*call.shape, target.bytes // source.bytes) if target.bytes > source.bytes else x
    return reinterpret(x.to(source), target).reshape(*call.shape)


@lowers(aten.resize, aten.resize_as)
def resize(call: Call, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.reshape(x.size).pad({0: (0, math.prod(call.shape) - x.size)}).reshape(*call.shape)


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(call: Call, x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    sizes = dict(zip(dims, x.shape, strict=True))
    return x.reshape(*(sizes.get(dim, 1) for dim in range(len(shape)))).expand(*shape)


@lowers(aten.repeat)
def repeat(call: Call, x: Tensor, times: Sequence[int]) -> Tensor:
    sizes = x.with_rank(len(times)).shape
    once = [size for each in sizes for size in (1, each)]
    repeated = [size for pair in zip(times, sizes, strict=True) for size in pair]
    return x.reshape(*once).expand(*repeated).reshape(*call.shape)


@lowers(aten.transpose.int, aten.transpose_copy.int, *named("t t_copy swapaxes swapdims"))
def transpose(call: Call, x: Tensor, first: int = 0, second: int = 1) -> Tensor:
    return x.transpose(first, second) if x.rank > 1 else x


@lowers(aten.select.int, aten.select_copy.int)
def select(call: Call, x: Tensor, dim: int, index: int) -> Tensor:
    return x.narrow(dim, index + x.shape[dim] * (index < 0), 1).reshape(*call.shape)


@lowers(aten.split.Tensor, aten.split.sizes, *named("split_with_sizes split_with_sizes_copy chunk unsafe_split"))
def split(call: Call, x: Tensor, _sizes: object, dim: int) -> list[Tensor]:
    return x.split(dim, [spec.shape[dim] for spec in call.results if spec])


@lowers(aten.unbind.int, aten.unbind_copy.int)
def unbind(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    return [select(call, x, dim, index) for index in range(x.shape[dim])]


@lowers(*named("cat concat concatenate"))
def cat(call: Call, tensors: Sequence[Tensor], dim: int) -> Tensor:
    return concat([tensor.to(call.dtype) for tensor in tensors if tensor.size], dim)


def spread_out(x: Tensor, dim: int, step: int) -> Tensor:
    """The elements ``step`` apart along the dimension, with zeros between them."""
    dim, size = dim % x.rank, x.shape[dim]
    if step == 1 or size in (0, 1):
        return x
    spaced = x.unsqueeze(dim + 1).pad({dim + 1: (0, step - 1)}).reshape(*with_size(x.shape, dim, size * step))
    return spaced.slice(dim, 0, (size - 1) * step + 1)


@lowers(aten.slice_scatter)
def slice_scatter(
    call: Call, x: Tensor, new: Tensor, dim: int, start: int | None, stop: int | None, step: int
) -> Tensor:
    size = x.shape[dim]
    first, count = slice_span(size, start, stop, step)
    if not count:
        return x
    new, end = new.to(x.dtype).expand(*with_size(x.shape, dim, count)), first + (count - 1) * step + 1
    if is_symbolic((size, first, end)) and count != size:  # a part on either side could be empty at some sizes
        place = arange(size, -first).along(dim, x.rank)
        written = (place >= 0) & (place < end - first) & (place % step).eq(0)
        return where(written, spread_out(new, dim, step).pad({dim: (first, size - end)}), x)
    if end - first != count:
        written = (arange(end - first) % step).eq(0).along(dim, x.rank)
        new = where(written, spread_out(new, dim, step), x.slice(dim, first, end))
    return concat([x.slice(dim, 0, first), new, x.slice(dim, end, None)], dim)


@lowers(aten.select_scatter)
def select_scatter(call: Call, x: Tensor, new: Tensor, dim: int, index: int) -> Tensor:
    return slice_scatter(call, x, new.unsqueeze(dim), dim, index, index + 1 or None, 1)


@lowers(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(call: Call, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    first, second = first % x.rank, second % x.rank
    x = x.permute(*(dim for dim in range(x.rank) if dim not in (first, second)), first, second)
    *batch, rows, columns = x.shape
    start = offset if offset >= 0 else -offset * columns
    return x.reshape(*batch, rows * columns).slice(-1, start, None, columns + 1).slice(-1, 0, call.shape[-1])


@lowers(aten.diagonal_scatter)
def diagonal_scatter(call: Call, x: Tensor, new: Tensor, offset: int, first: int, second: int) -> Tensor:
    first, second = first % x.rank, second % x.rank
    order = [*(dim for dim in range(x.rank) if dim not in (first, second)), first, second]
    *batch, rows, columns = (moved := x.permute(*order)).shape
    start = offset if offset >= 0 else -offset * columns
    stop = start + new.shape[-1] * (columns + 1)
    flat = slice_scatter(call, moved.reshape(*batch, rows * columns), new, -1, start, stop, columns + 1)
    return flat.reshape(*moved.shape).permute(*map(order.index, range(x.rank)))


def diagonals(rows: int, columns: int) -> Tensor:
    """For each element of a matrix, the number of its diagonal."""
    return arange(columns) - arange(rows).unsqueeze(1)


@lowers(aten.roll)
def roll(call: Call, x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    x = x if dims else x.reshape(x.size)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        if is_symbolic(cut := -shift % x.shape[dim]):
            x = take(x, dim, arange(x.shape[dim], -shift) % x.shape[dim])
        else:
            x = concat([x.slice(dim, cut, None), x.slice(dim, 0, cut)], dim)
    return x.reshape(*call.shape)


def pad_widths(widths: Sequence[int]) -> dict[int, tuple[int, int]]:
    """ATen lists pads in pairs, from the last dimension backwards."""
    return {-1 - place: pair for place, pair in enumerate(zip(widths[::2], widths[1::2], strict=True))}


@lowers(aten.constant_pad_nd)
def constant_pad(call: Call, x: Tensor, widths: Sequence[int], value: Number) -> Tensor:
    return x.pad(pad_widths(widths), value) if x.size else full(call.shape, value, x.dtype)


MOVES: dict[Any, Lowering] = {
    SAME_VALUES: lambda call, x, *_, **__: x,
    (aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.to.other): lambda call, x, *_, **__: x,
    (*named(SAME_ORDER), aten.view.default, aten.view_copy.default): lambda call, x, *_: x.reshape(*call.shape),
    "expand expand_as expand_copy broadcast_to": lambda call, x, *_, **__: x.expand(*call.shape),
    aten.copy.default: lambda call, _target, source, _non_blocking: source.to(call.dtype).expand(*call.shape),
    (aten.permute, aten.permute_copy, prims.transpose): lambda call, x, dims: x.permute(*(n % x.rank for n in dims)),
    (aten.flip, prims.rev): lambda call, x, dims: x.flip(*dims) if x.rank else x,
    (aten.slice.Tensor, aten.slice_copy.Tensor): lambda call, x, dim, *span: x.slice(dim, *span),
    aten.stack: lambda call, tensors, dim: cat(call, [x.unsqueeze(dim) for x in tensors], dim),
    aten.tril: lambda call, x, offset: where(diagonals(*x.shape[-2:]) <= offset, x, 0),
    aten.triu: lambda call, x, offset: where(diagonals(*x.shape[-2:]) >= offset, x, 0),
}
lowers_each(MOVES)
