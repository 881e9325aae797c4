"""Normalisations, which stay whole. The statistics that the native forms also return are separate ops."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.dtypes import Shape
from tilewright.frontends.torch.ops.reductions import moments
from tilewright.frontends.torch.table import Call, aten, lowers
from tilewright.ir import ttir
from tilewright.ir.formulas import rsqrt
from tilewright.ir.tensor import Tensor, apply, full

Maybe = Tensor | None


def _statistics(x: Tensor, dims: Sequence[int], epsilon: float) -> list[Tensor]:
    variance, mean = moments(x, dims)
    return [mean, rsqrt(variance + epsilon)]


@lowers(aten.layer_norm)
def layer_norm(call: Call, x: Tensor, shape: Shape, weight: Maybe, bias: Maybe, eps: float, *_: Any) -> Tensor:
    return apply(ttir.LayerNorm, x, weight, bias, normalized_shape=shape, epsilon=eps)


@lowers(aten.native_layer_norm)
def native_layer_norm(call: Call, x: Tensor, shape: Shape, weight: Maybe, bias: Maybe, eps: float) -> Any:
    return [layer_norm(call, x, shape, weight, bias, eps), *_statistics(x, range(-len(shape), 0), eps)]


@lowers(aten.rms_norm)
def rms_norm(call: Call, x: Tensor, shape: Shape, weight: Maybe, eps: float | None) -> Tensor:
    eps = float(np.finfo(x.dtype.widened.numpy).eps) if eps is None else eps
    return apply(ttir.RMSNorm, x, weight, None, normalized_shape=shape, epsilon=eps)


@lowers(aten.group_norm)
def group_norm(call: Call, x: Tensor, groups: int, weight: Maybe, bias: Maybe, eps: float, *_: Any) -> Tensor:
    image = x.reshape(*x.shape, *(1,) * (4 - x.rank))
    y = apply(ttir.GroupNorm, image, None, weight, bias, num_groups=groups, epsilon=eps, channel_dim=1)
    return y.reshape(*x.shape)


@lowers(aten.native_group_norm)
def native_group_norm(call: Call, x: Tensor, weight: Maybe, bias: Maybe, *settings: Any) -> list[Tensor]:
    batch, channels, area, groups, eps = settings
    statistics = _statistics(x.reshape(batch, groups, channels // groups * area), [2], eps)
    return [group_norm(call, x, groups, weight, bias, eps), *(each.reshape(batch, groups) for each in statistics)]


def _normalise(x: Tensor, weight: Maybe, bias: Maybe, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    weight, bias = weight or full(mean.shape, 1, mean.dtype), bias or full(mean.shape, 0, mean.dtype)
    image = x if x.rank <= 5 else x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    y = apply(ttir.BatchNormInference, image, weight, bias, mean, variance, epsilon=eps, dimension=1)
    return y.reshape(*x.shape)


@lowers(aten.native_batch_norm, aten._native_batch_norm_legit_functional)
def native_batch_norm(call: Call, x: Tensor, weight: Maybe, bias: Maybe, *settings: Any) -> list[Tensor | None]:
    """The result, the batch's mean and inverse deviation, then the new running statistics if the op returns them."""
    running_mean, running_variance, training, momentum, eps = settings
    if not training:
        normalised = _normalise(x, weight, bias, running_mean, running_variance, eps)
        return [normalised, None, None, running_mean, running_variance][: len(call.results)]
    variance, mean = (each.reshape(x.shape[1]) for each in moments(x, [0, *range(2, x.rank)]))
    scale = rsqrt(variance + eps)
    normal = (x.widen() - mean.along(1, x.rank)) * scale.along(1, x.rank)  # as the backward pass has it
    normal = normal * weight.to(normal.dtype).along(1, x.rank) if weight else normal
    results: list[Tensor | None] = [normal + bias.to(normal.dtype).along(1, x.rank) if bias else normal, mean, scale]
    if len(call.results) > len(results):
        count = math.prod(x.shape) // x.shape[1]
        for running, seen in (running_mean, mean), (running_variance, variance * count / (count - 1)):
            results.append(running.to(seen.dtype) * (1 - momentum) + seen * momentum)
    return results[: len(call.results)]


@lowers(aten.batch_norm)
def batch_norm(call: Call, x: Tensor, weight: Maybe, bias: Maybe, *settings: Any) -> Tensor | None:
    return native_batch_norm(call, x, weight, bias, *settings[:5])[0]


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm_no_training(call: Call, x: Tensor, weight: Maybe, bias: Maybe, *settings: Any) -> Any:
    mean, variance, momentum, eps = settings
    return native_batch_norm(call, x, weight, bias, mean, variance, False, momentum, eps)


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_no_statistics(call: Call, x: Tensor, weight: Maybe, bias: Maybe, *settings: Any) -> Any:
    return native_batch_norm(call, x, weight, bias, None, None, *settings)


def _standardized_backward(grad: Tensor, normal: Tensor, dims: Sequence[int]) -> Tensor:
    """With respect to the input, but for the factor of its inverse deviation."""
    count = math.prod(grad.shape[dim] for dim in dims)
    return grad - grad.sum(dims, keep=True) / count - normal * ((grad * normal).sum(dims, keep=True) / count)


@lowers(aten.native_layer_norm_backward)
def layer_norm_backward(call: Call, grad: Tensor, x: Tensor, shape: Shape, *saved: Any) -> list[Tensor]:
    mean, scale, weight, _bias, _wanted = saved
    rows, grad = x.rank - len(shape), grad.widen()
    mean, scale = (each.to(grad.dtype).reshape(*x.shape[:rows], *(1,) * len(shape)) for each in (mean, scale))
    normal = (x.widen() - mean) * scale
    inner = _standardized_backward(grad * weight.to(grad.dtype) if weight else grad, normal, range(rows, x.rank))
    return [inner * scale, *(each.sum(range(rows)) if rows else each for each in (grad * normal, grad))]


@lowers(aten.native_batch_norm_backward)
def batch_norm_backward(call: Call, grad: Tensor, x: Tensor, weight: Maybe, *saved: Any) -> list[Tensor]:
    running_mean, running_variance, mean, scale, training, eps, _wanted = saved
    dims, grad = [0, *range(2, x.rank)], grad.widen()
    mean, scale = (mean, scale) if training else (running_mean, rsqrt(running_variance.widen() + eps))
    mean, scale = (each.to(grad.dtype).along(1, x.rank) for each in (mean, scale))
    normal = (x.widen() - mean) * scale
    inner = _standardized_backward(grad, normal, dims) if training else grad
    factor = scale * weight.to(grad.dtype).along(1, x.rank) if weight else scale
    return [inner * factor, *(each.sum(dims, keep=True).reshape(x.shape[1]) for each in (grad * normal, grad))]


@lowers(aten._weight_norm_interface_backward)
def weight_norm_backward(call: Call, grad: Tensor, direction: Tensor, gain: Tensor, length: Tensor, dim: int) -> Any:
    others, grad = [each for each in range(grad.rank) if each != dim], grad.widen()
    unit = direction.widen() / length.widen()
    along = (grad * unit).sum(others, keep=True) if others else grad * unit
    return [(grad - unit * along) * (gain.widen() / length.widen()), along]
