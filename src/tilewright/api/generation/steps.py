"""The programs that a generator has made of its parametric step, and what runs them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Protocol

from tilewright.api.dynamic_program import MOST_VARIANTS, Variants
from tilewright.api.generation import state
from tilewright.api.generation.lengths import Lengths
from tilewright.api.program import Program
from tilewright.frontends.buckets import bucket_for
from tilewright.runtime.arrays import Array
from tilewright.runtime.memory import uncollected

_SMALLEST_CACHE = 128


class Session(Protocol):
    """The state of one call. It starts with each prompt in the cache, but for its last token, which is fed first."""

    def step(self, tokens: Array | None = None) -> None:
        """Feeds a token for each user; by default, the greedy choice of the step before."""

    def tokens(self) -> Array: ...

    def logits(self) -> Array: ...


class Start(Protocol):
    def __call__(self, prompts: Sequence[Sequence[int]], most_new: int) -> AbstractContextManager[Session]: ...


@uncollected()
def _program(variants: Variants, batch: int, tokens: int, capacity: int) -> Program:
    imported = variants.at(tuple(zip(state.SIZES, (batch, tokens, capacity), strict=True)))
    if not imported.signature.writes:  # it was imported again
        imported = state.in_place(imported)
    if variants.options.chip:
        state.on_card(imported.module)
        if tokens > 1:
            state.from_the_start(imported.module)
    if tokens > 1:
        state.only_caches(imported.module)
    return variants.program(imported, first=tokens == 1)


class Steps:
    def __init__(self, variants: Variants, lengths: Lengths) -> None:
        self.variants, self.lengths, self.max_length = variants, lengths, lengths.max_length
        #: For a batch, a number of tokens and a cache's capacity. One token is a decode step, and more are a prefill.
        self.program = lru_cache(maxsize=MOST_VARIANTS)(partial(_program, variants))
        self.vocabulary: int = variants.source.signature.inputs[state.LOGITS].shape[1]

    def capacity(self, length: int) -> int:
        """Attention reads a whole cache, so one is at most twice as long as it must be."""
        return bucket_for(max(length, _SMALLEST_CACHE), state.whole_tiles(self.max_length))

    @property
    def longest(self) -> Program:
        return self.program(1, 1, self.capacity(self.max_length))
