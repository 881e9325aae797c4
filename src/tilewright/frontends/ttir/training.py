"""Attention with its gradient, and the optimizer's step."""

import math
from typing import Any

from tilewright.errors import UnsupportedError, require
from tilewright.frontends.mlir.table import Source
from tilewright.frontends.ttir.attention import distances
from tilewright.frontends.ttir.table import Maybe, as_declared, as_float, shape_of, spells
from tilewright.ir import shapes
from tilewright.ir.formulas import exp, log, sqrt
from tilewright.ir.tensor import Tensor, matmul, maximum, repeated, where


def _as_heads(x: Tensor) -> Tensor:
    require(x.rank >= 2, f"needs operands of rank 2 or more, not {x.rank}")
    return as_float(x).with_rank(4) if x.rank <= 4 else as_float(x).reshape(math.prod(x.shape[:-3]), *x.shape[-3:])


def _scores(query: Tensor, key: Tensor, value: Tensor, mask: Maybe, mask_type: str, dropout: float) -> Tensor:
    require(mask_type in ("none", "causal", "arbitrary"), f"has no mask type {mask_type}")
    require((mask is not None) == (mask_type == "arbitrary"), "takes a mask if, and only if, its type is arbitrary")
    if dropout:
        raise UnsupportedError("it has no dropout, so dropout_probability must be 0")
    shapes.attention(query.shape, key.shape, key.shape, None, None, is_causal=False)
    shapes.require_shape((*key.shape[:3], value.shape[3]), value=value.shape)
    require(query.shape[2] == key.shape[2], "needs as many keys as queries")
    shapes.require_shape((1, 1, query.shape[2], key.shape[2]), mask=shape_of(mask))
    scores = matmul(query, _for_each_head(key, query).transpose()) * (1 / math.sqrt(query.shape[3]))
    if mask_type == "causal":
        return where(distances(query, key) >= 0, scores, -math.inf)
    return scores if mask is None else scores + mask.to(scores.dtype)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return repeated(x.to(query.dtype), 1, query.shape[1] // x.shape[1])


@spells("sdpa_fw")
def attention_forward(
    source: Source,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Maybe = None,
    *,
    mask_type: str = "causal",
    dropout_probability: float = 0,
    return_intermediates: bool = False,
) -> list[Tensor]:
    """The intermediates are each row's log-sum-exp, repeated across a tile."""
    rows, (query, key, value) = query.shape[:-1], map(_as_heads, (query, key, value))
    scores = _scores(query, key, value, attention_mask, mask_type, dropout_probability)
    largest = scores.max(-1, keep=True)
    totals = largest + log(exp(scores - largest).sum(-1, keep=True))
    attended = matmul(exp(scores - totals), _for_each_head(value, query)).reshape(*rows, value.shape[3])
    return as_declared(source, attended, *[totals.reshape(*rows, 1).expand(*rows, shapes.TILE)] * return_intermediates)


@spells("sdpa_bw", operands="grad_output attn_output query key value intermediates attention_mask?")
def attention_backward(
    source: Source, *operands: Any, mask_type: str = "arbitrary", dropout_probability: float = 0
) -> list[Tensor]:
    grad_output, attn_output, *given, intermediates, attention_mask = operands
    query, key, value = map(_as_heads, given)
    grad, attended, totals = (_as_heads(x).to(query.dtype) for x in (grad_output, attn_output, intermediates))
    scores = _scores(query, key, value, attention_mask, mask_type, dropout_probability)
    shapes.require_shape((*query.shape[:3], value.shape[3]), grad_output=grad.shape, attn_output=attended.shape)
    shapes.require_shape((*query.shape[:3], totals.shape[3]), intermediates=totals.shape)
    weights = exp(scores - totals.slice(3, 0, 1))
    slopes = matmul(grad, _for_each_head(value, query).transpose()) - (grad * attended).sum(-1, keep=True)
    slopes = weights * slopes * (1 / math.sqrt(query.shape[3]))

    def shared(x: Tensor) -> Tensor:
        return x.reshape(*key.shape[:2], query.shape[1] // key.shape[1], *x.shape[2:]).sum(2)

    gradients = (
        matmul(slopes, _for_each_head(key, query)),
        shared(matmul(slopes.transpose(), query)),
        shared(matmul(weights.transpose(), grad)),
    )
    return as_declared(source, *(each.reshape(*x.shape) for each, x in zip(gradients, given, strict=True)))


@spells("adamw")
def adamw(
    source: Source,
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    max_exp_avg_sq: Tensor | None = None,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    beta1_pow: float,
    beta2_pow: float,
    epsilon: float,
    weight_decay: float,
) -> list[Tensor]:
    """Rounds to nearest, even if ``stochastic_rounding`` is set."""
    shapes.require_shape(param.shape, grad=grad.shape, exp_avg=exp_avg.shape, exp_avg_sq=exp_avg_sq.shape)
    shapes.require_shape(param.shape, max_exp_avg_sq=shape_of(max_exp_avg_sq))
    require(beta1_pow < 1 and beta2_pow < 1, "needs beta1_pow and beta2_pow below 1")
    updated = [x for x in (param, exp_avg, exp_avg_sq, max_exp_avg_sq) if x]
    param = as_float(param)
    grad = grad.to(param.dtype)
    mean = exp_avg.to(param.dtype) * beta1 + grad * (1 - beta1)
    squares = [exp_avg_sq.to(param.dtype) * beta2 + grad * grad * (1 - beta2)]
    squares += [maximum(max_exp_avg_sq.to(param.dtype), squares[0])] if max_exp_avg_sq else []
    step = mean / (1 - beta1_pow) / (sqrt(squares[-1] / (1 - beta2_pow)) + epsilon)
    stepped = param - (step + param * weight_decay) * lr
    return [new.to(old.dtype) for new, old in zip((stepped, mean, *squares), updated, strict=True)]
