"""The table from TTIR ops to TTNN's.

A lowering takes a `Builder`, the op's result and operands, and its settings by keyword. It may look back at the ops
that made its operands and do their work too, since what is then unused is dropped; or return None, for the next one.
"""

from collections.abc import Callable
from typing import TypeVar

from xdsl.ir import SSAValue

from tilewright.ir import shapes
from tilewright.ir.definition import TableOp
from tilewright.ir.tensor import Tensor
from tilewright.targets.tenstorrent.builder import on_card

_F = TypeVar("_F", bound=Callable[..., SSAValue | None])
LOWERINGS: dict[type[TableOp], list[Callable[..., SSAValue | None]]] = {}


def lowers(*ops: type[TableOp]) -> Callable[[_F], _F]:
    def enter(lowering: _F) -> _F:
        for op in ops:
            LOWERINGS.setdefault(op, []).append(lowering)
        return lowering

    return enter


def from_back(dim: int, x: Tensor) -> int:
    """The same dimension of the tensor as the card holds it."""
    return shapes.axis(dim, x.rank) + len(on_card(x.shape)) - x.rank
