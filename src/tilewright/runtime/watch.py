"""Gives each weight a stamp, which is equal only for the same values, in whichever program they are."""

from collections.abc import Callable, Container, Hashable, Mapping
from operator import attrgetter, call, is_
from typing import Any, NoReturn

from tilewright.errors import CallError
from tilewright.runtime.addresses import Places, place_of
from tilewright.runtime.arrays import bounds, dense_in_place, is_on_gpu, is_torch, memory_of
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.regions import Regions
from tilewright.runtime.signature import is_dual_level
from tilewright.runtime.weights import ArrayWeight, FrozenWeight, LiveWeight, Weight, checked

#: Takes weights on a GPU, each by its position and with its name. Gives what tells the copied ones' generations.
WatchGpu = Callable[[Mapping[int, tuple[str, Any]]], Callable[[], Mapping[int, Hashable]]]
_SERIAL = attrgetter("serial")


def wrong_device_error(name: str, tensor: Any) -> CallError:
    hint = 'compile with target="cuda", or move it to the CPU'
    return CallError(f"{name} is on {tensor.device}, and the program is not for a GPU\n  hint: {hint}")


def _refuse(tensors: Mapping[int, tuple[str, Any]]) -> NoReturn:
    name, tensor = next(iter(tensors.values()))
    raise wrong_device_error(f"the weight {name}", tensor)


class Watch:
    def __init__(self, copied: Container[int] | None = None, watch_gpu: WatchGpu | None = None) -> None:
        """``copied`` has the positions of the weights that a program keeps a copy of, by default all.

        It reads the others where they lie, so their stamps need only say where that is.
        """
        self._copied, self._watch_gpu, self._turn = copied, watch_gpu or _refuse, ForkSafeLock()
        self._weights: list[Weight] = []
        self._live: dict[int, LiveWeight] = {}
        self._own: dict[int, Any] = {}
        self._finders: list[Any] = []
        self._places: Places | None = None
        self._seen: object = None
        self._stamps: dict[int, Hashable] = {}
        #: For weights that change only by being refreshed: they, the count of refreshes, and their stamps then.
        self._settled: tuple[object, int, dict[int, Hashable]] = None, 0, {}
        self._is_settled = False
        self._given: object = None

    def _take(self, weights: Mapping[int, Weight]) -> None:
        live = {position: each for position, each in weights.items() if isinstance(each, LiveWeight)}
        self._places = self._places if live.keys() == self._live.keys() else None
        self._weights, self._live, self._finders = list(weights.values()), live, [each.find for each in live.values()]
        self._own = {position: each for position, each in weights.items() if position not in live}
        self._is_settled = all(isinstance(each, FrozenWeight | ArrayWeight) for each in self._weights)

    def _has_moved(self) -> bool:
        return self._places is None or not self._places.are_of(list(map(call, self._finders))) or is_dual_level()

    def _locate(self) -> None:
        tensors, owners = {position: checked(each) for position, each in self._live.items()}, {}
        on_gpu = {position: (self._live[position].name, x) for position, x in tensors.items() if is_on_gpu(x)}
        self._on_gpu = self._watch_gpu(on_gpu) if on_gpu else dict
        for position, x in tensors.items():
            if position not in on_gpu and (self._copied is None or position in self._copied or not dense_in_place(x)):
                owners[position] = (x.untyped_storage() if is_torch(x) else x, *bounds(memory_of(x)))
        self._regions, self._watched = Regions(list(owners.values())), list(owners)
        self._located = {position: place_of(x) for position, x in tensors.items()}
        self._places, self._seen = Places(list(tensors.values())), None

    def stamps(self, weights: Mapping[int, Weight]) -> dict[int, Hashable]:
        """While none changes, it is the same dict. Read a weight only after taking its stamp, and change no mapping."""
        if (settled := self._settled)[0] is weights and settled[1] == FrozenWeight.refreshes:
            return settled[2]
        with self._turn:
            refreshes = FrozenWeight.refreshes
            if weights is not self._given:
                if len(weights) != len(self._weights) or not all(map(is_, weights.values(), self._weights)):
                    self._take(weights)
                self._given = weights
            if self._has_moved():
                self._locate()
            seen = list(map(_SERIAL, self._own.values())), self._regions.generations(), self._on_gpu()
            if seen != self._seen:
                serials, generations, on_gpu = seen
                watched = {**dict(zip(self._watched, generations, strict=True)), **on_gpu}
                stamps: dict[int, Hashable] = {n: (place, watched.get(n)) for n, place in self._located.items()}
                self._stamps, self._seen = stamps | dict(zip(self._own, serials, strict=True)), seen
            if self._is_settled:
                self._settled = weights, refreshes, self._stamps
            return self._stamps
