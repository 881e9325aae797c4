"""Runs a launch plan on a GPU. An emitted program has a copy of this file, so it needs only NumPy.

A plan has the ``sizes`` that every kernel takes; for each of its ``kernels``, the ``blocks`` and the messages of its
``checks``; and ``routines`` by name. A routine takes its arguments, its results and an ``arena``, and is one of these:

- ``steps``, each a kernel's position or a routine's name, with the parts of buffers that it takes. A negative buffer
  is a constant. No step after the first ``checked`` ones runs unless those have passed their checks.
- A ``loop`` of a condition and a body, or ``branches``, of which the first is the default.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

MAIN = "main"
#: Kernels assume this of their buffers. A loop's condition in its arena, and a kernel's status, each take as much.
ALIGNMENT = 16
_STAGED_ALIGNMENT = 256


class CheckFailedError(IndexError):
    """A kernel has failed a check, such as that of an index. The GPU is still usable."""


class DriverError(RuntimeError):
    """The driver is missing, or has refused something."""


class OutOfMemoryError(DriverError):
    pass


class Span(NamedTuple):
    """Bytes on the GPU."""

    address: int
    nbytes: int
    #: Keeps them there.
    owner: Any = None

    def part(self, offset: int, nbytes: int) -> "Span":
        return Span(self.address + offset, nbytes, self.owner)


class Launch(NamedTuple):
    kernel: Any
    blocks: int
    spans: list[Span]
    sizes: Sequence[int]


NOTHING = Span(0, 0)
#: Is given a launch's number and the launch, and makes it.
Watcher = Callable[[int, Launch], None]


class Runner(Protocol):
    """The driver's GPU, or the simulator. Whatever takes a stream is called within `current`."""

    def current(self) -> AbstractContextManager[None]: ...
    def allocate(self, nbytes: int) -> Span: ...
    def upload(self, span: Span, data: np.ndarray, stream: int) -> None: ...
    def download(self, data: np.ndarray, span: Span, stream: int) -> None: ...
    def synchronize(self, stream: int) -> None: ...
    def load(self, kernel: Any) -> Any: ...
    def launch(self, launch: Launch, stream: int) -> None: ...

    def graph(self, launches: Sequence[Launch]) -> Any:
        """It can `update` one launch, and `launch` them all."""

    def begin(self, stream: int, after: int) -> None:
        """Starts a call, which follows those on the stream ``after``."""

    def end(self, stream: int) -> None: ...


class LaunchList(NamedTuple):
    """Stands in for a graph, on a GPU that has none."""

    gpu: Runner
    launches: list[Launch]

    def update(self, number: int, launch: Launch) -> None:
        self.launches[number] = launch

    def launch(self, stream: int) -> None:
        for each in self.launches:
            self.gpu.launch(each, stream)


def bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def uploaded(gpu: Runner, array: np.ndarray) -> Span:
    gpu.upload(span := gpu.allocate(array.nbytes), bytes_of(array), 0)
    gpu.synchronize(0)
    return span


class Workspace:
    """The memory that calls use again. They take turns with it, on whichever threads and streams they are."""

    def __init__(self, gpu: Runner) -> None:
        self._gpu, self._turn, self._memory = gpu, threading.RLock(), NOTHING
        self._stream = 0
        #: Those whose recordings keep the memory alive.
        self.users: weakref.WeakSet[Replay] = weakref.WeakSet()

    @contextmanager
    def taken(self, nbytes: int, stream: int) -> Iterator[Span]:
        with self._turn, self._gpu.current():
            self._gpu.begin(stream, self._stream)
            if self._memory.nbytes < nbytes:
                self._memory = NOTHING
                for user in self.users:
                    user.forget()
                self._memory = self._gpu.allocate(nbytes)
            try:
                self._stream = stream
                yield self._memory
            finally:
                self._gpu.end(stream)


