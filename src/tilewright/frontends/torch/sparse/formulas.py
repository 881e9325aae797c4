"""The TTIR of what no ATen op on dense tensors stands for. Each function is itself the target of its nodes."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import mul
from typing import Any, TypeVar

from tilewright.dtypes import I64, Shape
from tilewright.graph.sparse.forms import entry_by_entry, terms_of
from tilewright.ir import sparse, ttir
from tilewright.ir.tensor import Tensor, apply, arange, concat, full, maximum, where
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


@_formula
def masked(x: Tensor, mask: Tensor) -> Tensor:
    """Eager keeps a value for each time that the mask has its place."""
    counts = entry_by_entry(mask, lambda values: full(values.shape, 1, x.dtype))
    return x * counts if counts else sampled(mask, x)


@_formula
def diagonal(x: Tensor, offset: int, length: int) -> Tensor:
    rows, columns = arange(x.shape[0], offset).unsqueeze(1), arange(x.shape[1])
    return as_dense(where(rows.eq(columns), x, 0).sum(1)).narrow(0, max(-offset, 0), length)


@_formula
def aggregated(a: Tensor, x: Tensor, how: str) -> Tensor:
    """A product whose terms are averaged, or give their largest or smallest. An empty row gives zero."""
    has, terms = sparse.stored(a), terms_of(a.widen(), x.widen(), transpose_a=False, transpose_b=False)
    count = as_dense(masked(full(a.shape, 1, terms.dtype), a).sum(1, keep=True))
    if how == "mean":
        return (as_dense(terms.sum(1)) / maximum(count, 1)).to(x.dtype)
    op, start = (ttir.Max, -math.inf) if how in ("amax", "max") else (ttir.Min, math.inf)
    return where(count > 0, where(has.unsqueeze(2), terms, start).reduce(op, 1), 0).to(x.dtype)
