"""The rules for ops that make, move, reduce and multiply tensors."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.dtypes import Shape, Size
from tilewright.errors import require
from tilewright.ir.parameters.sizes import is_symbolic, larger, same, smaller


def require_rank(rank: int, **shapes: Shape | None) -> None:
    for name, shape in shapes.items():
        if shape is not None and len(shape) != rank:
            raise ValueError(f"needs its {name.replace('_', ' ')} to have rank {rank}, not {len(shape)}")


def require_shape(wanted: Sequence[int], **shapes: Shape | None) -> None:
    for name, shape in shapes.items():
        if shape is not None and not same(shape, wanted):
            raise ValueError(f"needs its {name.replace('_', ' ')} to have the shape {list(wanted)}, not {list(shape)}")


def require_count(count: int, **lists: Sequence[Any]) -> None:
    for name, values in lists.items():
        require(len(values) == count, f"needs {count} values in {name}, not {len(values)}")


def axis(dim: int, rank: int) -> int:
    """The dimension counted from the front."""
    require(-rank <= dim < rank, f"has no dimension {dim} at rank {rank}")
    return dim % rank


def axis_from_front(dim: int, rank: int) -> int:
    """For the attributes that may not be negative."""
    require(0 <= dim < rank, f"has no dimension {dim} at rank {rank}" + ", counting from 0" * (dim < 0))
    return dim


def axes(dims: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """The dimensions in order, where None means all."""
    return tuple(range(rank)) if dims is None else tuple(sorted({axis(dim, rank) for dim in dims}))


def with_size(shape: Shape, dim: int, size: int) -> Shape:
    dim = axis(dim, len(shape))
    return (*shape[:dim], size, *shape[dim + 1 :])


def along(shape: Shape, *, dim: int, **_: Any) -> Shape:
    axis(dim, len(shape))
    return shape


def reverse(shape: Shape, *, dimensions: Sequence[int]) -> Shape:
    require(len(set(dimensions)) == len(dimensions), f"repeats a dimension in {list(dimensions)}")
    for dim in dimensions:
        axis_from_front(dim, len(shape))
    return shape


def given(*, shape: Shape, **_: Any) -> Shape:
    require(all(size >= 0 for size in shape), f"has a negative size in {list(shape)}")
    return tuple(shape)


def of_value(*, value: Any) -> Shape:
    return tuple(value.shape)


def broadcast_together(*shapes: Shape, **_: Any) -> Shape:
    result = []
    for dim in range(-max(map(len, shapes)), 0):
        first, *others = [shape[dim] for shape in shapes if len(shape) >= -dim and shape[dim] != 1] or [1]
        if any(size - first for size in others):
            raise ValueError(f"cannot broadcast {' with '.join(str(list(shape)) for shape in shapes)}")
        result.append(first)
    return tuple(result)


def reduction(shape: Shape, *, keep_dim: bool, dim_arg: Sequence[int] | None) -> Shape:
    dims = axes(dim_arg, len(shape))
    require(len(set(dim_arg or ())) == len(dim_arg or ()), f"repeats a dimension in {list(dim_arg or ())}")
    return tuple(1 if dim in dims else size for dim, size in enumerate(shape) if keep_dim or dim not in dims)


def reshape(source: Shape, *, shape: Shape) -> Shape:
    require(not math.prod(source) - math.prod(given(shape=shape)), f"cannot turn {list(source)} into {list(shape)}")
    return tuple(shape)


def permute(shape: Shape, *, permutation: Sequence[int]) -> Shape:
    require(sorted(permutation) == list(range(len(shape))), f"needs a permutation of {len(shape)} dimensions")
    return tuple(shape[dim] for dim in permutation)


def broadcast(shape: Shape, *, broadcast_dimensions: Sequence[int]) -> Shape:
    require_count(len(shape), broadcast_dimensions=broadcast_dimensions)
    pairs = list(zip(shape, given(shape=tuple(broadcast_dimensions)), strict=True))
    require(all(1 in pair for pair in pairs), "can only repeat a dimension of size 1")
    return tuple(size * times for size, times in pairs)


def slice_ranges(shape: Shape, begins: Sequence[int], ends: Sequence[int], step: Sequence[int]) -> list[range]:
    """The indices that a slice takes along each dimension."""
    return [range(size)[b:e:s] for size, b, e, s in zip(shape, begins, ends, step, strict=True)]


def slice_span(size: Size, start: Size | None, stop: Size | None, step: int) -> tuple[Size, Size]:
    """The first index and the number of them, as Python slices."""
    if step < 0 or not is_symbolic((size, start, stop, step)):
        taken = range(size)[start:stop:step]
        return taken.start, len(taken)
    ends = 0 if start is None else start, size if stop is None else stop
    first, last = (larger(end + size, 0) if end < 0 else smaller(end, size) for end in ends)
    return first, larger((last - first + step - 1) // step, 0)


def slice_static(shape: Shape, *, begins: Sequence[int], ends: Sequence[int], step: Sequence[int]) -> Shape:
    require(shape, "needs an input of rank 1 or more")
    require_count(len(shape), begins=begins, ends=ends, step=step)
    for dim, (size, begin, end, stride) in enumerate(zip(shape, begins, ends, step, strict=True)):
        first, last = begin + size * (begin < 0), end + size * (end < 0)
        if first != last and not 0 <= first < size:
            raise ValueError(f"begins at {begin}, outside dimension {dim} of size {size}")
        if first != last and not 0 <= last <= size:
            raise ValueError(f"ends at {end}, outside dimension {dim} of size {size}")
        require(stride, f"has a step of 0 in dimension {dim}")
        require((last - first) * stride >= 0, f"cannot go from {begin} to {end} by {stride} in dimension {dim}")
    return tuple(map(_slice_count, shape, begins, ends, step))


def _slice_count(size: Size, begin: Size, end: Size, step: int) -> Size:
    if step > 0 and is_symbolic((size, begin, end)):  # they are known to be in range
        return (end + size * (end < 0) - begin - size * (begin < 0) + step - 1) // step
    return len(range(size)[begin:end:step])


def pad(shape: Shape, *, padding: Sequence[int], **_: Any) -> Shape:
    require_count(2 * len(shape), padding=padding)
    sizes = zip(shape, padding[::2], padding[1::2], strict=True)
    return given(shape=tuple(size + low + high for size, low, high in sizes))


def concat(*shapes: Shape, dim: int) -> Shape:
    require(shapes, "needs an input")
    rest = with_size(shapes[0], dim, 0)
    for shape in shapes:
        require(len(shape) == len(rest), "needs inputs of one rank")
        require(same(with_size(shape, dim, 0), rest), f"needs equal sizes outside dimension {dim}")
    return with_size(shapes[0], dim, sum(shape[dim] for shape in shapes))


def embedding(indices: Shape, weight: Shape) -> Shape:
    require_rank(2, weight=weight)
    require(len(indices) <= 2, f"needs indices of rank 2 or less, not {len(indices)}")
    return (*indices, weight[1])


def gather(source: Shape, index: Shape, *, dim: int, **_: Any) -> Shape:
    require_rank(len(source), index=index)
    pairs = zip(with_size(index, dim, 0), source, strict=True)
    require(all(used <= size for used, size in pairs), f"has indices {list(index)} larger than {list(source)}")
    return index


def scatter(target: Shape, index: Shape, source: Shape, *, dim: int, **_: Any) -> Shape:
    gather(target, index, dim=dim)
    require_shape(index, source=source)
    return target


def matmul(a: Shape, b: Shape, bias: Shape | None = None, *, transpose_a: bool, transpose_b: bool) -> Shape:
    """The product of two vectors has the shape [1]."""
    require(a and b and bias != (), "needs operands of rank 1 or more")
    *rows, inner_a = a[-2:][::-1] if transpose_a else a[-2:]
    inner_b, *columns = b[-2:][::-1] if transpose_b else b[-2:]
    require(not inner_a - inner_b, f"contracts {inner_a} with {inner_b}")
    product = (*broadcast_together(a[:-2], b[:-2]), *rows, *columns) or (1,)
    return product if bias is None else broadcast_together(product, bias)


def scalar(operand: Shape, **_: Any) -> Shape:
    if operand:
        raise ValueError(f"needs a scalar, not the shape {list(operand)}")
    return ()
