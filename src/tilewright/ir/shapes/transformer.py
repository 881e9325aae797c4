"""The rules for the norms, attention and key-value caches."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.dtypes import Shape
from tilewright.errors import require
from tilewright.ir.shapes.basic import along, axis_from_front, broadcast_together, require_rank, require_shape

TILE = 32


def softmax(shape: Shape, *, dimension: int, **_: Any) -> Shape:
    return along(shape, dim=dimension)


def batch_norm(shape: Shape, *statistics: Shape, dimension: int, **_: Any) -> Shape:
    require(2 <= len(shape) <= 5, f"needs an input of rank 2 to 5, not {len(shape)}")
    channels = shape[axis_from_front(dimension, len(shape))]
    for each in statistics:
        require(math.prod(each) == channels, f"has a factor of {list(each)} for {channels} channels")
    return shape


def group_norm(
    shape: Shape, _mask: Shape | None, weight: Shape | None, bias: Shape | None, *, num_groups: int, **settings: Any
) -> Shape:
    require(len(shape) >= 4, f"needs an input of rank 4 or more, not {len(shape)}")
    channels = shape[axis_from_front(settings["channel_dim"], len(shape))]
    is_even = num_groups > 0 and channels % num_groups == 0
    require(is_even, f"cannot share {channels} channels among {num_groups} groups")
    require_shape((channels,), weight=weight, bias=bias)
    return shape


def trailing_norm(
    shape: Shape, weight: Shape | None, bias: Shape | None, *, normalized_shape: Sequence[int], **_: Any
) -> Shape:
    require(normalized_shape, "needs a normalized_shape that is not empty")
    ends = shape[-len(normalized_shape) :] == tuple(normalized_shape)
    require(ends, f"has the normalized_shape {list(normalized_shape)}, which is not how {list(shape)} ends")
    require_shape(normalized_shape, weight=weight, bias=bias)
    return shape


def attention(query: Shape, key: Shape, value: Shape, mask: Shape | None, sink: Shape | None, **settings: Any) -> Shape:
    require_rank(4, query=query, key=key, mask=mask)
    require_shape(key, value=value)
    require_shape((1, query[1], 1, 1), sink=sink)
    require((query[0], query[3]) == (key[0], key[3]), "needs one batch size and one head size")
    require(key[1] > 0 and query[1] % key[1] == 0, "needs query heads in a multiple of the key's")
    require(not settings["is_causal"] or (mask is None and query[2] == key[2]), "is causal only if square, unmasked")
    scores = (*query[:3], key[2])
    if mask is not None and (broadcast_together(mask, scores) != scores or mask[3] != scores[3]):
        raise ValueError(f"has a mask of {list(mask)} for scores of {list(scores)}")
    return query


def _require_heads(cache: Shape, heads: int, size: int) -> None:
    require((heads, size) == cache[1::2], f"writes {heads} heads of {size} to a cache with {cache[1]} of {cache[3]}")


def _require_users(cache: Shape, first: int, count: int) -> None:
    require(0 <= first <= cache[0] - count, f"writes {count} users from {first} to a cache that has {cache[0]}")


def require_pages(cache: Shape, page_table: Shape, users: int | None = None) -> None:
    require_rank(2, page_table=page_table)
    require(cache[2] % TILE == 0, f"needs blocks of a multiple of {TILE} positions, not {cache[2]}")
    require(users in (None, page_table[0]), f"has a page table of {page_table[0]} rows for {users} users")


def fill_cache(cache: Shape, values: Shape, *, batch_offset: int) -> Shape:
    """The values are (users, heads, positions, head size)."""
    require_rank(4, cache=cache, input=values)
    _require_heads(cache, *values[1::2])
    _require_users(cache, batch_offset, values[0])
    require(values[2] <= cache[2], f"writes {values[2]} positions to a cache that has {cache[2]}")
    return cache


def update_cache(cache: Shape, values: Shape, index: Shape, *, batch_offset: int) -> Shape:
    """The values are (1, heads, users, head size)."""
    require_rank(4, cache=cache, input=values)
    require_shape((1, *values[1:]), input=values)
    _require_heads(cache, *values[1::2])
    _require_users(cache, batch_offset, values[2])
    require(math.prod(index) in (1, values[2]), "needs one update index, or one for each user")
    return cache


def paged_fill_cache(cache: Shape, values: Shape, page_table: Shape, users: Shape | None) -> Shape:
    """The values are (users, heads, positions, head size)."""
    require_rank(4, cache=cache, input=values)
    require_pages(cache, page_table)
    require_rank(1, batch_index=users)
    require(users is not None or values[0] == 1, f"needs a batch index for a batch of {values[0]}")
    require_shape(values[:1], batch_index=users)
    _require_heads(cache, *values[1::2])
    room = page_table[1] * cache[2]
    require(values[2] <= room, f"writes {values[2]} positions, and a row of its page table holds {room}")
    return cache


def paged_update_cache(
    cache: Shape, values: Shape, index: Shape, page_table: Shape | None, *, share_cache: bool
) -> Shape:
    """The values are (1, users, heads, head size), where the heads may be padded."""
    require_rank(4, cache=cache, input=values)
    require_shape((1, *values[1:]), input=values)
    require_shape(values[1:2], update_index=index)
    _require_heads(cache, min(values[2], cache[1]), values[3])
    if page_table is None:
        _require_users(cache, 0, 1 if share_cache else values[1])
    else:
        require_pages(cache, page_table, values[1])
    return cache


def write_cache(cache: Shape, values: Shape, positions: Shape) -> Shape:
    require_rank(4, cache=cache, values=values)
    require_shape((*cache[:2], values[2], cache[3]), values=values)
    require_shape(cache[:1], positions=positions)
    return cache


def visible(positions: Shape, *, shape: Shape) -> Shape:
    require_rank(4, result=shape)
    require_shape(shape[:1], positions=positions)
    return tuple(shape)


def greedy(logits: Shape) -> Shape:
    require_rank(2, logits=logits)
    return logits[0], 1
