"""Splits a convolution or a pool that L1 cannot hold into several that it can, or else tags it for the host.

ttnn slices only the rows of a result. That is no help to a long line, a long kernel or wide channels.
"""

import math
import operator
from collections.abc import Iterator
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation

from tilewright.graph.rewrite import Rules, kind_of, rewrite
from tilewright.ir import host, shapes, ttir
from tilewright.ir.chips import Chip
from tilewright.ir.definition import TableOp
from tilewright.ir.passes import DEVICE_GRAPH, Pass
from tilewright.ir.tensor import Tensor, apply, concat, constant, full, where
from tilewright.ir.ttnn import ROW_MAJOR, TILE, TILE_SIDE, Held
from tilewright.targets.tenstorrent.buffers import divide_up, l1_capacity, round_up
from tilewright.targets.tenstorrent.choices import Precision, precision_of
from tilewright.targets.tenstorrent.demands.images import image_site, least_l1
from tilewright.targets.tenstorrent.legalize import LEGALIZATIONS
from tilewright.targets.tenstorrent.lower.products import window_settings
from tilewright.targets.tenstorrent.options import CardOptions

_SLIDING = (ttir.Conv2d, ttir.MaxPool2d, ttir.AvgPool2d)
_MOST_PARTS = 256
#: ttnn stores and multiplies the zeros between groups, so above this many weights it is worth several calls.
_MOST_DENSE_WEIGHTS = 1 << 23
#: What can be split, best first. The parts of the last three are summed, and each is rounded before that.
_AXES = ("groups", "batch", "rows", "columns", "outputs", "inputs", "tap_rows", "tap_columns")
_SUMMED = _AXES[-3:]
_DIMENSIONS = {"batch": 0, "rows": 1, "tap_rows": 1, "columns": 2, "tap_columns": 2}


