"""Gathers the threads for one native call. tilewright/cpu/team.ll is what they run."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import psutil

from tilewright.runtime.native import Library, load_support

LINE = 64
_Join = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Team(ctypes.Structure):
    """A cache line for each thread's share follows it."""

    _fields_ = (
        ("done", ctypes.c_int64 * 8),
        ("offers", ctypes.c_int64),
        ("offer", ctypes.c_int64 * 7),
        ("threads", ctypes.c_int64),
        ("scratch", ctypes.c_void_p),
        ("scratch_bytes", ctypes.c_int64),
        ("entry", ctypes.c_void_p),
        ("buffers", ctypes.c_void_p),
        ("status", ctypes.c_int64),
        ("joined", ctypes.c_int64),
        ("log", ctypes.c_void_p),
        ("room", ctypes.c_int64),
        ("records", ctypes.c_int64),
        ("padding", ctypes.c_int64 * 6),
    )


def _new_team(threads: int) -> Team:
    memory = (ctypes.c_char * (ctypes.sizeof(Team) + (threads + 1) * LINE))()
    return Team.from_buffer(memory, -ctypes.addressof(memory) % LINE)


class Log:
    """Where and when each run of tasks ran, in one call."""

    RECORD = np.dtype([(name, np.int64) for name in ("call", "thread", "start", "end")])

    def __init__(self, room: int) -> None:
        self.records = np.zeros(room, self.RECORD)
        #: How many there would have been, with room for all.
        self.count = 0
        self.seconds_per_tick = 0.0


class _Pool:
    """Threads of our own, which sleep between calls."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._size = 0

    def lend(self, count: int, job: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the system has no more threads; the team manages with fewer
            while self._size < count:
                threading.Thread(target=self._serve, name="tilewright", daemon=True).start()
                self._size += 1
        for _ in range(min(count, self._size)):
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


@cache
def _pool(process: int) -> _Pool:
    return _Pool()  # threads do not survive a fork


def _is_forked() -> bool:
    """Whether this process came from a fork with no exec after it, which Linux records as a flag of the task."""
    forked_without_exec = 0x40
    return bool(int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & forked_without_exec)


@cache
def _torch_threads(process: int) -> Any:
    """``GOMP_parallel`` of the OpenMP runtime that torch loaded.

    Its threads spin for a while after each torch op, so threads of our own would have to compete with them. But it
    hangs in a forked child once the parent has used it.
    """
    with suppress(OSError, AttributeError, psutil.Error):
        for region in [] if _is_forked() else psutil.Process().memory_maps():
            if Path(region.path).name.startswith("libgomp") and "torch" in region.path:
                parallel = ctypes.CDLL(region.path).GOMP_parallel
                parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
                return parallel
    return None


class Runner:
    def __init__(self, support: bytes, code: Sequence[bytes]) -> None:
        library = load_support(support)
        self.library = Library(*code)
        self._address = library.address("tw_join")
        self._join, self._lead = _Join(self._address), _Join(library.address("tw_lead"))
        self._clock = ctypes.CFUNCTYPE(ctypes.c_int64)(library.address("tw_clock"))
        self._origin = time.perf_counter(), self._clock()

    def run(
        self, entry: int, buffers: Sequence[int], threads: int, scratch: int, scratch_bytes: int, log: Log | None = None
    ) -> int:
        """Runs the function at ``entry``, and gives its status."""
        pointers, team = (ctypes.c_void_p * len(buffers))(*buffers), _new_team(threads)
        team.threads, team.scratch, team.scratch_bytes = threads, scratch, scratch_bytes
        team.entry, team.buffers = entry, ctypes.addressof(pointers)
        if log is not None:
            team.log, team.room = log.records.ctypes.data, len(log.records)

        def join() -> None:  # a thread that comes after the end still finds the team and the code alive
            self._join(ctypes.addressof(team))

        parallel = threads > 1 and "torch" in sys.modules and _torch_threads(os.getpid())
        if parallel:
            parallel(self._address, ctypes.addressof(team), threads, 0)
        else:
            team.joined = 1  # only the caller may lead: were it interrupted, the buffers would go while another ran
            try:
                _pool(os.getpid()).lend(threads - 1, join)
                self._lead(ctypes.addressof(team))
            finally:
                team.offers = -1
        if log is not None:
            seconds, ticks = time.perf_counter() - self._origin[0], self._clock() - self._origin[1]
            log.count, log.seconds_per_tick = team.records, seconds / max(ticks, 1)
        return int(team.status)
