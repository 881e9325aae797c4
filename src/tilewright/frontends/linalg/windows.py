"""Finds the nests that are convolutions or pools, whose windows then need not be laid out."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from xdsl.ir import SSAValue
from xdsl.ir.affine import AffineExpr

from tilewright.frontends.linalg import affine
from tilewright.frontends.linalg.affine import Linear
from tilewright.frontends.linalg.lanes import Lanes, on_lanes
from tilewright.frontends.linalg.nest import Grid, Nest, Operand
from tilewright.frontends.linalg.reductions import Reduction, stretched
from tilewright.frontends.stablehlo.convolution import KernelAxis, Layout, convolve
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor, apply, full

_MAXIMA = ("arith.maximumf", "arith.maxsi")


class Window(NamedTuple):
    """At ``dim``, the index ``stride * place + dilation * tap``, where the output keeps the loop ``place``."""

    dim: int
    place: int
    tap: int
    stride: int
    dilation: int


def _windows(nest: Nest, number: int) -> list[Window]:
    image, kept, found = nest.operands[number], nest.outputs[0].dims, []
    uses = [dim for expr in image.indices for dim in affine.dimensions_in(expr)]
    for position, form in enumerate(map(affine.linear, image.indices)):
        if form and len(form.steps) == 2 and all(step > 0 and uses.count(dim) == 1 for dim, step in form.steps.items()):
            tap, place = sorted(form.steps, key=kept.__contains__)
            if place in kept and tap not in kept and affine.dimensions_in(image.indices[position]) == {place, tap}:
                found.append(Window(position, place, tap, form.steps[place], form.steps[tap]))
    if len(found) == 1 and len(image.indices) < 3:  # the rows of a flat matrix look like windows that do not overlap
        _, place, tap, stride, dilation = found[0]
        return [] if Linear(0, {place: stride, tap: dilation}).within(nest.extents).digits(nest.extents) else found
    return found


def _value(nest: Nest, value: SSAValue, grid: Grid) -> Tensor:
    given = {number: grid.read(nest.operands[number]) for number in nest.body.reads([value])}
    with on_lanes(Lanes(grid.shape)):
        return nest.body.evaluate(given, [value])[0].with_rank(len(grid.shape))


def _image(nest: Nest, value: SSAValue, number: int, windows: Sequence[Window]) -> Tensor:
    """The value at each element that the windows span, along the axis of the window's place."""
    extents, inputs, indices = list(nest.extents), list(nest.inputs), list(nest.inputs[number].indices)
    for dim, place, tap, stride, dilation in windows:
        extents[place], extents[tap] = stride * (extents[place] - 1) + dilation * (extents[tap] - 1) + 1, 1
        indices[dim] = AffineExpr.dimension(place) + affine.evaluate(indices[dim], {place: 0, tap: 0})
    inputs[number] = Operand(inputs[number].tensor, indices)
    return _value(replace(nest, inputs=inputs), value, Grid.over(tuple(extents)))


def _grouped(x: Tensor, *groups: Sequence[int]) -> Tensor:
    """With each group of axes as one. The other axes have size 1."""
    named = [axis for group in groups for axis in group]
    ordered = x.permute(*(axis for axis in range(x.rank) if axis not in named), *named)
    return ordered.reshape(*(math.prod(x.shape[axis] for axis in group) for group in groups))


def _ungrouped(x: Tensor, axes: Sequence[int], nest: Nest) -> Tensor:
    ordered = x.reshape(*(nest.extents[axis] for axis in axes)).permute(*sorted(range(len(axes)), key=axes.__getitem__))
    return ordered.reshape(*(extent if axis in axes else 1 for axis, extent in enumerate(nest.extents)))


def _convolution(nest: Nest, image: Tensor, kernel: Tensor, windows: Sequence[Window]) -> Tensor:
    places, taps = [window.place for window in windows], [window.tap for window in windows]
    others = [dim for dim in range(image.rank) if dim not in (*places, *taps)]
    channels = [dim for dim in others if dim not in nest.outputs[0].dims]
    image, kernel = stretched(image, channels, nest.extents), stretched(kernel, [*channels, *taps], nest.extents)
    batch, groups, features = (
        [dim for dim in others if dim not in channels and (image.shape[dim] != 1, kernel.shape[dim] != 1) == sides]
        for sides in ((True, False), (True, True), (False, True))
    )
    order = tuple(range(len(windows) + 2))
    result = convolve(
        _grouped(image, batch, *([dim] for dim in places), groups + channels),
        _grouped(kernel, groups + features, channels, *([dim] for dim in taps)),
        Layout(order, order, order),
        [KernelAxis(window.stride, spacing=window.dilation) for window in windows],
        (),
        (math.prod(nest.extents[dim] for dim in groups), 1),
        image.dtype,
    )
    return _ungrouped(result, [*batch, *places, *groups, *features], nest)


def _pool(nest: Nest, reduction: Reduction, image: Tensor, windows: Sequence[Window]) -> Tensor:
    _, places, taps, strides, dilations = zip(*windows, strict=True)
    others = [dim for dim, size in enumerate(image.shape) if dim not in places and size != 1]
    batch, channels = others[:-1], others[-1:]
    if reduction.is_sum:
        ones = full(tuple(size if dim in channels else 1 for dim, size in enumerate(image.shape)), 1, image.dtype)
        return _convolution(nest, image, ones, windows)
    unit = (1,) * (2 - len(windows))
    pooled = apply(
        ttir.MaxPool2d,
        _grouped(image, batch, *([] for _ in unit), *([dim] for dim in places), channels),
        kernel=(*unit, *(nest.extents[dim] for dim in taps)),
        stride=(*unit, *strides),
        dilation=(*unit, *dilations),
        padding=(0, 0, 0, 0),
        ceil_mode=False,
    )
    return _ungrouped(pooled, [*batch, *places, *channels], nest)


def over_windows(nest: Nest, reduction: Reduction) -> Tensor | None:
    """The reduced terms of a nest with one output, if one operand is read through windows."""
    factors, body = list(reduction.factors), nest.body
    for value, *kernel in (factors, factors[::-1]) if body.is_arithmetic else ():
        for number in body.reads([value]):
            windows = _windows(nest, number)
            places, taps = {window.place for window in windows}, {window.tap for window in windows}
            beside = [nest.operands[n] for n in body.reads([value]) if n != number]
            if not windows or any(operand.dims & (places | taps) for operand in beside):
                continue
            if kernel and not any(nest.operands[n].dims & places for n in body.reads(kernel)):
                weights = _value(nest, kernel[0], Grid.over(nest.extents))
                return _convolution(nest, _image(nest, value, number, windows), weights, windows)
            pools = reduction.is_sum or (reduction.combiner in _MAXIMA and len(windows) < 3)
            if not kernel and pools and len(nest.outputs[0].dims | taps) == len(nest.extents):
                return _pool(nest, reduction, _image(nest, value, number, windows), windows)
    return None
