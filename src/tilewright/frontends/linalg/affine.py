"""Affine expressions: their values, their linear forms and their ranges. Also the readers of ``affine`` ops."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineMap,
    AffineSymExpr,
)
from xdsl.ir.affine import AffineBinaryOpKind as Kind

from tilewright.dtypes import I64, Shape, Size
from tilewright.errors import UnsupportedError, require
from tilewright.frontends.linalg.sizes import as_tensor, known_or_value
from tilewright.frontends.mlir.table import Source, reads
from tilewright.ir.parameters.sizes import larger, smaller
from tilewright.ir.tensor import Tensor, maximum, minimum

_MOST_POINTS = 1 << 24  # that are listed, to settle what the form of an expression does not


@dataclass(frozen=True)
class Linear:
    """A constant, plus a multiple of each of some dimensions."""

    constant: Size = 0
    steps: Mapping[int, Size] = field(default_factory=dict)

    def __add__(self, other: "Linear") -> "Linear":
        sums = {dim: self.steps.get(dim, 0) + other.steps.get(dim, 0) for dim in {**self.steps, **other.steps}}
        return Linear(self.constant + other.constant, {dim: step for dim, step in sums.items() if step})

    def __mul__(self, factor: Size) -> "Linear":
        return Linear(self.constant * factor, {dim: step * factor for dim, step in self.steps.items() if factor})

    def within(self, extents: Shape) -> "Linear":
        """Without the dimensions that can only be zero."""
        return Linear(self.constant, {dim: step for dim, step in self.steps.items() if extents[dim] != 1})

    def bounds(self, extents: Shape) -> tuple[Size, Size]:
        ends = [(step, step * (extents[dim] - 1)) for dim, step in self.steps.items()]
        low, high = sum(end for step, end in ends if step < 0), sum(end for step, end in ends if step > 0)
        return self.constant + low, self.constant + high

    def digits(self, extents: Shape) -> list[int] | None:
        """Its dimensions from the longest step to the shortest, if no step is within the reach of the shorter ones."""
        order, reach = sorted(self.steps, key=lambda dim: abs(self.steps[dim])), 0
        for dim in order:
            if abs(self.steps[dim]) <= reach:
                return None
            reach += abs(self.steps[dim]) * (extents[dim] - 1)
        return order[::-1]


def dimensions_in(*exprs: AffineExpr) -> set[int]:
    return {each.position for expr in exprs for each in expr.dfs() if isinstance(each, AffineDimExpr)}


def linear(expr: AffineExpr) -> Linear | None:
    """None if it divides."""
    if isinstance(expr, AffineDimExpr):
        return Linear(0, {expr.position: 1})
    if not dimensions_in(expr):
        return Linear(evaluate(expr, ()))
    assert isinstance(expr, AffineBinaryOpExpr)
    a, b = linear(expr.lhs), linear(expr.rhs)
    if a is None or b is None or expr.kind not in (Kind.Add, Kind.Mul):
        return None
    if expr.kind is Kind.Add:
        return a + b
    require(not (a.steps and b.steps), f"multiplies two dimensions in {expr}")
    return a * b.constant if a.steps else b * a.constant


def _floor_divide(a: Any, b: Any) -> Any:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return (a - as_tensor(a) % b) / b
    return a // b


def evaluate(expr: AffineExpr, dims: Sequence[Any] | Mapping[int, Any], symbols: Sequence[Any] = ()) -> Any:
    """On sizes, tensors or NumPy's arrays."""
    if isinstance(expr, AffineConstantExpr):
        return expr.value
    if isinstance(expr, AffineDimExpr | AffineSymExpr):
        return (dims if isinstance(expr, AffineDimExpr) else symbols)[expr.position]
    assert isinstance(expr, AffineBinaryOpExpr)
    a, b = evaluate(expr.lhs, dims, symbols), evaluate(expr.rhs, dims, symbols)
    if expr.kind in (Kind.Add, Kind.Mul):
        return a + b if expr.kind is Kind.Add else a * b
    require(not isinstance(b, int) or b > 0, f"needs a positive divisor in {expr}")
    if expr.kind is Kind.Mod:
        return as_tensor(a) % b if isinstance(b, Tensor) else a % b
    return _floor_divide(a if expr.kind is Kind.FloorDiv else a + b - 1, b)


def listed(exprs: Sequence[AffineExpr], extents: Shape) -> list[Any] | None:
    """Their values at every point of the dimensions that they use, unless those are too many."""
    dims = sorted(dimensions_in(*exprs))
    if math.prod(sizes := [int(extents[dim]) for dim in dims]) > _MOST_POINTS:
        return None
    grid = dict(zip(dims, np.indices(sizes, np.int64, sparse=True), strict=True))
    return [np.broadcast_to(evaluate(expr, grid), sizes) for expr in exprs]


def _enclosure(expr: AffineExpr, extents: Shape) -> tuple[Size, Size]:
    if form := linear(expr):
        return form.bounds(extents)
    assert isinstance(expr, AffineBinaryOpExpr)
    (low, high), (least, most) = _enclosure(expr.lhs, extents), _enclosure(expr.rhs, extents)
    if expr.kind is Kind.Add:
        return low + least, high + most
    affine = not dimensions_in(expr.rhs) or (expr.kind is Kind.Mul and not dimensions_in(expr.lhs))
    require(affine, f"has the expression {expr}, which is not affine")
    outer = AffineBinaryOpExpr(expr.kind, AffineExpr.dimension(0), AffineExpr.dimension(1))
    ends = [evaluate(outer, (a, b)) for a in (low, high) for b in (least, most)]
    return (0, most - 1) if expr.kind is Kind.Mod else (reduce(smaller, ends), reduce(larger, ends))


def bounds(expr: AffineExpr, extents: Shape, size: Size) -> tuple[Size, Size]:
    """Its least and greatest values, or else wider bounds that lie within ``range(size)``."""
    low, high = _enclosure(expr, extents)
    if linear(expr) or (low >= 0 and high < size):
        return low, high
    if (values := listed([expr], extents)) is None:
        raise UnsupportedError(f"{expr} cannot be shown to stay within a dimension of {size}")
    return int(values[0].min()), int(values[0].max())


@reads("affine.apply", "affine.min", "affine.max")
def affine_op(source: Source, *operands: Tensor) -> Tensor:
    map = source.settings["map"]
    require(isinstance(map, AffineMap) and map.results, "needs an affine map with a result")
    require(len(map.results) == 1 or source.name != "affine.apply", "needs a map with one result")
    count = map.num_dims + map.num_symbols
    require(len(operands) == count and all(x.dtype is I64 for x in operands), f"needs {count} indices for its map")
    given = [known_or_value(x) for x in operands]
    values = [evaluate(expr, given[: map.num_dims], given[map.num_dims :]) for expr in map.results]
    if any(isinstance(value, Tensor) for value in values):
        return reduce(minimum if source.name == "affine.min" else maximum, [as_tensor(value) for value in values])
    return as_tensor(reduce(smaller if source.name == "affine.min" else larger, values))
