"""Reads at indices that are data. Each index is checked, so none can reach outside its array."""

from tilewright.dtypes import I32, I64, INDEX, U32, U64, strides_of
from tilewright.ir import shapes, ttir
from tilewright.loops.affine import ZERO, Affine, flatten
from tilewright.loops.expr import Array, Expr, check, constant
from tilewright.loops.lower.table import Indices, NestBuilder, lowers
from tilewright.loops.sizes import at_least


def checked(b: NestBuilder, index: Expr, size: int, value: Expr) -> Expr:
    if index.dtype.is_float:
        raise ValueError(f"needs integer indices, not {index.dtype}")
    is_narrow = index.dtype is I32 and at_least(int(I32.highest), size)
    return check(
        (index.to(U32) if is_narrow else index.to(I64).to(U64)) < size,
        value,
        f"{b.place}: an index is out of range for size {size}",
    )


def offset_along(b: NestBuilder, x: Array, dim: int, i: Indices, index: Expr) -> tuple[Affine, Expr]:
    """The offset of the element whose index along ``dim`` is data: its static part, and the part that is not."""
    static = flatten((*i[:dim], ZERO, *i[dim + 1 :]), x.shape)
    return static, checked(b, index, x.shape[dim], index).to(INDEX) * strides_of(x.shape)[dim]


def read_along(b: NestBuilder, x: Array, dim: int, i: Indices, index: Expr) -> Expr:
    return x.at_offset(*offset_along(b, x, dim, i, index)) if x.size else checked(b, index, 0, constant(0, x.dtype))


@lowers(ttir.Gather)
def gather(b: NestBuilder, x: Array, indices: Array, *, dim: int) -> Array:
    return b.map(b.shape, lambda i: read_along(b, x, shapes.axis(dim, len(i)), i, indices.at(*i)))


@lowers(ttir.Embedding)
def embedding(b: NestBuilder, indices: Array, table: Array) -> Array:
    return b.map(b.shape, lambda i: read_along(b, table, 0, (ZERO, i[-1]), indices.at(*i[:-1])))
