"""Formulas over the taps of a window that slides on a channels-last image. They use no indices, so a card runs them."""

import math
from collections.abc import Sequence
from itertools import product

from tilewright.dtypes import Shape
from tilewright.ir import ttir
from tilewright.ir.shapes import with_size
from tilewright.ir.tensor import Tensor, apply, concat, full


def taps(image: Tensor, kernel: Shape, stride: Shape, dilation: Shape, counts: Shape) -> list[Tensor]:
    """For each tap, row by row: the pixel that it reads in each of so many windows. The image is already padded."""
    return [
        image.narrow(1, row * dilation[0], counts[0], stride[0]).narrow(2, column * dilation[1], counts[1], stride[1])
        for row, column in product(*map(range, kernel))
    ]


def overlapped(parts: Sequence[Tensor], dim: int, stride: int, dilation: int, start: int, size: int) -> Tensor:
    """The transpose of taking taps along a dimension, which is not the last: each is added where it was read from.

    The result has ``size`` places from ``start``. The phases of the stride are summed apart and then interleaved.
    """
    first, reach = parts[0], (len(parts) - 1) * dilation // stride
    shape = with_size(first.shape, dim, first.shape[dim] + reach)
    phases: dict[int, Tensor] = {}
    for tap, part in enumerate(parts):
        shift, phase = divmod(tap * dilation, stride)
        moved = part.pad({dim: (shift, reach - shift)})
        phases[phase] = phases[phase] + moved if phase in phases else moved
    whole = concat([phases.get(phase) or full(shape, 0, first.dtype) for phase in range(stride)], dim + 1)
    whole = whole.reshape(*with_size(shape, dim, shape[dim] * stride))
    return whole.pad({dim: (-start, start + size - whole.shape[dim])})


def image_of(
    parts: Sequence[Tensor], kernel: Shape, stride: Shape, dilation: Shape, corner: Shape, size: Shape
) -> Tensor:
    """The transpose of `taps`. ``corner`` is the padding above and to the left, which is left out."""
    rows = (parts[row * kernel[1] : (row + 1) * kernel[1]] for row in range(kernel[0]))
    lines = [overlapped(each, 2, stride[1], dilation[1], corner[1], size[1]) for each in rows]
    return overlapped(lines, 1, stride[0], dilation[0], corner[0], size[0])


def by_group(x: Tensor, groups: int, runs: int = 1) -> Tensor:
    """A matrix for each group, from pixels that each have so many runs of all the channels."""
    pixels, width = math.prod(x.shape[:-1]), x.shape[-1] // groups
    if groups == 1:
        return x.reshape(pixels, width)
    return x.reshape(pixels, runs, groups, width // runs).move(2, 0).reshape(groups, pixels, width)


def patches(image: Tensor, kernel: Shape, stride: Shape, dilation: Shape, counts: Shape, groups: int) -> Tensor:
    """For each group, a matrix with a row for each window, and a column for each tap and channel."""
    return by_group(concat(taps(image, kernel, stride, dilation, counts), 3), groups, math.prod(kernel))


def weight_gradient(
    image: Tensor, grad: Tensor, *, kernel: Shape, stride: Shape, dilation: Shape, groups: int
) -> Tensor:
    """What `host.WeightGradient` means."""
    windows = patches(image, kernel, stride, dilation, grad.shape[1:3], groups)
    sums = apply(ttir.Matmul, windows, by_group(grad, groups), transpose_a=True)
    return (sums if groups == 1 else sums.move(0, 1)).reshape(*kernel, image.shape[3] // groups, grad.shape[3])
