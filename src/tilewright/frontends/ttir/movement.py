"""Ops that make tensors, or move their elements."""

import math
import re

from tilewright.dtypes import I64, Shape
from tilewright.errors import require
from tilewright.frontends.mlir.table import Source
from tilewright.frontends.ttir.table import require_indices, spells
from tilewright.ir import shapes, ttir
from tilewright.ir.tensor import Tensor, apply, arange, concat, full, repeated, rows_at, where
from tilewright.ir.ttcore import ReduceType


@spells("full")
def filled(source: Source, *, shape: Shape, fill_value: float) -> Tensor:
    return full(shape, fill_value, source.dtype)


@spells("zeros", "ones")
def zeros_or_ones(source: Source, *, shape: Shape) -> Tensor:
    return full(shape, source.name == "ttir.ones", source.dtype)


@spells("alloc")
def allocate(source: Source) -> Tensor:
    return full(source.shape, 0, source.dtype)


@spells("dealloc")
def deallocate(source: Source, result: Tensor) -> None:
    """Nothing: buffers are planned by liveness."""


@spells("arange")
def count(source: Source, *, start: int, end: int, step: int, arange_dimension: int) -> Tensor:
    dim = shapes.axis(arange_dimension, len(source.shape))
    size = source.shape[dim]
    require(step, "has a step of 0")
    fits = not size - (end - start) // step or size == len(range(start, end, step))
    require(fits, f"cannot count {size} from {start} to {end} by {step}")
    return arange(size, start, step, source.dtype).along(dim, len(source.shape)).expand(*source.shape)


@spells("get_dimension_size")
def dimension_size(source: Source, operand: Tensor, *, dimension: int) -> Tensor:
    return full(source.shape[:1] and (1,), operand.shape[shapes.axis(dimension, operand.rank)], source.dtype)


@spells("to_layout")
def to_layout(source: Source, input: Tensor, _output: Tensor) -> Tensor:
    """A layout does not change the values, so only the element type counts."""
    return input.to(source.dtype)


@spells("ttnn_metal_layout_cast")
def layout_cast(source: Source, input: Tensor) -> Tensor:
    """The same values."""
    return input


@spells("reshape")
def reshape(source: Source, input: Tensor, *, shape: Shape) -> Tensor:
    require(shape.count(-1) <= 1, "can infer only one size, but its shape has -1 twice")
    require(all(size >= -1 for size in shape), f"has a negative size in {list(shape)}")
    reshaped = input.reshape(*source.shape)
    pairs = zip(shape, source.shape, strict=True)
    fits = len(shape) == reshaped.rank and all(size == -1 or not size - got for size, got in pairs)
    require(fits, f"gives the shape {list(shape)}, not {list(source.shape)}")
    return reshaped.to(source.dtype)


@spells("squeeze")
def squeeze(source: Source, input: Tensor, *, dim: int) -> Tensor:
    dim = shapes.axis(dim, input.rank)
    require(input.shape[dim] == 1, f"cannot drop dimension {dim}, whose size is {input.shape[dim]}")
    require(input.rank > 1, "needs an input of rank 2 or more, not 1")
    return input.reshape(*input.shape[:dim], *input.shape[dim + 1 :])


@spells("unsqueeze")
def unsqueeze(source: Source, input: Tensor, *, dim: int) -> Tensor:
    return input.unsqueeze(dim)


@spells("permute")
def permute(source: Source, input: Tensor, *, permutation: Shape) -> Tensor:
    return input.permute(*permutation).to(source.dtype)


@spells("transpose")
def transpose(source: Source, input: Tensor, *, dim0: int, dim1: int) -> Tensor:
    require(input.rank > 1, f"needs an input of rank 2 or more, not {input.rank}")
    return input.transpose(shapes.axis(dim0, input.rank), shapes.axis(dim1, input.rank)).to(source.dtype)


def _axes(side: str) -> list[list[str]]:
    return [re.findall(r"\w+", group) for group in re.findall(r"\([^()]*\)|\w+", side)]