class Code:
    """What is loaded once for all of a program's sizes."""

    def __init__(self, gpu: Runner, kernels: Sequence[Any], constants: Sequence[bytes]) -> None:
        self.gpu, self.kernels = gpu, [gpu.load(kernel) for kernel in kernels]
        self.constants = [uploaded(gpu, np.frombuffer(each, np.uint8)) for each in reversed(constants)]
        self.status = uploaded(gpu, np.zeros(ALIGNMENT * len(kernels), np.uint8))


class _Recording:
    """Steps as one graph. When a buffer has moved, only the launches that take it are changed."""

    def __init__(
        self, gpu: Runner, steps: Sequence[Any], launch: Callable[[Any, list[Span]], Launch], buffers: list[Span]
    ) -> None:
        self._steps, self._launch, self._addresses = steps, launch, [each.address for each in buffers]
        self._graph, self._users = gpu.graph([launch(step, buffers) for step in steps]), dict[int, set[int]]()
        for number, (_, regions, _) in enumerate(steps):
            for buffer, _, _ in regions:
                self._users.setdefault(buffer, set()).add(number)

    def run(self, buffers: list[Span], stream: int) -> None:
        if (addresses := [each.address for each in buffers]) != self._addresses:
            moved = (n for n, (new, old) in enumerate(zip(addresses, self._addresses, strict=True)) if new != old)
            stale, self._addresses = {user for n in moved for user in self._users.get(n, ())}, [-1] * len(addresses)
            for number in stale:
                self._graph.update(number, self._launch(self._steps[number], buffers))
            self._addresses = addresses
        self._graph.launch(stream)


