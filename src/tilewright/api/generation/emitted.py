"""A generator as files for ttnn alone: writes them, or has ttnn judge them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.api.generation.steps import Steps
from tilewright.api.program import Program
from tilewright.runtime.weights import read
from tilewright.targets.tenstorrent.emit.folder import write_folder
from tilewright.targets.tenstorrent.emit.loop import loop_text
from tilewright.targets.tenstorrent.emit.source import Source
from tilewright.targets.tenstorrent.mock.judge import Judge, Rejection

_PREFILL_TOKENS = 128


@dataclass(frozen=True)
class EmittedLoop:
    steps: Steps

    def _programs(self, batch: int) -> list[Program]:
        """The prefill and the decode step, for the longest cache."""
        capacity = self.steps.capacity(self.steps.max_length)
        return [self.steps.program(batch, tokens, capacity) for tokens in (min(_PREFILL_TOKENS, capacity), 1)]

    def _loop(self, prefill: Source, decode: Source, stops: Sequence[int]) -> str:
        lengths = self.steps.lengths
        return loop_text(
            prefill,
            decode,
            lengths.max_length,
            stops,
            lengths.switches,
            lengths.restarts,
            ragged=lengths.ignores_padding,
        )

    def emit(self, folder: Path, batch: int, stops: int | Sequence[int] | None) -> None:
        programs = self._programs(batch)
        prefill, decode = (each._card.source for each in programs)
        loop = self._loop(prefill, decode, [stops] if isinstance(stops, int) else stops or ())
        weights = {decode.arguments[position]: read(weight) for position, weight in programs[1]._weights.items()}
        write_folder(folder, {"generate.py": loop, "prefill.py": prefill.text, "decode.py": decode.text}, weights)

    def check(self, judge: Judge, batch: int = 1) -> Rejection | None:
        """Each program alone, so that a rejection names its op, and then the loop."""
        prefill, decode = (each._card for each in self._programs(batch))
        text = self._loop(prefill.source, decode.source, ())
        programs = {"decode": (decode.module, decode.source), "prefill": (prefill.module, prefill.source)}
        return decode.check(judge) or prefill.check(judge) or judge.loop(text, programs)
