"""ttnn's allocator for one core's L1, as the planner sees it.

Tensors take the highest free space that is large enough, and a kernel's scratch must end below the lowest of them.
Addresses here are depths below the top, so they do not depend on how much L1 there is.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir.chips import Chip
from tilewright.ir.ttnn import DRAM
from tilewright.targets.tenstorrent.buffers import RESULT, DeviceLaunch

TAKE, RUN, FREE, ROOM = range(4)


class Event(NamedTuple):
    kind: int
    #: The buffer, or None for a kernel's scratch or headroom.
    name: int | str | None
    bytes: int


def events_of(kernels: Sequence[DeviceLaunch], chip: Chip) -> tuple[Event, ...]:
    """All that one call does to L1. Only its result outlasts it."""
    events, held = [], dict[int | str, int]()
    for kernel in kernels:
        events += [Event(ROOM, None, kernel.headroom)] * bool(kernel.headroom)
        if (out := kernel.writes) and out.place != DRAM and out.name not in held and isinstance(out.name, str):
            events.append(Event(TAKE, out.name, held.setdefault(out.name, out.l1_bytes(chip))))
        events.append(Event(RUN, None, kernel.scratch))
        events += [Event(FREE, each.name, held.pop(each.name)) for each in kernel.frees if each.name in held]
    return (*events, *(Event(FREE, name, size) for name, size in held.items() if name != RESULT))


class Heap:
    def __init__(self, depth: int = 0, holes: Sequence[tuple[int, int]] = ()) -> None:
        #: Where the lowest tensor ends.
        self.depth = depth
        #: The start and end of each free space above that, from the top down.
        self.holes = list(holes)

    def take(self, size: int) -> int:
        for number, (start, end) in enumerate(self.holes):
            if end - start >= size:
                self.holes[number : number + 1] = [(start + size, end)] * (end - start > size)
                return start
        self.depth += size
        return self.depth - size

    def free(self, start: int, size: int) -> None:
        holes, end = self.holes, start + size
        number = bisect_left(holes, (start, end))
        if number < len(holes) and holes[number][0] == end:
            end = holes.pop(number)[1]
        if number and holes[number - 1][1] == start:
            start = holes.pop(number := number - 1)[0]
        if end == self.depth:
            self.depth = start
        else:
            holes.insert(number, (start, end))

    def run(self, events: Sequence[Event]) -> tuple[int, int | None]:
        """The L1 that the call needs, holes included, and where its result starts."""
        needed, starts = 0, dict[object, int]()
        for kind, name, size in events:
            if kind == TAKE:
                starts[name] = self.take(size)
            elif kind == FREE:
                self.free(starts.pop(name), size)
            elif self.depth + size > needed:
                needed = self.depth + size
        return needed, starts.get(RESULT)


class Tally(NamedTuple):
    """A call as ttnn's graph capture counts it: bytes with no holes, and a kernel's scratch until the next launch."""

    #: What it allocates before its first launch, and the most that it holds.
    first: int
    most: int
    #: The scratch of its last kernel. None if it is a transfer.
    left: int | None


def tally_of(kernels: Sequence[DeviceLaunch], chip: Chip) -> Tally:
    held = most = scratch = 0
    for kind, _, size in (events := events_of(kernels, chip)):
        scratch = size if kind == RUN else scratch
        held += size if kind == TAKE else -size if kind == FREE else 0
        most = max(most, held + scratch)
    first = next(each for each in events if each.kind != ROOM)
    return Tally(first.bytes if first.kind == TAKE else 0, most, None if kernels[0].is_transfer else scratch)


def own_peak(kernels: Sequence[DeviceLaunch], chip: Chip) -> int:
    """What a call needs of an empty L1, apart from its operands."""
    return max(Heap().run(events_of(kernels, chip))[0], tally_of(kernels, chip).most)
