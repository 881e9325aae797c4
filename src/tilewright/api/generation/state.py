"""The state of a generation, and the programs that step it.

A step takes the state and overwrites it. The state is, for each user:

- ``tokens``: those to feed. The step leaves its greedy choice here.
- ``position_ids``: each token's position, to look up in tables. Past a switch, see `Lengths.first_row`.
- ``positions``: where the first goes in the cache. A card wants the two in different formats.
- ``logits``: those of the last token.
- Each layer's keys and values. A user's start at position 0, so padding never enters them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from xdsl.dialects.builtin import UNKNOWN_LOC, ModuleOp
from xdsl.ir import Attribute

from tilewright.frontends.imported import Imported
from tilewright.ir.functions import (
    MAIN,
    RESIDENT,
    entries,
    in_place_tags,
    rebuilt,
    replace_function,
    returned,
    tags_of,
)
from tilewright.ir.tensor import Tensor, building, full
from tilewright.ir.ttnn import ROW_MAJOR, TILE_SIDE, Held, HeldAttr

TOKENS, POSITION_IDS, POSITIONS, LOGITS, CACHES = range(5)
#: The parameters of a step: its users, the tokens that each feeds, and the positions in a cache.
SIZES = ("batch", "count", "capacity")
_ON_CARD = {TOKENS: Held("u32", ROW_MAJOR), POSITION_IDS: Held("u32", ROW_MAJOR), POSITIONS: Held("i32", ROW_MAJOR)}


def whole_tiles(length: int) -> int:
    return -(-length // TILE_SIDE) * TILE_SIDE


def names(count: int) -> list[str]:
    caches = (f"{('keys', 'values')[number % 2]}_{number // 2}" for number in range(count - CACHES))
    return ["tokens", "position_ids", "positions", "logits", *caches]


def _tag(module: ModuleOp, added: Sequence[Mapping[str, Attribute]]) -> None:
    main = entries(module)[0]
    tags = [{**tag, **more} for tag, more in zip(tags_of(main), [*added, *[{}] * len(main.args)], strict=False)]
    replace_function(main, rebuilt(main, MAIN, tags))


def in_place(step: Imported) -> Imported:
    """A step whose results are the new state, as one that overwrites it."""
    count = len(step.signature.inputs)
    _tag(step.module, in_place_tags(count, count))
    return replace(step, signature=replace(step.signature, results=["value", None], writes=tuple(range(count))))


def only_caches(module: ModuleOp) -> None:
    """Makes a step a prefill, which leaves the rest of the state alone and so needs no logits."""
    main = entries(module)[0]
    assert main.body.block.last_op is not None
    main.body.block.last_op.operands = [*main.args[:CACHES], *returned(main)[CACHES:]]


def from_the_start(module: ModuleOp) -> None:
    """Tells a step that the caches are empty."""
    main = entries(module)[0]
    positions, first = Tensor(main.args[POSITIONS]), main.body.block.first_op
    assert first is not None
    with building(first, UNKNOWN_LOC):
        positions.value.replace_all_uses_with(full(positions.shape, 0, positions.dtype).value)


def on_card(module: ModuleOp) -> None:
    count = len(returned(entries(module)[0]))
    _tag(module, [{RESIDENT: HeldAttr(_ON_CARD.get(position, Held("bf16")))} for position in range(count)])
