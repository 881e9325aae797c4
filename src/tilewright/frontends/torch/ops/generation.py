"""Torch ops of our own for the steps of text generation, so that each reaches TTIR whole. See `ir.host`."""

import torch
from torch.library import custom_op

from tilewright.frontends.torch.table import lowers
from tilewright.ir import host
from tilewright.ir.tensor import apply


@custom_op("tilewright::write_cache", mutates_args=())
def write_cache(cache: torch.Tensor, values: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    places = positions.long()[:, None, None, None] + torch.arange(values.shape[2])[:, None]
    return cache.scatter(2, places.expand_as(values), values.to(cache.dtype))


@custom_op("tilewright::visible", mutates_args=())
def visible(positions: torch.Tensor, tokens: int, capacity: int) -> torch.Tensor:
    return torch.arange(capacity) <= positions[:, None, None, None] + torch.arange(tokens)[:, None]


@custom_op("tilewright::advance", mutates_args=())
def advance(positions: torch.Tensor, by: int) -> torch.Tensor:
    return positions + by


@custom_op("tilewright::greedy", mutates_args=())
def greedy(logits: torch.Tensor) -> torch.Tensor:
    return logits.argmax(-1, keepdim=True).int()


write_cache.register_fake(lambda cache, *_: torch.empty_like(cache))
visible.register_fake(lambda at, tokens, capacity: at.new_empty(at.shape[0], 1, tokens, capacity, dtype=torch.bool))
advance.register_fake(lambda positions, _: torch.empty_like(positions))
greedy.register_fake(lambda logits: logits.new_empty(logits.shape[0], 1, dtype=torch.int32))

_ops = torch.ops.tilewright
lowers(_ops.write_cache)(lambda call, *operands: apply(host.WriteCache, *operands))
lowers(_ops.visible)(lambda call, positions, *_: apply(host.Visible, positions, dtype=call.dtype, shape=call.shape))
lowers(_ops.advance)(lambda call, positions, by: apply(host.Advance, positions, by=by))
lowers(_ops.greedy)(lambda call, logits: apply(host.Greedy, logits, dtype=call.dtype))
