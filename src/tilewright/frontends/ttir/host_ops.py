"""The ops of the `host` dialect, which tt-mlir lacks: the steps of text generation, and assertions on values."""

from tilewright.dtypes import BOOL
from tilewright.errors import require
from tilewright.frontends.mlir.attributes import size
from tilewright.frontends.mlir.table import Source, reads
from tilewright.frontends.ttir.table import require_indices
from tilewright.ir import host
from tilewright.ir.tensor import Tensor, apply


@reads(host.WriteCache.name)
def write_cache(source: Source, cache: Tensor, values: Tensor, positions: Tensor) -> Tensor:
    require_indices(positions=positions)
    return apply(host.WriteCache, cache, values, positions)


@reads(host.Visible.name)
def visible(source: Source, positions: Tensor) -> Tensor:
    require_indices(positions=positions)
    return apply(host.Visible, positions, dtype=BOOL, shape=source.integers("shape"))


@reads(host.Advance.name)
def advance(source: Source, positions: Tensor) -> Tensor:
    require_indices(positions=positions)
    return apply(host.Advance, positions, by=size(source, "by"))


@reads(host.Greedy.name)
def greedy(source: Source, logits: Tensor) -> Tensor:
    require_indices(result=(chosen := apply(host.Greedy, logits, dtype=source.dtype)))
    return chosen


@reads(host.Assert.name)
def assertion(source: Source, condition: Tensor) -> Tensor:
    require(condition.dtype is BOOL, f"needs a boolean condition, not {condition.dtype}")
    require(isinstance(message := source.settings["message"], str), "needs a string for message")
    return apply(host.Assert, condition, message=message)
