"""Gathers the threads for one native call. team.ll is what they run."""

import ctypes
import struct
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import psutil

from tilewright.runtime.locks import process
from tilewright.runtime.status import Status
from tilewright.targets.cpu.native import Library, load_support
from tilewright.targets.timing import Log

LINE = 64
_MAY_GIVE_UP, _GIVEN_UP = 1, 2
_WAKE_SECONDS = 0.05  # a signal that another thread has taken does not wake the main one
_Join = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Parallel = ctypes.CFUNCTYPE(None, _Join, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_FRAME = struct.Struct("6P").pack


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
        ("patience", ctypes.c_int64),
        ("sizes", ctypes.c_void_p),
        ("padding", ctypes.c_int64 * 4),
    )


def _new_team(threads: int) -> Team:
    memory = (ctypes.c_char * (ctypes.sizeof(Team) + (threads + 1) * LINE))()
    return Team.from_buffer(memory, -ctypes.addressof(memory) % LINE)


class _Pool:
    """Threads of our own, which sleep between calls."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._size, self._busy = 0, set[int]()

    def lend(self, count: int, job: Callable[[], None], *, at_once: bool = False) -> int:
        """Gives how many threads will run it. ``at_once`` does not count on those that have other jobs."""
        with suppress(RuntimeError):  # the system has no more threads; the team manages with fewer
            while self._size < count + len(self._busy) * at_once:
                threading.Thread(target=self._serve, name="tilewright", daemon=True).start()
                self._size += 1
        for _ in range(count := min(count, self._size)):
            self._jobs.put(job)
        return count

    def _serve(self) -> None:
        while True:
            job = self._jobs.get()
            self._busy.add(threading.get_ident())
            job()
            self._busy.discard(threading.get_ident())
            del job


@cache
def _pool(_process: int, leads: bool = False) -> _Pool:
    return _Pool()  # threads do not survive a fork


@cache
def is_forked(_process: int) -> bool:
    """Whether this process came from a fork with no exec after it, which Linux records as a flag of the task."""
    forked_without_exec, stat = 0x40, Path("/proc/self/stat")
    return stat.exists() and bool(int(stat.read_text().rpartition(")")[2].split()[6]) & forked_without_exec)


@cache
def _torch_threads(_process: int) -> int:
    """The address of ``GOMP_parallel`` in the OpenMP runtime that torch loaded, or 0.

    Its threads spin for a while after each torch op, so threads of our own would have to compete with them. But it
    hangs in a forked child once the parent has used it.
    """
    with suppress(OSError, AttributeError, psutil.Error):
        for region in [] if is_forked(_process) else psutil.Process().memory_maps():
            if Path(region.path).name.startswith("libgomp") and "torch" in region.path:
                return ctypes.cast(ctypes.CDLL(region.path).GOMP_parallel, ctypes.c_void_p).value or 0
    return 0


class Interruptible(NamedTuple):
    """For a call that may be long. Python sees no signal while its main thread is in native code, so another leads."""

    #: What the call's buffers are in. A call that is given up may outlive its caller's interest by a moment.
    buffers: object
    #: If it writes its arguments, it stops only where it might have failed, which is before the first write.
    writes: bool


class Job(NamedTuple):
    """What stays the same from one call of an entry to the next."""

    entry: int
    threads: int
    #: For each thread.
    scratch_bytes: int
    #: The address of the parameters' values.
    sizes: int


class Runner:
    def __init__(self, support: bytes, code: Sequence[bytes]) -> None:
        library = load_support(support)
        self.library = Library(*code)
        self._join, self._lead = _Join(library.address("tw_join")), _Join(library.address("tw_lead"))
        self._call = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(library.address("tw_call"))
        self._clock = ctypes.CFUNCTYPE(ctypes.c_int64)(library.address("tw_clock"))
        self._origin = time.perf_counter(), self._clock()

    def _lead_here(self, team: Team, join: Callable[[], None]) -> None:
        team.joined = 1  # only the caller may lead: were it interrupted, the buffers would go while another ran
        try:
            _pool(process()).lend(team.threads - 1, join)
            self._lead(ctypes.addressof(team))
        finally:
            team.offers = -1

    def _lead_elsewhere(self, team: Team, join: Callable[[], None], how: Interruptible, pointers: object) -> None:
        def lead(_kept: object = (how, pointers)) -> None:
            try:
                self._lead_here(team, join)
            finally:
                ended.release()

        team.patience, ended, is_running = _MAY_GIVE_UP, threading.Semaphore(0), False
        try:
            if not (is_running := bool(_pool(process(), leads=True).lend(1, lead, at_once=True))):
                lead()
            while not ended.acquire(timeout=_WAKE_SECONDS):
                pass
        except BaseException:
            team.status = Status.INTERRUPTED
            team.patience = _MAY_GIVE_UP if how.writes else _GIVEN_UP
            while how.writes and is_running and team.offers != -1:
                time.sleep(_WAKE_SECONDS / 10)
            raise

    def run(self, job: Job, scratch: int, buffers: bytes) -> int:
        """Gives the status. ``buffers`` has their addresses. Where it can, this is one native call."""
        entry, threads, scratch_bytes, sizes = job
        parallel = threads > 1 and "torch" in sys.modules and _torch_threads(process())
        if threads > 1 and not parallel:
            return self.run_watched(job, scratch, buffers)
        return self._call(_FRAME(threads, scratch, scratch_bytes, entry, sizes, parallel) + buffers)  # type: ignore[no-any-return]

    def run_watched(
        self, job: Job, scratch: int, buffers: bytes, log: Log | None = None, interruptible: Interruptible | None = None
    ) -> int:
        """With a team that Python can see, and that may outlive the call."""
        pointers, team = ctypes.create_string_buffer(buffers), _new_team(job.threads)
        team.entry, team.threads, team.scratch_bytes, team.sizes = job
        team.scratch, team.buffers = scratch, ctypes.addressof(pointers)
        if log is not None:
            team.log, team.room = log.records.ctypes.data, len(log.records)

        def join() -> None:  # a thread that comes after the end still finds the team and the code alive
            self._join(ctypes.addressof(team))

        if interruptible and threading.current_thread() is threading.main_thread():
            self._lead_elsewhere(team, join, interruptible, pointers)
        elif parallel := job.threads > 1 and "torch" in sys.modules and _torch_threads(process()):
            _Parallel(parallel)(self._join, ctypes.addressof(team), job.threads, 0)
        else:
            self._lead_here(team, join)
        if log is not None:
            seconds, ticks = time.perf_counter() - self._origin[0], self._clock() - self._origin[1]
            log.count, log.seconds_per_tick = team.records, seconds / max(ticks, 1)
        return int(team.status)