@spells("rearrange")
def rearrange(source: Source, input: Tensor, *, pattern: str) -> Tensor:
    """As in einops. The size of an axis that is split off comes from the result's shape."""
    require(re.fullmatch(r"[\w\s()]*->[\w\s()]*", pattern), f"cannot read the pattern {pattern!r}")
    left, right = map(_axes, pattern.split("->"))
    before, after = ([name for group in side for name in group] for side in (left, right))
    require(len(set(before)) == len(before) and sorted(before) == sorted(after), "needs each axis once on each side")
    require((len(left), len(right)) == (input.rank, len(source.shape)), "has a pattern that does not fit its ranks")
    groups, sizes = list(zip(left + right, input.shape + source.shape, strict=True)), dict[str, int]()
    for _ in before:
        for group, size in groups:
            if len(unknown := [name for name in group if name not in sizes]) == 1:
                sizes[unknown[0]] = size // max(math.prod(sizes.get(name, 1) for name in group), 1)
    require(len(sizes) == len(before), "has a pattern that leaves the size of an axis open")
    moved = input.reshape(*(sizes[name] for name in before)).permute(*map(before.index, after))
    return moved.reshape(*(math.prod(sizes[name] for name in group) for group in right))


@spells("broadcast")
def broadcast(source: Source, input: Tensor, *, broadcast_dimensions: Shape) -> Tensor:
    return apply(ttir.Broadcast, input, broadcast_dimensions=broadcast_dimensions).to(source.dtype)


@spells("repeat")
def repeat(source: Source, input: Tensor, *, repeat_dimensions: Shape) -> Tensor:
    shapes.require_count(input.rank, repeat_dimensions=repeat_dimensions)
    are_positive = all(times > 0 for times in repeat_dimensions)
    require(are_positive, f"needs positive repeat_dimensions, not {list(repeat_dimensions)}")
    for dim, times in enumerate(repeat_dimensions):
        if times != 1:
            copies = input.unsqueeze(dim).expand(*input.shape[:dim], times, *input.shape[dim:])
            input = copies.reshape(*shapes.with_size(input.shape, dim, input.shape[dim] * times))
    return input


@spells("repeat_interleave")
def repeat_interleave(source: Source, input: Tensor, *, repeats: int, dim: int) -> Tensor:
    require(repeats > 0, f"needs positive repeats, not {repeats}")
    return repeated(input, dim, repeats)


@spells("reverse")
def reverse(source: Source, input: Tensor, *, dimensions: Shape) -> Tensor:
    return apply(ttir.Reverse, input, dimensions=dimensions)


@spells("concat")
def concatenate(source: Source, *inputs: Tensor, dim: int) -> Tensor:
    shapes.concat(*(x.shape for x in inputs), dim=dim)
    return concat([x.to(source.dtype) for x in inputs], dim)


@spells("pad")
def pad(source: Source, input: Tensor, *, padding: Shape, value: float) -> Tensor:
    shapes.pad(input.shape, padding=padding)
    return input.pad(dict(enumerate(zip(padding[::2], padding[1::2], strict=True))), value)


@spells("slice", older=True)
@spells("slice_static")
def slice_static(source: Source, input: Tensor, *, begins: Shape, ends: Shape, step: Shape) -> Tensor:
    return apply(ttir.SliceStatic, input, begins=begins, ends=ends, step=step)


@spells("index")
def index(source: Source, input: Tensor, *, dim: int, begin: int, end: int, step: int) -> Tensor:
    """A slice along one dimension."""
    size = input.shape[shapes.axis_from_front(dim, input.rank)]
    require(-size <= begin < size, f"begins at {begin}, outside dimension {dim} of size {size}")
    wholes = ((0,) * input.rank, begin), (input.shape, end), ((1,) * input.rank, step)
    begins, ends, steps = (shapes.with_size(whole, dim, value) for whole, value in wholes)
    return apply(ttir.SliceStatic, input, begins=begins, ends=ends, step=steps)


