"""How a Python call maps to the entry function's arguments and results.

The function takes the call's tensors, then the weights, then a seed for each generator that it draws from. It returns
the call's results, then the two sides of each check, then a new value for each argument that the model writes.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.dtypes import BY_NAME, BY_NUMPY_NAME, Shape, Spec
from tilewright.errors import CallError
from tilewright.runtime import structure
from tilewright.runtime.arrays import Layout, dtype_name, is_ordinary, is_torch, layout_of, type_name
from tilewright.runtime.checks import Check
from tilewright.runtime.structure import Structure


@dataclass(frozen=True)
class Input:
    """One tensor that a program takes. A size that may vary is the text of its formula, such as ``"length"``."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]

    @cached_property
    def _spec(self) -> Spec:
        return Spec(self.shape, BY_NUMPY_NAME[self.dtype.name])


def seed_name(number: int) -> str:
    return f"seed_{number}" if number else "seed"


def is_dual_level() -> bool:
    """Whether any tensor may carry a tangent."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.autograd.forward_ad._current_level >= 0


def _problem(tensor: Any) -> str | None:
    torch = sys.modules["torch"]
    if not is_ordinary(tensor.__class__):
        return f"is a {type(tensor).__name__}, a kind of tensor that changes ops, which a program would ignore"
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout is not torch.strided or tensor.is_nested:
        return f"must be a dense tensor on the CPU or a GPU, not {tensor.layout} on {tensor.device}"
    if not torch._C._has_storage(tensor):
        return "has no memory of its own, as under vmap or grad, which a program cannot be part of"
    if tensor.numel() and not tensor._is_zerotensor() and not tensor.untyped_storage().nbytes():
        return "has no values: its storage has been freed"
    if is_dual_level() and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        return "has a forward-mode tangent, and a program has no derivative"
    return None


def check(name: str, tensor: Any, spec: Spec) -> None:
    """Raises unless native code can read the tensor as the spec."""
    if is_torch(tensor) and (problem := _problem(tensor)):
        raise CallError(f"{name} {problem}")
    if tuple(tensor.shape) != spec.shape or type_name(tensor) != dtype_name(spec.dtype.numpy):
        raise CallError(f"{name} must be {spec}, as it was compiled, not {type_name(tensor)}{list(tensor.shape)}")


@dataclass(frozen=True)
class Signature:
    #: Each argument's name and structure. The first ``positional`` of them may also be given in order.
    parameters: dict[str, Structure]
    positional: int
    inputs: tuple[Input, ...]
    results: Structure
    #: For each written value that the function returns, the argument that it goes to.
    writes: tuple[int, ...] = ()
    #: How many seeds the function takes.
    seeded: int = 0
    #: The inputs that are tagged as weights, whose const-eval is kept for as long as the caller passes the same ones.
    fixed: tuple[int, ...] = ()
    checks: tuple[Check, ...] = ()
    #: For dynamic shapes: each input's sizes, as numbers or the text of formulas. ``inputs`` then has the example's.
    shapes: tuple[tuple[int | str, ...], ...] = ()
    #: If the function holds only for the inputs' strides: those.
    layouts: tuple[Layout, ...] = ()
    #: If there are any, the results are a tuple of the result and a value for each. That goes to a path from an
    #: argument's name; or to what puts it in the model, which a saved program does not have.
    stores: tuple[list[Any] | Callable[[Any], None] | None, ...] = ()
    #: The torch generator that each seed is drawn from. None is the default one, as all are in a saved program.
    generators: tuple[Any, ...] = ()
    #: If it assigns within an argument: the ids of the model's own containers, which were traced as others.
    reached: frozenset[int] = frozenset()
    #: For state that becomes one of the call's own tensors: what assigns it, and which of the inputs and results it is.
    aliases: tuple[tuple[Callable[[Any], None], int], ...] = ()
    #: Whether a sparse result has no bound, so that a parameter which no shape gives says how much room it gets.
    has_room: bool = False

    @property
    def is_parametric(self) -> bool:
        return bool(self.shapes) or self.has_room

    @property
    def declared(self) -> tuple[Input, ...]:
        """For dynamic shapes: the inputs, with their formulas."""
        return tuple(replace(each, shape=shape) for each, shape in zip(self.inputs, self.shapes, strict=True))  # type: ignore[arg-type]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The call's tensors, checked and in order."""
        tensors = self.tensors(args, kwargs)
        for tensor, wanted in zip(tensors, self.inputs, strict=True):
            check(wanted.name, tensor, wanted._spec)
        if self.layouts and not self.takes_layouts(tensors):
            name = next(x.name for x, a, b in zip(self.inputs, tensors, self.layouts, strict=True) if layout_of(a) != b)
            raise CallError(f"{name} must have the example's strides: they decide what the model's writes reach")
        for path in self.stores:
            if isinstance(path, list) and structure.is_shared(self.named(args, kwargs), path[:-1], self.reached):
                raise CallError(f"the model assigns within {path[0]}, which it also has by another name; pass a copy")
        return tensors

    @property
    def written_weights(self) -> set[int]:
        """By their positions among the weights."""
        return {position - len(self.inputs) for position in self.writes}

    @property
    def forms(self) -> list[Structure]:
        """Those of the result, and of each stored value."""
        forms: list[Structure] = self.results[3] if self.stores else [self.results]
        return forms

    @staticmethod
    def form_of(result: Structure, stored: Sequence[Structure]) -> Structure:
        keys = ["result", *(f"stored_{number}" for number in range(len(stored)))]
        return ["tuple", "", keys, [result, *stored]] if stored else result

    def takes_layouts(self, tensors: Sequence[Any]) -> bool:
        return all(layout_of(x) == layout for x, layout in zip(tensors, self.layouts, strict=False))

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.parameters, args, strict=False)) | kwargs

    def store(self, results: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes the model's assignments, and gives its result."""
        result, *values = results if self.stores else [results]
        for target, value in zip(self.stores, values, strict=True):
            if callable(target):
                target(value)
            elif target is not None:
                structure.assign(self.named(args, kwargs), target, value)
        return result

    def tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        names = list(self.parameters)
        given = dict(zip(names[: self.positional], args, strict=False))
        expected = f"the program takes ({', '.join(names)})"
        if len(args) > self.positional:
            raise CallError(f"{expected}, {self.positional} of them by position, but got {len(args)} by position")
        for name in kwargs:
            if name in given or name not in self.parameters:
                raise CallError(f"{expected}, but got {name} {'twice' if name in given else 'as well'}")
        given |= kwargs
        if absent := [name for name in names if name not in given]:
            raise CallError(f"{expected}, but did not get {', '.join(absent)}")
        return [tensor for name in names for tensor in structure.match(self.parameters[name], given[name], name)]

    def to_json(self) -> dict[str, Any]:
        inputs = [[each.name, each.shape, each._spec.dtype.name] for each in self.inputs]
        stores = [None if callable(target) else target for target in self.stores]
        kept = {key: value for key, value in vars(self).items() if key not in ("generators", "reached", "aliases")}
        return kept | {"inputs": inputs, "stores": stores}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Signature":
        inputs = tuple(Input(name, tuple(shape), BY_NAME[dtype].numpy) for name, shape, dtype in data["inputs"])
        lists = tuple(data["writes"]), int(data["seeded"]), tuple(data.get("fixed", ()))
        checks = tuple(Check(*each) for each in data.get("checks", ()))
        shapes = tuple(map(tuple, data.get("shapes", ())))
        layouts = tuple((tuple(order), tuple(strides)) for order, strides in data.get("layouts", ()))
        stores = tuple(data.get("stores", ()))
        call = data["parameters"], data["positional"], inputs, data["results"]
        return cls(*call, *lists, checks, shapes, layouts, stores, has_room=data.get("has_room", False))
