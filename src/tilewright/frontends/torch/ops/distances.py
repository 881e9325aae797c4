"""Distances between rows, and their gradients."""

import math

import numpy as np

from tilewright.frontends.torch.ops.indexing import take
from tilewright.frontends.torch.ops.reductions import norm
from tilewright.frontends.torch.ops.scatter import put
from tilewright.frontends.torch.table import Call, aten, lowers
from tilewright.ir import ttir
from tilewright.ir.formulas import power
from tilewright.ir.tensor import Tensor, apply, constant, full, where


def _differences(a: Tensor, b: Tensor) -> Tensor:
    return a.widen().unsqueeze(-2) - b.widen().unsqueeze(-3)


def _pairs(count: int) -> list[Tensor]:
    return [constant(rows.astype(np.int64)) for rows in np.triu_indices(count, 1)]


def _pulls(grad: Tensor, difference: Tensor, order: float, distance: Tensor) -> Tensor:
    """The gradient of each difference. Where a norm has no slope, eager takes 0."""
    grad, distance = grad.widen().unsqueeze(-1), distance.widen().unsqueeze(-1)
    sign = apply(ttir.Sign, difference)
    if order in (0, 1):
        return grad * sign * order
    if math.isinf(order):
        largest = abs(difference).max(-1, keep=True)  # the distance may have been rounded
        return where(abs(difference).eq(largest), grad * sign, 0)
    slope = difference / distance if order == 2 else sign * power(abs(difference) / distance, order - 1)
    return where(difference.eq(0) | distance.eq(0), 0, grad * slope)


@lowers(aten._cdist_forward)
def distances(call: Call, a: Tensor, b: Tensor, order: float, _mode: object) -> Tensor:
    return norm(_differences(a, b), order, [-1])


@lowers(aten._cdist_backward)
def distances_backward(call: Call, grad: Tensor, a: Tensor, b: Tensor, order: float, distance: Tensor) -> Tensor:
    return _pulls(grad, _differences(a, b), order, distance).sum(-2) if grad.size else full(call.shape, 0, a.dtype)


@lowers(aten._pdist_forward)
def pairwise_distances(call: Call, x: Tensor, order: float) -> Tensor:
    first, second = (take(x.widen(), 0, rows) for rows in _pairs(x.shape[0]))
    return norm(first - second, order, [-1])


@lowers(aten._pdist_backward)
def pairwise_distances_backward(call: Call, grad: Tensor, x: Tensor, order: float, distance: Tensor) -> Tensor:
    first, second = _pairs(x.shape[0])
    pulls = _pulls(grad, take(x.widen(), 0, first) - take(x.widen(), 0, second), order, distance)
    return put(put(full(x.shape, 0, pulls.dtype), 0, first, pulls, "sum"), 0, second, -pulls, "sum")
