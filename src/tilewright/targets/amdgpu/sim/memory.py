"""A launch's memory: the buffers that it was given, and each block's shared memory, with who has touched it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.runtime.arrays import Array
from tilewright.targets.gpu.replay import Span
from tilewright.targets.gpu.simulated import array_at

POISON = np.uint32(0xFFFFFFFF)
MOVED_BASE = "has a base that is not the address of an argument; add to the offset, which needs no carry"
_SEVERAL = -1


class FaultError(Exception):
    """It has the kind of hazard, what the instruction does, and perhaps the position of another that takes part."""


def _indices(offsets: Array, nbytes: int, size: int, where: str) -> Array:
    """For each lane, those of its bytes, or of its words if it takes whole ones."""
    if offsets.size and not 0 <= (low := int(offsets.min())) <= (high := int(offsets.max())) + nbytes <= size:
        raise FaultError(
            "out of bounds", f"touches byte {low if low < 0 else high + nbytes - 1:,} of {where}, which has {size:,}"
        )
    if (offsets & min(nbytes, 4) - 1).any():
        raise FaultError(
            "out of bounds", f"takes {nbytes} bytes of {where} from an offset that is not aligned for them"
        )
    return np.asarray(offsets[:, None] // min(nbytes, 4) + np.arange(max(nbytes // 4, 1)))


def _elements(data: Array, nbytes: int) -> Array:
    size = min(nbytes, 4)
    return data[: len(data) // size * size].view(f"u{size}")


class GlobalMemory:
    def __init__(self, spans: Sequence[Span]) -> None:
        """A result that lies over an operand has the same address."""
        by_size = sorted(enumerate(spans), key=lambda pair: pair[1].nbytes)
        self._found = {span.address: (f"argument {number}", array_at(span)) for number, span in by_size}
        #: The addresses of those that the launch has written.
        self.written: set[int] = set()

    def reach(self, base: int, offsets: Array, nbytes: int) -> tuple[Array, Array]:
        if base not in self._found:
            raise FaultError("out of bounds", MOVED_BASE)
        name, data = self._found[base]
        return _elements(data, nbytes), _indices(offsets, nbytes, len(data), name)


class SharedMemory:
    def __init__(self, blocks: int, nbytes: int) -> None:
        self._nbytes, self._data = nbytes, np.full(blocks * nbytes, 0xFF, np.uint8)
        #: For each word since the last barrier, by whether it was written: the wave, from 1, and the instruction.
        self._waves = {kind: np.zeros(blocks * nbytes // 4, np.int32) for kind in (False, True)}
        self._places = {kind: np.zeros(blocks * nbytes // 4, np.int32) for kind in (False, True)}

    def reach(self, blocks: Array, offsets: Array, nbytes: int) -> tuple[Array, Array]:
        indices = _indices(offsets, nbytes, self._nbytes, "shared memory")
        return _elements(self._data, nbytes), indices + (blocks * (self._nbytes // min(nbytes, 4)))[:, None]

    def _require_alone(self, kind: bool, words: Array, waves: Array, does: str) -> None:
        if (clashes := ((found := self._waves[kind][words]) != 0) & (found != waves)).any():
            word = words[clashes][0]
            other = "writes" if kind else "reads"
            what = f"{does} byte {4 * word % self._nbytes:,} of shared memory, which another wave {other}"
            raise FaultError("race", f"{what} with no barrier between", int(self._places[kind][word]))

    def note(self, words: Array, waves: Any, place: int, *, writes: bool) -> None:
        waves = np.broadcast_to(waves[:, None] + 1, words.shape)
        for kind in (True, False)[: 1 + writes]:
            self._require_alone(kind, words, waves, "writes" if writes else "reads")
        own, self._places[writes][words] = self._waves[writes], place
        earlier, own[words] = own[words], waves
        if writes:
            self._require_alone(True, words, waves, "writes")
        else:
            own[words[(own[words] != waves) | ((earlier != 0) & (earlier != waves))]] = _SEVERAL

    def pass_barrier(self) -> None:
        for each in self._waves.values():
            each.fill(0)
