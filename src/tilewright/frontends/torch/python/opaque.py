"""The objects whose state is in no dict or list, and how to get and restore it."""

import array
import ctypes
import functools
import gc
import pickle
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from itertools import takewhile
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import torch
from numpy.random import BitGenerator, Generator, RandomState
from torch._subclasses.fake_tensor import FakeTensor

from tilewright.frontends.torch.python.holders import ABSENT, ATOMS, Holder, Opaque
from tilewright.frontends.torch.symbols import SYMBOLIC
from tilewright.runtime.arrays import bounds
from tilewright.runtime.regions import Regions

RANDOM = (random.Random, RandomState, Generator, BitGenerator)
CACHE = type(functools.cache(len))
_COMPARED_BYTES = 1 << 16  # a larger array is watched as a weight is
_DEEPEST = 6


def traced_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """The tensors and sizes with no values that it holds."""
    if isinstance(value, (FakeTensor, *SYMBOLIC)):
        yield value
    elif depth < _DEEPEST and not isinstance(value, (*ATOMS, type, ModuleType, FunctionType, torch.Tensor)):
        for each in gc.get_referents(value):
            if not (depth and isinstance(each, torch.nn.Module)):
                yield from traced_in(each, depth + 1)


class Remembered(Holder):
    """The results that a `functools.cache` had. It may gain others."""

    def __init__(self, subject: Any, path: str) -> None:
        super().__init__(subject, path)
        self.keys = set(self.before)

    def read(self, subject: Any) -> dict[Any, Any]:
        """The collector lists the entries of a bounded cache, then the table, and then the function."""
        *entries, table = takewhile(lambda part: part is not subject.__wrapped__, gc.get_referents(subject))
        return {id(each): each for each in (*entries, *table.values()) if not isinstance(each, type)}

    def put(self, subject: Any, key: Any, value: Any) -> None:
        """What it has dropped, it will compute again."""

    def name(self, key: Any) -> str:
        return self.path


def _refill(subject: Any, contents: Any) -> None:
    subject.clear()
    subject.update(contents)


class Values(Opaque):
    """A NumPy array. A copy is kept for as long as the trace may write it."""

    def __init__(self, subject: Any, path: str) -> None:
        self._copy, self._turn = subject.copy() if subject.flags.writeable else None, threading.Lock()
        is_watched = subject.nbytes > _COMPARED_BYTES and not subject.dtype.hasobject
        self._regions = Regions([(subject, *bounds(subject))]) if is_watched else None
        super().__init__(subject, path, self._state, self._put_back)

    def _put_back(self, x: Any, _: Any) -> None:
        if self._copy is not None:
            np.copyto(x, self._copy)

    def _state(self, x: Any) -> Any:
        with self._turn:
            values = self._regions.generations() if self._regions else x.flat if x.dtype.hasobject else [x.tobytes()]
            return x.shape, x.dtype.str, *values

    def release(self) -> None:
        self._copy = None


def _position(value: Any) -> Any:
    """Of an iterator, as far as it tells."""
    if isinstance(value, GeneratorType):
        return value.gi_frame and (value.gi_frame.f_lasti, *value.gi_frame.f_locals.values())
    if isinstance(value, Iterator) and not hasattr(value, "__dict__"):
        with suppress(TypeError):
            return _position(value.__reduce__()[1:])
    return tuple(map(_position, value)) if type(value) is tuple else len(value) if type(value) is list else value


def iterator_holder(value: Any, path: str) -> Opaque:
    """It cannot be put back, but a model that advances it is refused."""
    return Opaque(value, path, _position, lambda *_: None, is_guarded=False)


def _variable(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def _bytes(subject: Any, path: str) -> Opaque:
    return Opaque(subject, path, bytes, lambda x, old: memoryview(x).cast("B").__setitem__(slice(None), old))


def _draws(get: Callable[[Any], Any], put: Callable[[Any, Any], object]) -> Callable[[Any, str], Opaque]:
    """A model that draws from it is refused, so its state needs no guard."""
    return lambda subject, path: Opaque(
        subject, path, lambda x: pickle.dumps(get(x)), lambda x, state: put(x, pickle.loads(state)), is_guarded=False
    )


_KINDS: dict[type, Callable[[Any, str], Opaque | None]] = {
    np.ndarray: Values,
    set: lambda x, path: Opaque(x, path, tuple, _refill),
    bytearray: lambda x, path: Opaque(x, path, bytes, lambda x, old: x.__setitem__(slice(None), old)),
    **dict.fromkeys((array.array, ctypes.Array, ctypes._SimpleCData), _bytes),
    threading.local: lambda x, path: Opaque(x, path, lambda x: (*vars(x).items(),), lambda x, a: _refill(vars(x), a)),
    ContextVar: lambda x, path: Opaque(x, path, _variable, lambda x, a: a is ABSENT or x.set(a)),
    CACHE: lambda x, path: Opaque(x, path, lambda x: (*traced_in(x),), lambda x, _: x.cache_clear(), is_guarded=False),
    random.SystemRandom: lambda *_: None,
    random.Random: _draws(random.Random.getstate, random.Random.setstate),
    RandomState: _draws(lambda x: x.get_state(legacy=False), RandomState.set_state),
    Generator: _draws(lambda x: x.bit_generator.state, lambda x, state: setattr(x.bit_generator, "state", state)),
    BitGenerator: _draws(lambda x: x.state, lambda x, state: setattr(x, "state", state)),
}


def opaque_holder(value: Any, path: str) -> Opaque | None:
    make = next((_KINDS[kind] for kind in type(value).__mro__ if kind in _KINDS), None)
    return make and make(value, path)
