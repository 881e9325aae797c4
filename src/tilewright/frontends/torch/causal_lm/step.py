"""One step of a Hugging Face causal language model, as a function of tensors that export can take."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from transformers import cache_utils

from tilewright.frontends.torch.causal_lm.masks import Masks
from tilewright.frontends.torch.causal_lm.rotary import Tables
from tilewright.frontends.torch.ops import generation

#: Keys and values, by the number of the layer. A layer that shares another's, or has no attention, has none.
Caches = Mapping[int, Sequence[torch.Tensor]]


@dataclass(frozen=True)
class StepLayout:
    """What a step needs to know of its model. `trial` finds it by running the model."""

    longest: int
    layers: int
    tables: Tables
    #: The layers that keep keys and values.
    cached: tuple[int, ...] = ()
    #: Whether the logits depend on the length that the cache reports, which is one for all users.
    reads_length: bool = False


class Feed(NamedTuple):
    tokens: torch.Tensor
    position_ids: torch.Tensor
    #: Of the rotary tables.
    rows: torch.Tensor
    #: Where each user's first token goes in the cache.
    positions: torch.Tensor
    #: What the cache reports.
    length: torch.Tensor | int


class FixedLayer(cache_utils.CacheLayerMixin):  # type: ignore[misc]
    """A key-value cache of fixed size, in which each user has a position of its own."""

    is_sliding = False

    def __init__(
        self, held: Sequence[torch.Tensor], positions: torch.Tensor, capacity: int, length: torch.Tensor | int
    ) -> None:
        """With nothing ``held``, it starts from zeros. ``length`` is its answer to how many tokens it holds."""
        super().__init__()
        self.held, self.is_initialized = list(held), True
        self._positions, self._capacity, self._length = positions, capacity, length

    def lazy_initialization(self, *_: Any) -> None:
        """It needs none."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        held = self.held or [x.new_zeros(*x.shape[:2], self._capacity, x.shape[3]) for x in (keys, values)]
        self.held = [generation.write_cache(*pair, self._positions) for pair in zip(held, (keys, values), strict=True)]
        return tuple(self.held)

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self._capacity, 0

    def get_seq_length(self) -> torch.Tensor | int:
        return self._length

    def get_max_length(self) -> int:
        return self._capacity

    get_max_cache_shape = get_max_length


@contextmanager
def _experts_by_token(model: Any) -> Iterator[None]:
    """Of the ways that `transformers` has to run a mixture of experts, only this one has fixed shapes."""
    with ExitStack() as stack:
        for module in model.modules():
            config: Any = getattr(module, "config", None)
            if getattr(config, "_experts_implementation_internal", None) in ("auto", "eager", "grouped_mm"):
                own = stack.enter_context(patch.object(module, "config", copy.copy(config)))  # other threads share it
                own._experts_implementation_internal = "batched_mm"
        yield


def cache_keyword(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def forward(
    model: Any, layout: StepLayout, feed: Feed, caches: Caches, capacity: int
) -> tuple[torch.Tensor, Caches, Masks]:
    """The last token's logits, the new caches, and the masks that the model asked for."""
    layers = [FixedLayer(caches.get(n, ()), feed.positions, capacity, feed.length) for n in range(layout.layers)]
    takes = inspect.signature(model.forward).parameters
    given = {cache_keyword(model): cache_utils.Cache(layers=layers), "use_cache": True}
    given |= {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
    given |= {"position_ids": feed.position_ids} if "position_ids" in takes else {}
    masks = Masks(feed.positions, feed.position_ids, capacity, layout.longest)
    with masks.in_use(), layout.tables.in_use(model, feed.rows, capacity), _experts_by_token(model):
        logits = model(input_ids=feed.tokens, return_dict=True, **given).logits[:, -1].float()
    return logits, {number: layer.held for number, layer in enumerate(layers) if layer.held}, masks


def step(model: Any, layout: StepLayout, *state: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Feeds tokens to the model, and gives the new value of each part of the state. See `generation.state`."""
    tokens, rows, positions, _, *held = state
    capacity, count = held[0].shape[2], tokens.shape[1]
    position_ids = rows % capacity if layout.tables.switches else rows
    feed = Feed(tokens, position_ids, rows, positions, positions.max().long() if layout.reads_length else 0)
    caches = {number: held[2 * place : 2 * place + 2] for place, number in enumerate(layout.cached)}
    logits, written, _ = forward(model, layout, feed, caches, capacity)
    moved = (generation.advance(each, count) for each in (rows, positions))
    return generation.greedy(logits).expand_as(tokens), *moved, logits, *(x for pair in written.values() for x in pair)
