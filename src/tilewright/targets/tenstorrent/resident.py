"""What is known of the arguments that stay on a card between calls."""

from xdsl.dialects import func
from xdsl.ir import BlockArgument

from tilewright.graph.rewrite import made_by
from tilewright.graph.simplify import splat
from tilewright.ir import ttir
from tilewright.ir.definition import decode
from tilewright.ir.functions import IN_PLACE, RESIDENT, returned, tags_of
from tilewright.ir.tensor import Tensor
from tilewright.ir.ttnn import ROW_MAJOR, Held

#: As ttnn's cache and decode ops take positions, and as its embedding takes indices.
POSITIONS, INDICES = Held("i32", ROW_MAJOR), Held("u32", ROW_MAJOR)


def _function(x: Tensor) -> func.FuncOp | None:
    owner = x.value.block.parent_op() if isinstance(x.value, BlockArgument) else None
    return owner if isinstance(owner, func.FuncOp) else None


def _tag(x: Tensor, name: str) -> Held | int | None:
    function = _function(x)
    tag = tags_of(function)[function.args.index(x.value)].get(name) if function else None
    return None if tag is None else decode(tag)


def stays_as(x: Tensor, *ways: Held) -> bool:
    """Whether it is a resident argument, held in one of these ways. Its owner keeps such indices in range."""
    return _tag(x, RESIDENT) in ways


def is_new_value(out: Tensor, x: Tensor) -> bool:
    """Whether the function leaves ``out`` in the argument's place."""
    function, result = _function(x), _tag(x, IN_PLACE)
    return function is not None and isinstance(result, int) and returned(function)[result] is out.value


def is_start(positions: Tensor) -> bool:
    return made_by(positions, ttir.Full) is not None and splat(positions) == 0