class Replay:
    def __init__(self, code: Code, plan: dict[str, Any], workspace: Workspace) -> None:
        self._code, self._gpu, self._plan, self._workspace = code, code.gpu, plan, workspace
        steps, checked = (plan["routines"][MAIN][key] for key in ("steps", "checked"))
        #: A check parts them.
        self._parts = [steps[:checked], steps[checked:]] if checked else [steps]
        self._is_straight = all(isinstance(callee, int) for callee, *_ in steps)
        self._may_fail = not self._is_straight or any(plan["kernels"][each[0]]["checks"] for each in self._parts[-1])
        self._recordings: list[_Recording] = []
        self._has_run = False

    def forget(self) -> None:
        self._recordings = []

    def _spans(self, regions: Sequence[Any], buffers: list[Span]) -> list[Span]:
        return [(self._code.constants if n < 0 else buffers)[n].part(offset, nbytes) for n, offset, nbytes in regions]

    def _launch(self, step: Any, buffers: list[Span]) -> Launch:
        kernel, facts = step[0], self._plan["kernels"][step[0]]
        status = [self._code.status.part(kernel * ALIGNMENT, ALIGNMENT)] if facts["checks"] else []
        return Launch(
            self._code.kernels[kernel], facts["blocks"], self._spans(step[1], buffers) + status, self._plan["sizes"]
        )

    def _read(self, span: Span, dtype: Any, stream: int) -> np.ndarray:
        self._gpu.download(data := np.empty(span.nbytes, np.uint8), span, stream)
        return np.frombuffer(data, dtype)

    def _require_success(self, stream: int) -> None:
        """It waits for the stream."""
        statuses = self._read(self._code.status, np.int32, stream)[:: ALIGNMENT // 4]
        for kernel in np.flatnonzero(statuses)[:1]:
            self._clear(stream)
            raise CheckFailedError(self._plan["kernels"][kernel]["checks"][statuses[kernel] - 1])

    def _clear(self, stream: int) -> None:
        self._gpu.upload(self._code.status, np.zeros(self._code.status.nbytes, np.uint8), stream)

    def _run_steps(self, steps: Sequence[Any], buffers: list[Span], stream: int, watcher: Watcher | None) -> None:
        for step in steps:
            if isinstance(step[0], str):
                self._run(self._plan["routines"][step[0]], self._spans(step[1], buffers), stream, watcher)
            elif watcher:
                watcher(step[2], self._launch(step, buffers))
            else:
                self._gpu.launch(self._launch(step, buffers), stream)

    def _run(self, routine: dict[str, Any], buffers: list[Span], stream: int, watcher: Watcher | None = None) -> None:
        """The host decides each branch, and whether a loop goes on."""
        if "steps" in routine:
            return self._run_steps(routine["steps"], buffers, stream, watcher)
        (*given, arena), routines = buffers, self._plan["routines"]
        flag, rest = arena.part(0, 1), arena.part(ALIGNMENT, arena.nbytes - ALIGNMENT)
        if "branches" in routine:
            (default, *others), index = routine["branches"], self._read(given[0], np.int32, stream)[0]
            chosen = dict(zip(routine["cases"], others, strict=True)).get(index, default)
            return self._run(routines[chosen], [*given, rest], stream, watcher)
        condition, body = map(routines.get, routine["loop"])
        for count in itertools.count():
            self._run(condition, [*given[: len(given) - routine["state"]], flag, rest], stream, watcher)
            self._require_success(stream)
            if not self._read(flag, np.uint8, stream)[0]:
                break
            if count == routine["limit"]:
                raise CheckFailedError(*routine["checks"])
            self._run(body, [*given, rest], stream, watcher)
        return None

    @contextmanager
    def _turn(self, nbytes: int, stream: int) -> Iterator[Span]:
        with self._workspace.taken(nbytes, stream) as memory:
            try:
                yield memory
            except BaseException:  # a failure that was never read must not fail the next call
                self._clear(stream)
                raise

    def prepare(self, name: str, buffers: Sequence[Span], stream: int) -> None:
        """Runs a routine to its end."""
        with self._turn(0, stream):
            self._run(self._plan["routines"][name], list(buffers), stream)
            self._require_success(stream)

    def _main(self, buffers: list[Span], stream: int, watcher: Watcher | None) -> None:
        """A graph takes longer to make than one run does, so it is made for the second."""
        if self._has_run and self._is_straight and not self._recordings:
            self._workspace.users.add(self)
            self._recordings = [_Recording(self._gpu, steps, self._launch, buffers) for steps in self._parts]
        for number, steps in enumerate(self._parts):
            if self._recordings and not watcher:
                self._recordings[number].run(buffers, stream)
            else:
                self._run_steps(steps, buffers, stream, watcher)
            if self._may_fail or steps is not self._parts[-1]:
                self._require_success(stream)
        self._has_run = True

    def call(
        self, arguments: Sequence[Any], results: Sequence[Any], stream: int, watcher: Watcher | None = None
    ) -> None:
        """Each of those is a `Span`, or a dense array of the host's. A result may be one of the arguments.

        It waits for the stream only if a check may fail, or if a result is for the host.
        """
        taken, given = ({id(x): x for x in each if isinstance(x, np.ndarray)} for each in (arguments, results))
        staged = [x for key, x in taken.items() if key not in given] + sorted(
            given.values(), key=lambda x: id(x) not in taken
        )
        starts = [0, *itertools.accumulate(-(-x.nbytes // _STAGED_ALIGNMENT) * _STAGED_ALIGNMENT for x in staged)]
        host, arena = np.empty(starts[-1], np.uint8), self._plan["routines"][MAIN]["arena"]
        views = {id(x): host[start : start + x.nbytes] for x, start in zip(staged, starts, strict=False)}
        for key, array in taken.items():
            views[key][:] = bytes_of(array)
        with self._turn(len(host) + arena, stream) as memory:
            spans = {id(x): memory.part(start, x.nbytes) for x, start in zip(staged, starts, strict=False)}
            self._gpu.upload(memory, host[: starts[len(taken)]], stream)
            buffers = [spans.get(id(x), x) for x in (*arguments, *results)] if spans else [*arguments, *results]
            self._main([*buffers, memory.part(len(host), arena)], stream, watcher)
            if given:
                first = starts[-1 - len(given)]
                self._gpu.download(host[first:], memory.part(first, len(host) - first), stream)
        for key, array in given.items():
            bytes_of(array)[:] = views[key]
