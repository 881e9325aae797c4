"""The weights that a program writes. A step of training has hundreds, so they are checked only when one has moved."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tilewright.errors import CallError
from tilewright.runtime.arrays import Array, as_numpy, bounds, is_torch, overlapping
from tilewright.runtime.signature import check
from tilewright.runtime.weights import LiveWeight, Weight, checked


def require_writable(name: str, view: Array) -> None:
    expanded = any(size > 1 and not step for size, step in zip(view.shape, view.strides, strict=True))
    if view.size and (expanded or not view.flags.writeable):
        raise CallError(f"the model writes {name}, so it cannot be read-only or an expanded view")


def overlap_error(written: str, other: str) -> CallError:
    return CallError(f"the model writes {written}, which overlaps {other}; pass a copy of one")


def _place(tensor: Any) -> object:
    """A view stays good for as long as this is the same."""
    try:
        return (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if is_torch(tensor) else id(tensor)
    except RuntimeError:  # it has no memory of its own, as `check` will say
        return None


class State:
    def __init__(self, weights: Mapping[int, Weight], others: Mapping[int, Weight]) -> None:
        """The program only reads the ``others``."""
        self.weights, self._others = weights, {n: each for n, each in others.items() if isinstance(each, LiveWeight)}
        self._places: list[object] = []
        self._views: dict[int, Array] = {}
        self._bounds = np.zeros((0, 2), np.uint64)

    def found(self) -> tuple[dict[int, Any], dict[int, Array]]:
        """The tensors as they are now, and views of them."""
        tensors = {position: weight.tensor() for position, weight in self.weights.items()}
        if (places := list(map(_place, tensors.values()))) != self._places:
            for position, weight in self.weights.items():
                check(weight.name, tensors[position], weight.spec)
            views = {position: as_numpy(tensor) for position, tensor in tensors.items()}
            for position, view in views.items():
                require_writable(self.weights[position].name, view)
            for pair in overlapping(views | self._read_views()):
                written, other = sorted(pair, key=lambda position: position not in views)
                if written in views:
                    raise overlap_error(
                        self.weights[written].name, (self.weights.get(other) or self._others[other]).name
                    )
            self._places, self._views, self._bounds = places, views, np.array([*map(bounds, views.values())], np.uint64)
        return tensors, self._views

    def _read_views(self) -> dict[int, Array]:
        return {position: as_numpy(checked(each)) for position, each in self._others.items()}

    def read_weights_sharing(self, array: Array) -> Iterator[str]:
        """The names of the weights that are only read, and share memory with it."""
        return (self._others[n].name for n, view in self._read_views().items() if np.shares_memory(array, view))

    def sharing(self, array: Array) -> Iterator[str]:
        """The names of those that share memory with it, as they were last found."""
        start, end = bounds(array)
        for index in np.flatnonzero((self._bounds[:, 0] < end) & (self._bounds[:, 1] > start)):
            if np.shares_memory(array, self._views[position := list(self._views)[index]]):
                yield self.weights[position].name
