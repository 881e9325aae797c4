"""Where a program's weights live, and how it notices that one has changed."""

import ctypes
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tilewright.dtypes import Spec
from tilewright.errors import CallError
from tilewright.runtime.arrays import Array, as_numpy, dense, is_torch, real_pairs
from tilewright.runtime.signature import check

#: Keys of dicts, and attributes of other objects.
Route = list[tuple[Any, str]]


class Weight(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def spec(self) -> Spec: ...

    def stamp(self) -> Hashable:
        """Equal only for the same values, in whichever program they are."""

    def tensor(self) -> Any:
        """The weight itself, which a model that has state writes to."""

    def refresh(self) -> None:
        """Changes the stamp."""


def read(weight: Weight) -> Array:
    tensor = real_pairs(weight.tensor())
    if tensor is None:
        raise CallError(f"the model no longer has the weight {weight.name}, or has untied it; compile it again")
    check(f"the weight {weight.name}", tensor, weight.spec)
    return dense(as_numpy(tensor))


# An address or an id can be reused once its tensor is freed, so each storage gets a number that never is.
_serial_numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_array_numbers: dict[int, int] = {}
_counter = itertools.count()
SAMPLE_BYTES = 64
#: Changes whenever a tensor is marked as changed.
marks = -1


def new_serial_number() -> int:
    return next(_counter)


def mark_changed(tensor: Any) -> None:
    global marks
    _serial_numbers.pop(tensor.untyped_storage(), None)
    marks = next(_counter)


def sampled(size: int) -> Iterable[int]:
    """Where the samples of so many bytes start."""
    return 0, (size - SAMPLE_BYTES) // 2, size - SAMPLE_BYTES


def _sample(start: int, size: int) -> bytes:
    """A few of a weight's bytes. Batch norm in training and ``p.data -= step`` write every element, and tell no one."""
    if size <= 3 * SAMPLE_BYTES:
        return ctypes.string_at(start, size)
    return b"".join([ctypes.string_at(start + offset, SAMPLE_BYTES) for offset in sampled(size)])


@dataclass(frozen=True)
class ArrayWeight:
    """A NumPy array, which has no version counter."""

    name: str
    spec: Spec
    array: Array

    def tensor(self) -> Array:
        return self.array

    @property
    def _owner(self) -> Array:
        return self.array.base if isinstance(self.array.base, np.ndarray) else self.array

    def stamp(self) -> Hashable:
        array, key = self.array, id(self._owner)
        if key not in _array_numbers:
            _array_numbers[key] = new_serial_number()
            weakref.finalize(self._owner, _array_numbers.pop, key, None)
        start = array.__array_interface__["data"][0]
        return (
            _array_numbers[key],
            start,
            array.shape,
            array.strides,
            array.dtype,
            _sample(start, array.nbytes if array.flags.forc else 0),
        )

    def refresh(self) -> None:
        if id(self._owner) in _array_numbers:
            _array_numbers[id(self._owner)] = new_serial_number()


def passed_weight(name: str, spec: Spec, tensor: Any) -> Weight:
    """A weight that the caller passes, as to an MLIR function."""
    return TorchWeight(name, spec, lambda: tensor) if is_torch(tensor) else ArrayWeight(name, spec, as_numpy(tensor))


@dataclass(frozen=True)
class TorchWeight:
    """A tensor that belongs to the user's model. It is looked up at each call, since the model may replace it."""

    name: str
    spec: Spec
    find: Callable[[], Any]
    #: For state that the model assigns rather than writes: puts a new tensor in its place.
    assign: Callable[[Any], None] | None = None
    #: All that ``find`` reads, if its answer depends on nothing else.
    route: Callable[[], Route | None] = lambda: None

    def tensor(self) -> Any:
        return self.find()

    def stamp(self) -> Hashable:
        tensor = self.find()
        if tensor is None:
            return None
        storage = tensor.untyped_storage()
        serial = _serial_numbers.get(storage)
        if serial is None:
            serial = _serial_numbers[storage] = new_serial_number()
        # A tensor made in inference mode has no version counter.
        version = 0 if tensor.is_inference() else tensor._version
        start = tensor.data_ptr()
        extent = (start, tensor.nbytes) if tensor.is_contiguous() else (storage.data_ptr(), storage.nbytes())
        sample = _sample(*extent) if tensor.is_cpu and start else None
        return serial, version, start, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), sample

    def refresh(self) -> None:
        if (tensor := self.find()) is not None:
            mark_changed(tensor)
