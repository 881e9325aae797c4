"""Places buffers in one arena, so that two which are never live together may share an address."""

import math
from bisect import insort
from collections import defaultdict
from itertools import takewhile
from typing import NamedTuple

from tilewright.dtypes import Size
from tilewright.ir.parameters.sizes import content, is_symbolic
from tilewright.loops.sizes import ceildiv

ALIGNMENT = 64


def aligned(size: int) -> int:
    return ceildiv(size, ALIGNMENT) * ALIGNMENT


class FixedArena:
    """Best fit over a list of free ranges. The range at the top grows."""

    def __init__(self) -> None:
        self.size = 0
        self._free: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        if not (size := aligned(size)):
            return 0
        fitting = [(stop - start, start, stop) for start, stop in self._free if stop - start >= size]
        if fitting:
            _, start, stop = min(fitting)
            self._free.remove((start, stop))
            if start + size < stop:
                insort(self._free, (start + size, stop))
            return start
        start = self._free.pop()[0] if self._free and self._free[-1][1] == self.size else self.size
        self.size = start + size
        return start

    def give_back(self, start: int, size: int) -> None:
        if not size:
            return
        stop = start + aligned(size)
        for low, high in [each for each in self._free if each[0] == stop or each[1] == start]:
            self._free.remove((low, high))
            start, stop = min(start, low), max(stop, high)
        insort(self._free, (start, stop))


class Place(NamedTuple):
    #: The bytes that each line of its part of the arena stands for.
    unit: Size
    start: int
    size: int


class Arena:
    """Buffers whose sizes are multiples of one formula share a part, which is planned as if that were a constant.

    So one plan serves all sizes, and takes only the memory that a call's own sizes need.
    """

    def __init__(self) -> None:
        self._parts = defaultdict[Size, FixedArena](FixedArena)

    def take(self, size: Size) -> Place:
        unit = ALIGNMENT
        if is_symbolic(size):
            units = content(size) // math.gcd(content(size), ALIGNMENT)
            unit, size = aligned(size // units), units * ALIGNMENT
        return Place(unit, self._parts[unit].take(size), size)

    def give_back(self, place: Place) -> None:
        self._parts[place.unit].give_back(place.start, place.size)

    def offset(self, place: Place) -> Size:
        """This and `size` hold once nothing more is taken."""
        before = takewhile(lambda part: part[0] != place.unit, self._parts.items())
        return sum(part.size // ALIGNMENT * unit for unit, part in before) + place.start // ALIGNMENT * place.unit

    @property
    def size(self) -> Size:
        return sum(part.size // ALIGNMENT * unit for unit, part in self._parts.items())
