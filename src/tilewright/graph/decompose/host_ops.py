"""The ops of the ``host`` dialect: the steps of text generation, checked indices and tile kernels."""

from typing import Any

from tilewright.graph.decompose.caches import check_range, rows_in, write_rows
from tilewright.graph.decompose.table import decomposes
from tilewright.ir import host, ttir
from tilewright.ir.meaning import inlined
from tilewright.ir.tensor import Tensor, apply, arange, rows_at


@decomposes(host.WriteCache)
def write_cache(out: Tensor, cache: Tensor, values: Tensor, positions: Tensor) -> Tensor:
    users, _, tokens, _ = values.shape
    places = check_range(positions.unsqueeze(1) + arange(tokens, dtype=positions.dtype), cache.shape[2])
    return write_rows(cache, rows_in(cache, arange(users).along(0, 3), places.unsqueeze(1)), values.to(cache.dtype))


@decomposes(host.Visible)
def visible(out: Tensor, positions: Tensor, **_: Any) -> Tensor:
    tokens, places = (arange(size, dtype=positions.dtype) for size in out.shape[2:])
    return places <= positions.along(0, 4) + tokens.unsqueeze(1)


@decomposes(host.Advance)
def advance(out: Tensor, positions: Tensor, *, by: int) -> Tensor:
    return positions + by


@decomposes(host.Greedy)
def greedy(out: Tensor, logits: Tensor) -> Tensor:
    return logits.reduce(ttir.Argmax, -1, keep=True).to(out.dtype)


@decomposes(host.CheckedIndices)
def checked_indices(out: Tensor, indices: Tensor, *, size: int, user: str) -> Tensor:
    """They are read from a table by an op of the user's kind, so that an error names that."""
    table = arange(size, dtype=out.dtype)
    if user == ttir.Gather.name:
        return apply(ttir.Gather, table, indices.reshape(indices.size), dim=0).reshape(*out.shape)
    return rows_at(table.reshape(size, 1), indices).reshape(*out.shape)


@decomposes(host.TileKernel)
def tile_kernel(out: Tensor, *operands: Tensor, meaning: str, **_: Any) -> Tensor:
    """Where a tile kernel cannot run, its reference does."""
    return inlined(meaning, operands)
