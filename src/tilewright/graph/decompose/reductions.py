"""The reductions that take more than one pass."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.dtypes import I32, I64
from tilewright.graph.decompose.table import decomposes
from tilewright.ir import host, shapes, ttir
from tilewright.ir.formulas import running_argmax
from tilewright.ir.parameters.sizes import most
from tilewright.ir.tensor import Tensor, apply, arange, where


@decomposes(ttir.Mean)
def mean(out: Tensor, x: Tensor, *, keep_dim: bool, dim_arg: Sequence[int] | None) -> Tensor:
    count = math.prod(x.shape[dim] for dim in shapes.axes(dim_arg, x.rank))
    return ((x.widen() if x.dtype.is_float else x.to(I64)).sum(dim_arg, keep_dim) / count).to(out.dtype)


@decomposes(ttir.Argmax)
def argmax(out: Tensor, x: Tensor, *, keep_dim: bool, dim_arg: Sequence[int] | None) -> Tensor:
    """The first place that holds the maximum, or a NaN."""
    dims = shapes.axes(dim_arg, x.rank)
    shape = tuple(size if dim in dims else 1 for dim, size in enumerate(x.shape))
    count = math.prod(shape)
    places = arange(count, dtype=I32 if most(count) <= I32.highest else I64).reshape(*shape)
    wins = x.eq(x.max(dims, keep=True))
    wins = wins | x.ne(x) if x.dtype.is_float else wins
    return where(wins, places, count).reduce(ttir.Min, dims, keep_dim).to(out.dtype)


@decomposes(ttir.Softmax)
def softmax(out: Tensor, x: Tensor, *, dimension: int, **_: Any) -> Tensor:
    x = x.widen()
    powers = apply(ttir.Exp, x - x.max(dimension, keep=True))
    return (powers * (1 / powers.sum(dimension, keep=True))).to(out.dtype)


decomposes(host.RunningArgmax)(lambda out, x, dim: running_argmax(x, dim=dim))
