"""The containers around a call's tensors, as data that can be saved.

A structure is JSON: ``["tensor"]``, ``["value", constant]``, or ``[kind, class name, keys, children]``. Among
the results of a program for dynamic shapes there may also be ``["size", formula]``. A sparse tensor is a container of
its parts, with its format and shape in the place of a class name.
"""

import dataclasses
import enum
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from importlib import import_module
from typing import Any, TypeAlias

from tilewright.errors import CallError, UnsupportedError
from tilewright.runtime import sparse
from tilewright.runtime.arrays import is_tensor, plain_tensor

Structure: TypeAlias = list[Any]

_PLAIN = (type(None), bool, int, float, str)
_BUILT_IN: dict[type, str] = {tuple: "tuple", list: "list", dict: "dict"}
# A saved program names its classes. Reading one imports these packages and no other: any other class is used only if
# the process has loaded it already.
_IMPORTABLE = ("transformers", "torch", "collections")
_DEEPEST = 64
_classes: dict[str, type] = {}


class Record(dict[Any, Any]):
    """Stands for an object whose class is not at hand. Its fields are read by key, by attribute or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        raise KeyError(key)


def _name(kind: type) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    _classes[name] = kind
    return name


def _parts(value: Any) -> tuple[str, str, dict[Any, Any]] | None:
    """A container's kind, class and children."""
    kind = type(value)
    if kind in _BUILT_IN:
        return _BUILT_IN[kind], "", value if kind is dict else dict(enumerate(value))
    if isinstance(value, tuple):
        fields = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", None) or range(len(value))
        return "named", _name(kind), dict(zip(fields, value, strict=True))
    if isinstance(value, list):
        return "list", "", dict(enumerate(value))
    if isinstance(value, Mapping):
        return "mapping", _name(kind), dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return "object", _name(kind), {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "__dict__") and not callable(value):
        return "object", _name(kind), vars(value)
    return None


def _container(value: Any) -> tuple[str, str, dict[Any, Any]] | None:
    """As `_parts`, but a tensor and an enum's member are leaves, though they have attributes."""
    return None if is_tensor(value) or isinstance(value, enum.Enum) or sparse.is_scipy(value) else _parts(value)


def _children(value: Any) -> dict[Any, Any]:
    return parts[2] if (parts := _container(value)) else {}


def flatten(
    value: Any, path: str = "", depth: int = 0, *, splits: bool = True
) -> tuple[Structure, list[tuple[str, Any]]]:
    """The structure of a value, and its tensors, each with its path. Unless it ``splits``, a sparse one is a leaf."""
    if splits and sparse.is_sparse(value):
        form = (found := sparse.format_of(value)).structure(tuple(value.shape))
        pairs = zip(form[2], sparse.split(value, found, path or "the value"), strict=True)
        return form, [(f"{path}.{key}" if path else key, part) for key, part in pairs]
    if is_tensor(value) or sparse.is_scipy(value):
        return ["tensor"], [(path, value)]
    if type(value) in _PLAIN:
        return ["value", value], []
    of_torch = type(value).__name__ if type(value).__module__ == "torch" else None
    if of_torch == "SymInt":
        return ["size", value], []
    if of_torch in ("SymFloat", "SymBool"):
        raise UnsupportedError(f"{path} is a float or a bool that depends on a dynamic size; return the size itself")
    if isinstance(value, enum.Enum):
        return ["member", _name(type(value)), value.name], []
    if isinstance(value, type):
        return ["class", _name(value)], []
    if of_torch in ("dtype", "device"):
        return [of_torch, str(value).removeprefix("torch.")], []
    parts = _parts(value)
    if parts is None or depth > _DEEPEST or not all(type(key) in _PLAIN for key in parts[2]):
        what = f"{path or 'the value'} is a {type(value).__name__}"
        raise UnsupportedError(f"{what}, which a program cannot take or give")
    kind, name, children = parts
    structures, tensors = [], []
    for key, child in children.items():
        structure, leaves = flatten(child, f"{path}.{key}" if path else str(key), depth + 1, splits=splits)
        structures.append(structure)
        tensors += leaves
    return [kind, name, list(children), structures], tensors


