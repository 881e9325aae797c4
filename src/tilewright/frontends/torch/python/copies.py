"""A private copy of a model's modules, so that other threads do not see what a trace assigns. Tensors are shared."""

import copy
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Container
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch.nn import Module

_DICTS = (dict, OrderedDict, defaultdict)


class EscapedError(BaseException):
    """The model can reach an original as well as its copy. It is no `Exception`, which a model may catch."""

    def __init__(self, original: Any) -> None:
        """With None, no module may be copied."""
        self.original = original


def _is_copyable(value: Any) -> bool:
    kind: Any = type(value)
    is_simple = kind.__new__ is object.__new__ and not hasattr(kind, "__del__") and not getattr(kind, "__slots__", ())
    return issubclass(kind, Module) and is_simple and not issubclass(kind, torch.jit.ScriptModule)


def _is_filled(table: dict[Any, Any]) -> bool:
    return any(issubclass(type(each), torch.Tensor) for each in list(table.values()))


def _is_private(cell: CellType) -> bool:
    """Whether it holds a module, or a dict of tensors such as a hook fills."""
    with suppress(ValueError):  # it is empty
        kind = type(cell.cell_contents)
        return issubclass(kind, Module) or (kind in _DICTS and _is_filled(cell.cell_contents))
    return False


class Copies:
    """Calling it gives the copy of a module, of what leads to one, or of a container that a module may cache in."""

    def __init__(self, pinned: Container[int] = ()) -> None:
        """``pinned`` has the ids of the objects to leave as they are."""
        self._pinned = pinned
        #: Each goes by the id of the other.
        self.copies: dict[int, Any] = {}
        self.originals: dict[int, Any] = {}

    def _enter(self, original: Any, made: Any) -> Any:
        self.copies[id(original)], self.originals[id(made)] = made, original
        return made

    def original(self, value: Any) -> Any:
        return self.originals.get(id(value), value)

    def __call__(self, value: Any) -> Any:
        if id(value) in self.copies or id(value) in self._pinned:
            return self.copies.get(id(value), value)
        kind = type(value)
        if kind in _DICTS or kind is list:
            return self._container(value)
        if kind is tuple:
            return self._rebuilt(value, value, tuple)
        if kind is MethodType:
            return self._rebuilt(value, (value.__func__, value.__self__), lambda parts: MethodType(*parts))
        if kind is functools.partial and not vars(value):
            keywords = value.keywords
            return self._rebuilt(value, (value.func, *value.args), lambda parts: kind(*parts, **keywords))
        if kind is FunctionType and any(map(_is_private, value.__closure__ or ())):
            return self._function(value)
        if _is_copyable(value):
            made = self._enter(value, object.__new__(kind))
            self._enter(vars(value), vars(made)).update({key: self(each) for key, each in list(vars(value).items())})
            return made
        return value

    def _rebuilt(self, value: Any, parts: tuple[Any, ...], make: Any) -> Any:
        copied = tuple(map(self, parts))
        return value if all(a is b for a, b in zip(parts, copied, strict=True)) else self._enter(value, make(copied))

    def _container(self, value: Any) -> Any:
        """One of plain data stays shared. A config often holds it too, and nothing traced is likely to go into it."""
        items = list(enumerate(value) if isinstance(value, list) else value.items())
        if items and not any(issubclass(type(x), Module | torch.Tensor | tuple) or callable(x) for _, x in items):
            return value
        made = self._enter(value, copy.copy(value))
        for key, each in items:
            made[key] = self(each)
        return made

    def _function(self, function: FunctionType) -> FunctionType:
        cells = function.__closure__ or ()
        fresh = [x for x in cells if _is_private(x) and id(x) not in self.copies and id(x) not in self._pinned]
        for cell in fresh:
            self._enter(cell, CellType())
        closure = tuple(self.copies.get(id(cell), cell) for cell in cells)
        made = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, closure)
        made.__kwdefaults__, made.__dict__ = function.__kwdefaults__, function.__dict__
        self._enter(function, made)
        for cell in fresh:
            self.copies[id(cell)].cell_contents = self(cell.cell_contents)
        return made
