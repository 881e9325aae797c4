"""Generates on the CPU. The state is NumPy arrays, which native code overwrites."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tilewright.api.generation.state import CACHES, LOGITS, POSITION_IDS, POSITIONS, TOKENS
from tilewright.api.generation.steps import Steps
from tilewright.api.program import Program
from tilewright.runtime import memory
from tilewright.runtime.arrays import Array
from tilewright.runtime.signature import Input

_CHUNK = 32  # tokens of a prompt at a time: enough that arithmetic, and not reading the weights, takes the time
_AHEAD = 64  # new tokens that the first cache has room for


def _zeros(inputs: Sequence[Input]) -> list[Array]:
    memory.require(sum(each._spec.bytes for each in inputs), "its key-value cache")
    arrays = [memory.allocate(each._spec.bytes).view(each.dtype).reshape(each.shape) for each in inputs]
    for array in arrays:
        array.fill(0)
    return arrays


def _stepper(program: Program, state: Sequence[Array]) -> Callable[[], None]:
    return program._cpu.require_runnable().stepper(dict(enumerate(state)), program._weights)


class _Session:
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
        program = self._steps.program(batch, 1, self._capacity)
        before, self._state = self._state, _zeros(program.inputs)
        for old, new in zip(before, self._state, strict=False):
            new[tuple(map(slice, old.shape))] = old
        self._decode = _stepper(program, self._state)

    def _prefill(self, user: int, tokens: Sequence[int]) -> None:
        """What the last chunk writes beyond the prompt is overwritten before any token can see it."""
        if not tokens:
            return
        program = self._steps.program(1, _CHUNK, self._capacity)
        state = [*_zeros(program.inputs[:CACHES]), *(cache[user : user + 1] for cache in self._state[CACHES:])]
        run = _stepper(program, state)
        for start in range(0, len(tokens), _CHUNK):
            state[TOKENS][0, : len(tokens) - start] = tokens[start : start + _CHUNK]
            state[POSITION_IDS][0] = np.minimum(np.arange(start, start + _CHUNK), len(tokens)) + self._first_row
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

    def logits(self) -> Array:
        return self._state[LOGITS].copy()


class OnCpu:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    @contextmanager
    def session(self, prompts: Sequence[Sequence[int]], most_new: int) -> Iterator[_Session]:
        yield _Session(self._steps, prompts, most_new)
