"""The norms."""

from collections.abc import Sequence
from typing import Any

from tilewright.graph.decompose.table import decomposes
from tilewright.graph.rewrite import kind_of
from tilewright.ir import shapes, ttir
from tilewright.ir.definition import as_written
from tilewright.ir.tensor import Tensor, apply


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _rms_scaled(x: Tensor, dims: Sequence[int], epsilon: float) -> Tensor:
    return x * apply(ttir.Rsqrt, (x * x).mean(dims, keep=True) + as_written(epsilon))


def _standardized(x: Tensor, dims: Sequence[int], epsilon: float) -> Tensor:
    """Two passes, since the mean of squares less the squared mean cancels badly."""
    return _rms_scaled(x - x.mean(dims, keep=True), dims, epsilon)


@decomposes(ttir.LayerNorm, ttir.RMSNorm)
def trailing_norm(
    out: Tensor, x: Tensor, *factors: Tensor | None, normalized_shape: Sequence[int], epsilon: float
) -> Tensor:
    scaled = _standardized if kind_of(out) is ttir.LayerNorm else _rms_scaled
    return _affine(scaled(x.widen(), range(-len(normalized_shape), 0), epsilon), *factors).to(out.dtype)


@decomposes(ttir.GroupNorm)
def group_norm(out: Tensor, x: Tensor, _mask: Tensor | None, *factors: Tensor | None, **settings: Any) -> Tensor:
    dim, num_groups = shapes.axis(settings["channel_dim"], x.rank), settings["num_groups"]
    grouped = x.widen().reshape(*x.shape[:dim], num_groups, x.shape[dim] // num_groups, *x.shape[dim + 1 :])
    normal = _standardized(grouped, [each for each in range(1, grouped.rank) if each != dim], settings["epsilon"])
    return _affine(normal.reshape(*x.shape), *(each and each.along(dim, x.rank) for each in factors)).to(out.dtype)


@decomposes(ttir.BatchNormInference)
def batch_norm(out: Tensor, x: Tensor, *statistics: Tensor, epsilon: float, dimension: int) -> Tensor:
    x = x.widen()
    scale, offset, mean, variance = (each.to(x.dtype).along(dimension, x.rank) for each in statistics)
    return ((x - mean) * (scale * apply(ttir.Rsqrt, variance + as_written(epsilon))) + offset).to(out.dtype)
