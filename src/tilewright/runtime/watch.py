"""Tells quickly that no weight has changed. A stamp takes some 20 µs, and a model has hundreds of weights.

It sees all that a stamp does, but for every weight at once, in loops that run in C.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, starmap
from operator import attrgetter, call, is_
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright.runtime import weights as stamps
from tilewright.runtime.arrays import Array
from tilewright.runtime.weights import SAMPLE_BYTES, TorchWeight, Weight

_FACTS = attrgetter("_version", "nbytes", "dtype")


def _is_plain(tensor: Any) -> bool:
    """A subclass may answer in its own way, and a tensor that is small or has gaps is sampled in another."""
    torch = sys.modules["torch"]
    dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
    return bool(
        dense
        and tensor.data_ptr()
        and tensor.nbytes >= SAMPLE_BYTES
        and tensor.is_contiguous()
        and not tensor.is_inference()
    )


def _samples(tensors: Sequence[Any]) -> tuple[Array, Array]:
    """An array of the runs of bytes at every address among the tensors, and the positions of those to sample."""
    places = [tensor.data_ptr() + offset for tensor in tensors for offset in stamps.sampled(tensor.nbytes)]
    if not places:
        return np.zeros(0), np.zeros(0, np.intp)
    low, high = min(places), max(places)
    interface = {"shape": (high - low + 1,), "strides": (1,), "typestr": f"|V{SAMPLE_BYTES}", "data": (low, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface)), np.array(places, np.intp) - low


class Watch:
    """Make it before taking the stamps that it vouches for."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights, self._marks = weights, stamps.marks
        self._routed: list[Any] = []
        self._finders: list[Callable[[], Any]] = []
        self._others: list[Weight] = []
        steps = dict[tuple[int, str], tuple[Any, str]]()
        for weight in weights:
            if not (isinstance(weight, TorchWeight) and _is_plain(tensor := weight.find())):
                self._others.append(weight)
            elif (route := weight.route()) is None:
                self._finders.append(weight.find)  # it may be a weak reference, so the tensor must not be kept
            else:
                self._routed.append(tensor)
                steps |= {(id(holder), key): (holder, key) for holder, key in route}
        items, attributes = (
            [step for step in steps.values() if isinstance(step[0], dict) == kind] for kind in (True, False)
        )
        self._steps = [
            (read, [holder for holder, _ in each], [key for _, key in each])
            for read, each in ((dict.get, items), (getattr, attributes))
        ]
        self._found = list(self._look_up())
        tensors = [*self._routed, *map(call, self._finders)]
        self._memory, self._offsets = _samples(tensors)
        self._facts, self._bytes = self._facts_now(), self._memory[self._offsets].tobytes()

    def _look_up(self) -> Iterator[Any]:
        return chain.from_iterable(starmap(map, self._steps))

    def _facts_now(self) -> list[Any]:
        facts = [[each.stamp() for each in self._others]]
        if tensors := [*self._routed, *map(call, self._finders)]:
            kind = sys.modules["torch"].Tensor
            facts += [list(map(read, tensors)) for read in (kind.untyped_storage, kind.data_ptr, kind.stride, _FACTS)]
        return facts

    def unchanged(self) -> bool:
        try:
            same = self._marks == stamps.marks and all(map(is_, self._look_up(), self._found))
            same = same and self._facts_now() == self._facts
        except (AttributeError, TypeError, RuntimeError):  # a weight is gone, or now has no address or no version
            return False
        return same and self._memory[self._offsets].tobytes() == self._bytes  # only now are the addresses known good
