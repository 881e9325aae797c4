"""Generates for a card, through the loop that `emit` writes: on ttnn, or around the simulator's programs."""

import traceback
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from xdsl.dialects.builtin import UNKNOWN_LOC, ModuleOp

from tilewright.errors import DeviceError, Error
from tilewright.frontends.buckets import bucket_for
from tilewright.frontends.torch.table import to_torch
from tilewright.ir.functions import RESIDENT, add_tags, entries, returned
from tilewright.ir.tensor import Tensor, building, full
from tilewright.ir.ttnn import ROW_MAJOR, Held, HeldAttr
from tilewright.runtime.arrays import Array, as_numpy
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.watch import Watch
from tilewright.runtime.weights import read
from tilewright.targets.folder import write_folder
from tilewright.targets.generation import POSITION_IDS, POSITIONS, TOKENS, GenerationLoop, LoadedStep, Session, Steps
from tilewright.targets.tenstorrent import card
from tilewright.targets.tenstorrent.emit.loop import loop_text, prepared_alike
from tilewright.targets.tenstorrent.emit.source import ModelFile
from tilewright.targets.tenstorrent.mock.judge import Judge, Rejection

_HELD = {TOKENS: Held("u32", ROW_MAJOR), POSITION_IDS: Held("u32", ROW_MAJOR), POSITIONS: Held("i32", ROW_MAJOR)}
_PREFILL_TOKENS = 128


class _SimulatedModel:
    def __init__(self, program: LoadedStep, _device: object, weights: dict[str, Any]) -> None:
        self._program, self.weights = program, weights

    def _prepare(self) -> None:
        """The program does that as it runs."""

    def run(self, state: dict[str, Any]) -> list[Any]:
        self._program.call(**state)
        return list(state.values())


def simulated_module(program: LoadedStep) -> Any:
    """Stands in for an emitted module, so that the loop for a card can run the simulator's programs."""
    inputs = {each.name: (each.shape, to_torch(each._spec.dtype)) for each in program.inputs}
    return SimpleNamespace(
        INPUTS=inputs,
        WRITTEN=tuple(inputs),
        RESIDENT={name: (dtype,) for name, (_, dtype) in inputs.items()},
        PREPARATIONS=(),
        Model=partial(_SimulatedModel, program),
        upload=lambda x, _device, dtype: x.to(dtype).contiguous().clone(),
        download=lambda x, *_: x.clone(),
    )


class _Session(Session):
    def __init__(self, owner: "CardLoop", loop: Any) -> None:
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


class CardLoop(GenerationLoop):
    """It keeps the loop that it used last, with that one's weights on the card. Calls take turns."""

    def __init__(self, steps: Steps) -> None:
        self.steps, self._turn, self._watch = steps, ForkSafeLock(), Watch()
        self._leave()

    @staticmethod
    def specialize(step: ModuleOp, *, is_prefill: bool) -> None:
        """The state stays on the card, and a prefill starts with empty caches."""
        count = len(returned(main := entries(step)[0]))
        if is_prefill and (first := main.body.block.first_op):
            with building(first, UNKNOWN_LOC):
                positions = Tensor(main.args[POSITIONS])
                positions.value.replace_all_uses_with(full(positions.shape, 0, positions.dtype).value)
        add_tags(main, [{RESIDENT: HeldAttr(_HELD.get(position, Held("bf16")))} for position in range(count)])

    def _leave(self) -> None:
        self._card: Any = None
        self._model: Any = None
        self._programs: tuple[LoadedStep | None, LoadedStep | None] = None, None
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

    def _load(self, prefill: LoadedStep, decode: LoadedStep) -> None:
        on_ttnn, sources = (
            decode.executable.artifact.uses_ttnn(),
            (prefill.executable.artifact.source, decode.executable.artifact.source),
        )

        def module(program: LoadedStep) -> Any:
            return card.imported(program.executable.artifact.source) if on_ttnn else simulated_module(program)

        if self._programs[1] is not decode:
            self._model, self._programs, self._stamps = None, (None, None), {}
            if on_ttnn and self._card is None:
                self._card = card.shared_card(module(decode))
                self._card.users.add(self)
            loop = card.executed(loop_text(*sources, self.steps.lengths.max_length, (), self.steps.lengths.switches))
            self._model = loop.Generator(self._card and self._card.device, {}, module(decode), module(prefill))
        elif self._programs[0] is not prefill:
            self._model.use_prefill(module(prefill), prepared_alike(*sources))
        self._programs = prefill, decode
        for position, stamp in self._watch.stamps(decode.weights).items() if on_ttnn else ():
            if self._stamps.get(name := sources[1].arguments[position]) != stamp:
                self._model.decode.weights[name] = card.as_writable(read(decode.weights[position]))
                self._stamps[name] = stamp

    @contextmanager
    def session(self, prompts: Sequence[Sequence[int]], most_new: int) -> Iterator[_Session]:
        batch, longest = len(prompts), max(map(len, prompts))
        capacity = self.steps.capacity(longest + most_new)
        programs = [self.steps.loaded(batch, tokens, capacity) for tokens in (bucket_for(longest, capacity), 1)]
        with self._turn:
            with self.on_the_card():
                self._load(*programs)
                self._model.start(prompts)
            yield _Session(self, self._model)

    def _for_longest(self, batch: int) -> list[LoadedStep]:
        """The prefill and the decode step."""
        capacity = self.steps.capacity(self.steps.lengths.max_length)
        return [self.steps.loaded(batch, tokens, capacity) for tokens in (min(_PREFILL_TOKENS, capacity), 1)]

    def _text(self, prefill: ModelFile, decode: ModelFile, stops: Sequence[int]) -> str:
        each = self.steps.lengths
        return loop_text(
            prefill, decode, each.max_length, stops, each.switches, each.restarts, ragged=each.ignores_padding
        )

    def emit(self, folder: Path, batch: int, stops: Sequence[int]) -> None:
        programs = self._for_longest(batch)
        prefill, decode = (each.executable.artifact.source for each in programs)
        weights = {decode.arguments[position]: read(weight) for position, weight in programs[1].weights.items()}
        texts = {
            "generate.py": self._text(prefill, decode, stops),
            "prefill.py": prefill.text,
            "decode.py": decode.text,
        }
        write_folder(folder, texts, {"weights": weights})

    def check(self, judge: Judge | None = None, batch: int = 1) -> Rejection | None:
        """Each program alone, so that a rejection names its op, and then the loop."""
        prefill, decode = (each.executable.artifact for each in self._for_longest(batch))
        programs = {"decode": (decode.module, decode.source), "prefill": (prefill.module, prefill.source)}
        with nullcontext(judge) if judge else decode.judge() as judge:
            text = self._text(prefill.source, decode.source, ())
            return decode.check(judge) or prefill.check(judge) or judge.loop(text, programs)
