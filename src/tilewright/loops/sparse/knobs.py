"""The choices in a sparse kernel, which a schedule may make."""

from collections.abc import Iterable, Mapping

from tilewright.errors import require


class Knobs:
    def __init__(self, given: Mapping[str, int]) -> None:
        self._given = given
        #: For each that was asked for: its value, and then its choices.
        self.used: dict[str, list[int]] = {}

    def __call__(self, name: str, default: int, choices: Iterable[int]) -> int:
        listed = sorted({default, *choices})
        value = self._given.get(name, default) if len(listed) > 1 else default
        require(value in listed, f"takes one of {listed} for the knob {name}, not {value}")
        self.used[name] = [value, *listed]
        return value
