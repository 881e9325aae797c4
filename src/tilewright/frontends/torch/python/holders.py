"""Mutable Python objects, each seen as a mapping that can be read, compared with what it was, and put back."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tilewright.frontends.torch.one_thread import unpatched

ABSENT: Any = type("Absent", (), {})()
_VALUES = (int, float, complex, str, bytes, range, slice, np.generic, torch.dtype, torch.device)
#: Values that hold nothing and never change.
ATOMS = (type(None), type(...), *_VALUES)


def same(old: Any, new: Any) -> bool:
    """Whether no code could tell the two apart but by ``is``. The text of a float keeps NaN and the sign of zero."""
    if old is new or (FunctionType in (type(old), type(new)) and unpatched(old) is unpatched(new)):
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(same, old, new))
    if isinstance(old, MethodType):
        return old.__func__ is new.__func__ and old.__self__ is new.__self__
    return isinstance(old, _VALUES) and repr(old) == repr(new)


def same_form(old: Any, new: Any) -> bool:
    """Whether they differ only in their tensors' values."""
    if isinstance(old, torch.Tensor) or type(old) is not type(new):
        return isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)
    if isinstance(old, dict):
        return same_form([*old.items()], [*new.items()])
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(same_form, old, new))
    return same(old, new)


def differences(before: dict[Any, Any], now: dict[Any, Any]) -> Iterator[Any]:
    return (key for key in before | now if not same(before.get(key, ABSENT), now.get(key, ABSENT)))


def is_plain(value: Any) -> bool:
    return isinstance(value, ATOMS) or (isinstance(value, tuple) and all(map(is_plain, value)))


class Holder(ABC):
    is_guarded = True

    def __init__(self, subject: Any, path: str, keys: set[Any] | None = None) -> None:
        """``keys`` are those that the trace may read or write; by default all, and their order too."""
        self.subject, self.path, self.keys = subject, path, keys
        #: For an object's attributes: all the names that the trace mentions. One that it lacks must stay absent.
        self.names: Set[str] = frozenset()
        self.before = self.read(subject)

    @abstractmethod
    def read(self, subject: Any) -> dict[Any, Any]:
        """The contents of the subject, or of a copy of it, by key."""

    @abstractmethod
    def put(self, subject: Any, key: Any, value: Any) -> None:
        """`ABSENT` removes the key."""

    def finder(self, key: Any) -> Callable[[], Any]:
        return lambda: self.read(self.subject).get(key)

    def is_unchanged(self) -> bool:
        """A quick test, which may say no when a closer look would say yes."""
        return False

    def release(self) -> None:  # noqa: B027
        """The trace is over, and nothing more will be put back."""

    def seen(self, contents: dict[Any, Any]) -> dict[Any, Any]:
        """The part that the trace may read."""
        if self.keys is None:
            return contents
        return {key: contents[key] for key in (contents.keys() & self.keys) | (contents.keys() & self.names)}

    def name(self, key: Any) -> str:
        """A module's own tables are left out of a path, as they are from its ``state_dict``."""
        is_table = isinstance(key, str) and key in ("_modules", "_parameters", "_buffers", "cell_contents")
        part = "" if is_table else str(key) if isinstance(key, ATOMS) else type(key).__name__
        return ".".join(filter(None, (self.path, part)))


class Slot(NamedTuple):
    holder: Holder
    key: Any

    @property
    def name(self) -> str:
        return self.holder.name(self.key)

    def put(self, value: Any) -> None:
        self.holder.put(self.holder.subject, self.key, value)


class Member(NamedTuple):
    """One leaf of whichever tuple or list is in a slot."""

    slot: Slot
    number: int

    def _whole(self) -> Any:
        return self.slot.holder.finder(self.slot.key)()

    def find(self) -> Any:
        return next(iter(pytree.tree_leaves(self._whole())[self.number :]), None)

    def put(self, value: Any) -> None:
        leaves, tree = pytree.tree_flatten(self._whole())
        leaves[self.number] = value
        self.slot.put(pytree.tree_unflatten(leaves, tree))


class Items(Holder):
    """A dict. It may be the attributes of an object, or the globals of a module."""

    def read(self, subject: Any) -> dict[Any, Any]:
        return dict((OrderedDict if isinstance(subject, OrderedDict) else dict).items(subject))

    def put(self, subject: Any, key: Any, value: Any) -> None:
        subject.__delitem__(key) if value is ABSENT else subject.__setitem__(key, value)

    def finder(self, key: Any) -> Callable[[], Any]:
        return partial(dict.get, self.subject, key)


class ClassItems(Items):
    """The dict behind a class, which only the class may write."""

    def __init__(self, subject: dict[str, Any], kind: type) -> None:
        super().__init__(subject, kind.__name__, set())
        self._kind = kind

    def put(self, subject: Any, key: Any, value: Any) -> None:
        delattr(self._kind, key) if value is ABSENT else setattr(self._kind, key, value)


class Attributes(Holder):
    """Those that are in no dict, such as a class's ``__slots__``, a function's defaults and a cell's contents."""

    keys: set[str]

    def read(self, subject: Any) -> dict[Any, Any]:
        found = {}
        for name in self.keys:
            with suppress(AttributeError, ValueError):  # an empty slot or cell
                found[name] = object.__getattribute__(subject, name)
        return found

    def put(self, subject: Any, key: Any, value: Any) -> None:
        object.__delattr__(subject, key) if value is ABSENT else object.__setattr__(subject, key, value)

    def finder(self, key: Any) -> Callable[[], Any]:
        def find() -> Any:
            try:
                return object.__getattribute__(self.subject, key)
            except (AttributeError, ValueError):
                return None

        return find


class Elements(Holder):
    """A list or a deque."""

    def read(self, subject: Any) -> dict[Any, Any]:
        return dict(enumerate(subject))

    def put(self, subject: Any, key: Any, value: Any) -> None:
        if value is ABSENT:
            while len(subject) > key:
                subject.pop()
        elif key < len(subject):
            subject[key] = value
        else:
            subject.append(value)


class Opaque(Holder):
    """An object whose state is got and set whole."""

    def __init__(
        self,
        subject: Any,
        path: str,
        get: Callable[[Any], Any],
        restore: Callable[[Any, Any], object],
        *,
        is_guarded: bool = True,
    ) -> None:
        self._get, self._restore, self.is_guarded = get, restore, is_guarded
        super().__init__(subject, path)

    def read(self, subject: Any) -> dict[Any, Any]:
        return {"": self._get(subject)}

    def put(self, subject: Any, key: Any, value: Any) -> None:
        self._restore(subject, value)
        self.before = self.read(subject)

    def is_unchanged(self) -> bool:
        return same(self.before[""], self._get(self.subject))
