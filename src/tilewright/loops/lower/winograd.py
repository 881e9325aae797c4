"""Winograd's 3×3 convolution, which makes an m×m tile of results from (m + 2)² products where the direct sum has 9m².

Each tile of the image and each filter is evaluated at the points 0, ±p and ∞, as in Toom-Cook multiplication. That
leaves one matrix product for each pair of points.

Every result of a tile is a sum of those products, so it errs by about 1e-6 of the largest of them. A huge value, an
infinity or a NaN would thus spoil pixels whose windows do not hold it. So each pixel's largest result is checked
against the tile's largest product, and the runtime answers a failure by running the direct sums.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from tilewright.dtypes import F32, I32, Shape
from tilewright.loops.affine import Affine
from tilewright.loops.expr import Array, Expr, call, check, guard
from tilewright.loops.lower.movement import padded_at
from tilewright.loops.lower.table import Indices, NestBuilder
from tilewright.loops.policy import Winograd
from tilewright.loops.sizes import ceildiv
from tilewright.runtime.status import Status

# The positive points for each size of tile. For 4, these keep the factors nearer to 1 than the usual 1 and 2 do.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}
_MOST_CANCELLATION = 64  # a tile's largest product over a pixel's largest result; photographs in ResNet-50 reach 13


def _fma(x: Expr, factor: float, y: Expr) -> Expr:
    return call("math.fma", x, factor, y)


def _inward(values: Sequence[Expr], points: Sequence[float]) -> list[Expr]:
    def vanishing(first: int, roots: Sequence[float]) -> Expr:
        """Takes the coefficients of the product of each ``x² - root²`` as the weights of every other value."""
        terms = values[first::2]
        for root in roots:
            terms = [_fma(low, -root * root, high) for low, high in pairwise(terms)]
        return terms[0]

    others = {point: [each for each in points if each != point] for point in points}
    pairs = (_fma(vanishing(1, others[p]), sign * p, vanishing(2, others[p])) for p in points for sign in (1, -1))
    return [vanishing(0, points), *pairs, vanishing(1, points)]


def _outward(values: Sequence[Expr], points: Sequence[float]) -> list[Expr]:
    def result(power: int) -> Expr:
        pairs = [(a - b if power % 2 else a + b) for a, b in zip(values[1:-1:2], values[2:-1:2], strict=True)]
        terms = [(pair, point**power) for pair, point in zip(pairs, points, strict=True)]
        ends = {0: values[0], len(values) - 3: values[-1]}
        total = ends[power] if power in ends else terms[0][0] * terms[0][1]
        for pair, factor in terms[power not in ends :]:
            total = _fma(pair, factor, total)
        return total

    return [result(power) for power in range(len(values) - 2)]


def _filters(b: NestBuilder, weight: Array, points: Sequence[float]) -> Array:
    """By pair of points, input and output."""
    finite = [0, *(sign * point for point in points for sign in (1, -1))]
    rows = [np.power(p, [0, 1, 2]) / math.prod(p - other for other in finite if other != p) for p in finite]
    matrix = np.kron(*[np.array([*rows, [0, 0, 1]])] * 2).astype(np.float32)
    table, (outputs, inputs, *_) = b.constant(matrix), weight.shape
    taps = weight.reshape(outputs, inputs, 9)
    return b.reduce(
        (inputs, len(matrix), outputs), (9,), "add", lambda i, r: table.at(i[1], *r) * taps.at(i[2], i[0], *r)
    )


def _chosen(index: Affine, formulas: Sequence[Expr]) -> Expr:
    first, *others = formulas
    return guard(0 - index, first, _chosen(index - 1, others)) if others else first


def _along(
    b: NestBuilder,
    shape: Shape,
    dim: int,
    count: int,
    read: Callable[[Indices], Expr],
    formulas: Callable[[list[Expr]], list[Expr]],
) -> Array:
    """Along one dimension, the formulas of so many values."""
    return b.map(
        shape, lambda i: _chosen(i[dim], formulas([read((*i[:dim], Affine(n), *i[dim + 1 :])) for n in range(count)]))
    )


def _largest(b: NestBuilder, shape: Shape, extents: Shape, term: Callable[[Indices, Indices], Expr]) -> Array:
    """The bits of the largest magnitude. As integers they have the same order, with NaN last, and compare faster."""
    return b.reduce(shape, extents, "max", lambda i, r: term(i, r).bitcast(I32) & I32.highest)


def winograd(b: NestBuilder, x: Array, weight: Array, shape: Shape, corner: Sequence[int], how: Winograd) -> Array:
    """``corner`` is the padding above and to the left of the image, and ``shape`` is the result's."""
    (batch, height, width, outputs), inputs, size = shape, x.shape[-1], how.tile
    points, span, down, across = _POINTS[size], size + 2, ceildiv(height, size), ceildiv(width, size)
    filters = _filters(b, weight, points)
    tiles, uncropped = (batch, down, across), (batch, down * size, across * size)

    def pixel(i: Indices) -> Expr:
        return padded_at(x, (i[0], i[1] * size + i[3] - corner[0], i[2] * size + i[4] - corner[1], i[5]), 0)

    def inward(values: Array, dim: int) -> Array:
        return _along(b, values.shape, dim, span, lambda i: values.at(*i), lambda found: _inward(found, points))

    values = inward(inward(b.map((*tiles, span, span, inputs), pixel), 3), 4)
    band = across if how.by_rows else math.prod(tiles)
    left = values.reshape(math.prod(tiles) // band, band, span * span, inputs)
    sums = b.reduce(
        (left.shape[0], span * span, band, outputs),
        (inputs,),
        "add",
        lambda i, r: left.at(i[0], i[2], i[1], *r) * filters.at(*r, i[1], i[3]),
    )

    def product(i: Indices) -> Expr:
        tile = (i[0] * down + i[1]) * across + i[3]
        return sums.at(tile // band, i[2] * span + i[4], tile % band, i[5])

    outward = partial(_outward, points=points)
    rows = _along(b, (batch, down, size, across, span, outputs), 2, span, product, outward)
    whole = _along(b, (batch, down, size, across, size, outputs), 4, span, lambda i: rows.at(*i), outward)
    of_tile = _largest(b, tiles, (span, span, outputs), lambda i, r: product((i[0], i[1], r[0], i[2], r[1], r[2])))
    of_pixel = _largest(b, whole.shape[:-1], (outputs,), lambda i, r: whole.at(*i, *r))

    def checked(i: Indices) -> Expr:
        limit = of_pixel.reshape(*uncropped).at(*i[:-1]).bitcast(F32) * _MOST_CANCELLATION
        holds = (of_tile.at(i[0], i[1] // size, i[2] // size).bitcast(F32) <= limit) & (limit < math.inf)
        return check(holds, whole.reshape(*uncropped, outputs).at(*i), Status.INEXACT)

    return b.map(shape, checked)
