"""The choices in a sparse kernel, which a schedule may make."""

from collections.abc import Iterable, Mapping

from tilewright.errors import require
from tilewright.loops.lower.table import NestBuilder
from tilewright.loops.nest import Call


class Knobs:
    def __init__(self, given: Mapping[str, int]) -> None:
        self._given = given
        #: For each that was asked for: its value, and then its choices.
        self.used: dict[str, list[int]] = {}
        #: The one that does most of the work, and so stands for the kernel.
        self.procedure = ""

    def note_procedure(self, b: NestBuilder) -> None:
        """Takes the one that has just been called, unless it has one."""
        call = b.steps[-1]
        assert isinstance(call, Call)
        self.procedure = self.procedure or call.callee

    def __call__(self, name: str, default: int, choices: Iterable[int]) -> int:
        listed = sorted({default, *choices})
        value = self._given.get(name, default) if len(listed) > 1 else default
        require(value in listed, f"takes one of {listed} for the knob {name}, not {value}")
        self.used[name] = [value, *listed]
        return value
