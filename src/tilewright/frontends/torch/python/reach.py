"""The Python objects that a trace can reach, each with what it held before the trace could write it.

An attribute is followed only once code that has run mentions its name, and a function's closure only once that function
has run. So a model that holds its trainer or its dataset does not bring all of those along.
"""

import functools
import gc
import io
import operator
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import torch

from tilewright.frontends.torch.python.copies import Copies, EscapedError
from tilewright.frontends.torch.python.holders import (
    ATOMS,
    Attributes,
    ClassItems,
    Elements,
    Holder,
    Items,
    Member,
    Slot,
)
from tilewright.frontends.torch.python.opaque import CACHE, Remembered, iterator_holder, opaque_holder
from tilewright.frontends.torch.python.origins import is_in_package, is_installed, is_machinery

_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
#: They never change, and hold what the collector says that they do.
_WRAPPERS: tuple[type, ...] = MethodType, BuiltinMethodType, property, staticmethod, classmethod, MappingProxyType
_WRAPPERS += (functools.partial, functools.partialmethod, type({}.keys()), type({}.values()), type({}.items()))
_OF_A_TENSOR = frozenset({"grad", "requires_grad"})
_CONTAINERS = (list, tuple, dict, deque, torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
_DESCRIPTIONS = {"__annotations__", "__dataclass_fields__", "__signature__"}
_HEAP_TYPE = 1 << 9


class Reach:
    def __init__(self, copies: Copies) -> None:
        self._copies = copies
        #: Parents come before what they hold.
        self.holders: list[Holder] = []
        #: These go by ids. The first keeps the objects alive.
        self.objects: dict[int, Any] = {}
        self.paths: dict[int, str] = {}
        self.slots: defaultdict[int, list[Slot]] = defaultdict(list)
        #: The tensors of state that is a tuple or a list.
        self.members: dict[int, Member] = {}
        self.iterators: dict[int, str] = {}
        #: The functions whose results a cache keeps, each with the cache's path.
        self.cached: dict[CodeType, str] = {}
        #: What a tuple or the like holds, and so cannot give way to another; with how many hold it.
        self.fixed = Counter[int]()
        self._dicts: dict[int, Items] = {}
        self._globals: set[int] = set()
        #: The ids of the objects that have had a built-in method called.
        self.used: set[int] = set()
        #: The holder of each object's attributes, by the object's id.
        self._namespaces: dict[int, Items] = {}
        self._names: set[str] = set()
        #: All that has run.
        self.code: set[CodeType] = set()
        self._by_name: defaultdict[str, list[Holder]] = defaultdict(list)
        self._by_code: defaultdict[CodeType, list[FunctionType]] = defaultdict(list)
        self._pending: list[tuple[Any, str, bool]] = []
        self.mention([*_MODULE_TABLES, "training", "__wrapped__"])

    def add(self, value: Any, path: str = "") -> None:
        self._pending.append((value, path, True))
        self.fixed[id(value)] += 1
        self._drain()

    def mention(self, names: Iterable[str]) -> None:
        for name in [name for name in names if name not in self._names]:
            self._names.add(name)
            for holder in self._by_name.pop(name, ()):
                self._follow(holder, [name])
        self._drain()

    def holds(self, table: dict[Any, Any]) -> bool:
        return id(self._copies.original(table)) in self._dicts

    def is_mentioned(self, name: str) -> bool:
        return name in self._names

    def ran(self, code: CodeType) -> None:
        self.code.add(code)
        for function in self._by_code.pop(code, ()):
            self._function(function)
        self._drain()

    def add_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        holder = self._dict(namespace, "")
        self._globals.add(id(namespace))
        if holder.keys is not None:
            self._follow(holder, names)
        self._drain()

    def open(self, value: Any, names: Iterable[str]) -> None:
        """Code computes the name of an attribute: of this object, or of one that those names lead to from it."""
        pending, seen = [self._copies.original(value)], set()
        while pending:
            each = pending.pop()
            holder = self._namespaces.get(id(each))
            if id(each) not in seen and holder and not isinstance(each, ModuleType):
                seen.add(id(each))
                self._follow_all(holder)
                self._drain()
                tables = [holder.before, holder.before.get("_modules", {})]
                pending += [table[name] for table in tables for name in names if name in table]

    def open_around(self, values: Iterable[Any], names: Container[str]) -> None:
        """As `open`, but the object may be in a container, or wherever one of the names is, or a Python module."""
        pending = [*map(self._copies.original, values)]
        pending += [self.objects[key] for key, slots in self.slots.items() if any(x.key in names for x in slots)]
        seen = set()
        while pending:
            if id(each := pending.pop()) not in seen and id(each) in self.objects:
                seen.add(id(each))
                is_library = type(each) is ModuleType and is_in_package(str(vars(each).get("__file__")))
                if (holder := self._namespaces.get(id(each))) and not is_library:
                    self._follow_all(holder)
                    self._drain()
                if issubclass(type(each), _CONTAINERS):
                    pending += each.values() if hasattr(each, "values") else each

    def has_names(self, holder: Holder) -> bool:
        """Whether its keys are those of attributes or variables."""
        return bool(holder.names) or id(holder.subject) in self._globals

    def count_names(self, value: Any) -> int:
        return len(self.slots.get(id(value), ())) + self.fixed[id(value)]

    def finders(self, tensor: torch.Tensor) -> list[tuple[Callable[[], Any], str]]:
        """For each name that it has, what gives the tensor that is there at the time."""
        if member := self.members.get(id(tensor)):
            return [(member.find, self.paths[id(tensor)])]
        found = [(slot.holder.finder(slot.key), slot.name) for slot in self.slots.get(id(tensor), ())]
        is_fixed = id(tensor) in self.fixed or not found
        return [*found, *[(lambda: tensor, self.paths.get(id(tensor), "constant"))] * is_fixed]

    def _follow(self, holder: Holder, keys: Iterable[Any]) -> None:
        is_copied, own = id(holder.subject) in self._copies.copies, holder.keys
        keys = [key for key in keys if own is None or key not in own]
        if own is not None:
            own.update(keys)
        for key in reversed(keys):
            is_held = key in holder.before and not (type(key) is str and key in _DESCRIPTIONS)
            if is_held and not issubclass(type(value := holder.before[key]), ATOMS):
                self.slots[id(value)].append(Slot(holder, key))
                self._pending.append((value, holder.name(key), is_copied))

    def _follow_all(self, holder: Holder) -> None:
        if holder.keys is not None:
            self._follow(holder, holder.before)
            holder.keys = None

    def _hold(self, holder: Holder) -> None:
        self.holders.append(holder)
        keys, holder.keys = holder.keys, set()
        self._follow(holder, holder.before if keys is None else keys)
        holder.keys = keys

    def _dict(self, subject: dict[Any, Any], path: str, kind: type | None = None) -> Items:
        if id(subject) not in self._dicts:
            self._dicts[id(subject)] = ClassItems(subject, kind) if kind else Items(subject, path, set())
            self.holders.append(self._dicts[id(subject)])
        return self._dicts[id(subject)]

    def _namespace(self, owner: Any, holder: Items) -> None:
        self._namespaces[id(owner)], holder.names = holder, self._names
        if holder.keys is not None:
            self._follow(holder, [name for name in holder.before if name in self._names])
            for name in holder.before.keys() - self._names:
                self._by_name[name].append(holder)

    def _function(self, function: FunctionType) -> None:
        self._hold(holder := Attributes(function, "", {"__code__", "__defaults__", "__kwdefaults__"}))
        # A patch replaces a library's function whole, and not its code or the function that it wraps.
        holder.is_guarded = is_own = not is_installed(function.__code__.co_filename)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) in self._copies.copies and id(function) not in self._copies.copies:
                raise EscapedError(cell)
            if id(cell) not in self.objects:
                self.objects[id(cell)] = cell
                self._hold(holder := Attributes(cell, name, {"cell_contents"}))
                holder.is_guarded = is_own or type(holder.before.get("cell_contents")) not in (FunctionType, type)

    def _drain(self) -> None:
        while self._pending:
            value, path, is_from_copy = self._pending.pop()
            if id(value) in self._copies.copies and not is_from_copy:
                raise EscapedError(value)
            if id(value) not in self.objects and not issubclass(type(value), ATOMS):
                self.objects[id(value)], self.paths[id(value)] = value, path
                self._enter(value, path)

    def _parts(self, value: Any, path: str) -> Iterator[tuple[Any, str]]:
        """The objects that it holds and cannot replace, such as a tuple's items, each with its path."""
        kind = type(value)
        if issubclass(kind, tuple | frozenset):
            yield from ((each, f"{path}.{number}".lstrip(".")) for number, each in enumerate(value))
        elif kind in _WRAPPERS:
            yield from ((each, path) for each in gc.get_referents(value))
        elif kind in (CACHE, FunctionType):
            yield vars(value).get("__wrapped__"), path
        elif issubclass(kind, weakref.ref):
            yield value(), path
        elif kind in weakref.ProxyTypes:
            with suppress(ReferenceError):
                yield value.__init__.__self__, path
        elif issubclass(kind, dict):
            yield from ((key, path) for key in list(dict.keys(value)))
        if kind.__flags__ & _HEAP_TYPE and not issubclass(kind, type):
            yield from ((each, "") for each in kind.__mro__)
        elif issubclass(kind, type):
            yield from ((each, "") for each in value.__bases__)

    def _enter(self, value: Any, path: str) -> None:
        kind, is_copied = type(value), id(value) in self._copies.copies
        if issubclass(kind, ModuleType):
            if value is torch or not is_machinery(vars(value).get("__name__")):
                self._namespace(value, self._dict(vars(value), path))
            return
        parts = [(part, name, is_copied) for part, name in self._parts(value, path) if not isinstance(part, ATOMS)]
        self._pending += parts[::-1]
        self.fixed.update(id(part) for part, _, _ in parts)
        if issubclass(kind, type):
            if value.__flags__ & _HEAP_TYPE and not is_machinery(value.__module__):
                self._namespace(value, self._dict(gc.get_referents(vars(value))[0], path, value))
            return
        if kind is FunctionType:
            self._function(value) if value.__code__ in self.code else self._by_code[value.__code__].append(value)
            if is_installed(value.__code__.co_filename):  # its attributes only describe it
                return
        elif kind is operator.attrgetter:
            self.mention(part for name in value.__reduce__()[1] for part in name.split("."))
        elif issubclass(kind, dict):
            self._follow_all(self._dict(value, path))
        elif issubclass(kind, list | deque):
            self._hold(Elements(value, path))
        elif holder := opaque_holder(value, path):
            self._hold(holder)
            code = getattr(value.__wrapped__, "__code__", None) if kind is CACHE else None
            if code and not is_installed(code.co_filename):
                self.cached[code] = path
                self._hold(Remembered(value, path))
            return
        elif issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
            self.iterators[id(value)] = path
            self._hold(iterator_holder(value, path))
        self._instance(value, path)

    def _instance(self, value: Any, path: str) -> None:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            self.holders.append(holder := Attributes(value, path, set()))
            with torch._C.DisableTorchFunction():
                holder.before = {name: getattr(value, name) for name in _OF_A_TENSOR if value.is_leaf}
            for name in holder.before:
                self._follow(holder, [name]) if name in self._names else self._by_name[name].append(holder)
        elif is_machinery(kind.__module__) and kind is not FunctionType and not issubclass(kind, torch.nn.Module):
            return
        elif kind.__flags__ & _HEAP_TYPE:
            members = (x for each in kind.__mro__ if "__slots__" in vars(each) for x in vars(each).values())
            own = {x.__name__ for x in members if type(x) is MemberDescriptorType}
            self.holders.append(Attributes(value, path, {"__class__", *["__dict__"] * bool(kind.__dictoffset__)}))
            if own:
                self._hold(Attributes(value, path, own))
        if kind.__dictoffset__ and kind not in _WRAPPERS and kind is not dict:
            attributes = object.__getattribute__(value, "__dict__")
            if attributes or not issubclass(kind, FunctionType | dict):
                self._namespace(value, self._dict(attributes, path))
