"""Ops that make or rearrange elements, at places that are known when compiling."""

from collections.abc import Sequence

from tilewright.dtypes import BOOL, I32, U32, Shape
from tilewright.errors import require
from tilewright.frontends.mlir import attributes
from tilewright.frontends.mlir.attributes import ANY_KIND, require_dimensions, require_kind, sizes
from tilewright.frontends.mlir.table import Source, reads
from tilewright.graph.simplify import splat
from tilewright.ir import shapes
from tilewright.ir.parameters.sizes import is_symbolic, larger
from tilewright.ir.tensor import Tensor, arange, concat, full, where


def broadcast_into(x: Tensor, dims: Sequence[int], shape: Shape) -> Tensor:
    """``dims`` gives the place of each of the operand's dimensions in the result."""
    require_dimensions(dims, len(shape), "broadcast_dimensions")
    placed = dict(zip(dims, x.shape, strict=True))
    fits = all(size == 1 or not size - shape[dim] for dim, size in placed.items())
    require(fits, f"cannot broadcast {list(x.shape)} to {list(shape)} along {list(dims)}")
    ordered = x.permute(*sorted(range(x.rank), key=dims.__getitem__))
    return ordered.reshape(*(placed.get(dim, 1) for dim in range(len(shape)))).expand(*shape)


def _between_scalars(source: Source) -> bool:
    """In a body that is applied to whole tensors, such an op must leave them as they are."""
    return not source.shape and not attributes.declared_shapes(source)[0]


@reads("stablehlo.broadcast_in_dim")
def broadcast_in_dim(source: Source, x: Tensor) -> Tensor:
    if _between_scalars(source):
        return x
    return broadcast_into(x, sizes(source, "broadcast_dimensions", x.rank), source.shape)


@reads("stablehlo.broadcast")
def broadcast(source: Source, x: Tensor) -> Tensor:
    leading = source.integers("broadcast_sizes")
    require((*leading, *x.shape) == source.shape, "needs a result of the new sizes, then the operand's")
    return x.expand(*source.shape)


@reads("stablehlo.reshape")
def reshape(source: Source, x: Tensor) -> Tensor:
    return x if _between_scalars(source) else x.reshape(*source.shape)


@reads("stablehlo.transpose")
def transpose(source: Source, x: Tensor) -> Tensor:
    return x.permute(*sizes(source, "permutation", x.rank))


@reads("stablehlo.reverse")
def reverse(source: Source, x: Tensor) -> Tensor:
    require_dimensions(dims := source.integers("dimensions"), x.rank, "dimensions")
    return x.flip(*dims)


def take_slice(x: Tensor, starts: Shape, limits: Shape, strides: Shape) -> Tensor:
    for dim, (start, limit, stride) in enumerate(zip(starts, limits, strides, strict=True)):
        require(0 <= start <= limit <= x.shape[dim], f"cannot take {start}:{limit} of a size of {x.shape[dim]}")
        require(stride > 0, "needs positive strides")
        x = x.narrow(dim, start, (limit - start + stride - 1) // stride, stride)
    return x


@reads("stablehlo.slice")
def static_slice(source: Source, x: Tensor) -> Tensor:
    return take_slice(x, *(sizes(source, key, x.rank) for key in ("start_indices", "limit_indices", "strides")))


@reads("stablehlo.concatenate")
def concatenate(source: Source, first: Tensor, *others: Tensor) -> Tensor:
    require_kind(ANY_KIND, first, *others)
    dim = attributes.dimension(source, "dimension", first.rank)
    shapes.concat(first.shape, *(x.shape for x in others), dim=dim)
    return concat([first, *others], dim)


@reads("stablehlo.iota")
def iota(source: Source) -> Tensor:
    shape = source.shape
    dim = attributes.dimension(source, "iota_dimension", len(shape))
    return arange(shape[dim], dtype=source.dtype).along(dim, len(shape)).expand(*shape)


@reads("stablehlo.get_dimension_size")
def dimension_size(source: Source, x: Tensor) -> Tensor:
    return full((), x.shape[attributes.dimension(source, "dimension", x.rank)], I32)


@reads("stablehlo.replica_id")
def replica_id(source: Source) -> Tensor:
    """There is only one."""
    return full((), 0, U32)


def pad_with(x: Tensor, value: Tensor, low: Sequence[int], high: Sequence[int], interior: Sequence[int]) -> Tensor:
    """Puts a scalar around and between the elements. A negative ``low`` or ``high`` crops."""
    require(not value.shape and value.dtype is x.dtype, "needs a padding value that is one element of the same type")
    require(len(low) == len(high) == len(interior) == x.rank, f"needs paddings for {x.rank} dimensions")
    require(all(gap >= 0 for gap in interior), "needs interior padding that is not negative")
    widths = list(zip(x.shape, low, high, interior, strict=True))
    shape = tuple(size + before + after + larger(size - 1, 0) * gap for size, before, after, gap in widths)
    require(all(size >= 0 for size in shape), "crops more than there is")
    if not x.size or 0 in shape:
        return value.expand(*shape)
    known = splat(value)
    if known is None and any(is_symbolic(width) or width > 0 for width in (*low, *high, *interior)):
        inside = pad_with(full(x.shape, True, BOOL), full((), False, BOOL), low, high, interior)
        return where(inside, pad_with(x, full((), 0, x.dtype), low, high, interior), value)
    filler, edges = 0 if known is None else known, {}
    for dim, (size, before, after, gap) in enumerate(widths):
        if gap and size != 1:
            spread = x.unsqueeze(dim + 1).pad({dim + 1: (0, gap)}, filler)
            x, after = spread.reshape(*shapes.with_size(x.shape, dim, size * (gap + 1))), after - gap
        edges[dim] = before, after
    return x.pad(edges, filler)


@reads("stablehlo.pad")
def pad(source: Source, x: Tensor, value: Tensor) -> Tensor:
    low, high = sizes(source, "edge_padding_low", x.rank), sizes(source, "edge_padding_high", x.rank)
    return pad_with(x, value, low, high, sizes(source, "interior_padding", x.rank, 0))
