"""Where a program's weights live."""

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from tilewright.dtypes import Spec
from tilewright.errors import CallError
from tilewright.runtime import memory
from tilewright.runtime.addresses import place_of
from tilewright.runtime.arrays import Array, as_numpy, dense, is_on_gpu
from tilewright.runtime.signature import check

new_serial_number = itertools.count().__next__


class Weight(Protocol):
    """Any but a `LiveWeight` also has a ``serial`` number, which changes whenever its values do."""

    @property
    def name(self) -> str: ...

    @property
    def spec(self) -> Spec: ...

    def tensor(self) -> Any:
        """The weight itself, which a model that has state writes to."""


def checked(weight: Weight) -> Any:
    if (tensor := weight.tensor()) is None:
        raise CallError(f"the model no longer has the weight {weight.name}; compile it again")
    check(f"the weight {weight.name}", tensor, weight.spec)
    return tensor


def read(weight: Weight) -> Array:
    return dense(as_numpy(checked(weight)))


def read_in_place(weight: Weight) -> Any:
    """As `read`, but one on a GPU stays there."""
    return tensor if is_on_gpu(tensor := checked(weight)) else dense(as_numpy(tensor))


@dataclass(frozen=True)
class ArrayWeight:
    """Values that nothing writes, such as a constant of an MLIR file."""

    name: str
    spec: Spec
    array: Array
    serial: int = field(default_factory=new_serial_number)

    def tensor(self) -> Array:
        return self.array


@dataclass(frozen=True)
class LiveWeight:
    """A tensor that belongs to the user, who may write or replace it at any time."""

    name: str
    spec: Spec
    find: Callable[[], Any]
    #: For state that the model assigns rather than writes: puts a new tensor in its place.
    assign: Callable[[Any], None] | None = None

    def tensor(self) -> Any:
        return self.find()


class FrozenWeight:
    """A copy of the user's tensor, as it was when this was made or last refreshed."""

    #: Changes whenever any of them does.
    refreshes = 0

    def __init__(self, source: LiveWeight) -> None:
        self.source, self.name, self.spec = source, source.name, source.spec
        self.refresh()

    def refresh(self) -> None:
        if is_on_gpu(tensor := checked(self.source)):
            copy = tensor.detach().clone().contiguous()
        else:
            memory.require(self.spec.bytes, "its frozen weights")
            np.copyto(copy := self.spec.view(memory.allocate(self.spec.bytes)), as_numpy(tensor))
        self._copy, self.serial = copy, new_serial_number()
        FrozenWeight.refreshes = self.serial

    def tensor(self) -> Any:
        return self._copy


class Freezer:
    """Makes one copy of each weight, for however many programs."""

    def __init__(self) -> None:
        self._copies: dict[tuple[str, Spec], list[FrozenWeight]] = {}

    def copy_of(self, weight: LiveWeight) -> FrozenWeight:
        namesakes = self._copies.setdefault((weight.name, weight.spec), [])
        for each in namesakes:
            if place_of(each.source.find()) == place_of(weight.find()):
                return each
        namesakes.append(FrozenWeight(weight))
        return namesakes[-1]

    def __call__(self, weights: Sequence[Weight], written: Container[int]) -> tuple[Weight, ...]:
        """State stays the model's own. ``written`` has its positions among the weights."""
        return tuple(
            self.copy_of(each) if isinstance(each, LiveWeight) and position not in written else each
            for position, each in enumerate(weights)
        )

    def refresh(self) -> None:
        refresh(each for namesakes in self._copies.values() for each in namesakes)


def refresh(weights: Iterable[Weight]) -> None:
    for weight in weights:
        if isinstance(weight, FrozenWeight):
            weight.refresh()
