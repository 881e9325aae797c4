"""Says whether a trace still stands for its model: whether all that it could read is as it was.

Dynamo's guards come from its reading of bytecode, which a trace that simply runs the model does not have. These use its
quickest test, the version of a dict, and look closer only at what has moved.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain, compress, starmap
from operator import attrgetter, call, is_, ne
from types import FunctionType
from typing import Any

import torch
from torch._C._dynamo.guards import dict_version

from tilewright.frontends.torch.python.holders import (
    ABSENT,
    Attributes,
    Elements,
    Holder,
    Items,
    Slot,
    differences,
    is_plain,
    same,
    same_form,
)
from tilewright.frontends.torch.python.reach import Reach
from tilewright.frontends.torch.sparse.weights import SparseGuard
from tilewright.runtime.addresses import quick_test
from tilewright.runtime.arrays import is_ordinary
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.sparse import is_scipy, is_sparse

_TYPE = attrgetter("shape", "dtype")


def _modes() -> tuple[Any, ...]:
    cast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return cast, torch.is_autocast_enabled("cuda"), torch.get_default_dtype()


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_ordinary(type(value))


@cache
def _plain_reader(key: str) -> Callable[[Any], Any]:
    return type if key == "__class__" else attrgetter(key)


def _reader(kind: type, key: str) -> Callable[[Any], Any]:
    """The quickest that runs none of the object's own code."""
    is_plain = key == "__class__" or not isinstance(kind.__getattribute__, FunctionType)
    return _plain_reader(key) if is_plain else lambda subject: object.__getattribute__(subject, key)


def _firsts(keys: Sequence[Any]) -> list[int]:
    """For each key, the position of the first that equals it."""
    seen: dict[Any, int] = {}
    return [seen.setdefault(key, position) for position, key in enumerate(keys)]


class _Tensors:
    """A tensor may give way to another of its kind. Names that were tied must stay so."""

    def __init__(self, finders: Sequence[tuple[Callable[[], Any], str]], is_written: bool) -> None:
        self._finders, self._names = [find for find, _ in finders], [name for _, name in finders]
        self._is_written, tensors = is_written, list(map(call, self._finders))
        self._facts = self._read(tensors)
        self._last: list[Any] | None = None
        self._ties, self._is_same = self._tied(tensors), quick_test(tensors)

    def _read(self, tensors: list[Any]) -> list[Any]:
        return [list(map(_TYPE, tensors)), list(map(torch.Tensor.stride, tensors))]

    def _tied(self, tensors: list[Any]) -> list[Any]:
        """Which of the tensors are one object; and, if the model writes any, which share memory and at what offsets."""
        ties: list[Any] = _firsts(list(map(id, tensors)))
        if self._is_written:
            owners = _firsts([x.untyped_storage()._cdata for x in tensors])
            ties = [(a, b, x.data_ptr() - tensors[b].data_ptr()) for a, b, x in zip(ties, owners, tensors, strict=True)]
        return ties

    def change(self, *, may_be_others: bool) -> str | None:
        if not self._finders:
            return None
        tensors = list(map(call, self._finders)) if may_be_others or self._last is None else self._last
        if self._is_same(tensors):
            self._last = tensors
            return None
        self._last = None
        for now, before in zip([*self._read(tensors), self._tied(tensors)], [*self._facts, self._ties], strict=True):
            if now != before:
                return next(compress(self._names, map(ne, now, before)))
        self._is_same = quick_test(tensors)
        return None


