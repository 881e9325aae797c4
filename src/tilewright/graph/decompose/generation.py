"""The steps of text generation."""

from typing import Any

from tilewright.graph.decompose.caches import rows_in, within, written
from tilewright.graph.decompose.table import decomposes
from tilewright.ir import host, ttir
from tilewright.ir.tensor import Tensor, arange


@decomposes(host.WriteCache)
def write_cache(out: Tensor, cache: Tensor, values: Tensor, positions: Tensor) -> Tensor:
    users, _, tokens, _ = values.shape
    places = within(positions.unsqueeze(1) + arange(tokens, dtype=positions.dtype), cache.shape[2])
    return written(cache, rows_in(cache, arange(users).along(0, 3), places.unsqueeze(1)), values.to(cache.dtype))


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