def with_sizes(structure: Structure, replace: Callable[[Any], Structure]) -> Structure:
    if structure[0] == "sparse":
        shape = [size if isinstance(size, int) else replace(size)[1] for size in structure[1]["shape"]]
        return ["sparse", structure[1] | {"shape": shape}, *structure[2:]]
    if len(structure) == 4:
        return [*structure[:3], [with_sizes(child, replace) for child in structure[3]]]
    return replace(structure[1]) if structure[0] == "size" else structure


def count(structure: Structure) -> int:
    """How many tensors it holds."""
    return sum(map(count, structure[3])) if len(structure) == 4 else int(structure[0] == "tensor")


def sparse_forms(structure: Structure, first: int = 0) -> Iterator[tuple[int, Structure]]:
    """Those of its sparse tensors, each with the position of its first part among all the tensors."""
    if structure[0] == "sparse":
        yield first, structure
    elif len(structure) == 4:
        for child in structure[3]:
            yield from sparse_forms(child, first)
            first += count(child)


def match(structure: Structure, value: Any, path: str) -> list[Any]:
    """The tensors of an argument, which must have the structure. Keys may come in any order."""
    if structure[0] == "tensor":
        if not is_tensor(value):
            raise CallError(f"{path} must be a tensor, not {type(value).__name__}")
        return [plain_tensor(value)]
    if structure[0] == "sparse":
        return sparse.match(structure, value, path)
    if len(structure) < 4:
        if is_tensor(value) or _container(value) or repr(flatten(value, path)[0]) != repr(structure):
            raise CallError(f"{path} was {structure[-1]!r} when the program was compiled, and cannot change")
        return []
    _, _, keys, structures = structure
    parts = None if is_tensor(value) else _parts(value)
    if parts is None or set(parts[2]) != set(keys):
        found = type(value).__name__ if parts is None else list(parts[2])
        raise CallError(f"{path} must hold the items {keys}, not {found}")
    wanted, found = (name.partition(":")[2] for name in (structure[1], parts[1]))
    if structure[0] == parts[0] == "object" and found not in (wanted, "SimpleNamespace"):
        raise CallError(f"{path} must be a {wanted}, as it was compiled, not a {found}")
    pairs = zip(keys, structures, strict=True)
    return [tensor for key, child in pairs for tensor in match(child, parts[2][key], f"{path}.{key}")]


def is_exactly(structure: Structure, value: Any) -> bool:
    """Whether a value that matches also has the same classes of containers, and their keys in the same order."""
    if len(structure) < 4 or structure[0] == "sparse" or (parts := _parts(value)) is None:
        return True
    return [*parts[:2], list(parts[2])] == structure[:3] and all(map(is_exactly, structure[3], parts[2].values()))


