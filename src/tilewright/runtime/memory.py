"""Buffers for native code, and a refusal where the machine has too little memory for them."""

import ctypes
import gc
import mmap
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import psutil

from tilewright.dtypes import Spec
from tilewright.errors import ResourceError
from tilewright.runtime import pages
from tilewright.runtime.arrays import Array
from tilewright.runtime.limits import memory_limit
from tilewright.runtime.locks import ForkSafeLock, at_fork

_ALIGNMENT = 64
_MAPPED = 1 << 18  # a buffer this large gets pages of its own, which can be huge
_WORTH_LENDING = 1 << 15  # a smaller result is as quick to copy into a tensor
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


def _refusal(count: int) -> ResourceError:
    return ResourceError(f"the program needs {_size(count)} of memory more than the system will give")


def allocate(count: int) -> Array:
    """Aligned bytes."""
    try:
        if count < _MAPPED or not hasattr(mmap, "MAP_PRIVATE"):
            raw = np.empty(count + _ALIGNMENT, np.uint8)
            return raw[-raw.ctypes.data % _ALIGNMENT :][:count]
        mapped = mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE)  # private, so that a forked child has its own
    except (MemoryError, OSError, OverflowError, ValueError):
        raise _refusal(count) from None
    pages.prefer_huge((array := np.frombuffer(mapped, np.uint8)).ctypes.data, count)
    return array


def zeros(spec: Spec) -> Array:
    require(spec.bytes, "its state")
    (array := spec.view(allocate(spec.bytes))).fill(0)
    return array


def release() -> None:
    """Gives the system what a compile has freed. GNU libc would keep it, and mapped buffers cannot use that."""
    gc.collect()
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def _holders(entry: list[Any]) -> tuple[int, int]:
    """Of a torch storage, in Python and in C++."""
    return sys.getrefcount(entry[0]), sys.modules["torch"]._C._storage_Use_Count(entry[0]._cdata)


_recycles = ContextVar("recycles", default=True)


@contextmanager
def without_recycling() -> Iterator[None]:
    """Results that are made within this go back to the system once they are dropped, as eager's do."""
    token = _recycles.set(False)
    try:
        yield
    finally:
        _recycles.reset(token)


class _Storages:
    """One result's memory, from torch, since only that can be resized. A storage is used again once its user drops it.

    It follows the last two, since a loop often holds one result while it makes the next.
    """

    def __init__(self) -> None:
        #: Each storage, and how many holders it has when this is the only one.
        self._lent: list[list[Any]] = []
        self._turn = ForkSafeLock()

    def _spare(self) -> list[list[Any]]:
        return [entry for entry in self._lent if _holders(entry) == entry[1]]

    @property
    def spare_bytes(self) -> int:
        return sum(entry[0].nbytes() for entry in self._spare())

    def take(self, count: int) -> Any:
        with self._turn:
            self._lent = self._lent if _recycles.get() else []
            for entry in reversed(self._lent):
                is_free = _holders(entry) == entry[1] and entry[0].nbytes() == count
                if is_free and entry[0].resizable() and not entry[0].is_shared():
                    return entry[0]
            self._lent = [entry for entry in self._lent if _holders(entry) != entry[1]][-1:]
            try:
                entry = [sys.modules["torch"].UntypedStorage(count, device="cpu")]
            except RuntimeError:
                raise _refusal(count) from None
            entry.append(_holders(entry))
            pages.prefer_huge(entry[0].data_ptr(), count)
            self._lent += [entry] * _recycles.get()
            return entry[0]


class Arena(NamedTuple):
    nbytes: int
    address: int
    memory: Array


class Workspace:
    """The memory that calls use again, since a page's first write faults. A program's variants share one."""

    def __init__(self) -> None:
        #: Those that no call is using.
        self.arenas: list[Arena] = []
        #: For each result, the last buffer that its user dropped.
        self._spares: defaultdict[int, deque[Array]] = defaultdict(lambda: deque(maxlen=1))
        self.storages = defaultdict[int, _Storages](_Storages)

    def needs(self, arena: int, results: Sequence[int]) -> int:
        """What a call will take from the system, beyond what it gives back."""
        held = sum(block.nbytes for free in list(self._spares.values()) for block in list(free))
        held += sum(each.nbytes for each in self.arenas[-1:])
        return arena + sum(results) - held - sum(each.spare_bytes for each in list(self.storages.values()))

    def arena(self, count: int) -> Arena:
        """Append it to `arenas` afterwards."""
        try:
            if (spare := self.arenas.pop()).nbytes >= count:
                return spare
            del spare
        except IndexError:
            pass
        return Arena(count, (block := allocate(count)).ctypes.data, block)

    def _spare(self, number: int, count: int) -> Array:
        with suppress(IndexError):
            if count <= (block := self._spares[number].pop()).nbytes <= 2 * count:
                return block
            del block
        return allocate(count)

    def result(self, number: int, count: int) -> Array:
        if count >= _WORTH_LENDING and sys.modules.get("torch"):
            storage = self.storages[number].take(count)
            interface = {"data": (storage.data_ptr(), False), "shape": (count,), "typestr": "|u1"}
            return np.asarray(SimpleNamespace(__array_interface__=interface, result=storage))
        if count < _MAPPED:
            return allocate(count)
        block = self._spare(number, count)
        lent = np.frombuffer(block.data, np.uint8, count)  # every view of it keeps it alive
        weakref.finalize(lent, self._spares[number].append, block)
        return lent


class _Collector:
    """While threads have wishes, it is on if the latest wish of any says so. After that it is as it was before."""

    def __init__(self) -> None:
        self._wishes, self._was_on, self._turn = dict[int, bool](), True, ForkSafeLock()

    def after_fork(self) -> None:
        """Only this thread is left."""
        if self._wishes:
            own, self._wishes = self._wishes.get(threading.get_ident()), {threading.get_ident(): True}
            self.wish(own)

    def wish(self, is_on: bool | None) -> bool | None:
        """Gives this thread's wish before."""
        with self._turn:
            self._was_on = self._was_on if self._wishes else gc.isenabled()
            before = self._wishes.pop(thread := threading.get_ident(), None)
            self._wishes |= {} if is_on is None else {thread: is_on}
            (gc.enable if any(self._wishes.values() or [self._was_on]) else gc.disable)()
            return before


_collector = _Collector()
at_fork(after_in_child=_collector.after_fork)


@contextmanager
def collecting(is_on: bool) -> Iterator[None]:
    """Switches the garbage collector for a while."""
    before = _collector.wish(is_on)
    try:
        yield
    finally:
        _collector.wish(before)


#: The collector's passes would take a third of a compile, and would run others' code within a trace.
uncollected = partial(collecting, False)
