"""Softmax and the norms."""

from tilewright.dtypes import Shape
from tilewright.frontends.mlir.table import Source
from tilewright.frontends.ttir.table import as_declared, as_float, for_result, spells
from tilewright.ir import shapes, ttir
from tilewright.ir.tensor import Tensor, apply


def _floats(source: Source, x: Tensor) -> Tensor:
    x = for_result(source, x)
    return x if x.dtype.is_float else as_float(x)


@spells("softmax")
def softmax(source: Source, input: Tensor, *, dimension: int) -> Tensor:
    """Always the stable form."""
    return apply(ttir.Softmax, _floats(source, input), dimension=dimension, numericStable=True).to(source.dtype)


@spells("layer_norm", "rms_norm")
def trailing_norm(
    source: Source,
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    normalized_shape: Shape,
    epsilon: float = 1e-5,
) -> Tensor:
    op = ttir.RMSNorm if source.name == ttir.RMSNorm.name else ttir.LayerNorm
    y = apply(op, _floats(source, input), weight, bias, normalized_shape=normalized_shape, epsilon=epsilon)
    return y.to(source.dtype)


@spells("group_norm")
def group_norm(
    source: Source,
    input: Tensor,
    _input_mask: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_groups: int,
    epsilon: float = 1e-12,
    channel_dim: int = 3,
) -> Tensor:
    """The mask only helps a card's kernel to find the groups, so it is not read."""
    operands = _floats(source, input), None, weight, bias
    y = apply(ttir.GroupNorm, *operands, num_groups=num_groups, epsilon=epsilon, channel_dim=channel_dim)
    return y.to(source.dtype)


@spells("batch_norm_inference")
def batch_norm(
    source: Source,
    operand: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    dimension: int,
) -> Tensor:
    operands = _floats(source, operand), scale, offset, mean, variance
    return apply(ttir.BatchNormInference, *operands, epsilon=epsilon, dimension=dimension).to(source.dtype)


def _moments(x: Tensor, dimension: int) -> tuple[Tensor, Tensor]:
    x, others = as_float(x), [dim for dim in range(x.rank) if dim != shapes.axis(dimension, x.rank)]
    centred = x - x.mean(others, keep=True)
    return x.mean(others), (centred * centred).mean(others)


@spells("batch_norm", older=True)
def either_batch_norm(
    source: Source,
    operand: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    dimension: int,
    training: bool = False,
) -> Tensor:
    """With ``training``, it uses the batch's own statistics."""
    statistics = _moments(operand, dimension) if training else (mean, variance)
    return batch_norm(source, operand, scale, offset, *statistics, epsilon=epsilon, dimension=dimension)


@spells("batch_norm_training")
def batch_norm_training(
    source: Source,
    operand: Tensor,
    scale: Tensor,
    offset: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    *,
    epsilon: float,
    dimension: int,
    momentum: float,
) -> list[Tensor]:
    """Also gives the running statistics, moved towards the batch's mean and biased variance."""
    shapes.batch_norm(operand.shape, running_mean.shape, running_variance.shape, dimension=dimension)
    seen = _moments(operand, dimension)
    moved = (
        old.to(new.dtype) * (1 - momentum) + new.reshape(*old.shape) * momentum
        for old, new in zip((running_mean, running_variance), seen, strict=True)
    )
    y = batch_norm(source, operand, scale, offset, *seen, epsilon=epsilon, dimension=dimension)
    return as_declared(source, y, *moved)
