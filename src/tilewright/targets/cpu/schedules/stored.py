"""The schedules that tuning has stored, each parsed when its kernel turns up."""

from collections.abc import Iterator, Mapping

from tilewright.frontends.mlir.schedules import read_schedules
from tilewright.ir.schedule import Sequence
from tilewright.targets.tuning_file import location


class StoredSchedules(Mapping[str, Sequence]):
    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts

    def __getitem__(self, key: str) -> Sequence:
        return read_schedules(self._texts[key], f"{location()}[{key}]")[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)
