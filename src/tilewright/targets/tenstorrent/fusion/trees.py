"""A chain of TTNN ops as a tree of SFPU calls. Whatever only moves tiles is pushed down into the leaves' views."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from xdsl.ir import SSAValue

from tilewright.dtypes import Shape
from tilewright.ir import ttnn
from tilewright.ir.definition import TableOp
from tilewright.ir.ttnn import TILE_SIDE
from tilewright.ir.types import spec_of
from tilewright.targets.tenstorrent.fusion.views import NotByTiles, View


class Leaf(NamedTuple):
    #: None stands for a tensor of two tiles, which hold −1 and 1.
    source: SSAValue | None
    view: View


class Node(NamedTuple):
    call: str
    operands: tuple["Tree", ...]
    numbers: tuple[float, ...] = ()


Tree: TypeAlias = Leaf | Node
_SAME = "abs cos erf exp gelu log relu rsqrt sigmoid sign silu sin sqrt tanh"
_UNARY = {f"ttnn.{name}": f"{name}_tile" for name in _SAME.split()}
_UNARY |= {"ttnn.neg": "negative_tile", "ttnn.reciprocal": "recip_tile"}
_ARITHMETIC = {"ttnn.add": "add", "ttnn.subtract": "sub", "ttnn.multiply": "mul", "ttnn.div": "div"}
_BINARY = {name: f"{word}_binary_tile" for name, word in _ARITHMETIC.items()}
_BINARY |= {"ttnn.maximum": "binary_max_tile", "ttnn.minimum": "binary_min_tile"}


def leaf(x: SSAValue) -> Leaf:
    return Leaf(x, View.of(spec_of(x).shape))


def leaves(tree: Tree) -> Iterator[Leaf]:
    if isinstance(tree, Leaf):
        yield tree
    else:
        yield from (each for operand in tree.operands for each in leaves(operand))


def dst_needed(tree: Tree) -> int:
    """The tiles of Dst that it takes, if the operand that needs more is computed first."""
    needs = sorted(map(dst_needed, tree.operands), reverse=True) if isinstance(tree, Node) else []
    return max((need + held for held, need in enumerate(needs)), default=1)


def calls_in(tree: Tree) -> int:
    return 1 + sum(map(calls_in, tree.operands)) if isinstance(tree, Node) else 1


def _viewed(tree: Tree, change: Callable[[View], View]) -> Tree:
    if isinstance(tree, Leaf):
        return tree._replace(view=change(tree.view))
    return tree._replace(operands=tuple(_viewed(each, change) for each in tree.operands))


def _rotary(shape: Shape, x: Tree, cos: Tree, sin: Tree) -> Tree:
    if shape[-1] % (2 * TILE_SIDE):
        raise NotByTiles
    signs = View.of((2, 1, 1)).reshaped((2, 1)).expanded((*shape[:-1], 2, shape[-1] // 2)).reshaped(shape)
    turned = Node("mul_binary_tile", (_viewed(x, View.with_halves_swapped), Leaf(None, signs)))
    return Node("add_binary_tile", (Node("mul_binary_tile", (x, cos)), Node("mul_binary_tile", (turned, sin))))


def operands_of(op: TableOp) -> list[SSAValue]:
    """A product of a tensor with itself counts as a square, which has one operand."""
    return list(dict.fromkeys(op.operands) if op.name == "ttnn.multiply" else op.operands)


def tree_of(op: TableOp, operands: Sequence[Tree]) -> Tree | None:
    """None for an op that a generated kernel cannot do."""
    shape, settings = spec_of(op.results[0]).shape, op.settings
    moves: dict[Any, Callable[[View], View]] = {
        ttnn.Reshape: lambda view: view.reshaped(shape),
        ttnn.Permute: lambda view: view.permuted(settings["dims"]),
        ttnn.Slice: lambda view: view.sliced(settings["starts"], settings["steps"], shape),
        ttnn.Repeat: lambda view: view.expanded(shape),
    }
    if type(op) in moves:
        return _viewed(operands[0], moves[type(op)])
    is_square = op.name == "ttnn.multiply" and len(operands) < len(op.operands)
    if not (op.name in _UNARY or op.name in _BINARY or isinstance(op, ttnn.RotaryEmbedding)):
        return None
    spread = tuple(_viewed(each, moves[ttnn.Repeat]) for each in operands)
    if isinstance(op, ttnn.RotaryEmbedding):
        return _rotary(shape, *spread)
    if is_square or op.name in _UNARY:
        return Node(_UNARY.get(op.name, "square_tile"), spread)
    if (number := settings["scalar"]) is None:
        return Node(_BINARY[op.name], spread)
    if op.name in _ARITHMETIC:
        return Node(f"{_ARITHMETIC[op.name]}_unary_tile", spread, (float(number),))
    return Node(_BINARY[op.name], (*spread, Node("fill_tile", (), (float(number),))))
