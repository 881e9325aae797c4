"""Generates for a card, through the loop that `emit` writes: on ttnn, or around the simulator's programs."""

import traceback
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright.api.generation.simulated import simulated
from tilewright.api.generation.steps import Steps
from tilewright.api.program import Program
from tilewright.errors import DeviceError, Error
from tilewright.frontends.buckets import bucket_for
from tilewright.runtime.arrays import Array, as_numpy
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.watch import Watch
from tilewright.runtime.weights import read
from tilewright.targets.tenstorrent import card
from tilewright.targets.tenstorrent.emit.loop import loop_text, prepared_alike


class _Session:
    def __init__(self, owner: "OnCard", loop: Any) -> None:
        self._owner, self._loop = owner, loop

    def step(self, tokens: Array | None = None) -> None:
        with self._owner.on_the_card():
            self._loop.step(tokens)

    def tokens(self) -> Array:
        with self._owner.on_the_card():
            return as_numpy(self._loop.tokens())

    def logits(self) -> Array:
        with self._owner.on_the_card():
            return as_numpy(self._loop.logits())


class OnCard:
    """It keeps the loop that it used last, with that one's weights on the card. Calls take turns."""

    def __init__(self, steps: Steps) -> None:
        self._steps, self._turn, self._watch = steps, ForkSafeLock(), Watch()
        self._leave()

    def _leave(self) -> None:
        self._card: Any = None
        self._model: Any = None
        self._programs: tuple[Program | None, Program | None] = None, None
        self._stamps: dict[str, Hashable] = {}

    @contextmanager
    def on_the_card(self) -> Iterator[None]:
        try:
            with card.TURN:
                if self._card is not None:
                    card.make_way(self._card, self)
                yield
        except Exception as error:
            if isinstance(error, Error) or self._card is None:
                raise
            traceback.clear_frames(error.__traceback__)  # they hold tensors of the device
            self._leave()
            raise DeviceError(f"the card failed: {card.gist(str(error))}") from error

    def _load(self, prefill: Program, decode: Program) -> None:
        on_ttnn, sources = decode._card.uses_ttnn(), (prefill._card.source, decode._card.source)

        def module(program: Program) -> Any:
            return card.imported(program._card.source) if on_ttnn else simulated(program)

        if self._programs[1] is not decode:
            self._model, self._programs, self._stamps = None, (None, None), {}
            if on_ttnn and self._card is None:
                self._card = card.shared_card(module(decode))
                self._card.users.add(self)
            loop = card.executed(loop_text(*sources, self._steps.max_length, (), self._steps.lengths.switches))
            self._model = loop.Generator(self._card and self._card.device, {}, module(decode), module(prefill))
        elif self._programs[0] is not prefill:
            self._model.use_prefill(module(prefill), prepared_alike(*sources))
        self._programs = prefill, decode
        for position, stamp in self._watch.stamps(decode._weights).items() if on_ttnn else ():
            if self._stamps.get(name := sources[1].arguments[position]) != stamp:
                self._model.decode.weights[name] = card.as_writable(read(decode._weights[position]))
                self._stamps[name] = stamp

    @contextmanager
    def session(self, prompts: Sequence[Sequence[int]], most_new: int) -> Iterator[_Session]:
        batch, longest = len(prompts), max(map(len, prompts))
        capacity = self._steps.capacity(longest + most_new)
        programs = [self._steps.program(batch, tokens, capacity) for tokens in (bucket_for(longest, capacity), 1)]
        with self._turn:
            with self.on_the_card():
                self._load(*programs)
                self._model.start(prompts)
            yield _Session(self, self._model)
