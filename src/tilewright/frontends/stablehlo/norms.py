"""Batch normalization, and its gradient."""

from tilewright.errors import require
from tilewright.frontends.mlir.attributes import FLOATS, dimension, require_kind
from tilewright.frontends.mlir.table import Source, reads
from tilewright.ir import formulas as f
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor, apply


def _feature(source: Source, x: Tensor, *vectors: Tensor) -> tuple[int, list[int]]:
    """The feature dimension, and the others."""
    require_kind(FLOATS, x, *vectors)
    dim = dimension(source, "feature_index", x.rank)
    require(all(each.shape == (x.shape[dim],) for each in vectors), f"needs vectors of {x.shape[dim]} features")
    return dim, [other for other in range(x.rank) if other != dim]


def _sum(x: Tensor, dims: list[int]) -> Tensor:
    return x.sum(dims, keep=True) if dims else x


@reads("stablehlo.batch_norm_inference")
def inference(source: Source, x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    dim, _ = _feature(source, x, scale, offset, mean, variance)
    epsilon = source.settings["epsilon"]
    return apply(ttir.BatchNormInference, x, scale, offset, mean, variance, epsilon=epsilon, dimension=dim)


@reads("stablehlo.batch_norm_training")
def training(source: Source, x: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
    _, others = _feature(source, x, scale, offset)
    wide, count = x.widen(), x.size // max(scale.size, 1)
    mean = _sum(wide, others) / count
    variance = _sum((wide - mean) * (wide - mean), others) / count
    moments = [each.reshape(scale.size) for each in (mean, variance)]
    return [each.to(x.dtype) for each in (inference(source, wide, scale.widen(), offset.widen(), *moments), *moments)]


@reads("stablehlo.batch_norm_grad")
def gradient(source: Source, x: Tensor, scale: Tensor, mean: Tensor, variance: Tensor, grad: Tensor) -> list[Tensor]:
    dim, others = _feature(source, x, scale, mean, variance)
    require((grad.shape, grad.dtype) == (x.shape, x.dtype), "needs a gradient of its operand's type")
    scale, mean, variance = (each.widen().along(dim, x.rank) for each in (scale, mean, variance))
    grad, spread = grad.widen(), f.rsqrt(variance + source.settings["epsilon"])
    normal, count = (x.widen() - mean) * spread, x.size // max(scale.size, 1)
    of_scale, of_offset = _sum(grad * normal, others), _sum(grad, others)
    of_x = scale * spread * (grad - (of_offset + normal * of_scale) / count)
    return [each.to(x.dtype) for each in (of_x, of_scale.reshape(scale.size), of_offset.reshape(scale.size))]
