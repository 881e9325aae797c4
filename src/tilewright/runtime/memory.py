"""Buffers for native code, and a refusal where the machine has too little memory for them."""

import ctypes
import gc
import math
import mmap
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import psutil

from tilewright.errors import ResourceError
from tilewright.runtime.arrays import Array
from tilewright.runtime.limits import memory_limit

_ALIGNMENT = 64
_MAPPED = 1 << 18  # a buffer this large gets pages of its own, which can be huge
_WORTH_CHECKING = 1 << 26


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"


def require(count: int, purpose: str) -> None:
    """The system would grant more memory than it has, and kill the process once it was used."""
    if count >= _WORTH_CHECKING:
        free = psutil.virtual_memory().available + psutil.swap_memory().free
        if (limit := memory_limit()) is not None:
            usage = psutil.Process().memory_info()
            free = min(free, max(limit - usage.rss + usage.shared, 0))  # pages of files can be dropped
        if count > free:
            raise ResourceError(
                f"the program needs {_size(count)} of memory for {purpose}, but only {_size(free)} is free"
            )


def allocate(count: int) -> Array:
    """Aligned bytes."""
    try:
        if count < _MAPPED or not hasattr(mmap, "MAP_PRIVATE"):
            raw = np.empty(count + _ALIGNMENT, np.uint8)
            return raw[-raw.ctypes.data % _ALIGNMENT :][:count]
        pages = mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE)  # private, so that a forked child has its own
    except (MemoryError, OSError, OverflowError, ValueError):
        raise ResourceError(f"the program needs {_size(count)} of memory more than the system will give") from None
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def release() -> None:
    """Gives the system what a compile has freed. GNU libc would keep it, and mapped buffers cannot use that."""
    gc.collect()
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


class Workspace:
    """The memory that calls use again, since a page's first write faults. A program's variants share one."""

    def __init__(self) -> None:
        self._arenas: list[Array] = []
        #: For each result, the last buffer that its user dropped.
        self._spares: defaultdict[int, deque[Array]] = defaultdict(lambda: deque(maxlen=1))

    def _taken(self, free: list[Array] | deque[Array], least: int, most: float) -> Array:
        with suppress(IndexError):
            if least <= (block := free.pop()).nbytes <= most:
                return block
            del block
        return allocate(least)

    def needs(self, arena: int, results: Sequence[int]) -> int:
        """What a call will take from the system, beyond what it gives back."""
        held = sum(block.nbytes for free in (self._arenas[-1:], *list(self._spares.values())) for block in list(free))
        return arena + sum(results) - held

    def arena(self, count: int) -> Array:
        return self._taken(self._arenas, count, math.inf)

    def give_back(self, arena: Array) -> None:
        self._arenas.append(arena)

    def result(self, number: int, count: int) -> Array:
        if count < _MAPPED:
            return allocate(count)
        block = self._taken(self._spares[number], count, 2 * count)
        lent = np.frombuffer(block.data, np.uint8, count)  # every view of it keeps it alive
        weakref.finalize(lent, self._spares[number].append, block)
        return lent
