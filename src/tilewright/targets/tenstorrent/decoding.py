"""A step of text generation: the arguments that stay on the card, and rewrites for ttnn's decode ops."""

import math
from typing import Any

from xdsl.dialects import func
from xdsl.ir import BlockArgument

from tilewright.dtypes import BOOL, Shape
from tilewright.graph.decompose.table import decomposes
from tilewright.graph.rewrite import kind_of, made_by, operand_of
from tilewright.graph.simplify import SIMPLIFICATIONS, splat
from tilewright.ir import host, shapes, ttir
from tilewright.ir.definition import decode
from tilewright.ir.functions import IN_PLACE, RESIDENT, tags_of
from tilewright.ir.host import DecodeAttention
from tilewright.ir.tensor import Tensor, apply
from tilewright.ir.ttnn import ROW_MAJOR, TILE_SIDE, Held

DECODING = SIMPLIFICATIONS.only(ttir.Reshape)
#: As ttnn's cache and decode ops take positions, and as its embedding takes indices.
POSITIONS, INDICES = Held("i32", ROW_MAJOR), Held("u32", ROW_MAJOR)


def _tag(x: Tensor, name: str) -> Any:
    """None unless it is a function's argument, and has that tag."""
    function = x.value.block.parent_op() if isinstance(x.value, BlockArgument) else None
    tag = tags_of(function)[function.args.index(x.value)].get(name) if isinstance(function, func.FuncOp) else None
    return None if tag is None else decode(tag)


def stays_as(x: Tensor, *ways: Held) -> bool:
    """Whether it is a resident argument, held in one of these ways. Its owner keeps such indices in range."""
    return _tag(x, RESIDENT) in ways


def is_new_value(out: Tensor, x: Tensor) -> bool:
    """Whether the function leaves ``out`` in the argument's place."""
    result = _tag(x, IN_PLACE)
    return any(isinstance(use.operation, func.ReturnOp) and use.index == result for use in out.value.uses)


def is_start(positions: Tensor) -> bool:
    return made_by(positions, ttir.Full) is not None and splat(positions) == 0


def seen_from(positions: Tensor, cache: Tensor) -> Tensor:
    users, _, length, _ = cache.shape
    return apply(host.Visible, positions.reshape(users), dtype=BOOL, shape=(users, 1, 1, length))


@decomposes(DecodeAttention)
def on_host(out: Tensor, query: Tensor, key: Tensor, value: Tensor, positions: Tensor, *, scale: float) -> Tensor:
    rows = query.reshape(*query.shape[1:3], 1, query.shape[3])
    mask = seen_from(positions, key)
    return apply(ttir.Attention, rows, key, value, mask, is_causal=False, scale=scale).reshape(*out.shape)


def _positions(mask: Tensor | None) -> Tensor | None:
    """If the mask only hides the cache beyond each user's position: those positions."""
    if (added := made_by(mask, ttir.Where)) and list(map(splat, added.operands[1:])) == [0, -math.inf]:
        mask = added.operands[0]
    return operand_of(mask, host.Visible)


@DECODING.on(ttir.Attention)
def over_the_new_tokens(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sink: Tensor | None, **settings: Any
) -> Tensor | None:
    """From the start of a cache, the tokens see only each other."""
    positions, writes = _positions(mask), [made_by(x, host.WriteCache) for x in (key, value)]
    if mask is None or positions is None or not is_start(positions) or mask.shape[2] != query.shape[2]:
        return None
    new = [each.operands[1] for each in writes if each and is_start(each.operands[2])]
    if [x.shape[2] for x in new] != [query.shape[2]] * 2 or mask.shape[3] != key.shape[2]:
        return None
    keys, values = (x.to(key.dtype) for x in new)
    return apply(ttir.Attention, query, keys, values, None, sink, is_causal=True, scale=settings["scale"])


@DECODING.on(ttir.Attention)
def one_token(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sink: Tensor | None, **settings: Any
) -> Tensor | None:
    """ttnn takes a cache of whole tiles, so another is padded at each step."""
    (users, heads, tokens, depth), positions = query.shape, _positions(mask)
    if mask is None or positions is None or not stays_as(positions, POSITIONS) or sink is not None:
        return None
    if tokens != 1 or mask.shape != (users, 1, 1, key.shape[2]) or key.shape != value.shape or not key.size:
        return None
    wider, longer = {3: (0, -depth % TILE_SIDE)}, {2: (0, -key.shape[2] % TILE_SIDE)}
    rows, caches = query.reshape(1, users, heads, depth).pad(wider), (x.pad(wider | longer) for x in (key, value))
    scale = 1 / math.sqrt(depth) if settings["scale"] is None else settings["scale"]
    return apply(DecodeAttention, rows, *caches, positions, scale=scale).slice(3, 0, depth).reshape(*out.shape)


def _without_row(shape: Shape) -> Shape:
    return (*shape[:-2], *shape[-1:])


def _has_lone_rows(x: Tensor) -> bool:
    return x.rank > 2 and x.shape[-2] == 1 and math.prod(x.shape[:-2]) > 1 and x.dtype.is_float


def _stacked(x: Tensor) -> Tensor:
    return x.reshape(*_without_row(x.shape))


@DECODING.on(*ttir.ELEMENTWISE, ttir.LayerNorm, ttir.RMSNorm, ttir.Concat, ttir.SliceStatic)
def rows_together(out: Tensor, *operands: Tensor | None, **settings: Any) -> Tensor | None:
    """With one token, each user or head would have a tile for its one row. Stacked, 32 share a tile."""
    if not _has_lone_rows(out) or any(x and x.rank > 1 and x.shape[-2] != 1 for x in operands):
        return None
    if len(settings.get("normalized_shape", ())) > 1:
        return None
    if kind_of(out) is ttir.Concat:
        settings["dim"] = min(shapes.axis(settings["dim"], out.rank), out.rank - 2)
    settings |= {name: _without_row(settings[name]) for name in ("begins", "ends", "step") if name in settings}
    return apply(kind_of(out), *(x and _stacked(x) for x in operands), dtype=out.dtype, **settings).reshape(*out.shape)


@DECODING.on(ttir.Matmul, ttir.Linear)
def product_of_rows(out: Tensor, a: Tensor, b: Tensor, *bias: Tensor | None, **flags: Any) -> Tensor | None:
    if not _has_lone_rows(a) or flags["transpose_a"] or b.rank != 2 or any(x and x.rank > 1 for x in bias):
        return None
    return apply(kind_of(out), _stacked(a), b, *bias, dtype=out.dtype, **flags).reshape(*out.shape)
