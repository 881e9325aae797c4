"""Compiled code on a device, bound to its weights."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from tilewright.dtypes import BY_NAME, Spec
from tilewright.runtime import memory
from tilewright.runtime.arrays import Array
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.watch import Watch, WatchGpu, wrong_device_error
from tilewright.runtime.weights import Weight, read_in_place

Weights = dict[int, Weight]
_SPECS = ("arguments", "results")


class Launcher(NamedTuple):
    """A call with nothing around it."""

    #: Takes the addresses of dense inputs and those of the results, and says whether it has succeeded.
    launch: Callable[[Iterable[int], Iterable[int]], bool]
    results: Sequence[Spec]
    #: Where large results are best made.
    workspace: memory.Workspace


class Executable(ABC):
    #: The `Artifact` that it was loaded from.
    artifact: Any
    #: The positions of the written weights that stay on the device. A call gives no new values for those.
    kept: Collection[int] = ()
    #: Whether its device has any schedules but the defaults, as from tuning.
    has_schedules = False

    @abstractmethod
    def __call__(self, arguments: dict[int, Array], weights: Weights) -> Sequence[Array]:
        """Runs the main function. Both take its arguments by position. An update in place may give its own argument."""

    def bind_weights(self, weights: Weights) -> None:  # noqa: B027
        """Prepares the weights now, so that the first call need not."""

    def warm_up(self) -> None:  # noqa: B027
        """Loads the code now, and raises if it cannot run here."""

    def sync(self) -> None:  # noqa: B027
        """Brings the state that the device keeps back into the weights."""

    def at(self, sizes: Mapping[str, int]) -> "Executable | None":
        """For code that takes its sizes at run time: the same for others, unless it cannot serve those."""
        return None

    def launcher(self, inputs: int, weights: Weights) -> "Launcher | None":
        """For a function that takes so many inputs and then the weights, if its calls are short and use host memory."""
        return None

    def gpu_argument(self, name: str, tensor: Any) -> Any:
        """For a device that takes torch's tensors on a GPU: what stands for one among the arguments.

        The results may then be such tensors too.
        """
        raise wrong_device_error(name, tensor)

    def zeros(self, spec: Spec) -> Any:
        """An argument that calls update again and again, wherever the device has it nearest."""
        return memory.zeros(spec)

    def stepper(self, arguments: dict[int, Array], weights: Weights) -> Callable[[], object]:
        """For a function whose results are the new values of its arguments: a call that writes them there."""

        def step() -> None:
            for argument, value in zip(arguments.values(), self(arguments, weights), strict=True):
                np.copyto(argument, value)

        return step


class Memory(Protocol):
    """A device's. A buffer is any run of bytes that can be sliced."""

    def allocate(self, count: int) -> Any: ...

    def wrap(self, array: Array) -> Any:
        """A buffer with the bytes of a dense array: the same memory if the device can read that, or else a copy."""


class Entry(NamedTuple):
    """A function of its arguments' buffers, its results' buffers and an arena."""

    symbol: str
    #: A hash of its IR, which is equal for functions that compute the same bytes, in whichever program they are.
    digest: str
    result_bytes: list[int]
    arena_bytes: int


class Preparation(NamedTuple):
    """A call that turns some weights into arguments of the main function."""

    entry: Entry
    sources: list[int]
    #: For each such argument, its position and which result it is.
    targets: list[list[int]]


@dataclass(frozen=True)
class Entries:
    """The functions of a program that the runtime calls."""

    main: Entry
    preparations: list[Preparation]
    #: Whether the main function reads each of its arguments.
    used: list[bool]
    #: The types of the TTIR function.
    arguments: list[Spec]
    results: list[Spec]

    def to_json(self) -> dict[str, Any]:
        """All its fields, those of a subclass as they are."""
        return vars(self) | {key: [[x.shape, x.dtype.name] for x in getattr(self, key)] for key in _SPECS}

    @staticmethod
    def read_fields(data: dict[str, Any]) -> dict[str, Any]:
        specs = {key: [Spec(tuple(shape), BY_NAME[dtype]) for shape, dtype in data[key]] for key in _SPECS}
        preparations = [Preparation(Entry(*entry), *rest) for entry, *rest in data["preparations"]]
        return data | specs | {"main": Entry(*data["main"]), "preparations": preparations}