class Guards:
    def __init__(
        self, reach: Reach, touched: Sequence[torch.Tensor], called: Sequence[torch.nn.Module], *, is_written: bool
    ) -> None:
        """``touched`` has the tensors that the trace looked at, and ``is_written`` says whether it writes any."""
        holders = [x for x in reach.holders if x.is_guarded and (x.keys is None or x.keys or x.names)]
        for holder in holders:
            holder.before = holder.seen(holder.before)
        self._modes, self._turn = _modes(), ForkSafeLock()
        #: Those that each call assigns, where only the form of a value counts.
        self._stored = {each.slot for each in reach.members.values()}
        #: Gives what may be put anywhere, as a program may be put in its own model.
        self.ignored: Callable[[], Any] = lambda: None
        # Most are a module's tables of hooks, which are empty.
        self._empty = [x for x in holders if isinstance(x, Items) and x.keys is None and not x.before]
        self._dicts = [x for x in holders if isinstance(x, Items) and (x.keys is not None or x.before)]
        # Its version stays the same when its order changes.
        self._dicts = [x for x in self._dicts if not (isinstance(x.subject, OrderedDict) and len(x.before) > 1)]
        self._versions = [-1] * len(self._dicts)
        self._attributes = [x for x in holders if isinstance(x, Attributes) and x.before.keys() == x.keys]
        self._lists = [each for each in holders if isinstance(each, Elements)]
        self._others = [*set(holders) - {*self._empty, *self._dicts, *self._attributes, *self._lists}]
        self._flatten()
        # Data that one name holds may give way to equal data, as when a list of adapters is set again.
        self._data = {
            id(each.subject): each
            for each in holders
            if type(each.subject) in (list, dict)
            and len(reach.slots.get(id(each.subject), ())) == 1
            and all(map(is_plain, each.before.values()))
        }
        # So may a tensor to one with the same attributes.
        by_subject = {id(each.subject): each for each in self._dicts}
        self._data |= {id(x): by_subject[id(vars(x))] for x in touched if id(vars(x)) in by_subject}
        self._tensors = _Tensors([pair for x in touched if not is_sparse(x) for pair in reach.finders(x)], is_written)
        sparse = [reach.finders(x) for x in touched if is_sparse(x)]
        self._sparse = SparseGuard(sparse) if sparse else None
        self._called = [(reach.paths[id(x)], x) for x in called if id(x) in reach.paths]

    def _flatten(self) -> None:
        """Gathers the guarded values into flat lists, which ``map`` can compare without running Python."""
        groups: dict[Any, tuple[list[Any], list[Any]]] = {}
        for holder in self._attributes:
            for key, value in holder.before.items():
                owners, values = groups.setdefault(_reader(type(holder.subject), key), ([], []))
                owners.append(holder.subject), values.append(value)  # type: ignore[func-returns-value]
        self._readers = [(read, owners) for read, (owners, _) in groups.items()]
        self._values = [value for _, values in groups.values() for value in values]
        self._values += [element for each in self._lists for element in each.before.values()]
        self._sequences, self._lengths = [x.subject for x in self._lists], [len(x.before) for x in self._lists]
        self._is_flat = True
        self._tables, self._empty_tables = ([each.subject for each in some] for some in (self._dicts, self._empty))
        self._all = [*self._tables, *self._empty_tables, *(x.subject for x in self._attributes), *self._values]

    def _is_identical(self) -> bool:
        """Whether the attributes, the lists and the empty dicts still hold the very same objects."""
        if any(self._empty_tables):
            return False
        now = chain.from_iterable(chain(starmap(map, self._readers), self._sequences))
        try:
            return list(map(len, self._sequences)) == self._lengths and all(map(is_, now, self._values))
        except (AttributeError, ValueError):
            return False

    def _change_in(self, holder: Holder) -> str | None:
        before, now = holder.before, holder.seen(holder.read(holder.subject))
        for key in differences(before, now):
            old, new = before.get(key, ABSENT), now.get(key, ABSENT)
            if new is (self.ignored() or self):
                now = {name: x for name, x in (now | {key: old}).items() if x is not ABSENT}
                continue
            are_tensors = _is_tensor(old) and _is_tensor(new) and is_sparse(old) == is_sparse(new)
            are_tensors |= is_scipy(old) and type(old) is type(new) and id(old) in self._data
            if id(old) in self._data and (are_tensors or (type(old) is type(new) and type(old) in (list, dict))):
                data = self._data[id(new)] = self._data.pop(id(old))
                data.subject, before[key], self._is_flat = vars(new) if are_tensors else new, new, False
                if name := self._change_in(data):
                    return name
            elif not are_tensors and not (Slot(holder, key) in self._stored and same_form(old, new)):
                return holder.name(key) or "the model"
        if holder.keys is None and not holder.names and not all(map(same, now, before)):
            return holder.path or "the model"
        holder.before = now
        return None

    def _change_in_tensors(self, *, may_be_others: bool) -> str | None:
        return self._tensors.change(may_be_others=may_be_others) or (self._sparse.change() if self._sparse else None)

    def _is_plainly_unchanged(self) -> bool:
        self._all.copy()  # the last call has pushed them out of the CPU's cache, and this fetches many at once
        is_same = list(map(dict_version, self._tables)) == self._versions and self._is_identical()
        return is_same and (not self._others or all(each.is_unchanged() for each in self._others))

    def change(self) -> str | None:
        """The name of something that is not as it was."""
        if _modes() != self._modes:
            return "the autocast mode or the default dtype"
        with self._turn:
            if self._is_flat and self._is_plainly_unchanged():
                return self._change_in_tensors(may_be_others=False)
            if not self._is_flat:
                self._flatten()
            versions, is_identical = list(map(dict_version, self._tables)), self._is_identical()
            moved = () if versions == self._versions else compress(self._dicts, map(ne, versions, self._versions))
            suspects = [*moved, *(each for each in self._others if not each.is_unchanged())]
            suspects += () if is_identical else (*self._empty, *self._attributes, *self._lists)
            if name := next(filter(None, map(self._change_in, suspects)), None):
                return name
            self._versions, self._is_flat = versions, self._is_flat and is_identical
            return self._change_in_tensors(may_be_others=bool(suspects))

    def subjects(self) -> frozenset[int]:
        """The ids of the objects that it watches, and so keeps alive."""
        groups = self._empty, self._dicts, self._attributes, self._lists, self._others
        return frozenset(id(each.subject) for each in chain(*groups))

    def training(self) -> Iterator[str]:
        """The paths of the modules that were called, and are now training."""
        return (path for path, module in self._called if module.training)

    def store(self, slot: Slot, value: Any) -> None:
        """Makes an assignment that is known to leave the trace as it is."""
        with self._turn:
            slot.put(value)
            self._stored.add(slot)
            slot.holder.before[slot.key] = value