def left_out(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """The attributes within a value that its structure does not have, each with its owner's path."""
    parts = _container(value)
    children = parts[2] if parts else {}
    if is_tensor(value) or (parts and (parts[0] != "mapping" or isinstance(value, dict))):
        own = getattr(value, "__dict__", ())
        yield from ((name, path) for name in own if name not in children and not name.startswith("_"))
    for key, child in children.items():
        yield from left_out(child, f"{path}.{key}")


def _find_class(name: str) -> type | None:
    if name in _classes:
        return _classes[name]
    module, _, qualified = name.partition(":")
    try:
        found: Any = import_module(module) if _may_import(module) else sys.modules.get(module)
    except ImportError:
        return None
    for part in qualified.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None


def _may_import(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _IMPORTABLE and "__" not in module and "torch" in sys.modules


def rebuild(structure: Structure, tensors: Iterator[Any], join: Callable[..., Any] = sparse.join) -> Any:
    """The value that has the structure and holds the tensors. ``join`` makes a sparse tensor of its form and parts."""
    kind, *details = structure
    if kind == "tensor":
        return next(tensors)
    if kind == "sparse":
        return join(structure, [next(tensors) for _ in details[1]])
    if kind == "value":
        return details[0]
    if kind in ("dtype", "device"):
        torch = sys.modules.get("torch")
        return details[0] if torch is None else getattr(torch, details[0]) if kind == "dtype" else torch.device("cpu")
    cls: Any = _find_class(details[0]) if details[0] else None
    if kind == "class":
        return cls
    if kind == "member":
        return cls[details[1]] if cls and issubclass(cls, enum.Enum) else details[1]
    children = {key: rebuild(child, tensors, join) for key, child in zip(details[1], details[2], strict=True)}
    if kind in ("tuple", "list"):
        return tuple(children.values()) if kind == "tuple" else list(children.values())
    if kind == "dict":
        return children
    if kind == "named":
        if cls is None or not issubclass(cls, tuple):
            return tuple(children.values())
        return cls._make(children.values()) if hasattr(cls, "_make") else cls(children.values())
    if kind == "mapping" and cls is not None and issubclass(cls, Mapping):
        with suppress(TypeError):  # its constructor takes something else
            return cls(**children) if hasattr(cls, "__dataclass_fields__") else cls(children)
    if kind == "object" and cls is not None and cls.__new__ is object.__new__ and not hasattr(cls, "__del__"):
        instance = object.__new__(cls)  # no constructor runs
        for key, child in children.items():
            object.__setattr__(instance, key, child)
        return instance
    return Record(children)


def contents(value: Any) -> tuple[Any, dict[Any, Any]]:
    """The value, and the contents of each of its children as they are now."""
    return value, {key: contents(child) for key, child in _children(value).items()}


def classes(found: tuple[Any, dict[Any, Any]]) -> Iterator[type]:
    """The classes of the containers in a value's `contents`, and any classes that it holds as values."""
    value, children = found
    if children or isinstance(value, type):
        yield value if isinstance(value, type) else type(value)
    for child in children.values():
        yield from classes(child)


def assignments(before: tuple[Any, dict[Any, Any]], path: Sequence[Any] = ()) -> Iterator[tuple[list[Any], Any]]:
    """What has been assigned within a value since its `contents` were taken: each path, with what is there now."""
    value, old = before
    now = _children(value)
    if old.keys() - now.keys():
        hint = 'torch.compile(model, backend="tilewright") runs such Python at each call'
        raise UnsupportedError(f"the model removes an item of {path[0]}, which a program cannot repeat\n  hint: {hint}")
    for key, child in now.items():
        if key in old and child is old[key][0]:
            yield from assignments(old[key], [*path, key])
        else:
            yield [*path, key], child


def _at(root: Any, path: Sequence[Any]) -> Any:
    return reduce(lambda value, key: _children(value)[key], path, root)


def _within(value: Any) -> Iterator[Any]:
    yield value
    for child in _children(value).values():
        yield from _within(child)


def is_shared(root: Any, path: Sequence[Any], others: Container[int]) -> bool:
    """Whether the container at the path is there twice, or has one of the other ids."""
    value = _at(root, path)
    return id(value) in others or sum(each is value for each in _within(root)) > 1


def assign(root: Any, path: Sequence[Any], value: Any) -> None:
    root, key = _at(root, path[:-1]), path[-1]
    if isinstance(root, list):
        root[key : key + 1] = [value]
    elif isinstance(root, Mapping):
        root[key] = value  # type: ignore[index]
    else:
        object.__setattr__(root, key, value)


def tensor_paths(tree: Structure, path: str = "") -> Iterator[str]:
    """The keys that lead to each tensor, each after an underscore."""
    if tree[0] == "tensor":
        yield path
    for key, child in zip(*tree[2:], strict=True) if len(tree) == 4 else ():
        yield from tensor_paths(child, f"{path}_{key}")
