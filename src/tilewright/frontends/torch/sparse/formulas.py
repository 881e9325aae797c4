"""The TTIR of what no ATen op on dense tensors stands for. Each function is itself the target of its nodes."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import mul
from typing import Any, TypeVar

from tilewright.dtypes import I64, Shape
from tilewright.ir import sparse, ttir
from tilewright.ir.tensor import Tensor, apply, concat, full, where
from tilewright.runtime.formats import Format

_F = TypeVar("_F", bound=Callable[..., Tensor])
FORMULAS: set[Any] = set()


def _formula(function: _F) -> _F:
    FORMULAS.add(function)
    return function


@_formula
def from_parts(parts: Sequence[Tensor], form: Format, shape: Shape, is_weight: bool = False) -> Tensor:
    return sparse.assemble(form.encoding(len(shape)).loose, tuple(shape), parts, weight=is_weight)


@_formula
def from_coordinates(indices: Tensor, values: Tensor, form: Format, shape: Shape) -> Tensor:
    positions = concat([full((1,), end, I64) for end in (0, values.shape[0])], 0)
    return from_parts([positions, *(indices.narrow(0, dim, 1) for dim in range(indices.shape[0])), values], form, shape)


@_formula
def part(x: Tensor) -> Tensor:
    """In eager it shares a sparse tensor's memory, so the model must not write it."""
    return x


@_formula
def converted(x: Tensor, form: Format) -> Tensor:
    return sparse.convert(x, form.encoding(x.rank).canonical)


@_formula
def marked(x: Tensor) -> Tensor:
    """A sparse value stays a formula, and gets its format only if it is returned."""
    return x


@_formula
def as_dense(x: Tensor) -> Tensor:
    return sparse.convert(x, None)


@_formula
def sampled(pattern: Tensor, x: Tensor) -> Tensor:
    return where(sparse.stored(pattern), x, 0)


@_formula
def softmax(x: Tensor, dim: int, is_log: bool) -> Tensor:
    """An absent entry counts as minus infinity."""
    wide = x.widen()
    shifted = wide - where(sparse.stored(x), wide, -math.inf).max(dim, keep=True)
    total = (powers := sampled(x, apply(ttir.Exp, shifted))).sum(dim, keep=True)
    return sampled(x, shifted - apply(ttir.Log, total) if is_log else powers / total).to(x.dtype)


@_formula
def contracted(operands: Sequence[Tensor], terms: Sequence[str], kept: str) -> Tensor:
    """The sum, over each label that is not kept, of the product of all the operands."""
    labels = list(dict.fromkeys("".join(terms)))

    def spread(x: Tensor, term: str) -> Tensor:
        x = x.widen().permute(*(term.index(label) for label in labels if label in term))
        return reduce(Tensor.unsqueeze, (dim for dim, label in enumerate(labels) if label not in term), x)

    product = reduce(mul, map(spread, operands, terms))
    summed, left = [dim for dim, x in enumerate(labels) if x not in kept], [x for x in labels if x in kept]
    return (product.sum(summed) if summed else product).permute(*map(left.index, kept)).to(operands[0].dtype)
