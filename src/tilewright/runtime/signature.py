"""How a Python call maps to the entry function's arguments and results.

The function takes the call's tensors, then the weights, then a seed if it draws random numbers. It returns the call's
results, then the two sides of each check, then a new value for each argument that the model writes.
"""

import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.dtypes import BY_NAME, BY_NUMPY_NAME, Shape, Spec
from tilewright.errors import CallError
from tilewright.runtime import structure
from tilewright.runtime.arrays import is_torch, type_name
from tilewright.runtime.checks import Check
from tilewright.runtime.structure import Structure


@dataclass(frozen=True)
class Input:
    """One tensor that a program takes. A size that may vary is the text of its formula, such as ``"length"``."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def _spec(self) -> Spec:
        return Spec(self.shape, BY_NUMPY_NAME[self.dtype.name])


def check(name: str, tensor: Any, spec: Spec) -> None:
    """Raises unless native code can read the tensor as the spec."""
    if is_torch(tensor) and (tensor.device.type != "cpu" or str(tensor.layout) != "torch.strided" or tensor.is_nested):
        raise CallError(f"{name} must be a dense tensor on the CPU, not {tensor.layout} on {tensor.device}")
    if is_torch(tensor) and not sys.modules["torch"]._C._has_storage(tensor):
        raise CallError(f"{name} has no memory of its own, as under vmap or grad, which a program cannot be part of")
    if tuple(tensor.shape) != spec.shape or type_name(tensor) != spec.dtype.numpy.name:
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
    seeded: bool = False
    #: The inputs that are tagged as weights, whose const-eval is kept for as long as the caller passes the same ones.
    fixed: tuple[int, ...] = ()
    checks: tuple[Check, ...] = ()
    #: For dynamic shapes: each input's sizes, as numbers or the text of formulas. ``inputs`` then has the example's.
    shapes: tuple[tuple[int | str, ...], ...] = ()

    @property
    def declared(self) -> tuple[Input, ...]:
        """For dynamic shapes: the inputs, with their formulas."""
        return tuple(replace(each, shape=shape) for each, shape in zip(self.inputs, self.shapes, strict=True))  # type: ignore[arg-type]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The call's tensors, checked and in order."""
        tensors = self.tensors(args, kwargs)
        for tensor, wanted in zip(tensors, self.inputs, strict=True):
            check(wanted.name, tensor, wanted._spec)
        return tensors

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
        return vars(self) | {"inputs": inputs}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Signature":
        inputs = tuple(Input(name, tuple(shape), BY_NAME[dtype].numpy) for name, shape, dtype in data["inputs"])
        lists = tuple(data["writes"]), data["seeded"], tuple(data.get("fixed", ()))
        checks = tuple(Check(*each) for each in data.get("checks", ()))
        shapes = tuple(map(tuple, data.get("shapes", ())))
        return cls(data["parameters"], data["positional"], inputs, data["results"], *lists, checks, shapes)
