"""Bags of embeddings, and the gradients of lookups, such as that of a class in a loss."""

import math
from typing import Any

from tilewright.dtypes import I64
from tilewright.frontends.torch.ops.indexing import take
from tilewright.frontends.torch.ops.reductions import norm
from tilewright.frontends.torch.ops.scatter import OVERWRITE, put, scatter_at
from tilewright.frontends.torch.table import Call, aten, lowers
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor, apply, arange, full, maximum, where

_SUM, _MEAN, _MAX = range(3)  # the modes of a bag
_LOSS_MEAN = 1


@lowers(aten.embedding_dense_backward)
def embedding_backward(call: Call, grad: Tensor, indices: Tensor, rows: int, padding: int, by_count: bool) -> Tensor:
    grad = where(indices.eq(padding).unsqueeze(-1), 0, grad.widen()) if padding >= 0 else grad.widen()
    total = put(full(call.shape, 0, grad.dtype), 0, indices, grad, "sum")
    if by_count:
        total = total / maximum(put(full((rows, 1), 0, grad.dtype), 0, indices, 1, "sum"), 1)
    return total


@lowers(aten.embedding_renorm)
def embedding_renorm(call: Call, table: Tensor, indices: Tensor, limit: float, order: float) -> Tensor:
    rows = take(table, 0, indices).widen()
    length = norm(rows, order, [-1], keep=True)
    return put(table, 0, indices, where(length > limit, rows * (limit / (length + 1e-7)), rows), OVERWRITE)


def _bags(count: int, offsets: Tensor) -> Tensor:
    """The bag of each of so many indices."""
    return apply(ttir.Cumsum, put(full((count + 1,), 0, I64), 0, offsets, 1, "sum"), dim=0).slice(0, 0, count) - 1


def _are_even(offsets: Tensor, bags: int, count: int) -> bool:
    """Whether the bags are known to be of one size, as the rows of a matrix of indices are."""
    made = offsets.value.owner
    return isinstance(made, ttir.Arange) and made.settings["start"] == 0 and made.settings["step"] * bags == count


@lowers(aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(call: Call, table: Tensor, indices: Tensor, offsets: Tensor, *settings: Any) -> list[Tensor | None]:
    """The bags, then what the gradient needs: each index's bag, each bag's size, and which row gave each maximum."""
    mode, weights, padding = settings[1], settings[3], settings[5] if len(settings) > 5 else None
    (bags, width), count = call.shape, indices.size
    indices, reduce = indices.reshape(count).to(I64), ("sum", "mean", "max")[mode]
    # One more bag collects the padding and whatever follows the last offset.
    bag = own = _bags(count, offsets)
    if padding is not None:
        # The public op counts a negative index from the end; in the others, -1 means no padding.
        wraps = call.node.target is aten.embedding_bag.padding_idx
        bag = where(indices.eq(padding % table.shape[0] if wraps else padding), bags, bag)
    rows = take(table, 0, indices).widen()
    rows = rows if weights is None else rows * weights.widen().reshape(count, 1)
    sizes = put(full((bags + 1, 1), 0, I64), 0, bag, 1, "sum")
    total = put(full((bags + 1, width), -math.inf if reduce == "max" else 0, rows.dtype), 0, bag, rows, reduce)
    if padding is None and reduce != "max" and _are_even(offsets, bags, count):
        total = rows.reshape(bags, count // bags, width).sum(1).pad({0: (0, 1)})
    winners = sizes
    if reduce == "max" and count:
        attaining = where(rows.eq(take(total, 0, bag)), arange(count).unsqueeze(1), count - 1)
        first = put(full(total.shape, count - 1, I64), 0, bag, attaining, "min")
        winners = where(sizes.eq(0), 0, take(indices, 0, first))
    total = where(sizes.eq(0), 0, total / sizes.to(total.dtype) if reduce == "mean" else total)
    results = (total, own, sizes, winners)
    return [
        spec and each.reshape(each.size).pad({0: (0, spec.size - each.size)}).reshape(*spec.shape)
        for each, spec in zip(results, call.results, strict=True)
    ]


def _of_each_index(grad: Tensor, indices: Tensor, offsets: Tensor, padding: int) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of each index's bag; which bag that is, or one more for padding; and the size of each bag."""
    bags, indices = grad.shape[0], indices.reshape(indices.size)
    bag = where(indices.eq(padding), bags, _bags(indices.size, offsets))
    return take(grad.widen().pad({0: (0, 1)}), 0, bag), bag, put(full((bags + 1, 1), 0, I64), 0, bag, 1, "sum")


@lowers(aten._embedding_bag_backward)
def embedding_bag_backward(call: Call, grad: Tensor, indices: Tensor, offsets: Tensor, *settings: Any) -> Tensor:
    """The bags are found again, since eager's forward op leaves them out where it can."""
    _, _, winners, rows, by_count, mode, _, weights, padding = settings
    shares, bag, sizes = _of_each_index(grad, indices, offsets, padding)
    if mode == _MAX:
        won = where(sizes.slice(0, 0, -1).eq(0), 0, grad.widen())
        return scatter_at(full(call.shape, 0, won.dtype), 0, winners.slice(0, 0, grad.shape[0]), won, "sum")
    shares = shares / take(sizes, 0, bag).to(shares.dtype) if mode == _MEAN else shares
    shares = shares if weights is None else shares * weights.widen().reshape(indices.size, 1)
    return embedding_backward(call, shares, indices.reshape(indices.size), rows, -1, by_count)


@lowers(aten._embedding_bag_per_sample_weights_backward)
def embedding_bag_weights_backward(
    call: Call, grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, _: Any, _mode: int, padding: int
) -> Tensor:
    shares = _of_each_index(grad, indices, offsets, padding)[0]
    return (shares * take(table, 0, indices.reshape(indices.size)).widen()).sum(1).reshape(*call.shape)


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def likelihood_backward(
    call: Call, grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, *settings: Any
) -> Tensor:
    """Torch's own decomposition would scatter."""
    reduction, ignored, total_weight = settings
    classes = min(1, x.rank - 1)
    counted, grad = target.ne(ignored), grad.widen()
    grad = grad / total_weight.widen() if reduction == _LOSS_MEAN else grad
    grad = grad * take(weight, 0, where(counted, target, 0)).widen() if weight else grad
    chosen = target.unsqueeze(classes).eq(arange(x.shape[classes], dtype=target.dtype).along(classes, x.rank))
    return where(chosen & counted.unsqueeze(classes), -(grad.unsqueeze(classes) if grad.rank else grad), 0)
