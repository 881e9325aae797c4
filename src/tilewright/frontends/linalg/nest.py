"""A structured op as the loop nest that defines it: operands, their indexing maps, and a body."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from xdsl.ir.affine import AffineDimExpr, AffineExpr, AffineMap

from tilewright.dtypes import Shape
from tilewright.errors import require
from tilewright.frontends.linalg import affine
from tilewright.frontends.linalg.access import Index, positions, read, write
from tilewright.frontends.linalg.affine import Linear
from tilewright.frontends.linalg.body import Body
from tilewright.frontends.linalg.sizes import as_tensor, require_at_least, require_shape
from tilewright.ir.tensor import Tensor


@dataclass(frozen=True)
class Operand:
    tensor: Tensor
    indices: Sequence[AffineExpr]

    @cached_property
    def dims(self) -> set[int]:
        """The loops that its indices depend on."""
        return affine.dimensions_in(*self.indices)


@dataclass(frozen=True)
class Grid:
    """Some points of a nest: each loop is an axis of lanes, or stands at one place."""

    shape: Shape
    places: Sequence[Index]

    @staticmethod
    def over(extents: Shape, fixed: Mapping[int, Index] | None = None) -> "Grid":
        """Axes and loops have the same numbers."""
        fixed = fixed or {}
        shape = tuple(1 if dim in fixed else extent for dim, extent in enumerate(extents))
        return Grid(shape, [fixed.get(dim, Linear(0, {dim: 1})) for dim in range(len(extents))])

    @property
    def indices(self) -> list[Callable[[], Tensor]]:
        return [partial(positions, place, self.shape) for place in self.places]

    def _index(self, expr: AffineExpr) -> Index:
        places: dict[int, Any] = {dim: self.places[dim] for dim in affine.dimensions_in(expr)}
        if (form := affine.linear(expr)) and all(isinstance(place, Linear) for place in places.values()):
            return sum((places[dim] * step for dim, step in form.steps.items()), Linear(form.constant))
        return as_tensor(affine.evaluate(expr, {dim: positions(place, self.shape) for dim, place in places.items()}))

    def read(self, operand: Operand) -> Tensor:
        return read(operand.tensor, [self._index(expr) for expr in operand.indices], self.shape)

    def write(self, operand: Operand, values: Tensor) -> Tensor:
        return write(operand.tensor, [self._index(expr) for expr in operand.indices], self.shape, values)


@dataclass(frozen=True)
class Nest:
    """Its loops run in order, with the first outermost, whatever their iterator types."""

    extents: Shape
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    body: Body

    @property
    def operands(self) -> list[Operand]:
        return [*self.inputs, *self.outputs]

    def colliding(self, output: Operand) -> set[int]:
        """The loops that may be the outermost in which two points that write one element differ.

        If these run in order, the others can run as lanes, and every element still sees its writes in order.
        """
        forms = [form.within(self.extents) for form in map(affine.linear, output.indices) if form]
        found = set()
        for dim in (dim for dim, extent in enumerate(self.extents) if extent != 1):
            inner = (Linear(0, {n: step for n, step in form.steps.items() if n >= dim}) for form in forms)
            if not any(dim in form.steps and form.digits(self.extents) for form in inner):
                found.add(dim)
        if found & output.dims and len(forms) < len(output.indices):
            values = affine.listed(output.indices, self.extents)
            offsets = None if values is None else np.ravel_multi_index(values, tuple(map(int, output.tensor.shape)))
            if offsets is not None and np.unique(offsets).size == offsets.size:
                return found - output.dims
        return found


def _extents(operands: Sequence[Operand], count: int) -> Shape:
    """A loop is as long as the dimensions that it alone indexes."""
    found: dict[int, int] = {}
    for number, operand in enumerate(operands):
        for expr, size in zip(operand.indices, operand.tensor.shape, strict=True):
            if (form := affine.linear(expr)) and not form.constant and list(form.steps.values()) == [1]:
                (dim,) = form.steps
                reason = f"runs d{dim} over {found.setdefault(dim, size)}, but operand {number} has {size} there"
                require_shape([size], [found[dim]], reason)
    for dim in range(count):
        require(dim in found, f"has no operand whose shape gives the length of d{dim}")
    return tuple(found[dim] for dim in range(count))


def make_nest(tensors: Sequence[Tensor], maps: Sequence[AffineMap], inputs: int, body: Body) -> Nest:
    """Verifies that the maps fit the operands, and reach nothing outside them."""
    require(len(maps) == len(tensors), f"needs an indexing map for each of its {len(tensors)} operands")
    require(all(isinstance(map, AffineMap) and not map.num_symbols for map in maps), "needs maps with no symbols")
    require(len({map.num_dims for map in maps}) == 1, "needs indexing maps of the same loops")
    for number, (x, map) in enumerate(zip(tensors, maps, strict=True)):
        require(len(map.results) == x.rank, f"gives {len(map.results)} indices to operand {number}, of rank {x.rank}")
    operands = [Operand(x, map.results) for x, map in zip(tensors, maps, strict=True)]
    extents = _extents(operands, maps[0].num_dims)
    for number, operand in enumerate(operands) if 0 not in extents else ():
        for expr, size in zip(operand.indices, operand.tensor.shape, strict=True):
            if not isinstance(expr, AffineDimExpr):
                low, high = affine.bounds(expr, extents, size)
                reason = f"indexes a dimension of {size} in operand {number} from {low} to {high}"
                require_at_least(low, 0, reason)
                require_at_least(size - 1, high, reason)
    return Nest(extents, operands[:inputs], operands[inputs:], body)
