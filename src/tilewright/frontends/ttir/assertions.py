"""Assertions on values. The op is our own, which tt-mlir lacks."""

from tilewright.dtypes import BOOL
from tilewright.frontends.mlir.attributes import require
from tilewright.frontends.mlir.table import Source, reads
from tilewright.ir import host
from tilewright.ir.tensor import Tensor, apply


@reads(host.Assert.name)
def assertion(source: Source, condition: Tensor) -> Tensor:
    require(condition.dtype is BOOL, f"needs a boolean condition, not {condition.dtype}")
    require(isinstance(message := source.settings["message"], str), "needs a string for message")
    return apply(host.Assert, condition, message=message)
