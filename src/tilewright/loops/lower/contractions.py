"""Matrix products and convolutions. Both become a sum of products whose last dimension is the output channel."""

import math
from collections.abc import Callable
from typing import Any

from tilewright.dtypes import F32, Shape, Size
from tilewright.ir import host, shapes, ttir
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.loops.affine import ZERO, Affine
from tilewright.loops.expr import Array, Expr
from tilewright.loops.lower.movement import pad, permute
from tilewright.loops.lower.reductions import reduce_along
from tilewright.loops.lower.table import Indices, NestBuilder, lowers
from tilewright.loops.lower.winograd import winograd
from tilewright.loops.sizes import typical


def _finish(b: NestBuilder, sums: Array, bias: Array | None) -> Array:
    """Adds the bias before rounding to the result's type."""
    if bias is None:
        return b.cast(sums, b.dtype)
    shape = shapes.broadcast_together(sums.shape, bias.shape)
    return b.map(shape, lambda i: (sums.broadcast_at(*i) + bias.broadcast_at(*i).to(sums.dtype)).to(b.dtype))


def _sums(b: NestBuilder, shape: Shape, terms: Size, factors: Callable[[Indices, Indices], tuple[Expr, Expr]]) -> Array:
    """A long sum for few results is cut into runs, which gives the threads work, and is read only once."""
    if is_symbolic((*shape, terms)) or not (run := b.policy.sum_run(math.prod(shape), terms)):
        return b.contract(shape, (terms,), factors)
    count, left = divmod(terms, run)
    runs = b.contract((count, *shape), (run,), lambda i, r: factors(i[1:], (i[0] * run + r[0],)))
    whole = reduce_along(b, runs, [0], "add").reshape(*shape)
    if not left:
        return whole
    rest = b.contract(shape, (left,), lambda i, r: factors(i, (r[0] + count * run,)))
    return b.map(shape, lambda i: whole.at(*i) + rest.at(*i))


@lowers(ttir.Matmul, ttir.Linear)
def matmul(
    b: NestBuilder, x: Array, y: Array, bias: Array | None = None, *, transpose_a: bool, transpose_b: bool
) -> Array:
    result = shapes.matmul(x.shape, y.shape, transpose_a=transpose_a, transpose_b=transpose_b)
    if len(x.shape) == 1:
        x, transpose_a = x.reshape(1, x.size), False
    if len(y.shape) == 1:
        y, transpose_b = y.reshape(y.size, 1), False
    x = b.left_operand(x)

    def factors(i: Indices, r: Indices) -> tuple[Expr, Expr]:
        *batch, row, column = i
        left = x.broadcast_at(*batch, *((r[0], row) if transpose_a else (row, r[0])))
        return left, y.broadcast_at(*batch, *((column, r[0]) if transpose_b else (r[0], column)))

    shape = shapes.matmul(x.shape, y.shape, transpose_a=transpose_a, transpose_b=transpose_b)
    return _finish(b, _sums(b, shape, x.shape[-2 if transpose_a else -1], factors).reshape(*result), bias)


