"""Softmax and the norms."""

from typing import Any

from tilewright.dtypes import Shape
from tilewright.frontends.mlir.table import Source
from tilewright.frontends.ttir.table import Maybe, as_declared, as_float, for_result, spells
from tilewright.ir import shapes, ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.tensor import Tensor, apply


def _normalize(source: Source, op: type[TableOp], x: Tensor, *others: Maybe, **settings: Any) -> Tensor:
    """Applies the op in a float type, and gives the type that the file declares."""
    x = for_result(source, x)
    return apply(op, x if x.dtype.is_float else as_float(x), *others, **settings).to(source.dtype)


@spells("softmax")
def softmax(source: Source, input: Tensor, *, dimension: int) -> Tensor:
    """Always the stable form."""
    return _normalize(source, ttir.Softmax, input, dimension=dimension, numericStable=True)


@spells("layer_norm", "rms_norm", operands="input weight? bias?")
def trailing_norm(source: Source, x: Tensor, *affine: Maybe, normalized_shape: Shape, epsilon: float = 1e-5) -> Tensor:
    op = ttir.RMSNorm if source.name == ttir.RMSNorm.name else ttir.LayerNorm
    return _normalize(source, op, x, *affine, normalized_shape=normalized_shape, epsilon=epsilon)


@spells("group_norm", operands="input input_mask? weight? bias?")
def group_norm(source: Source, *operands: Any, num_groups: int, epsilon: float = 1e-12, channel_dim: int = 3) -> Tensor:
    """The mask only helps a card's kernel to find the groups, so it is not read."""
    x, _, *affine = operands
    settings = {"num_groups": num_groups, "epsilon": epsilon, "channel_dim": channel_dim}
    return _normalize(source, ttir.GroupNorm, x, None, *affine, **settings)


@spells("batch_norm_inference", operands="operand scale offset mean variance")
def batch_norm(source: Source, *operands: Tensor, epsilon: float, dimension: int) -> Tensor:
    return _normalize(source, ttir.BatchNormInference, *operands, epsilon=epsilon, dimension=dimension)


def _moments(x: Tensor, dimension: int) -> tuple[Tensor, Tensor]:
    x, others = as_float(x), [dim for dim in range(x.rank) if dim != shapes.axis(dimension, x.rank)]
    centred = x - x.mean(others, keep=True)
    return x.mean(others), (centred * centred).mean(others)


@spells("batch_norm", older=True, operands="operand scale offset mean variance")
def old_batch_norm(source: Source, *operands: Tensor, epsilon: float, dimension: int, training: bool = False) -> Tensor:
    """With ``training``, it uses the batch's own statistics."""
    statistics = _moments(operands[0], dimension) if training else operands[3:]
    return batch_norm(source, *operands[:3], *statistics, epsilon=epsilon, dimension=dimension)


@spells("batch_norm_training", operands="operand scale offset running_mean running_variance")
def batch_norm_training(
    source: Source, *operands: Tensor, epsilon: float, dimension: int, momentum: float
) -> list[Tensor]:
    """Also gives the running statistics, moved towards the batch's mean and biased variance."""
    x, scale, offset, *running = operands
    shapes.batch_norm(x.shape, *(each.shape for each in running), dimension=dimension)
    seen = _moments(x, dimension)
    pairs = zip(running, seen, strict=True)
    moved = (old.to(new.dtype) * (1 - momentum) + new.reshape(*old.shape) * momentum for old, new in pairs)
    y = batch_norm(source, x, scale, offset, *seen, epsilon=epsilon, dimension=dimension)
    return as_declared(source, y, *moved)
