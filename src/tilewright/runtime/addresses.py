"""Whether tensors still read the same memory in the same way. A model has hundreds, and each call asks."""

import sys
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np

from tilewright.runtime.arrays import address_of, is_lazy, is_torch, memory_of

_LAYOUT = attrgetter("shape", "strides", "dtype")


def place_of(tensor: Any) -> Hashable:
    if is_torch(tensor):
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, is_lazy(tensor)
    array = memory_of(tensor)
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def _array_test(arrays: Sequence[Any]) -> Callable[[Sequence[Any]], bool]:
    classes, layouts, addresses = ([*map(read, arrays)] for read in (type, _LAYOUT, address_of))
    return lambda now: (
        [*map(type, now)] == classes and [*map(_LAYOUT, now)] == layouts and [*map(address_of, now)] == addresses
    )


def quick_test(tensors: Sequence[Any]) -> Callable[[Sequence[Any]], bool]:
    """A test that the tensors have not moved, by Dynamo's guards, which loop in C++.

    Those refuse a tensor that is listed twice. They also say no in another of torch's modes, so only a yes is certain.
    """
    if tensors and all(type(x) is np.ndarray for x in tensors):
        return _array_test(tensors)
    if not tensors or not all(map(is_torch, tensors)):
        return lambda _: False
    torch, ids = sys.modules["torch"], list(map(id, tensors))
    firsts, address = dict[int, int](), torch.Tensor.data_ptr
    are_first = [firsts.setdefault(key, position) == position for position, key in enumerate(ids)]
    addresses, guards = list(map(address, tensors)), torch._C._dynamo.guards.TensorGuards
    check = guards(*compress(tensors, are_first), dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return lambda now: (
        list(map(id, now)) == ids and check(*compress(now, are_first)) and list(map(address, now)) == addresses
    )


class Places:
    """The addresses, shapes and strides that some tensors had. It keeps none of the tensors alive."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._places, self._are_surely_of = list(map(place_of, tensors)), quick_test(tensors)

    def are_of(self, tensors: Sequence[Any]) -> bool:
        try:
            if self._are_surely_of(tensors):
                return True
            if list(map(place_of, tensors)) == self._places:
                self._are_surely_of = quick_test(tensors)
                return True
        except (TypeError, RuntimeError):  # one has no memory
            pass
        return False