@spells("select", older=True)
@spells("index_select")
def index_select(source: Source, input: Tensor, *, dim: int, begin: int, length: int, stride: int = 0) -> Tensor:
    """Runs of ``length`` along a dimension, ``stride`` apart; one run if that is 0. The last may be cut short."""
    dim = shapes.axis(dim, input.rank)
    size = input.shape[dim]
    stride = stride or size
    require(0 <= begin < size, f"begins at {begin}, outside dimension {dim} of size {size}")
    require(1 <= length <= stride <= size, f"needs a length from 1 to its stride, and a stride of at most {size}")
    runs = -(-(size - begin) // stride)
    require(begin + length <= size, f"has a first run that ends outside dimension {dim} of size {size}")
    missing = max(begin + (runs - 1) * stride + length - size, 0)
    rest = input.pad({dim: (-begin, begin + runs * stride - size)})
    grid = rest.reshape(*input.shape[:dim], runs, stride, *input.shape[dim + 1 :])
    taken = grid.slice(dim + 1, 0, length).reshape(*shapes.with_size(input.shape, dim, runs * length))
    return taken.slice(dim, 0, runs * length - missing)


@spells("slice_dynamic")
def slice_dynamic(source: Source, input: Tensor, begins: Tensor, ends: Tensor, *, step: Shape | None = None) -> Tensor:
    """The result's type gives the sizes, so ``ends`` is not read."""
    require(input.rank, "needs an input of rank 1 or more")
    shapes.require_rank(1, begins=begins.shape, ends=ends.shape)
    shapes.require_shape((input.rank,), begins=begins.shape, ends=ends.shape)
    shapes.require_count(input.rank, step=(step := step or (1,) * input.rank))
    shapes.require_rank(input.rank, result=source.shape)
    require_indices(begins=begins, ends=ends)
    for dim, (size, taken, stride) in enumerate(zip(input.shape, source.shape, step, strict=True)):
        require(stride, f"has a step of 0 in dimension {dim}")
        fits = (taken - 1) * abs(stride) < size
        require(fits, f"cannot take {taken} by {stride} from dimension {dim} of size {size}")
        if taken != size or stride < 0:
            begin = begins.slice(0, dim, dim + 1).to(I64)
            places = (where(begin < 0, begin + size, begin) + arange(taken, step=stride)).along(dim, input.rank)
            input = apply(ttir.Gather, input, places.expand(*shapes.with_size(input.shape, dim, taken)), dim=dim)
    return input


@spells("gather")
def gather(source: Source, input: Tensor, index: Tensor, *, dim: int) -> Tensor:
    """As ``torch.gather``."""
    require_indices(index=index)
    return apply(ttir.Gather, input, index, dim=dim)


@spells("scatter_in_dim", older=True)
@spells("scatter")
def scatter(
    op: Source, input: Tensor, index: Tensor, source: Tensor, *, dim: int, scatter_reduce_type: str = "invalid"
) -> Tensor:
    """As ``torch.scatter_reduce``. The reduction ``invalid`` overwrites."""
    require(scatter_reduce_type in list(ReduceType), f"cannot reduce by {scatter_reduce_type}")
    operands = input, _as_indices(index), source.to(input.dtype)
    return apply(ttir.Scatter, *operands, dim=dim, scatter_reduce_type=scatter_reduce_type)


def _as_indices(x: Tensor) -> Tensor:
    return x if x.dtype.kind in ("signed", "unsigned") else x.to(I64)


def _table(weight: Tensor) -> Tensor:
    is_matrix = weight.rank >= 2 and math.prod(weight.shape[:-2]) == 1
    require(is_matrix, f"needs a matrix of weights, not {list(weight.shape)}")
    return weight.reshape(*weight.shape[-2:])


@spells("embedding")
def embedding(source: Source, input: Tensor, weight: Tensor) -> Tensor:
    shapes.embedding(input.shape, _table(weight).shape)
    return rows_at(_table(weight), _as_indices(input)).to(source.dtype)


@spells("embedding_backward")
def embedding_backward(source: Source, input: Tensor, weight: Tensor, in_gradient: Tensor) -> Tensor:
    rows, width = _table(weight).shape
    require(in_gradient.size == input.size * width, f"needs a gradient of {width} for each of {input.size} indices")
    values = in_gradient.reshape(input.size, width).to(source.dtype)
    index = _as_indices(input).reshape(input.size, 1).expand(*values.shape)
    sums = apply(ttir.Scatter, full((rows, width), 0, source.dtype), index, values, dim=0, scatter_reduce_type="sum")
    return sums.reshape(*weight.shape)
