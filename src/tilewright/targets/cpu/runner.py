"""Loads an image and calls it. Its launch plans are compiled, so one native call runs a whole function."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace

from tilewright.errors import ExecutionError
from tilewright.runtime import memory
from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Binder, Bound, Entry, Weights
from tilewright.runtime.status import InexactError, Status
from tilewright.targets.cpu.image import Image, symbol
from tilewright.targets.cpu.team import Interruptible, Runner
from tilewright.targets.timing import Log

_LONG_SECONDS = 0.4


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


_HOST = SimpleNamespace(allocate=memory.allocate, wrap=lambda array: array)


class LoadedImage:
    def __init__(self, image: Image, threads: int, workspace: memory.Workspace | None = None) -> None:
        self.image, self._threads, self._workspace = image, threads, workspace or memory.Workspace()
        self._runner, self._binder = Runner(image.support, image.code), Binder(image, _HOST, shares_memory=True)
        self._entries = {name: self._runner.library.address(symbol(name)) for name in image.tasks}
        self._updates = {pair[0]: pair[1] for pair in image.updates}
        self._result_bytes = [0 if n in self._updates else count for n, count in enumerate(image.main.result_bytes)]
        self._arena_bytes = image.main.arena_bytes + self._scratch_bytes(image.main)
        #: How long the last call took.
        self._seconds = math.inf

    def _scratch_bytes(self, entry: Entry) -> int:
        return min(self._threads, self.image.tasks[entry.symbol]) * self.image.scratch_bytes

    def _call(
        self, entry: Entry, buffers: list[int], scratch: int, log: Log | None = None, how: Interruptible | None = None
    ) -> None:
        function, threads = self._entries[entry.symbol], min(self._threads, self.image.tasks[entry.symbol])
        if status := self._runner.run(function, buffers, threads, scratch, self.image.scratch_bytes, log, how):
            if status == Status.INEXACT:
                raise InexactError("Winograd's method is not accurate for these values")
            raise ExecutionError(self.image.checks[status - 1])

    def _prepare(self, entry: Entry, buffers: Sequence[Array]) -> None:
        scratch = memory.allocate(self._scratch_bytes(entry))
        self._call(entry, list(map(_address, buffers)), _address(scratch))

    def bind(self, weights: Weights) -> Bound:
        bound = self._binder.bind(weights, self._prepare)
        if bound.handles is None:
            bound.handles = [
                _address(bound.buffers[n]) if n in bound.buffers else 0 for n in range(len(self.image.used))
            ]
        return bound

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
        buffers = [*bound.handles]
        for position, array in arguments.items():
            buffers[position] = _address(array)
        return buffers + [
            buffers[self._updates[n]] if n in self._updates else _address(x) for n, x in enumerate(results)
        ]

    def _run(self, buffers: list[int], arrays: object, log: Log | None = None) -> None:
        """The arena of a call that was interrupted is not used again, since its threads may not yet have left it."""
        main, arena, start = self.image.main, self._workspace.arena(self._arena_bytes), time.perf_counter()
        may_be_long = self.image.has_loops or (self._seconds > _LONG_SECONDS and not self._updates)
        how = Interruptible((arrays, arena), bool(self._updates)) if may_be_long else None
        try:
            self._call(main, [*buffers, first := _address(arena)], first + main.arena_bytes, log, how)
        except ExecutionError:
            self._workspace.give_back(arena)
            raise
        self._workspace.give_back(arena)
        self._seconds = time.perf_counter() - start

    def stepper(self, arguments: dict[int, Array], weights: Weights) -> Callable[[], None]:
        """It looks at the weights now, and not again."""
        bound, arrays = self.bind(weights), dict(arguments)
        buffers = self._buffers(bound, arrays, [arrays[self._updates[n]] for n in range(len(self._result_bytes))])
        memory.require(self._workspace.needs(self._arena_bytes, ()), "its intermediate values")
        return partial(self._run, buffers, (bound, arrays))
