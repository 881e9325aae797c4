"""Loads an image and calls it. Its launch plans are compiled, so one native call runs a whole function."""

import ctypes
import math
import struct
import time
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import partial
from types import SimpleNamespace

from tilewright.errors import ExecutionError
from tilewright.runtime import memory
from tilewright.runtime.arrays import Array, address_of
from tilewright.runtime.executable import Binder, Bound, Entry, Launcher, Weights
from tilewright.runtime.status import FullError, InexactError, Status
from tilewright.targets.cpu.image import Image, symbol
from tilewright.targets.cpu.team import Interruptible, Job, Runner
from tilewright.targets.timing import Log

_LONG_SECONDS = 0.4
_POINTER = struct.calcsize("P")


_HOST = SimpleNamespace(allocate=memory.allocate, wrap=lambda array: array)


def _packed(addresses: Sequence[int]) -> bytes:
    return struct.pack(f"{len(addresses)}P", *addresses)


class LoadedImage:
    def __init__(self, image: Image, threads: int, workspace: memory.Workspace | None = None) -> None:
        self._threads, self._workspace = threads, workspace or memory.Workspace()
        self._runner, self._binder = Runner(image.support, image.code), Binder(image, _HOST, shares_memory=True)
        self._entries = {name: self._runner.library.address(symbol(name)) for name in image.tasks}
        self._updates = {pair[0]: pair[1] for pair in image.updates}
        #: The seconds that the last call took, whatever its sizes, for each unit of `_work`.
        self._pace = [math.inf]
        self._run_main: Callable[[Job, int, bytes], int] = self._runner.run
        self._take(image)

    def _watch_main(self, job: Job, scratch: int, buffers: bytes, log: Log | None, how: Interruptible | None) -> int:
        return self._runner.run_watched(job, scratch, buffers, log, how)

    def _take(self, image: Image) -> None:
        self.image, self._sizes = image, (ctypes.c_int64 * len(image.sizes))(*image.sizes)
        self._result_bytes = [0 if n in self._updates else count for n, count in enumerate(image.main.result_bytes)]
        self._job = self._job_of(image.main)
        self._arena_bytes = image.main.arena_bytes + self._job.threads * self._job.scratch_bytes
        self._work = image.flops + image.tasks[image.main.symbol] + self._arena_bytes + sum(self._result_bytes)

    def at(self, image: Image) -> "LoadedImage":
        """For the same code at other sizes. The two share their weights and their memory."""
        (other := copy(self))._take(image)
        return other

    def _job_of(self, entry: Entry) -> Job:
        name, image = entry.symbol, self.image
        threads = max(min(self._threads, image.tasks[name]), 1)
        return Job(self._entries[name], threads, image.scratch_bytes[name], ctypes.addressof(self._sizes))

    def _require_success(self, status: int) -> None:
        if status == Status.INEXACT:
            raise InexactError("Winograd's method is not accurate for these values")
        if status == Status.FULL:
            raise FullError("a sparse result has more entries than there is room for")
        if status:
            raise ExecutionError(self.image.checks[status - 1])

    def _prepare(self, entry: Entry, buffers: Sequence[Array]) -> None:
        job = self._job_of(entry)
        scratch = memory.allocate(job.threads * job.scratch_bytes)
        self._require_success(self._runner.run(job, address_of(scratch), _packed([*map(address_of, buffers)])))

    def bind(self, weights: Weights) -> Bound:
        bound = self._binder.bind(weights, self._prepare)
        if bound.handles is None:
            places = range(len(self.image.used))
            bound.handles = _packed([address_of(bound.buffers[n]) if n in bound.buffers else 0 for n in places])
        return bound

    @property
    def _is_long(self) -> bool:
        return self._pace[0] * (self._work + 1) > _LONG_SECONDS

    def launcher(self, inputs: int, weights: Weights) -> Launcher | None:
        if self.image.has_loops or self._is_long or self._updates:
            return None
        job, run, bind, workspace = self._job, self._run_main, self.bind, self._workspace
        needed, scratch, skipped = self._arena_bytes, self.image.main.arena_bytes, inputs * _POINTER
        pack = struct.Struct(
            f"{inputs}P{(len(self.image.used) - inputs) * _POINTER}s{len(self._result_bytes) + 1}P"
        ).pack
        has_weights = bool(weights) or len(self.image.used) > inputs

        def launch(given: Iterable[int], made: Iterable[int]) -> bool:
            try:
                held = (_bound := bind(weights)).handles[skipped:] if has_weights else b""
            except InexactError:
                return False
            if not needed:
                return not run(job, 0, pack(*given, held, *made, 0))
            arena = workspace.arena(needed)
            status = run(job, arena.address + scratch, pack(*given, held, *made, arena.address))
            workspace.arenas.append(arena)
            return not status

        return Launcher(launch, self.image.results, workspace)

    def __call__(self, arguments: dict[int, Array], weights: Weights, log: Log | None = None) -> Sequence[Array]:
        bound, workspace = self.bind(weights), self._workspace
        memory.require(workspace.needs(self._arena_bytes, self._result_bytes), "its results and intermediate values")
        results = [
            arguments[self._updates[n]] if n in self._updates else workspace.result(n, count)
            for n, count in enumerate(self._result_bytes)
        ]
        self._run(self._buffers(bound, arguments, results), (bound, arguments, results), log)
        pairs = enumerate(zip(results, self.image.results, strict=True))
        return [raw if n in self._updates else spec.view(raw) for n, (raw, spec) in pairs]

    def _buffers(self, bound: Bound, arguments: dict[int, Array], results: Sequence[Array]) -> list[int]:
        buffers = memoryview(bound.handles).cast("P").tolist() if bound.handles else []
        for position, array in arguments.items():
            buffers[position] = address_of(array)
        return buffers + [
            buffers[self._updates[n]] if n in self._updates else address_of(x) for n, x in enumerate(results)
        ]

    def _run(self, buffers: list[int], arrays: object, log: Log | None = None) -> None:
        """The arena of a call that was interrupted is not used again, since its threads may not yet have left it."""
        arena, start = self._workspace.arena(self._arena_bytes), time.perf_counter()
        call = self._job, arena.address + self.image.main.arena_bytes, _packed([*buffers, arena.address])
        may_be_long = self.image.has_loops or (self._is_long and not self._updates)
        how = Interruptible((self, arrays, arena), bool(self._updates)) if may_be_long else None
        status = self._watch_main(*call, log, how) if how or log else self._run_main(*call)
        self._workspace.arenas.append(arena)
        self._require_success(status)
        self._pace[0] = (time.perf_counter() - start) / (self._work + 1)

    def stepper(self, arguments: dict[int, Array], weights: Weights) -> Callable[[], None]:
        """It looks at the weights now, and not again."""
        bound, arrays = self.bind(weights), dict(arguments)
        buffers = self._buffers(bound, arrays, [arrays[self._updates[n]] for n in range(len(self._result_bytes))])
        memory.require(self._workspace.needs(self._arena_bytes, ()), "its intermediate values")
        return partial(self._run, buffers, (bound, arrays))