class _Prepared(list[Any]):
    """The results of one preparation."""


@dataclass
class Bound:
    stamps: dict[int, Hashable]
    #: The main function's arguments for those weights, by position.
    buffers: dict[int, Any]
    #: Whatever the device derives from those, to make its calls quick.
    handles: Any = None


# Programs over one model and one device share what they prepare or copy, for as long as any of them holds it.
_shared: weakref.WeakValueDictionary[Hashable, _Prepared] = weakref.WeakValueDictionary()
_preparing = ForkSafeLock()


class Binder:
    """Keeps the weights on a device, and runs const-eval again for those that have changed."""

    def __init__(
        self, entries: Entries, device: Memory, *, shares_memory: bool, watch_gpu: WatchGpu | None = None
    ) -> None:
        self._entries, self._device, self._shares_memory = entries, device, shares_memory
        self._held: dict[Hashable, _Prepared] = {}
        self._bound: Bound | None = None
        self._watch = Watch(
            {n for each in entries.preparations for n in each.sources} if shares_memory else None, watch_gpu
        )

    def _wrap(self, weight: Weight) -> Any:
        return self._device.wrap(read_in_place(weight))

    def _prepare(self, weights: Weights, pending: dict[Hashable, Preparation], run: "Run") -> dict[Hashable, _Prepared]:
        arena_bytes = max((each.entry.arena_bytes for each in pending.values()), default=0)
        memory.require(arena_bytes + sum(sum(each.entry.result_bytes) for each in pending.values()), "its weights")
        # All are mapped before any is written, so that neighbours can share huge pages.
        made = {key: _Prepared(map(self._device.allocate, each.entry.result_bytes)) for key, each in pending.items()}
        arena = self._device.allocate(arena_bytes)
        for key, (entry, sources, _) in pending.items():
            run(entry, [*(self._wrap(weights[source]) for source in sources), *made[key], arena])
        return made

    def _bind(self, weights: Weights, stamps: dict[int, Hashable], run: "Run") -> Bound:
        preparations = self._entries.preparations
        keys = [(id(self._device), each.entry.digest, *(stamps[n] for n in each.sources)) for each in preparations]
        used = [n for n in weights if self._entries.used[n]]
        copied = {} if self._shares_memory else {n: (id(self._device), stamps[n]) for n in used}
        wanted = (*keys, *copied.values())
        found: dict[Hashable, _Prepared] = {key: held for key in wanted if (held := _shared.get(key)) is not None}
        self._bound, self._held = None, {}  # what is stale goes before its replacement is made
        pairs = list(zip(keys, preparations, strict=True))
        found |= self._prepare(weights, {key: each for key, each in pairs if key not in found}, run)
        for n, key in copied.items():
            found[key] = found.get(key) or _Prepared([self._wrap(weights[n])])
        _shared.update(found)
        self._held = found
        buffers = {n: found[copied[n]][0] if n in copied else self._wrap(weights[n]) for n in used}
        return Bound(stamps, buffers | {n: found[key][result] for key, each in pairs for n, result in each.targets})

    def bind(self, weights: Weights, run: "Run") -> Bound:
        """While no weight changes, it gives the same object."""
        stamps = self._watch.stamps(weights)
        if (bound := self._bound) is not None and bound.stamps is stamps:
            return bound
        del bound
        with _preparing:
            if self._bound is None or self._bound.stamps != stamps:
                self._bound = self._bind(weights, stamps, run)
            self._bound.stamps = stamps
            return self._bound


#: Runs an entry on its buffers.
Run = Callable[[Entry, Sequence[Any]], None]
