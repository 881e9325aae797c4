"""The weights that a program writes. A step of training has hundreds, so they are checked only when one has moved."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tilewright.errors import CallError
from tilewright.runtime.addresses import Places
from tilewright.runtime.arrays import Array, bounds, memory_of, overlapping, view_of
from tilewright.runtime.weights import LiveWeight, Weight, checked


def require_writable(name: str, view: Array) -> None:
    expanded = any(size > 1 and not step for size, step in zip(view.shape, view.strides, strict=True))
    if view.size and (expanded or not view.flags.writeable):
        raise CallError(f"the model writes {name}, so it cannot be read-only or an expanded view")


def overlap_error(written: str, other: str) -> CallError:
    return CallError(f"the model writes {written}, which overlaps {other}; pass a copy of one")


class Located:
    """Views of some weights, which are made again only when one has moved."""

    def __init__(self, weights: Mapping[int, Weight]) -> None:
        self.weights, self.views = weights, dict[int, Array]()
        self._places: Places | None = None
        self._bounds = np.zeros((0, 2), np.uint64)

    def find(self, check: Callable[[dict[int, Array]], None] = lambda _: None) -> dict[int, Any]:
        """The tensors. ``check`` is given any new views, and may refuse them."""
        tensors = {position: weight.tensor() for position, weight in self.weights.items()}
        if self._places is None or not self._places.are_of(list(tensors.values())):
            check(views := {position: memory_of(checked(weight)) for position, weight in self.weights.items()})
            self.views, self._bounds = views, np.array([*map(bounds, views.values())], np.uint64).reshape(-1, 2)
            self._places = Places(list(tensors.values()))
        return tensors

    def sharing(self, array: Array) -> Iterator[str]:
        """The names of those that share memory with it, as they were last found."""
        start, end = bounds(array)
        for index in np.flatnonzero((self._bounds[:, 0] < end) & (self._bounds[:, 1] > start)):
            if np.shares_memory(array, self.views[position := list(self.views)[index]]):
                yield self.weights[position].name


class State:
    def __init__(self, weights: Mapping[int, Weight], others: Mapping[int, Weight]) -> None:
        """``weights`` are written or assigned. The ``others`` are only read, as is an assigned weight's old tensor."""
        self.weights, self._assigned = weights, {n: x for n, x in weights.items() if getattr(x, "assign", None)}
        self.written = Located({n: each for n, each in weights.items() if n not in self._assigned})
        self.read = Located({n: each for n, each in others.items() if isinstance(each, LiveWeight)} | self._assigned)

    def _require_apart(self, views: dict[int, Array]) -> None:
        weights = {**self.written.weights, **self.read.weights}
        for position, view in views.items():
            require_writable(weights[position].name, view)
        self.read.find()
        for pair in overlapping(views | self.read.views):
            written, other = sorted(pair, key=lambda position: position not in views)
            if written in views:
                raise overlap_error(weights[written].name, weights[other].name)

    def found(self) -> tuple[dict[int, Any], dict[int, Array]]:
        """The tensors as they are now, and views of them."""
        written = self.written.find(self._require_apart) if self.written.weights else {}
        assigned = {position: checked(each) for position, each in self._assigned.items()}
        return written | assigned, self.written.views | {n: view_of(x) for n, x in assigned.items()}
