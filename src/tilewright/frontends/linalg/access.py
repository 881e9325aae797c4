"""Reads and writes a tensor at an index for each point of a grid.

What is read has the grid's rank, and size 1 along the axes that the indices do not depend on. A `Linear` index, which
the caller has checked, becomes slices and reshapes where it can. Any other is checked as the program runs.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

from tilewright.dtypes import BOOL, I64, Shape, strides_of
from tilewright.frontends.linalg.affine import Linear
from tilewright.graph.simplify import splat
from tilewright.ir import shapes, ttir
from tilewright.ir.formulas import assert_all
from tilewright.ir.tensor import Tensor, apply, arange, full, where

Index: TypeAlias = Linear | Tensor


def positions(index: Index, grid: Shape) -> Tensor:
    if isinstance(index, Tensor):
        return index.with_rank(len(grid))
    terms = [(arange(grid[axis]) * step).along(axis, len(grid)) for axis, step in index.steps.items()]
    return sum(terms, full((1,) * len(grid), index.constant, I64))


def _axes(index: Index, grid: Shape) -> list[int]:
    if isinstance(index, Linear):
        return sorted(index.steps)
    return [axis for axis, size in enumerate(index.shape, len(grid) - index.rank) if size != 1]


def flat_index(indices: Sequence[Index], shape: Shape, grid: Shape) -> Index:
    """The row-major offset. It is -1 where an index is outside its dimension, so as not to reach a neighbour."""
    pairs = list(zip(indices, strides_of(shape), strict=True))
    fixed = sum((index * stride for index, stride in pairs if isinstance(index, Linear)), Linear()).within(grid)
    free = [(index, size) for index, size in zip(indices, shape, strict=True) if isinstance(index, Tensor)]
    if not free or len(indices) == 1:
        return free[0][0] if free else fixed
    offset = sum((index * stride for index, stride in pairs if isinstance(index, Tensor)), positions(fixed, grid))
    return where(reduce(operator.and_, ((index >= 0) & (index < size) for index, size in free)), offset, -1)


def _split(x: Tensor, dim: int, *sizes: int) -> Tensor:
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


def _strided(x: Tensor, dim: int, first: int, digits: Sequence[tuple[int, int]]) -> Tensor:
    """Makes of one dimension a dimension for each count and positive step."""
    if len(digits) < 2:
        return x.narrow(dim, first, *digits[0]) if digits else _split(x.narrow(dim, first, 1), dim)
    (count, step), *inner = digits
    whole = count * step
    start = max(min(first, x.shape[dim] - whole), first - step + 1 + sum((n - 1) * by for n, by in inner), 0)
    rows = x.pad({dim: (-start, start + whole - x.shape[dim])})
    return _strided(_split(rows, dim, count, step), dim + 1, first - start, inner)


def _along(x: Tensor, dim: int, index: Index, grid: Shape) -> tuple[Tensor, list[int]]:
    """Replaces one dimension with the axes of its index, and gives their order."""
    if isinstance(index, Linear) and (axes := index.digits(grid)) is not None:
        view = _strided(x, dim, index.bounds(grid)[0], [(grid[axis], abs(index.steps[axis])) for axis in axes])
        return view.flip(*(n for n, axis in enumerate(axes, dim) if index.steps[axis] < 0)), axes
    axes, places = _axes(index, grid), positions(index, grid)
    spread = places.reshape(places.size).along(dim, x.rank).expand(*shapes.with_size(x.shape, dim, places.size))
    return _split(apply(ttir.Gather, x, spread, dim=dim), dim, *(grid[axis] for axis in axes)), axes


def read(x: Tensor, indices: Sequence[Index], grid: Shape) -> Tensor:
    indices = [index.within(grid) if isinstance(index, Linear) else index for index in indices]
    used = [axis for index in indices for axis in _axes(index, grid)]
    if len(set(used)) < len(used):
        x, indices = x.reshape(x.size), [flat_index(indices, x.shape, grid)]
    order: list[int] = []
    for dim, index in reversed(list(enumerate(indices))):
        x, axes = _along(x, dim, index, grid)
        order[:0] = axes
    ordered = x.permute(*sorted(range(x.rank), key=order.__getitem__))
    return ordered.reshape(*(size if axis in order else 1 for axis, size in enumerate(grid)))


def _in_order(values: Tensor, index: Linear, axes: Sequence[int]) -> Tensor:
    flipped = values.flip(*(axis for axis in axes if index.steps[axis] < 0))
    return flipped.permute(*(axis for axis in range(values.rank) if axis not in axes), *axes)


def write(x: Tensor, indices: Sequence[Index], grid: Shape, values: Tensor) -> Tensor:
    """No two points of the grid may have the same indices."""
    values = values.expand(*grid)
    forms = [index.within(grid) for index in indices if isinstance(index, Linear)]
    orders = [form.digits(grid) for form in forms]
    if len(forms) == len(indices) and None not in orders:
        axes = [axis for order in orders for axis in order or ()]
        spans = [form.bounds(grid) for form in forms]
        box = [high - low + 1 for low, high in spans]
        if len(set(axes)) == len(axes) and math.prod(box) == values.size:
            block = _in_order(values, sum(forms, Linear()), axes).reshape(*box)
            return _with_box(x, block, [low for low, _ in spans])
    offsets = positions(flat_index(indices, x.shape, grid), grid).expand(*grid)
    flat = (each.reshape(each.size) for each in (x, offsets, values))
    return apply(ttir.Scatter, *flat, dim=0, scatter_reduce_type="invalid").reshape(*x.shape)


def _with_box(x: Tensor, block: Tensor, corner: Sequence[int]) -> Tensor:
    if block.shape == x.shape:
        return block
    widths = {dim: (low, x.shape[dim] - low - block.shape[dim]) for dim, low in enumerate(corner)}
    if (around := splat(x)) is not None:
        return block.pad(widths, around)
    return where(full(block.shape, True, BOOL).pad(widths, False), block.pad(widths), x)


def element_at(x: Tensor, indices: Sequence[Tensor], active: Tensor | None) -> Tensor:
    """For indices that broadcast together. Only those that are active need to be in range."""
    if not x.size:
        assert_all(False if active is None else ~active, "an element is read from a tensor that has none")
        return full((), 0, x.dtype)
    grid = shapes.broadcast_together(*(index.shape for index in indices))
    offsets = positions(flat_index(indices, x.shape, grid), grid)
    offsets = offsets if active is None else where(active, offsets, 0)
    return apply(ttir.Gather, x.reshape(x.size), offsets.reshape(offsets.size), dim=0).reshape(*offsets.shape)
