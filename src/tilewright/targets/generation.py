"""The state of a generation, and the loop that steps it on any target whose device takes host arrays.

A step takes the state and overwrites it. The state is, for each user:

- ``tokens``: those to feed. The step leaves its greedy choice here.
- ``position_ids``: each token's position, to look up in tables. Past a switch, see `Lengths.first_row`.
- ``positions``: where the first goes in the cache. A card wants the two in different formats.
- ``logits``: those of the last token.
- Each layer's keys and values. A user's start at position 0, so padding never enters them.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from tilewright.runtime import memory
from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Executable, Weights
from tilewright.runtime.signature import Input

TOKENS, POSITION_IDS, POSITIONS, LOGITS, CACHES = range(5)
CHUNK = 32  # tokens of a prompt at a time: enough that arithmetic, and not reading the weights, takes the time
_AHEAD = 64  # new tokens that the first cache has room for


@dataclass(frozen=True)
class Lengths:
    """A saved generator holds these among its settings."""

    #: The most tokens in a prompt and its continuation together.
    max_length: int
    #: When the longest sequence of a batch reaches one of these lengths, all users turn to the next rotary table.
    switches: Sequence[int] = ()
    #: When a batch reaches one of these, padding included, its caches are filled again from the whole text.
    restarts: Sequence[int] = ()
    #: The length up to which the masks are only causal; None if they always are.
    window: int | None = None
    #: Whether a prompt gives the same logits with padding as without.
    ignores_padding: bool = True

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Lengths":
        return cls(**{each.name: settings[each.name] for each in fields(cls) if each.name in settings})

    def first_row(self, length: int, capacity: int) -> int:
        """Where the rotary table for sequences of this length starts."""
        return bisect_right(self.switches, length) * capacity


class LoadedStep(NamedTuple):
    inputs: Sequence[Input]
    executable: Executable
    weights: Weights
    #: Takes the state as tensors, by name, and overwrites them.
    call: Callable[..., object]


class Steps(Protocol):
    lengths: Lengths

    def loaded(self, batch: int, tokens: int, capacity: int) -> LoadedStep:
        """One token is a decode step, and more are a prefill. ``capacity`` is the positions in each cache."""

    def capacity(self, length: int) -> int:
        """One that has room for so many tokens."""


class Session(Protocol):
    """The state of one call. It starts with each prompt in the cache, but for its last token, which is fed first."""

    def step(self, tokens: Array | None = None) -> None:
        """Feeds a token for each user; by default, the greedy choice of the step before."""

    def tokens(self) -> Array: ...

    def logits(self) -> Any:
        """An array, or a torch tensor on a GPU."""


def _zeros(program: LoadedStep, count: int | None = None) -> list[Any]:
    """The loop itself reads and writes what comes before the logits."""
    specs = [each._spec for each in program.inputs[:count]]
    memory.require(sum(each.bytes for each in specs), "its key-value cache")
    return [*map(memory.zeros, specs[:LOGITS]), *map(program.executable.zeros, specs[LOGITS:])]


def _stepper(program: LoadedStep, state: Sequence[Array]) -> Callable[[], object]:
    return program.executable.stepper(dict(enumerate(state)), program.weights)


class _HostSession(Session):
    def __init__(self, steps: Steps, prompts: Sequence[Sequence[int]], most_new: int) -> None:
        self._steps, self._length, self._state = steps, max(map(len, prompts)), list[Array]()
        self._make_room(self._length + min(most_new, _AHEAD), len(prompts))
        for user, prompt in enumerate(prompts):
            self._prefill(user, prompt[:-1])
            self._state[TOKENS][user] = prompt[-1]
            self._state[POSITIONS][user] = len(prompt) - 1

    @property
    def _first_row(self) -> int:
        return self._steps.lengths.first_row(self._length, self._capacity)

    def _make_room(self, length: int, batch: int) -> None:
        self._capacity = self._steps.capacity(length)
        program = self._steps.loaded(batch, 1, self._capacity)
        before, self._state = self._state, _zeros(program)
        for old, new in zip(before, self._state, strict=False):
            new[tuple(map(slice, old.shape))] = old
        self._decode = _stepper(program, self._state)

    def _prefill(self, user: int, tokens: Sequence[int]) -> None:
        """What the last chunk writes beyond the prompt is overwritten before any token can see it."""
        if not tokens:
            return
        program = self._steps.loaded(1, CHUNK, self._capacity)
        state = [*_zeros(program, CACHES), *(cache[user : user + 1] for cache in self._state[CACHES:])]
        run = _stepper(program, state)
        for start in range(0, len(tokens), CHUNK):
            state[TOKENS][0, : len(tokens) - start] = tokens[start : start + CHUNK]
            state[POSITION_IDS][0] = np.minimum(np.arange(start, start + CHUNK), len(tokens)) + self._first_row
            state[POSITIONS][0] = start
            run()

    def step(self, tokens: Array | None = None) -> None:
        if self._length > self._capacity:
            self._make_room(self._length, len(self._state[TOKENS]))
        if tokens is not None:
            self._state[TOKENS][:, 0] = tokens
        self._state[POSITION_IDS][:, 0] = self._state[POSITIONS] + self._first_row
        self._decode()
        self._length += 1

    def tokens(self) -> Array:
        return self._state[TOKENS][:, 0].astype(np.int64)

    def logits(self) -> Any:
        return deepcopy(self._state[LOGITS])


class GenerationLoop:
    def __init__(self, steps: Steps) -> None:
        self.steps = steps

    @staticmethod
    def specialize(step: ModuleOp, *, is_prefill: bool) -> None:
        """Changes a step's TTIR, before it is compiled, to suit this loop."""

    @contextmanager
    def session(self, prompts: Sequence[Sequence[int]], most_new: int) -> Iterator[Session]:
        yield _HostSession(self.steps, prompts, most_new)

    def emit(self, folder: Path, batch: int, stops: Sequence[int]) -> None:
        """Writes the loop as files that need no Tilewright."""
        raise self.steps.loaded(1, 1, self.steps.capacity(1)).executable.artifact.refuse("loop to emit")

    def check(self) -> Any:
        """As `Artifact.check`, for the programs and the loop around them."""
        return self.steps.loaded(1, 1, self.steps.capacity(1)).executable.artifact.check()
