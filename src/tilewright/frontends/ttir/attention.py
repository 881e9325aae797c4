"""Attention, and the ops that arrange its heads. Each form comes down to the dialect's one op, and so to one kernel."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.dtypes import BOOL, I64
from tilewright.errors import require
from tilewright.frontends.mlir.attributes import FLOATS, require_kind
from tilewright.frontends.mlir.table import Source
from tilewright.frontends.ttir.table import Maybe, as_float, require_indices, shape_of, spells
from tilewright.ir import shapes, ttir
from tilewright.ir.formulas import clamp
from tilewright.ir.tensor import Tensor, apply, arange, concat, rows_at, where


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Maybe, sink: Maybe, causal: bool, scale: float | None
) -> Tensor:
    """The value's heads may have another size than the key's."""
    shapes.require_rank(4, query=query.shape, key=key.shape, value=value.shape)
    require_kind(FLOATS, query)
    require_kind(FLOATS, key, value)
    shapes.require_shape((*key.shape[:3], value.shape[3]), value=value.shape)
    require(query.shape[3] == key.shape[3], "needs one head size for its query and its key")
    depth, width = key.shape[3], value.shape[3]
    if depth != width:
        scale = 1 / math.sqrt(depth) if scale is None else scale
        query, key = (x.pad({3: (0, max(width - depth, 0))}) for x in (query, key))
        value = value.pad({3: (0, max(depth - width, 0))})
    operands = query, key.to(query.dtype), value.to(query.dtype), mask, sink
    return apply(ttir.Attention, *operands, is_causal=causal, scale=scale).slice(3, 0, width)


def _narrow_mask(mask: Maybe, seen: Tensor) -> Tensor:
    seen = seen.with_rank(4)
    return seen if mask is None else mask & seen if mask.dtype is BOOL else where(seen, as_float(mask), -math.inf)


def distances(query: Tensor, key: Tensor) -> Tensor:
    """How far each key lies before each query."""
    return arange(query.shape[-2]).unsqueeze(1) - arange(key.shape[-2])


@spells("scaled_dot_product_attention", operands="query key value attention_mask? attention_sink?")
def attention(
    source: Source,
    *operands: Any,
    is_causal: bool = True,
    scale: float | None = None,
    sliding_window_size: int | None = None,
) -> Tensor:
    """A causal window holds the last positions, and any other reaches half its size each way."""
    query, key, value, attention_mask, attention_sink = operands
    shapes.attention(*map(shape_of, operands), is_causal=is_causal)  # type: ignore[arg-type]
    if sliding_window_size:
        back = distances(query, key)
        seen = (back >= 0) & (back < sliding_window_size) if is_causal else abs(back) <= sliding_window_size // 2
        attention_mask, is_causal = _narrow_mask(attention_mask, seen), False
    return _attend(query, key, value, attention_mask, attention_sink, is_causal, scale)


#: The operands that every form of decode attention ends in.
_DECODING = "attention_mask? cur_pos_tensor? attention_sink?"


def _decode(
    query: Tensor, key: Tensor, value: Tensor, others: Sequence[Maybe], causal: bool, scale: Any, window: Any = None
) -> Tensor:
    """One token of each user. The query is (1, users, heads, size), and the mask (users, 1, heads, positions).

    tt-metal's kernel scales the scores last, so the scale applies to the mask and the sink too.
    """
    mask, position, sink = others
    shapes.require_rank(4, query=query.shape, key=key.shape, mask=shape_of(mask))
    shapes.require_shape((1, *query.shape[1:]), query=query.shape)
    shapes.require_shape(query.shape[1:2], cur_pos_tensor=shape_of(position))
    require_indices(cur_pos_tensor=position)
    require(not causal or (mask is None and position is not None), "is causal only with positions and no mask")
    _, users, heads, size = query.shape
    require(mask is None or mask.shape[1] == 1, "needs a mask for one query of each user")
    factor = 1 / math.sqrt(size) if scale is None else scale
    mask = mask and (mask if mask.dtype is BOOL else as_float(mask) * factor).transpose(1, 2)
    if causal or window:
        last = position.to(I64).along(0, 4) if causal and position else key.shape[2] - 1
        back = last - arange(key.shape[2])
        mask = _narrow_mask(mask, back >= 0) if causal else mask
        mask = _narrow_mask(mask, back < window) if window else mask
    if sink is not None:
        require(sink.rank == 2 and sink.shape[0] >= heads, f"needs a row of its sink for each of {heads} heads")
        sink = as_float(sink.slice(0, 0, heads).slice(1, 0, 1).along(1, 4)) * factor
    attended = _attend(query.reshape(users, heads, 1, size), key, value, mask, sink, False, scale)
    return attended.reshape(1, users, heads, attended.shape[3])


@spells("scaled_dot_product_attention_decode", operands=f"query key value {_DECODING}")
def decode(source: Source, *operands: Any, is_causal: bool = True, scale: float | None = None) -> Tensor:
    """If causal, each user sees the keys up to and including its position. The mask and the sink are scaled."""
    query, key, value, *others = operands
    shapes.require_shape(key.shape, value=value.shape)
    return _decode(query, key, value, others, is_causal, scale)


def _gather_pages(cache: Tensor, page_table: Tensor, users: int) -> Tensor:
    """Each user's blocks in a row. Pages past a user's position may hold anything, so they are kept in range."""
    shapes.require_rank(4, cache=cache.shape)
    shapes.require_pages(cache.shape, page_table.shape, users)
    require_indices(page_table=page_table)
    blocks, heads, length, size = cache.shape
    pages = clamp(page_table.to(I64), 0, blocks - 1)
    taken = rows_at(cache.reshape(blocks, heads * length * size), pages).reshape(*pages.shape, heads, length, size)
    return taken.transpose(1, 2).reshape(users, heads, pages.shape[1] * length, size)


@spells("paged_scaled_dot_product_attention_decode", operands=f"query key value page_table output {_DECODING}")
def paged_decode(
    source: Source,
    *operands: Any,
    is_causal: bool = True,
    scale: float | None = None,
    sliding_window_size: int | None = None,
) -> Tensor:
    query, key, value, page_table, _, *others = operands
    shapes.require_rank(4, query=query.shape)
    shapes.require_shape(key.shape, value=value.shape)
    require(is_causal or others[0], "needs a mask if it is not causal")
    key, value = (_gather_pages(x, page_table, query.shape[1]) for x in (key, value))
    return _decode(query, key, value, others, is_causal, scale, sliding_window_size)


@spells("paged_flash_multi_latent_attention_decode", operands=f"query key value? page_table? {_DECODING}")
def latent_decode(
    source: Source, *operands: Any, head_dim_v: int, is_causal: bool = True, scale: float | None = None
) -> Tensor:
    """With no value, the first ``head_dim_v`` of each key stand for it."""
    query, key, value, page_table, *others = operands
    require(page_table, "needs a page table")
    shapes.require_rank(4, query=query.shape)
    key, value = (_gather_pages(x, page_table, query.shape[1]) for x in (key, value or key))
    require(key.shape[1] == value.shape[1] == 1, "needs caches with one head")
    require(0 < head_dim_v <= value.shape[3], f"needs head_dim_v from 1 to {value.shape[3]}, not {head_dim_v}")
    return _decode(query, key, value, others, is_causal, scale).slice(3, 0, head_dim_v)


@spells("chunked_scaled_dot_product_attention")
def chunked(
    source: Source,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    page_table: Tensor,
    chunk_start_idx: Tensor,
    _output: Tensor,
    *,
    scale: float | None = None,
) -> Tensor:
    """Causal, for queries that start at a position which is data."""
    shapes.require_rank(4, query=query.shape)
    shapes.require_shape((1,), chunk_start_idx=chunk_start_idx.shape)
    shapes.require_shape(key.shape, value=value.shape)
    require_indices(chunk_start_idx=chunk_start_idx)
    key, value = (_gather_pages(x, page_table, query.shape[0]) for x in (key, value))
    seen = distances(query, key) + chunk_start_idx.to(I64) >= 0
    return _attend(query, key, value, seen.with_rank(4), None, False, scale)


@spells("concatenate_heads")
def concatenate_heads(source: Source, input: Tensor) -> Tensor:
    shapes.require_rank(4, input=input.shape)
    batch, heads, length, size = input.shape
    return input.transpose(1, 2).reshape(batch, length, heads * size)


@spells("split_query_key_value_and_split_heads")
def split_heads(
    source: Source,
    input_tensor: Tensor,
    kv_input_tensor: Maybe = None,
    *,
    num_heads: int,
    transpose_key: bool,
    num_kv_heads: int | None = None,
) -> list[Tensor]:
    shapes.require_rank(3, input=input_tensor.shape, kv_input=shape_of(kv_input_tensor))
    shared = num_kv_heads or num_heads
    require(min(num_heads, shared) > 0, "needs a positive number of heads")

    def heads(x: Tensor, count: int) -> Tensor:
        require(x.shape[2] % count == 0, f"cannot share {x.shape[2]} features among {count} heads")
        return x.reshape(*x.shape[:2], count, x.shape[2] // count).transpose(1, 2)

    query = heads(input_tensor, num_heads + 2 * shared * (kv_input_tensor is None))
    others = heads(kv_input_tensor, 2 * shared) if kv_input_tensor else query.slice(1, num_heads, None)
    key = others.slice(1, 0, shared)
    return [query.slice(1, 0, num_heads), key.transpose() if transpose_key else key, others.slice(1, shared, None)]


@spells("rotary_embedding", older=True)
def rotary_embedding(source: Source, input: Tensor, cos_cache: Tensor, sin_cache: Tensor) -> Tensor:
    x, half = as_float(input), input.shape[-1] // 2
    turned = concat([-x.slice(-1, half, None), x.slice(-1, 0, half)], -1)
    cos, sin = (each.to(x.dtype).slice(-2, 0, x.shape[-2]) for each in (cos_cache, sin_cache))
    return (x * cos + turned * sin).to(source.dtype)
