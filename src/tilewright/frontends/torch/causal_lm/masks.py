"""Evaluates the model's own mask functions at each user's position in the cache."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers import masking_utils

from tilewright.frontends.torch.one_thread import TRACING, for_this_thread
from tilewright.frontends.torch.ops import generation

_FORMATS = ("sdpa", "eager")


@dataclass
class Masks:
    """The masks of one step."""

    positions: torch.Tensor
    position_ids: torch.Tensor
    capacity: int
    longest: int
    #: For each mask that is more than causal, the length up to which it is only that.
    windows: set[int] = field(default_factory=set)
    #: Each mask that the model's function gave, before later tokens were hidden, with the mask that hides them.
    evaluated: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)

    def _evaluate(self, function: Callable[..., torch.Tensor]) -> torch.Tensor:
        """By broadcasting, since the `vmap` that `transformers` uses for a user's function does not export."""
        users, heads, keys = torch.arange(self.position_ids.shape[0]), torch.arange(1), torch.arange(self.capacity)
        queries = self.position_ids[:, None, :, None]
        return function(users.view(-1, 1, 1, 1), heads.view(1, 1, 1, 1), queries, keys.view(1, 1, 1, -1))

    def build(self, formatter: Callable[..., Any], **asked: Any) -> Any:
        """Takes what `transformers` hands the ``formatter``, which makes a mask for one kind of attention."""
        if asked["kv_length"] is not self.capacity:  # it is not over the cache
            return formatter(**asked)
        function, window = asked["mask_function"], asked.get("local_size")
        mask = generation.visible(self.positions, self.position_ids.shape[1], self.capacity)
        if function is not masking_utils.causal_mask_function:
            # That flag is how `transformers` says that the mask is causal within its window.
            causal_up_to = window if window and asked.get("allow_is_causal_skip") else 0
            self.windows.add(causal_up_to)
            if causal_up_to < self.longest:  # otherwise a card can use its decode attention, which takes no mask
                own = self._evaluate(function)
                self.evaluated.append((own, mask))
                mask = mask & own
        whole = {"mask_function": lambda *_: mask, "attention_mask": None, "q_offset": 0, "use_vmap": False}
        return formatter(**asked | whole | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """`transformers` finds a formatter in one table for the process, so ours serve only this thread."""
        table = masking_utils.AttentionMaskInterface
        with TRACING, ExitStack() as stack:
            for name, formatter in (before := dict(table())).items():
                if any(formatter is before[each] for each in _FORMATS):
                    ours = stack.enter_context(for_this_thread(formatter, partial(self.build, formatter)))
                    table.register(name, ours)
                    stack.callback(table.register, name, formatter)
            yield
