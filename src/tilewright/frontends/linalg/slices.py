"""The ops that read or write part of a tensor: an element, or a strided slice."""

from collections.abc import Sequence

from tilewright.dtypes import I64, Shape
from tilewright.errors import require
from tilewright.frontends.linalg.access import Index, element_at, positions, read, write
from tilewright.frontends.linalg.affine import Linear
from tilewright.frontends.linalg.forms import DYNAMIC
from tilewright.frontends.linalg.lanes import current_lanes
from tilewright.frontends.linalg.sizes import as_tensor, known, known_or_value, mixed, require_at_least, require_shape
from tilewright.frontends.mlir.limits import shape_of
from tilewright.frontends.mlir.table import Source, reads
from tilewright.ir.tensor import Tensor, full

_KEYS = ("static_offsets", "static_sizes", "static_strides")


def _element_indices(x: Tensor, indices: Sequence[Tensor]) -> list[Index]:
    """One that is known to be outside stays a value: it may be in a branch that is never taken."""
    require(len(indices) == x.rank and all(each.dtype is I64 for each in indices), f"needs {x.rank} indices")
    places = map(known_or_value, indices)
    return [
        index if isinstance(place, Tensor) or not 0 <= place < size else Linear(place)
        for index, place, size in zip(indices, places, x.shape, strict=True)
    ]


@reads("tensor.extract")
def extract(source: Source, x: Tensor, *indices: Tensor) -> Tensor:
    places = _element_indices(x, indices)
    if all(isinstance(place, Linear) for place in places):
        return read(x, places, ())
    return element_at(x, indices, current_lanes().active)


@reads("tensor.insert")
def insert(source: Source, element: Tensor, x: Tensor, *indices: Tensor) -> Tensor:
    require(element.dtype is x.dtype and not element.rank, f"needs a scalar of {x.dtype}")
    return write(x, _element_indices(x, indices), (), element)


def _slice(source: Source, x: Tensor, operands: Sequence[Tensor]) -> tuple[list[Index], Shape]:
    """Its indices, and its shape before any dimension is dropped."""
    values = iter(operands)
    offsets, sizes, strides = (mixed(source, key, values) for key in _KEYS)
    fits = len(offsets) == len(sizes) == len(strides) == x.rank and next(values, None) is None
    require(fits, f"needs an offset, a size and a stride for each of {x.rank} dimensions")
    grid, indices = known(sizes), list[Index]()
    for size in grid:
        require_at_least(size, 0, f"has the negative size {size}")
    for dim, written in enumerate(zip(*map(source.integers, _KEYS), strict=True)) if 0 not in grid else ():
        offset, stride = offsets[dim], strides[dim]
        if not isinstance(offset, Tensor) and not isinstance(stride, Tensor):
            index = Linear(offset) + Linear(0, {dim: 1}) * stride
            low, high = index.bounds(grid)
            if DYNAMIC not in written:
                reason = f"reaches from {low} to {high} in a dimension of {x.shape[dim]}"
                require_at_least(low, 0, reason)
                require_at_least(x.shape[dim] - 1, high, reason)
            if low >= 0 and high < x.shape[dim]:
                indices.append(index)
                continue
        indices.append(positions(Linear(0, {dim: 1}), grid) * as_tensor(stride) + as_tensor(offset))
    return indices, grid


def _kept(source: Source, grid: Shape, rank_reduced: Shape) -> Shape:
    """The slice's shape without the dimensions of size 1 that its type drops."""
    kept, spare = list[int](), len(grid) - len(rank_reduced)
    for size, written in zip(grid, source.integers("static_sizes"), strict=True):
        is_wanted = len(kept) < len(rank_reduced) and rank_reduced[len(kept)] == 1
        if written == 1 and spare > 0 and not is_wanted:
            spare -= 1
        else:
            kept.append(size)
    return tuple(kept)


@reads("tensor.extract_slice")
def extract_slice(source: Source, x: Tensor, *operands: Tensor) -> Tensor:
    indices, grid = _slice(source, x, operands)
    shape = _kept(source, grid, declared := shape_of(source.op.results[0].type, partly=True))
    require_shape(shape, declared, f"takes a slice of {list(grid)}, not of {list(declared)}")
    return full(shape, 0, x.dtype) if 0 in grid else read(x, indices, grid).expand(*grid).reshape(*shape)


@reads("tensor.insert_slice")
def insert_slice(source: Source, piece: Tensor, x: Tensor, *operands: Tensor) -> Tensor:
    require(piece.dtype is x.dtype, f"cannot put {piece.dtype} into {x.dtype}")
    indices, grid = _slice(source, x, operands)
    shape = _kept(source, grid, shape_of(source.op.operands[0].type, partly=True))
    require_shape(piece.shape, shape, f"cannot put {list(piece.shape)} into a slice of {list(grid)}")
    return x if 0 in grid else write(x, indices, grid, piece.reshape(*grid))
