"""What has been compiled from one model for each shape, state or layout that it has met."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.memory import uncollected

T = TypeVar("T")
MOST_KEPT = 16


class Specializations(Generic[T]):
    """It keeps those that were used last. One is made at a time, and meanwhile other threads can use the rest."""

    def __init__(self, most: int = MOST_KEPT) -> None:
        self._most, self._turn, self._ordering = most, ForkSafeLock(), ForkSafeLock()
        #: Each with what it is for. The one used last comes first. The list is replaced, and never changed.
        self.kept: list[tuple[Any, T]] = []

    def find(self, serves: Callable[[tuple[Any, T]], bool]) -> tuple[Any, T] | None:
        for entry in (kept := self.kept):
            if serves(entry):
                if entry is not kept[0]:
                    self._put_first(entry)
                return entry
        return None

    def _put_first(self, entry: tuple[Any, T]) -> None:
        with self._ordering:
            self.kept = [entry, *(each for each in self.kept if each is not entry)][: self._most]

    def find_or_make(self, serves: Callable[[tuple[Any, T]], bool], make: Callable[[], tuple[Any, T]]) -> T:
        if entry := self.find(serves):
            return entry[1]
        with self._turn, uncollected():
            if not (entry := self._find_again(serves)):
                self._put_first(entry := make())
            return entry[1]

    def _find_again(self, serves: Callable[[tuple[Any, T]], bool]) -> tuple[Any, T] | None:
        """Another thread may have made it while this one waited."""
        return self.find(serves)

    def get(self, key: object, make: Callable[[], T]) -> T:
        return self.find_or_make(lambda entry: entry[0] == key, lambda: (key, make()))