@lowers(ttir.Conv2d, ttir.Conv3d)
def convolution(b: NestBuilder, x: Array, weight: Array, bias: Array | None, *, groups: int, **settings: Any) -> Array:
    """Reads each window where it lies in the padded image, so there is no im2col buffer."""
    x = b.left_operand(x.reshape(*shapes.image(x.shape, **settings)))
    outputs, inputs, *kernel = weight.shape
    rank, unflattened = len(kernel), settings | {"flattened_compat_info": None}
    shape = shapes.convolution(x.shape, weight.shape, None, rank=rank, groups=groups, **unflattened)
    strides, dilations = (shapes.per_dimension(settings.get(name, 1), rank) for name in ("stride", "dilation"))
    paddings, bias = shapes.paddings(settings["padding"], rank), bias and bias.reshape(bias.size)
    plain = (kernel, {*strides, *dilations, groups}, b.dtype, weight.dtype) == ([3, 3], {1}, F32, F32)
    plain = plain and all(max(pair) < 3 for pair in paddings)  # a window of only padding would always fail its check
    how = b.winograd and plain and x.size and b.policy.winograd(typical(shape[1]), typical(shape[2]), inputs, outputs)
    if how:
        return _finish(b, winograd(b, x, weight, shape, [low for low, _ in paddings], how), bias).reshape(*b.shape)
    x = pad(b, x, padding=(0, 0, *sum(paddings, ()), 0, 0), value=0)

    def window(pixel: Indices, tap: Indices) -> Indices:
        return pixel[0], *(n * s + k * d for n, k, s, d in zip(pixel[1:], tap, strides, dilations, strict=True))

    if inputs == 1 and outputs == groups > 1:
        taps = b.map((*kernel, outputs), lambda i: weight.at(i[-1], ZERO, *i[:-1]).to(x.dtype), pinned=True)
        sums = b.contract(shape, tuple(kernel), lambda i, r: (x.at(*window(i[:-1], r), i[-1]), taps.at(*r, i[-1])))
    else:
        each = outputs // groups
        if b.policy.reads_through_padding and math.prod(kernel) > 1:  # it reads a window's channels side by side
            weight = b.map((outputs, *kernel, inputs), lambda i: weight.at(i[0], i[-1], *i[1:-1]), pinned=True)
            weight = permute(b, weight, permutation=(0, rank + 1, *range(1, rank + 1)))

        def factors(i: Indices, r: Indices) -> tuple[Expr, Expr]:
            group, pixel, output = i[0], i[1:-1], i[-1]
            left = x.at(*window(pixel, r[:-1]), group * inputs + r[-1])
            return left, weight.at(group * each + output, r[-1], *r[:-1])

        sums = b.contract((groups, *shape[:-1], each), (*kernel, inputs), factors)
        if groups > 1:
            sums = permute(b, sums, permutation=(*range(1, rank + 2), 0, rank + 2))
    return _finish(b, sums.reshape(*shape), bias).reshape(*b.shape)


@lowers(host.WeightGradient)
def weight_gradient(
    b: NestBuilder, x: Array, grad: Array, *, stride: Shape, dilation: Shape, groups: int, **_: Any
) -> Array:
    """A sum over the pixels, which reads each window where it lies. Small weights get a sum for each image first."""
    x, (*kernel, inputs, outputs), (batch, *pixels) = b.left_operand(x), b.shape, grad.shape[:3]
    parts = batch if math.prod(kernel) * inputs <= typical(math.prod(pixels)) else 1

    def factors(part: Affine, tap: Indices, input: Affine, output: Affine, r: Indices) -> tuple[Expr, Expr]:
        image = part + r[0]
        at = (n * s + k * d for n, k, s, d in zip(r[1:], tap, stride, dilation, strict=True))
        return x.at(image, *at, input), grad.at(image, *r[1:], output)

    each, terms = outputs // groups, (batch // parts, *pixels)
    if inputs == 1 and outputs == groups > 1:
        sums = b.contract((parts, *kernel, outputs), terms, lambda i, r: factors(i[0], i[1:3], i[3], i[3], r))
    else:
        shape = parts, groups, *kernel, inputs, each
        sums = b.contract(shape, terms, lambda i, r: factors(i[0], i[2:4], i[1] * inputs + i[4], i[1] * each + i[5], r))
        sums = permute(b, sums, permutation=(0, 2, 3, 4, 1, 5)) if groups > 1 else sums
    partial = sums.reshape(parts, math.prod(b.shape))
    total = partial if parts == 1 else b.reduce(partial.shape[1:], (parts,), "add", lambda i, r: partial.at(*r, *i))
    return b.cast(total, b.dtype).reshape(*b.shape)
