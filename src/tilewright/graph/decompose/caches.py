"""Writes to a key-value cache. Each is one scatter of whole rows, which the back end does in place."""

from tilewright.dtypes import I32, I64
from tilewright.graph.decompose.table import decomposes
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor, apply, apply_all, arange, full, rows_at, where


def check_range(index: Tensor, size: int) -> Tensor:
    """The index as int64. Reading it from a table makes the program stop if it is out of range."""
    return rows_at(arange(size).reshape(size, 1), index).reshape(*index.shape)


def rows_in(cache: Tensor, block: Tensor, position: Tensor) -> Tensor:
    """For blocks and positions of the shape (users, 1, count), each head's row in the cache seen as a matrix."""
    heads, length = cache.shape[1:3]
    return (block * heads + arange(heads).reshape(heads, 1)) * length + position


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(x.size // max(x.shape[-1], 1), x.shape[-1])


def write_rows(cache: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """The values are (users, heads, count, head size)."""
    index = rows.unsqueeze(-1).expand(*values.shape)
    operands = map(_matrix, (cache, index, values))
    return apply(ttir.Scatter, *operands, dim=0, scatter_reduce_type="invalid").reshape(*cache.shape)


@decomposes(ttir.FillCache)
def fill_cache(out: Tensor, cache: Tensor, values: Tensor, *, batch_offset: int) -> Tensor:
    users = arange(values.shape[0], batch_offset).along(0, 3)
    return write_rows(cache, rows_in(cache, users, arange(values.shape[2])), values)


@decomposes(ttir.UpdateCache)
def update_cache(out: Tensor, cache: Tensor, values: Tensor, index: Tensor, *, batch_offset: int) -> Tensor:
    users = arange(values.shape[2], batch_offset).along(0, 3)
    positions = check_range(index.along(0, 3), cache.shape[2])
    return write_rows(cache, rows_in(cache, users, positions), values.transpose(0, 2))


@decomposes(ttir.PagedFillCache)
def paged_fill_cache(out: Tensor, cache: Tensor, values: Tensor, page_table: Tensor, users: Tensor | None) -> Tensor:
    count, length = values.shape[2], cache.shape[2]
    pages = page_table.slice(0, 0, 1) if users is None else rows_at(page_table, users)
    pages = check_range(pages.slice(1, 0, -(-count // length)), cache.shape[0])
    blocks = apply(ttir.Gather, pages, (arange(count) / length).expand(values.shape[0], count), dim=1)
    return write_rows(cache, rows_in(cache, blocks.unsqueeze(1), arange(count) % length), values)


@decomposes(ttir.PagedUpdateCache)
def paged_update_cache(
    out: Tensor, cache: Tensor, values: Tensor, index: Tensor, page_table: Tensor | None, *, share_cache: bool
) -> Tensor:
    """A user whose index is -1 is skipped: it rewrites a row as it was, ahead of the users that might change it."""
    users, (blocks, heads, length, size) = values.shape[1], cache.shape
    index = index.to(I64).reshape(users, 1)
    active, index = index.ne(-1), where(index.eq(-1), 0, index)
    if page_table is None:
        block = full((users, 1), 0, I64) if share_cache else arange(users).unsqueeze(1)
        position = check_range(index, length)
    else:
        index = check_range(index, page_table.shape[1] * length)
        page = apply(ttir.Gather, page_table, index / length, dim=1)
        block, position = check_range(where(active, page, 0), blocks), index % length
    rows = rows_in(cache, block.unsqueeze(2), position.unsqueeze(2))
    values = values.slice(2, 0, heads).reshape(users, heads, 1, size)
    values = where(active.along(0, 4), values, rows_at(_matrix(cache), rows))
    order = apply_all(ttir.Sort, [active.to(I32).reshape(users)], I32, I64, stable=True)[1]
    rows, values = (rows_at(x.reshape(users, x.size // users), order).reshape(*x.shape) for x in (rows, values))
    return write_rows(cache, rows, values)