class Extent(NamedTuple):
    """An op's size along each axis. Rows and columns are the result's, and channels are those of one group.

    A pool has a group for each channel.
    """

    groups: int
    batch: int
    rows: int
    columns: int
    outputs: int
    inputs: int
    tap_rows: int
    tap_columns: int

    @property
    def dense_weights(self) -> int:
        return self.groups**2 * self.outputs * self.inputs * self.tap_rows * self.tap_columns

    def halved(self, axis: str) -> "Extent":
        """The larger half. It ends on a whole tile if it can, since a slice or a join within a tile is slow."""
        half = divide_up(size := getattr(self, axis), 2)
        unit = {"groups": TILE_SIDE // math.gcd(TILE_SIDE, self.inputs, self.outputs), "batch": 1, "rows": 1}
        aligned = round_up(half, unit.get(axis, 1 if axis.startswith("tap") else TILE_SIDE))
        return self._replace(**{axis: aligned if aligned < size else half})


class Sliding(NamedTuple):
    """A convolution or a pool, by its sizes alone."""

    op: type[TableOp]
    extent: Extent
    #: The input's batch, height and width.
    image: tuple[int, ...]
    settings: tuple[tuple[str, Any], ...]
    has_bias: bool

    def window(self, part: Extent, first: Extent | None = None) -> tuple[list[range], dict[str, Any]]:
        """The rows and columns of the image that a part reads, and its settings. By default it reads no padding."""
        settings, spans, pads = dict(self.settings), [], []
        strides, dilations = (shapes.per_dimension(settings[name], 2) for name in ("stride", "dilation"))
        for dim, (low, high) in enumerate(shapes.paddings(settings["padding"], 2)):
            size, axes = self.image[dim + 1], (("rows", "tap_rows"), ("columns", "tap_columns"))[dim]
            (count, taps), steps = (getattr(part, axis) for axis in axes), (strides[dim], dilations[dim])
            start, length = 0, (count - 1) * steps[0] + (taps - 1) * steps[1] + 1
            if (count, taps) == tuple(getattr(self.extent, axis) for axis in axes):
                start, length = -low, low + size + high
            elif first:
                start = sum(getattr(first, axis) * step for axis, step in zip(axes, steps, strict=True)) - low
                length = min(length, size + high - start)  # in ceil mode, the last window overhangs
            spans.append(span := range(max(start, 0), min(start + length, size)))
            pads.append((span.start - start, start + length - span.stop) if span else (0, length - 1))
        settings["padding"] = tuple(pair[side] for side in (0, 1) for pair in pads)
        settings["flattened_compat_info"] = part.batch, *(len(span) or 1 for span in spans)
        return spans, settings | ({"groups": part.groups} if self.op is ttir.Conv2d else {})

    def l1_bytes(self, part: Extent, precision: Precision, chip: Chip) -> int:
        """The least that a part needs, however its image and its weights turn out to be held."""
        channels, taps = (part.groups * part.inputs, part.groups * part.outputs), (part.tap_rows, part.tap_columns)
        op, settings = window_settings(self.op, *channels, taps, self.window(part)[1], precision)
        if self.op is not ttir.Conv2d:
            return least_l1(image_site(op, settings, Held("bf16", ROW_MAJOR), False, chip))
        settings["weights_dtype"] = "f32" if "f32" in precision else "bf16"
        layouts = [ROW_MAJOR, TILE] if channels[0] >= TILE_SIDE else [ROW_MAJOR]
        images = (Held(precision.activation_dtype, layout) for layout in layouts)
        return max(least_l1(image_site(op, settings, image, self.has_bias, chip)) for image in images)


@lru_cache(maxsize=1024)
def largest_part(sliding: Sliding, precision: Precision, chip: Chip) -> Extent | None:
    """Halves along whichever axis saves most L1, until a part fits. None if that takes too many parts."""
    part, capacity = sliding.extent, l1_capacity(chip)

    def need(part: Extent) -> int:
        return max(sliding.l1_bytes(part, precision, chip), capacity)

    while sliding.op is ttir.Conv2d and part.groups > 1 and part.dense_weights > _MOST_DENSE_WEIGHTS:
        part = part.halved("groups")
    while need(part) > capacity:
        axes = _AXES[:4] if sliding.op is not ttir.Conv2d else _AXES if part.groups == 1 else (*_AXES[:4], *_AXES[-2:])
        halves = [part.halved(axis) for axis in axes if getattr(part, axis) > 1]
        if not halves or math.prod(map(divide_up, sliding.extent, part := min(halves, key=need))) > _MOST_PARTS:
            return None
    return part


def _narrow_image(x: Tensor, image: tuple[int, ...], dim: int, span: range) -> Tensor:
    """Of a flat image. The later dimensions stay merged, since in tiles a reshape is a copy."""
    outer, inner, channels = math.prod(image[:dim]), math.prod(image[dim + 1 :]), x.shape[3]
    if not span:  # it reads only padding
        return full((1, 1, outer * inner, channels), 0, x.dtype)
    lines = x.reshape(1, outer, image[dim] * inner, channels).narrow(2, span.start * inner, len(span) * inner)
    return lines.reshape(1, 1, outer * len(span) * inner, channels)


def _parts(sliding: Sliding, axis: str, size: int, out: Tensor, x: Tensor, *factors: Any) -> Iterator[Tensor]:
    whole = sliding.extent
    for start in range(0, total := getattr(whole, axis), size):
        part = whole._replace(**{axis: min(size, total - start)})
        first = Extent(*[0] * len(_AXES))._replace(**{axis: start})
        spans, settings = sliding.window(part, first)
        if axis in _DIMENSIONS:
            span = [range(first.batch, first.batch + part.batch), *spans][_DIMENSIONS[axis]]
            operands: list[Tensor | None] = [_narrow_image(x, sliding.image, _DIMENSIONS[axis], span)]
        else:
            operands = [x.narrow(3, first.groups * whole.inputs + first.inputs, part.groups * part.inputs)]
        if factors:
            weight, bias = factors
            outputs = first.groups * whole.outputs + first.outputs, part.groups * part.outputs
            for dim, name in enumerate(_SUMMED, 1):
                weight = weight.narrow(dim, getattr(first, name), getattr(part, name))
            is_added = bias and not (start and axis in _SUMMED)
            operands += [weight.narrow(0, *outputs), bias.narrow(3, *outputs) if is_added else None]
        yield apply(sliding.op, *operands, dtype=out.dtype, **settings)


def _join(parts: list[Tensor], axis: str, whole: Extent) -> Tensor:
    if axis in _SUMMED:
        while len(parts) > 1:  # in pairs, so that each term is rounded few times
            parts = [reduce(operator.add, parts[n : n + 2]) for n in range(0, len(parts), 2)]
        return parts[0]
    if axis not in _DIMENSIONS:
        return concat(parts, 3)
    outer = math.prod((whole.batch, whole.rows)[: _DIMENSIONS[axis]])
    return concat([x.reshape(1, outer, x.shape[2] // outer, x.shape[3]) for x in parts], 2)


def _sliding(out: Tensor, x: Tensor, factors: tuple[Any, ...], settings: dict[str, Any]) -> Sliding:
    image = shapes.image(x.shape, **settings)
    unflattened: dict[str, Any] = settings | {"flattened_compat_info": None}
    if factors:
        (outputs, *sizes), groups = factors[0].shape, settings["groups"]
        result = shapes.convolution(image, factors[0].shape, None, rank=2, **unflattened)
        extent = Extent(groups, *result[:3], outputs // groups, *sizes)  # type: ignore[call-arg]
    else:
        taps = shapes.per_dimension(settings["kernel"], 2)
        extent = Extent(x.shape[3], *shapes.pool(image, **unflattened)[:3], 1, 1, *taps)  # type: ignore[call-arg]
    return Sliding(kind_of(out), extent, image[:3], tuple(settings.items()), bool(factors and factors[1]))


def _as_dense(weight: Tensor, groups: int) -> Tensor:
    outputs, inputs = weight.shape[:2]
    owners = [constant(np.arange(groups, dtype=np.int32).repeat(count)) for count in (outputs // groups, inputs)]
    repeated = weight.reshape(outputs, 1, inputs).expand(outputs, groups, inputs)
    repeated = repeated.reshape(outputs, groups * inputs, 1, 1)
    return where(owners[0].along(0, 4).eq(owners[1].along(1, 4)), repeated, 0)


def _with_known_kernel(sliding: Sliding, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """For two forms, ttnn has kernels whose scratch cannot be predicted. The ordinary ones do the same work."""
    whole, settings = sliding.extent, dict(sliding.settings)
    is_unpadded = not any(shapes.per_dimension(settings["padding"], 2))
    if is_unpadded and {*weight.shape[2:], *shapes.per_dimension(settings["stride"], 2)} == {1}:
        weight, settings["groups"] = _as_dense(weight, whole.groups), 1
    elif bias is None and whole.inputs == whole.tap_rows == sliding.image[1] == 1:
        bias = full((1, 1, 1, out.shape[3]), 0, out.dtype)
    else:
        return None
    return apply(ttir.Conv2d, x, weight, bias, dtype=out.dtype, **settings)


class SplitWindows(Pass):
    """Cuts a convolution or a pool that does not fit in L1 into pieces.

    It takes flat images, as `Legalize` leaves them, and ops whose formats are settled.
    """

    name = "split-windows"
    takes = DEVICE_GRAPH
    options: CardOptions

    def apply_to(self, function: func.FuncOp) -> None:
        if any(isinstance(each, _SLIDING) for each in function.body.block.ops):
            rewrite(function, LEGALIZATIONS, Rules({op: [self._split] for op in _SLIDING}))

    def _split(self, out: Tensor, x: Tensor, *factors: Any, **settings: Any) -> Tensor | None:
        op = out.value.owner
        assert isinstance(op, Operation)
        is_held = all(each.size and each.dtype.is_float and each.dtype.bits <= 32 for each in (out, x))
        if not is_held or host.SHOULD_HOIST in op.attributes or not isinstance(op.parent_op(), func.FuncOp):
            return None
        sliding = _sliding(out, x, factors, settings)
        if (part := largest_part(sliding, precision_of(op, self.options), self.options.chip)) is None:
            op.attributes[host.SHOULD_HOIST] = StringAttr(f"L1 cannot hold it, even in {_MOST_PARTS} parts")
            return None
        for axis, size, total in zip(_AXES, part, sliding.extent, strict=True):
            if size < total:  # each of these parts is then split along the other axes
                return _join([*_parts(sliding, axis, size, out, x, *factors)], axis, sliding.extent).reshape(*out.shape)
        return _with_known_kernel(sliding, out, x, *factors) if factors else None
