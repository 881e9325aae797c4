"""An image, loaded and bound to its weights: it prepares them, and runs the main function."""

import math
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from tilewright.errors import ExecutionError
from tilewright.runtime import memory
from tilewright.runtime.arrays import Array
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.watch import Watch
from tilewright.runtime.weights import Weight, read
from tilewright.targets.cpu.image import Entry, Image, Preparation
from tilewright.targets.cpu.team import Interruptible, Log, Runner

Weights = dict[int, Weight]
_LONG_SECONDS = 0.4


class _Prepared(list[Array]):
    """The results of one preparation."""


@dataclass
class _Bound:
    stamps: dict[int, Hashable]
    #: The main function's arguments for those weights, and the arrays that they are in.
    addresses: list[int]
    arrays: dict[int, Array]


# Programs over one model share what they prepare, for as long as any of them holds it.
_shared: weakref.WeakValueDictionary[Hashable, _Prepared] = weakref.WeakValueDictionary()
_preparing = ForkSafeLock()


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


class Executable:
    def __init__(self, image: Image, threads: int, workspace: memory.Workspace | None = None) -> None:
        self.image, self._threads = image, threads
        self._runner = Runner(image.support, image.code)
        symbols = {image.main.symbol, *(each.entry.symbol for each in image.preparations)}
        self._entries = {symbol: self._runner.library.address(symbol) for symbol in symbols}
        self._workspace = workspace or memory.Workspace()
        self._updates = {pair[0]: pair[1] for pair in image.updates}
        self._result_bytes = [0 if n in self._updates else count for n, count in enumerate(image.main.result_bytes)]
        self._held: dict[Hashable, _Prepared] = {}
        self._bound: _Bound | None = None
        #: How long the last call took.
        self._seconds = math.inf
        self._watch = Watch({source for each in image.preparations for source in each.sources})

    def _arena_bytes(self, entry: Entry) -> int:
        return entry.arena_bytes + min(self._threads, entry.tasks) * self.image.scratch_bytes

    def _call(
        self, entry: Entry, buffers: list[int], arena: Array, log: Log | None = None, how: Interruptible | None = None
    ) -> None:
        threads, start = min(self._threads, entry.tasks), _address(arena)
        function, scratch = self._entries[entry.symbol], start + entry.arena_bytes
        if status := self._runner.run(
            function, [*buffers, start], threads, scratch, self.image.scratch_bytes, log, how
        ):
            raise ExecutionError(self.image.checks[status - 1])

    def _prepare(self, weights: Weights, pending: dict[Hashable, Preparation]) -> dict[Hashable, _Prepared]:
        arena_bytes = max((self._arena_bytes(each.entry) for each in pending.values()), default=0)
        memory.require(arena_bytes + sum(sum(each.entry.result_bytes) for each in pending.values()), "its weights")
        arena = memory.allocate(arena_bytes)
        # All are mapped before any is written, so that neighbours can share huge pages.
        made = {key: _Prepared(map(memory.allocate, each.entry.result_bytes)) for key, each in pending.items()}
        for key, (entry, sources, _) in pending.items():
            arrays = [*(read(weights[source]) for source in sources), *made[key]]
            self._call(entry, [_address(array) for array in arrays], arena)
        return made

    def _bind(self, weights: Weights, stamps: dict[int, Hashable]) -> _Bound:
        preparations = self.image.preparations
        keys = [(each.entry.fingerprint, *(stamps[source] for source in each.sources)) for each in preparations]
        found: dict[Hashable, _Prepared] = {key: held for key in keys if (held := _shared.get(key)) is not None}
        self._bound, self._held = None, {}  # what is stale goes before its replacement is made
        found |= self._prepare(
            weights, {key: each for key, each in zip(keys, preparations, strict=True) if key not in found}
        )
        _shared.update(found)
        self._held = found
        arrays = {position: read(weight) for position, weight in weights.items() if self.image.used[position]}
        for key, preparation in zip(keys, preparations, strict=True):
            arrays |= {position: found[key][result] for position, result in preparation.targets}
        addresses = [_address(arrays[n]) if n in arrays else 0 for n in range(len(self.image.used))]
        return _Bound(stamps, addresses, arrays)

    def prepare(self, weights: Weights) -> _Bound:
        """Runs const-eval again for the weights that have changed."""
        stamps = self._watch.stamps(weights)
        if (bound := self._bound) is not None and bound.stamps is stamps:
            return bound
        del bound
        with _preparing:
            if self._bound is None or self._bound.stamps != stamps:
                self._bound = self._bind(weights, stamps)
            self._bound.stamps = stamps
            return self._bound

    def __call__(self, arguments: dict[int, Array], weights: Weights, log: Log | None = None) -> Sequence[Array]:
        """Runs the main function. Both take its arguments by position. An update in place gives its own argument."""
        bound, workspace = self.prepare(weights), self._workspace
        needed = workspace.needs(self._arena_bytes(self.image.main), self._result_bytes)
        memory.require(needed, "its results and intermediate values")
        results = [
            arguments[self._updates[n]] if n in self._updates else workspace.result(n, count)
            for n, count in enumerate(self._result_bytes)
        ]
        self._run(self._buffers(bound, arguments, results), (bound, arguments, results), log)
        return [
            raw if n in self._updates else raw.view(dtype.numpy).reshape(shape)
            for n, (raw, (shape, dtype)) in enumerate(zip(results, self.image.results, strict=True))
        ]

    def _buffers(self, bound: _Bound, arguments: dict[int, Array], results: Sequence[Array]) -> list[int]:
        buffers = [*bound.addresses]
        for position, array in arguments.items():
            buffers[position] = _address(array)
        return buffers + [
            buffers[self._updates[n]] if n in self._updates else _address(x) for n, x in enumerate(results)
        ]

    def _run(self, buffers: list[int], arrays: object, log: Log | None = None) -> None:
        """The arena of a call that was interrupted is not used again, since its threads may not yet have left it."""
        arena, start = self._workspace.arena(self._arena_bytes(self.image.main)), time.perf_counter()
        may_be_long = self.image.has_loops or (self._seconds > _LONG_SECONDS and not self._updates)
        how = Interruptible((arrays, arena), bool(self._updates)) if may_be_long else None
        try:
            self._call(self.image.main, buffers, arena, log, how)
        except ExecutionError:
            self._workspace.give_back(arena)
            raise
        self._workspace.give_back(arena)
        self._seconds = time.perf_counter() - start

    def stepper(self, arguments: dict[int, Array], weights: Weights) -> Callable[[], None]:
        """For a function that only updates its arguments: a call of it that looks at the weights now, and not again."""
        bound, arrays = self.prepare(weights), dict(arguments)
        buffers = self._buffers(bound, arrays, [arrays[self._updates[n]] for n in range(len(self._result_bytes))])
        memory.require(self._workspace.needs(self._arena_bytes(self.image.main), ()), "its intermediate values")
        return partial(self._run, buffers, (bound, arrays))
