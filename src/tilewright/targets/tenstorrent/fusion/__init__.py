"""Turns chains of elementwise ops, with the moves of whole tiles around them, into generated kernels."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from tilewright.dtypes import F32, Shape, Spec
from tilewright.ir import ttnn
from tilewright.ir.chips import Chip
from tilewright.ir.definition import TEXT, TableOp
from tilewright.ir.meaning import meaning_of
from tilewright.ir.tensor import Tensor
from tilewright.ir.text import to_text
from tilewright.ir.types import spec_of
from tilewright.kernels.declarations import MOST_ELEMENTS
from tilewright.kernels.language.program import Argument, build
from tilewright.kernels.pipeline import lowered
from tilewright.targets.tenstorrent.fusion import trees
from tilewright.targets.tenstorrent.fusion.kernel import DST_TILES, Formula, Read, fused
from tilewright.targets.tenstorrent.fusion.views import NotByTiles
from tilewright.targets.tenstorrent.meanings import MEANINGS, Output
from tilewright.targets.tenstorrent.memory.lifetimes import is_view

# Each leaf has a buffer, and all of a core's code must fit in a few kilobytes.
_MOST_LEAVES, _MOST_CALLS = 8, 24
# The unpacker would cut f32 to 19 bits, which ttnn's own kernels avoid.
_HELD = ttnn.Held("bf16")


class _Chain(NamedTuple):
    tree: trees.Tree
    ops: list[TableOp]


def _chain(op: TableOp, operands: Sequence[_Chain]) -> _Chain | None:
    try:
        tree = trees.tree_of(op, [each.tree for each in operands])
    except NotByTiles:
        return None
    if tree is None or trees.dst_needed(tree) > DST_TILES or trees.calls_in(tree) > _MOST_CALLS:
        return None
    ops = [*(member for each in operands for member in each.ops), op]
    return _Chain(tree, ops) if len({*trees.leaves(tree)}) <= _MOST_LEAVES else None


def _formula(tree: trees.Tree, arguments: list[SSAValue]) -> Formula | Read:
    if isinstance(tree, trees.Leaf):
        return Read(None if tree.source is None else arguments.index(tree.source), tree.view.tile_map())
    order = sorted(enumerate(tree.operands), key=lambda each: -trees.dst_needed(each[1]))
    return Formula(tree.call, tuple((position, _formula(each, arguments)) for position, each in order), tree.numbers)


def _arguments(chain: _Chain) -> list[SSAValue]:
    return list(dict.fromkeys(each.source for each in trees.leaves(chain.tree) if each.source))


def _is_by_tiles(chain: _Chain) -> bool:
    try:
        _formula(chain.tree, _arguments(chain))
    except NotByTiles:
        return False
    return True


@lru_cache(maxsize=256)
def _program(formula: Formula | Read, shapes: tuple[Shape, ...], shape: Shape, chip: Chip) -> str:
    arguments = [Argument(each, "bfloat16") for each in shapes]
    return to_text(lowered(build(fused, arguments, {"formula": formula, "shape": shape}, chip)))


def _replace(chain: _Chain, chip: Chip) -> None:
    arguments, root = _arguments(chain), chain.ops[-1]
    shapes = tuple(spec_of(x).shape for x in arguments)

    def formula(_: Operation, given: list[Tensor]) -> Tensor:
        values = dict(zip(arguments, given, strict=True))
        for op in chain.ops:
            out = Output(spec_of(op.results[0]).shape, F32, rounds=False)
            values[op.results[0]] = MEANINGS[type(op)](out, *(x and values[x] for x in op.arguments), **op.settings)
        return values[root.results[0]]

    program = _program(_formula(chain.tree, arguments), shapes, spec_of(root.results[0]).shape, chip)
    texts = {"program": program, "meaning": meaning_of([Spec(each, F32) for each in shapes], formula)}
    made = ttnn.GenericOp.create(operands=arguments, result_types=root.result_types, location=root.location)
    made.properties = {key: TEXT.encode(text) for key, text in texts.items()}
    Rewriter.replace_op(root, made)
    for op in reversed(chain.ops[:-1]):
        Rewriter.erase_op(op)


def _is_eligible(op: Operation) -> bool:
    tensors = (*op.operands, *op.results)
    return bool(op.operands) and all(ttnn.held_of(x) == _HELD and spec_of(x).size < MOST_ELEMENTS for x in tensors)


def _is_used(x: SSAValue, times: int) -> bool:
    return len(list(islice(x.uses, times + 1))) == times


def fuse_chains(block: Block, chip: Chip) -> None:
    """A chain may pass through shapes that split tiles, so long as its end does not."""
    # For each value: the chains that could make it, the longest first.
    chains: dict[SSAValue, list[_Chain]] = {}
    for op in block.ops:
        if isinstance(op, TableOp) and op.results and _is_eligible(op):
            operands = trees.operands_of(op)
            alone = [_Chain(trees.leaf(x), []) for x in operands]
            # An operand with another user must be made anyway, and one that is broadcast would be made many times.
            size, uses = spec_of(op.results[0]).size, 1 + len(op.operands) - len(operands)
            ways = [chains.get(x, []) * (_is_used(x, uses) and spec_of(x).size >= size) for x in operands]
            whole = [next(filter(_is_by_tiles, each), last) for each, last in zip(ways, alone, strict=True)]
            tries = [[*whole[:n], way, *whole[n + 1 :]] for n, each in enumerate(ways) for way in (*each, alone[n])]
            found = {tuple(chain.ops): chain for each in (*tries, alone) if (chain := _chain(op, each))}
            ranked = sorted(found.values(), key=lambda chain: -len(chain.ops))
            chains[op.results[0]] = [*ranked[:2], *ranked[2:][-1:]]
    taken, chosen = set[Operation](), list[_Chain]()
    for x, candidates in reversed(chains.items()):
        chain = None if x.owner in taken else next(filter(_is_by_tiles, candidates), None)
        if chain and sum(not is_view(op) for op in chain.ops) > 1:
            taken.update(chain.ops)
            chosen.append(chain)
    for chain in chosen:  # the last first, so that each still finds its operands
        _replace(chain, chip)
