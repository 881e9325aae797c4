"""Writes to a key-value cache. Each gives the cache a new value, which later ops and the caller see."""

from typing import Any

from tilewright.frontends.mlir.attributes import ANY_KIND, FLOATS, require_kind
from tilewright.frontends.mlir.table import Source
from tilewright.frontends.ttir.table import require_indices, spells
from tilewright.ir import ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.tensor import Tensor, apply


def _write(
    source: Source, op: type[TableOp], cache: Tensor, values: Tensor, *indices: Any, **settings: Any
) -> list[Tensor]:
    """Older files have the op return the cache."""
    require_kind(ANY_KIND, cache, values)
    source.walker.write(cache, new := apply(op, cache, values, *indices, **settings))
    return [new] if source.op.results else []


@spells("fill_cache")
def fill(source: Source, cache: Tensor, input: Tensor, *, batch_offset: int) -> list[Tensor]:
    return _write(source, ttir.FillCache, cache, input, batch_offset=batch_offset)


@spells("update_cache")
def update(source: Source, cache: Tensor, input: Tensor, update_index: Tensor, *, batch_offset: int) -> list[Tensor]:
    """Takes one position for all users, or one for each."""
    require_indices(update_index=update_index)
    if source.op.results and input.rank == 4 and input.shape[0] > input.shape[2] == 1:
        input = input.transpose(0, 2)  # older files have the users first
    return _write(source, ttir.UpdateCache, cache, input, update_index, batch_offset=batch_offset)


@spells("paged_fill_cache")
def paged_fill(
    source: Source, cache: Tensor, input: Tensor, page_table: Tensor, batch_idx_tensor: Tensor | None = None
) -> list[Tensor]:
    """With no batch index, it fills the first row's pages."""
    require_kind(FLOATS, cache)
    require_indices(page_table=page_table, batch_index=batch_idx_tensor)
    return _write(source, ttir.PagedFillCache, cache, input, page_table, batch_idx_tensor)


@spells("paged_update_cache", operands="cache input update_index page_table?")
def paged_update(source: Source, cache: Tensor, input: Tensor, *places: Any, share_cache: bool = False) -> list[Tensor]:
    """A user whose index is -1 is skipped."""
    require_indices(update_index=places[0], page_table=places[1])
    return _write(source, ttir.PagedUpdateCache, cache, input, *places, share_cache=share_cache)
