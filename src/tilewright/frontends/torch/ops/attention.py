"""Scaled dot-product attention, kept whole wherever TTIR's op can express it."""

import math
from typing import Any

from tilewright.dtypes import BOOL, F64, Shape
from tilewright.frontends.torch.ops.activations import safe_softmax_of
from tilewright.frontends.torch.ops.layout import diagonals
from tilewright.frontends.torch.ops.random import drop
from tilewright.frontends.torch.ops.reductions import logsumexp
from tilewright.frontends.torch.table import Call, aten, lowers
from tilewright.ir import ttir
from tilewright.ir.formulas import exp
from tilewright.ir.parameters.sizes import most
from tilewright.ir.tensor import Tensor, apply, concat, matmul, where

_MOST_STORED_SCORES = 512 * 512  # for each head


def _with_causality(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
    past = diagonals(query.shape[-2], key.shape[-2]) <= 0
    return past if mask is None else past & mask if mask.dtype is BOOL else where(past, mask, -math.inf)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Repeats the heads of a key or value that groups of queries share."""
    if min(x.rank, query.rank) < 3 or x.shape[-3] == 1 or x.shape[-3] >= query.shape[-3]:
        return x
    *batch, heads, length, size = x.shape
    shared = x.unsqueeze(-3).expand(*batch, heads, query.shape[-3] // heads, length, size)
    return shared.reshape(*batch, query.shape[-3], length, size)


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = matmul(query.widen(), _for_each_head(key, query).widen().transpose()) * scale
    return _masked(scores, _with_causality(mask, query, key) if causal else mask)


def _masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return scores
    return where(mask, scores, -math.inf) if mask.dtype is BOOL else scores + mask.to(scores.dtype)


def _as_rank_4(x: Tensor, batch: Shape) -> Tensor:
    x = x.with_rank(len(batch) + 3)
    return x.expand(*batch, *x.shape[-3:]).reshape(math.prod(batch), *x.shape[-3:])


def _attend(shape: Shape, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *settings: Any) -> Tensor:
    causal, scale = settings
    batch = shape[:-3]
    if causal and (mask is not None or query.shape[-2] != key.shape[-2]):
        mask, causal = _with_causality(mask, query, key), False
    if mask is not None:
        mask = mask.with_rank(4) if len(batch) <= 1 else _as_rank_4(mask, batch)
        mask = mask.expand(*mask.shape[:-1], key.shape[-2])
    if query.dtype is F64:  # the op holds its scale in 32 bits
        query, scale = query * scale, 1.0
    operands = (_as_rank_4(each, batch) for each in (query.expand(*shape), key, value))
    return apply(ttir.Attention, *operands, mask, is_causal=causal, scale=scale).reshape(*shape)


def _scale(query: Tensor, given: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1] or 1) if given is None else given


@lowers(aten.scaled_dot_product_attention)
def attention(call: Call, query: Tensor, key: Tensor, value: Tensor, *settings: Any, scale: Any, **_: Any) -> Tensor:
    mask, dropout_rate, causal = settings
    if key.shape == value.shape and key.size and not dropout_rate:
        return _attend(call.shape, query, key, value, mask, causal, _scale(query, scale))
    weights = safe_softmax_of(_scores(query, key, mask, causal, _scale(query, scale)), -1)
    if dropout_rate:
        weights = drop(call, weights, dropout_rate, weights.shape)[0]
    return matmul(weights, _for_each_head(value, query).widen())


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def flash_attention(call: Call, query: Tensor, key: Tensor, value: Tensor, *settings: Any, **named: Any) -> Any:
    (dropout_rate, causal), mask, scale = settings, named["attn_mask"], _scale(query, named["scale"])
    totals = logsumexp(_scores(query, key, mask, causal, scale), [-1], False)
    attended = attention(call, query, key, value, mask, dropout_rate, causal, scale=scale)
    return [attended, where(totals.eq(-math.inf), 0, totals)]


def _through_one(parts: list[Tensor]) -> list[Tensor]:
    return concat(parts, -1).split(-1, [part.shape[-1] for part in parts])


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def flash_attention_backward(
    call: Call, grad: Tensor, *saved: Any, attn_mask: Tensor | None, scale: Any
) -> list[Tensor]:
    """The softmax is computed again whole, so that the forward pass need not give its totals.

    A long sequence's scores are made twice, by queries and by keys. Each gradient then needs only a few rows at a time.
    """
    query, key, value, attended, _totals, _dropout_rate, causal = saved
    grad, scale = grad.widen(), _scale(query, scale)
    scores = _scores(query, key, attn_mask, causal, scale)
    largest = scores.max(-1, keep=True)
    largest = where(largest.eq(-math.inf), 0, largest)
    total = (powers := exp(scores - largest)).sum(-1, keep=True)
    share, drift = where(total.eq(0), 0, 1 / total), (grad * attended.widen()).sum(-1, keep=True)
    keys, values = (_for_each_head(x, query).widen() for x in (key, value))
    slopes = powers * share * (matmul(grad, values.transpose()) - drift) * scale
    of_query = matmul(slopes, keys)
    if most(query.shape[-2]) * most(key.shape[-2]) <= _MOST_STORED_SCORES:
        of_key, of_value = matmul(slopes.transpose(), query.widen()), matmul((powers * share).transpose(), grad)
    else:
        # A kernel has one result, so what each pass gives is joined.
        of_query, largest, share = _through_one([of_query, largest, share])
        mask = _with_causality(attn_mask, query, key) if causal else attn_mask
        scores = _masked(matmul(keys, query.widen().transpose()) * scale, mask and mask.with_rank(4).transpose())
        weights = exp(scores - largest.transpose()) * share.transpose()
        slopes = weights * (matmul(values, grad.transpose()) - drift.transpose()) * scale
        of_key, of_value = _through_one([matmul(slopes, query.widen()), matmul(weights, grad)])

    def shared(each: Tensor, x: Tensor) -> Tensor:
        batch, heads, *rest = x.shape
        return each if each.shape == x.shape else each.reshape(batch, heads, each.shape[1] // heads, *rest).sum(2)

    return [of_query, shared(of_key, key), shared(of_value, value)]
