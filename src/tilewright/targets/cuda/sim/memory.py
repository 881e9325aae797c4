"""A launch's view of memory: what it may touch, and whether its accesses are in any order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import KernelError
from tilewright.runtime.arrays import Array
from tilewright.targets.gpu.replay import Span
from tilewright.targets.gpu.simulated import array_at, hazard

#: A token: the numbers of the accesses, and of the wait for the last kernel, that come before whatever takes it.
Token = frozenset[int]
WAIT = -1


class Buffer:
    def __init__(self, number: int, span: Span, dtype: DType) -> None:
        self.number, self.address, self.end = number, span.address, span.address + span.nbytes
        self.elements = array_at(span.part(0, span.nbytes - span.nbytes % dtype.bytes)).view(dtype.numpy)


class Access(NamedTuple):
    number: int
    after: Token
    #: "read", "write" or "update", which is atomic.
    kind: str
    buffer: Buffer
    #: For each element: its offset, and the block that touches it.
    offsets: Array
    blocks: Array

    @property
    def addresses(self) -> Array:
        return self.buffer.address + self.offsets.astype(np.int64) * self.buffer.elements.itemsize


class Accesses:
    """Keeps those that touch what the launch writes, and compares them once it is over."""

    def __init__(self, symbol: str, buffers: Sequence[Buffer], written: Sequence[Buffer], *, must_wait: bool) -> None:
        self._symbol, self._must_wait, self._count, self._kept = symbol, must_wait, 0, list[Access]()
        self.watched = {x for x in buffers if any(x.address < each.end and each.address < x.end for each in written)}

    def require_within(self, buffer: Buffer, kind: str, lowest: int, highest: int) -> None:
        if lowest < 0 or highest >= len(buffer.elements):
            place = f"element {lowest if lowest < 0 else highest:,} of argument {buffer.number}"
            raise hazard("out of bounds", self._symbol, f"it would {kind} {place}, which has {len(buffer.elements):,}")

    def note(self, after: Token, kind: str, buffer: Buffer, offsets: Array | None, blocks: Array | None) -> Token:
        """The offsets and blocks are needed only for a watched buffer. Gives the access's own token."""
        if self._must_wait and WAIT not in after:
            raise hazard(
                "missing token",
                self._symbol,
                f"it may {kind} argument {buffer.number} before the last kernel has ended",
            )
        self._count += 1
        if buffer in self.watched and offsets is not None and blocks is not None and offsets.size:
            self._kept.append(Access(self._count, after, kind, buffer, offsets, blocks))
        return after | {self._count}

    def _conflict(self, access: Access, other: Access, blocks: tuple[int, int], offset: int) -> KernelError:
        place = f"element {offset:,} of argument {access.buffer.number}"
        if blocks[0] != blocks[1]:
            return hazard(
                "race",
                self._symbol,
                f"block {blocks[0]} would {access.kind} {place}, which block {blocks[1]} would {other.kind}",
            )
        kind, reason = (
            ("race", "twice at once")
            if access is other
            else ("missing token", f"in no order with a {other.kind} of it")
        )
        return hazard(kind, self._symbol, f"block {blocks[0]} would {access.kind} {place} {reason}")

    def _compare(self, changes: Sequence[Access], others: Sequence[Access]) -> None:
        """Each place remembers one change. Any other access of it must be by that block, and in order with that."""
        if not changes:
            return
        unit = min(each.buffer.elements.itemsize for each in (*changes, *others))
        first, last = min(int(x.addresses.min()) for x in changes), max(int(x.addresses.max()) for x in changes)
        owners = np.full((last - first) // unit + 2, -1, np.int64)  # the last stands for all outside
        starts = np.cumsum([0, *(each.offsets.size for each in changes)])
        blocks = np.concatenate([each.blocks for each in changes])

        def places(access: Access) -> Array:
            found = (access.addresses - first) // unit
            return np.where((found < 0) | (found >= len(owners)), -1, found)

        for start, change in zip(starts, changes, strict=False):
            owners[places(change)] = np.arange(start, start + change.offsets.size)
        own = {
            id(change): np.arange(start, start + change.offsets.size)
            for start, change in zip(starts, changes, strict=False)
        }
        for access in others:
            met = owners[places(access)]
            shared = np.flatnonzero((met >= 0) & (met != own.get(id(access), -1)))
            makers = np.searchsorted(starts, met[shared], side="right") - 1
            for maker in np.unique(makers):
                other, elements = changes[maker], shared[makers == maker]
                is_ordered = access.number in other.after or other.number in access.after
                wrong = elements[access.blocks[elements] != blocks[met[elements]]] if is_ordered else elements
                for element in wrong[:1]:
                    pair = int(access.blocks[element]), int(blocks[met[element]])
                    raise self._conflict(access, other, pair, int(access.offsets[element]))

    def finish(self) -> None:
        writes, updates = ([x for x in self._kept if x.kind == kind] for kind in ("write", "update"))
        self._compare(writes, self._kept)
        self._compare(updates, [each for each in self._kept if each.kind == "read"])
