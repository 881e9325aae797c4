"""A key-value cache of fixed size, in which each user has a position of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import cache_utils

from tilewright.frontends.torch.ops import generation


class FixedLayer(cache_utils.CacheLayerMixin):  # type: ignore[misc]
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
