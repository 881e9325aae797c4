"""The ``tensor`` ops that make a tensor, or give one another shape."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.dtypes import BOOL, I64, Shape
from tilewright.errors import UnsupportedError, require
from tilewright.frontends.linalg.body import Body
from tilewright.frontends.linalg.lanes import Lanes, on_lanes
from tilewright.frontends.linalg.nest import Grid
from tilewright.frontends.linalg.sizes import as_tensor, known, known_or_value, mixed, require_shape, result_shape
from tilewright.frontends.mlir.attributes import ANY_KIND, dimension, require_kind
from tilewright.frontends.mlir.limits import shape_of
from tilewright.frontends.mlir.table import Source, reads
from tilewright.frontends.stablehlo.movement import pad_with
from tilewright.frontends.stablehlo.sizes import known_size
from tilewright.graph.rewrite import made_by
from tilewright.ir import shapes, ttir
from tilewright.ir.tensor import Tensor, concat, full, where


def _declared(source: Source) -> Shape:
    """The result's shape, with None for each ``?``."""
    require(source.op.results, "needs a result")
    return shape_of(source.op.results[0].type, partly=True)


@reads("tensor.empty", "bufferization.alloc_tensor")
def empty(source: Source, *sizes: Tensor) -> Tensor:
    """Its values are unspecified, so zeros are as good as anything. A sparse one has no entries."""
    if any(source.integers("operandSegmentSizes", ())[1:]):
        raise UnsupportedError("a copy or a size hint is not supported; write tensor.empty")
    return full(result_shape(source, sizes), 0, source.dtype)


@reads("bufferization.dealloc_tensor")
def deallocate(source: Source, x: Tensor) -> None:
    """Values are freed after their last use."""


@reads("tensor.splat")
def splat(source: Source, element: Tensor, *sizes: Tensor) -> Tensor:
    require(not element.rank, "needs a scalar")
    return element.expand(*result_shape(source, sizes))


@reads("tensor.from_elements")
def from_elements(source: Source, *elements: Tensor) -> Tensor:
    count = math.prod(source.shape)
    require(len(elements) == count and all(x.dtype is source.dtype for x in elements), f"needs {count} elements")
    return concat([x.reshape(1) for x in elements], 0).reshape(*source.shape) if count else empty(source)


def _generated(source: Source, shape: Shape, active: Tensor | None = None) -> Tensor:
    """What the op's body yields at each index. It is one scalar if the body ignores those."""
    require(len(source.op.regions) == 1, "needs a body")
    body = Body(source.op.regions[0], source.walker, [I64] * len(shape), [source.dtype])
    if body.makes_tensors:
        raise UnsupportedError("its body must work on scalars alone")
    if 0 in shape:
        return full((), 0, source.dtype)
    with on_lanes(Lanes(shape, active=active)):
        indices = Grid.over(shape).indices
        return body.evaluate({dim: indices[dim]() for dim in body.reads(body.results)}, body.results)[0]


@reads("tensor.generate")
def generate(source: Source, *sizes: Tensor) -> Tensor:
    shape = result_shape(source, sizes)
    return _generated(source, shape).expand(*shape)


@reads("tensor.pad")
def pad(source: Source, x: Tensor, *widths: Tensor) -> Tensor:
    values = iter(widths)
    low, high = (known(mixed(source, key, values)) for key in ("static_low", "static_high"))

    def around(inner: Tensor, value: Tensor) -> Tensor:
        return pad_with(inner, value, low, high, (0,) * x.rank)

    outside = around(full(x.shape, False, BOOL), full((), True, BOOL))
    filler = _generated(source, outside.shape, outside)
    return where(outside, filler, around(x, full((), 0, x.dtype))) if filler.rank else around(x, filler)


@reads("tensor.concat")
def concatenate(source: Source, first: Tensor, *others: Tensor) -> Tensor:
    require_kind(ANY_KIND, first, *others)
    dim = dimension(source, "dim", first.rank)
    wanted: Any = shapes.with_size(first.shape, dim, None)  # type: ignore[arg-type]
    for x in others:
        require_shape(x.shape, wanted, f"cannot join {list(first.shape)} and {list(x.shape)} along {dim}")
    return concat([first, *others], dim)


@reads("tensor.cast")
def cast(source: Source, x: Tensor) -> Tensor:
    require_shape(x.shape, _declared(source), f"cannot cast {list(x.shape)} to {source.op.results[0].type}")
    return x


@reads("tensor.dim")
def dim(source: Source, x: Tensor, index: Tensor) -> Tensor:
    if not isinstance(number := known_or_value(index), int):
        raise UnsupportedError("the dimension must be a constant")
    require(number in range(x.rank), f"has no dimension {number} at rank {x.rank}")
    return as_tensor(x.shape[number])


@reads("tensor.rank")
def rank(source: Source, x: Tensor) -> Tensor:
    return as_tensor(x.rank)


def _groups(source: Source, rank: int) -> Sequence[Sequence[int]]:
    groups: Sequence[Sequence[int]] = source.integers("reassociation")
    in_order = all(groups) and [dim for group in groups for dim in group] == list(range(rank))
    require(in_order or not groups, f"needs a reassociation that lists the {rank} dimensions in order")
    return groups


def _reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    require_shape([x.size], [math.prod(shape)], f"cannot make {list(shape)} of {list(x.shape)}")
    return x.reshape(*shape)


@reads("tensor.collapse_shape")
def collapse_shape(source: Source, x: Tensor) -> Tensor:
    return _reshaped(x, [math.prod(x.shape[dim] for dim in group) for group in _groups(source, x.rank)])


@reads("tensor.expand_shape")
def expand_shape(source: Source, x: Tensor, *sizes: Tensor) -> Tensor:
    is_given = "static_output_shape" in source.settings
    shape = known(mixed(source, "static_output_shape", iter(sizes))) if is_given else source.shape
    merged = [math.prod(shape[dim] for dim in group) for group in _groups(source, len(shape))]
    require_shape(x.shape, merged, f"cannot split {list(x.shape)} into {list(shape)}")
    return _reshaped(x, shape)


def _known_elements(x: Tensor) -> list[Any]:
    """Those of a vector of sizes, with None for each that is not known."""
    if (size := known_size(x)) is not None:
        return [size] * x.size
    if made := made_by(x, ttir.Concat):
        return [size for part in made.operands for size in _known_elements(part)]
    made = made_by(x, ttir.Constant)
    return made.settings["value"].ravel().tolist() if made else [None] * x.size


@reads("tensor.reshape")
def reshape(source: Source, x: Tensor, sizes: Tensor) -> Tensor:
    declared = _declared(source)
    require(sizes.shape == (len(declared),) and not sizes.dtype.is_float, f"needs {len(declared)} sizes")
    shape = [written if size is None else size for size, written in zip(_known_elements(sizes), declared, strict=True)]
    return _reshaped(x, known([sizes if size is None else size for size in shape]))
