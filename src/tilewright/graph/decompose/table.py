"""The table from composite ops to their formulas."""

from typing import Any

from tilewright.graph.rewrite import Rules, kind_of
from tilewright.ir.tensor import Tensor

DECOMPOSITIONS = Rules()
decomposes = DECOMPOSITIONS.on


def decompose(out: Tensor, *operands: Tensor | None, **settings: Any) -> Any:
    """The formula of the op that gave ``out``, for a rule that spells an op out only in some cases."""
    return DECOMPOSITIONS[kind_of(out)][0](out, *operands, **settings)
