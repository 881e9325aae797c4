"""Ops that draw random numbers. The same seed gives the same numbers, which are not those of a card's generator."""

import math

from tilewright.dtypes import F32, I64, DType, Shape
from tilewright.errors import require
from tilewright.frontends.mlir.table import Source
from tilewright.frontends.random import unit_uniform
from tilewright.frontends.ttir.elementwise import sort_along
from tilewright.frontends.ttir.table import as_float, require_indices, spells
from tilewright.ir import shapes, ttir
from tilewright.ir.tensor import Tensor, apply, arange, full, maximum, where


def _uniform(seed: int, shape: Shape, dtype: DType = F32) -> Tensor:
    return unit_uniform(full((), seed, I64), shape, dtype)


@spells("rand")
def rand(source: Source, *, size: Shape, low: float = 0, high: float = 1, seed: int = 0) -> Tensor:
    require(low < high, f"needs low to be below high, not {low} and {high}")
    shapes.require_shape(size, result=source.shape)
    drawn = _uniform(seed, size, source.dtype if source.dtype.is_float else F32) * (high - low) + low
    if not source.dtype.is_float:
        return apply(ttir.Floor, drawn).to(source.dtype)
    rounded = drawn.to(source.dtype)
    return where(rounded < high, rounded, low)


@spells("dropout")
def dropout(source: Source, input: Tensor, *, prob: float = 0, scale: float = 1, seed: int = 0) -> Tensor:
    """What is kept is multiplied by ``scale``, not by one over its share."""
    require(0 <= prob <= 1, f"needs a probability from 0 to 1, not {prob}")
    require(scale > 0, f"needs a positive scale, not {scale}")
    require(2 <= input.rank <= 4, f"needs an input of rank 2 to 4, not {input.rank}")
    return where(_uniform(seed, input.shape) < prob, 0, as_float(input) * scale).to(input.dtype)


@spells("sampling")
def sampling(
    source: Source, input_values: Tensor, input_indices: Tensor, k: Tensor, p: Tensor, temp: Tensor, *, seed: int = 0
) -> Tensor:
    """Draws from the fewest of a user's ``k`` best candidates that hold over ``p``. ``temp`` multiplies the logits."""
    shapes.require_rank(2, input_values=input_values.shape)
    users, count = input_values.shape
    shapes.require_shape(input_values.shape, input_indices=input_indices.shape)
    shapes.require_shape((users,), k=k.shape, p=p.shape, temp=temp.shape)
    require_indices(input_indices=input_indices, k=k)
    k, p, temp = k.to(I64).unsqueeze(1), p.to(F32).unsqueeze(1), temp.to(F32).unsqueeze(1)
    logits, order = sort_along(input_values.to(F32), 1, descending=True)
    is_candidate = (arange(count) < maximum(k, 1)) & (logits > -math.inf)
    shares = apply(ttir.Softmax, where(is_candidate, logits * temp, F32.lowest), dimension=1)
    before = apply(ttir.Cumsum, shares, dim=1) - shares
    ends = apply(ttir.Cumsum, where(before <= p, shares, 0), dim=1)
    place = (ends < _uniform(seed, (users, 1)) * ends.slice(1, -1, None)).to(I64).sum(1, keep=True)
    chosen = apply(ttir.Gather, input_indices, apply(ttir.Gather, order, place, dim=1), dim=1)
    return chosen.reshape(users).to(source.dtype)
