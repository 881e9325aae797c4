"""Builds TTIR from formulas: a `Tensor` wraps a value, and its operators insert ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Operation, SSAValue

from tilewright.dtypes import BOOL, BY_NUMPY_NAME, F32, I32, I64, DType, Number, Shape
from tilewright.errors import UnsupportedError
from tilewright.ir import shapes, ttir
from tilewright.ir.definition import INT32_ARRAY, TableOp
from tilewright.ir.parameters.assumptions import LARGEST_DIMENSION
from tilewright.ir.parameters.sizes import is_symbolic, larger
from tilewright.ir.types import spec_of, tensor_type

Operand: TypeAlias = "Tensor | Number"

_cursor: ContextVar[tuple[Operation, LocationAttr]] = ContextVar("cursor")


@contextmanager
def building(before: Operation, location: LocationAttr) -> Iterator[None]:
    """Within this, new ops go just before an op and carry the location."""
    token = _cursor.set((before, location))
    try:
        yield
    finally:
        _cursor.reset(token)


def cursor() -> tuple[Operation, LocationAttr]:
    """The op that new ones go before, and their location."""
    return _cursor.get()


def _binary(op: type[TableOp], reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    if reflected:
        return lambda self, other: elementwise(op, other, self)
    return lambda self, other: elementwise(op, self, other)


class Tensor:
    """A TTIR value. Operators broadcast but never promote; ``==`` is identity, so compare with `eq` and `ne`."""

    __slots__ = ("dtype", "shape", "value")

    def __init__(self, value: SSAValue) -> None:
        self.value = value
        self.shape, self.dtype = spec_of(value)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)

    __add__, __radd__ = _binary(ttir.Add), _binary(ttir.Add, True)
    __sub__, __rsub__ = _binary(ttir.Subtract), _binary(ttir.Subtract, True)
    __mul__, __rmul__ = _binary(ttir.Multiply), _binary(ttir.Multiply, True)
    __truediv__, __rtruediv__ = _binary(ttir.Div), _binary(ttir.Div, True)  # integers truncate
    __mod__ = _binary(ttir.Remainder)  # takes the divisor's sign
    __lt__, __le__, __gt__, __ge__ = _binary(ttir.Lt), _binary(ttir.Le), _binary(ttir.Gt), _binary(ttir.Ge)
    eq, ne = _binary(ttir.Eq), _binary(ttir.Ne)

    def __and__(self, other: Operand) -> Tensor:
        return elementwise(ttir.LogicalAnd if self.dtype is BOOL else ttir.BitwiseAnd, self, other)

    def __or__(self, other: Operand) -> Tensor:
        return elementwise(ttir.LogicalOr if self.dtype is BOOL else ttir.BitwiseOr, self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return elementwise(ttir.LogicalXor if self.dtype is BOOL else ttir.BitwiseXor, self, other)

    def __invert__(self) -> Tensor:
        return apply(ttir.LogicalNot if self.dtype is BOOL else ttir.BitwiseNot, self)

    def __neg__(self) -> Tensor:
        return apply(ttir.Neg, self)

    def __abs__(self) -> Tensor:
        return apply(ttir.Abs, self)

    def to(self, dtype: DType) -> Tensor:
        return self if dtype is self.dtype else apply(ttir.Typecast, self, dtype=dtype)

    def widen(self) -> Tensor:
        return self.to(self.dtype.widened)

    def reshape(self, *shape: int) -> Tensor:
        return self if shape == self.shape else apply(ttir.Reshape, self, shape=shape)

    def unsqueeze(self, dim: int) -> Tensor:
        dim = shapes.axis(dim, self.rank + 1)
        return self.reshape(*self.shape[:dim], 1, *self.shape[dim:])

    def with_rank(self, rank: int) -> Tensor:
        return self.reshape(*(1,) * (rank - self.rank), *self.shape)

    def along(self, dim: int, rank: int) -> Tensor:
        """This vector, shaped to broadcast along one dimension."""
        return self.reshape(*shapes.with_size((1,) * rank, dim, self.size))

    def permute(self, *order: int) -> Tensor:
        return self if order == tuple(range(self.rank)) else apply(ttir.Permute, self, permutation=order)

    def transpose(self, first: int = -2, second: int = -1) -> Tensor:
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.permute(*order)

    def move(self, source: int, destination: int) -> Tensor:
        order = list(range(self.rank))
        order.insert(destination % self.rank, order.pop(source))
        return self.permute(*order)

    def expand(self, *shape: int) -> Tensor:
        ranked = self.with_rank(len(shape))
        if ranked.shape == shape:
            return ranked
        times = tuple(want if have == 1 or have - want else 1 for have, want in zip(ranked.shape, shape, strict=True))
        return apply(ttir.Broadcast, ranked, broadcast_dimensions=times).reshape(*shape)

    def slice(self, dim: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
        """As Python slices, with a positive step."""
        return self.narrow(dim, *shapes.slice_span(self.shape[dim], start, stop, step), step)

    def split(self, dim: int, sizes: Sequence[int]) -> list[Tensor]:
        """Into parts of those sizes, one after another."""
        return [self.narrow(dim, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)]

    def narrow(self, dim: int, first: int, count: int, step: int = 1) -> Tensor:
        """So many elements, which must be there. Nothing is clamped, so a size that varies keeps a plain formula."""
        if count == self.shape[dim]:
            return self
        if not count:
            return full(shapes.with_size(self.shape, dim, 0), 0, self.dtype)
        begins = shapes.with_size((0,) * self.rank, dim, first)
        ends = shapes.with_size(self.shape, dim, first + (count - 1) * step + 1)
        steps = shapes.with_size((1,) * self.rank, dim, 1 if count == 1 else step)
        return apply(ttir.SliceStatic, self, begins=begins, ends=ends, step=steps)

    def flip(self, *dims: int) -> Tensor:
        return apply(ttir.Reverse, self, dimensions=shapes.axes(dims, self.rank)) if dims else self

    def pad(self, widths: dict[int, tuple[int, int]], value: Number = 0) -> Tensor:
        """Pads before and after the given dimensions. A negative width crops."""
        x, padding = self, [0] * (2 * self.rank)
        for dim, (low, high) in widths.items():
            padding[2 * (dim % self.rank)], padding[2 * (dim % self.rank) + 1] = larger(low, 0), larger(high, 0)
        value = self.dtype.convert(value)
        if (is_symbolic(padding) or any(padding)) and _fits(value, F32):
            x = apply(ttir.Pad, x, padding=padding, value=float(value))
        elif any(padding):
            inside = apply(ttir.Pad, full(x.shape, True, BOOL), padding=padding, value=0.0)
            x = where(inside, apply(ttir.Pad, x, padding=padding, value=0.0), value)
        for dim, (low, high) in widths.items():
            x = x.slice(dim, larger(-low, 0), larger(x.shape[dim] - larger(-high, 0), 0))
        return x

    def reduce(self, op: type[TableOp], dims: int | Sequence[int] | None = None, keep: bool = False) -> Tensor:
        """Reduces the dimensions, or all of them."""
        dims = shapes.axes([dims] if isinstance(dims, int) else dims, self.rank)
        return apply(op, self, keep_dim=keep, dim_arg=dims, dtype=I64 if op is ttir.Argmax else None)

    def sum(self, dims: int | Sequence[int] | None = None, keep: bool = False) -> Tensor:
        return self.reduce(ttir.Sum, dims, keep)

    def mean(self, dims: int | Sequence[int] | None = None, keep: bool = False) -> Tensor:
        return self.reduce(ttir.Mean, dims, keep)

    def max(self, dims: int | Sequence[int] | None = None, keep: bool = False) -> Tensor:
        return self.reduce(ttir.Max, dims, keep)


def build(
    op: type[TableOp], operands: Sequence[Tensor | None], shape: Shape, dtypes: Sequence[DType], /, **settings: Any
) -> list[Tensor]:
    """Inserts an op whose results have the shape and the types."""
    if (largest := max((size for size in shape if not is_symbolic(size)), default=0)) > LARGEST_DIMENSION:
        raise UnsupportedError(f"a dimension of {largest:,} is beyond the limit of {LARGEST_DIMENSION:,}")
    properties = {key: op.SETTINGS[key].of(value) for key, value in settings.items() if value is not None}
    if op.SEGMENTED:
        properties["operandSegmentSizes"] = INT32_ARRAY.encode([int(operand is not None) for operand in operands])
    before, location = _cursor.get()
    created = op.create(
        operands=[operand.value for operand in operands if operand is not None],
        result_types=[tensor_type(shape, dtype) for dtype in dtypes],
        properties=properties,
        location=location,
    )
    assert before.parent is not None
    before.parent.insert_op_before(created, before)
    return [Tensor(result) for result in created.results]


def apply_all(op: type[TableOp], operands: Sequence[Tensor | None], *dtypes: DType, **settings: Any) -> list[Tensor]:
    """Inserts an op with a result of each type, shaped by the op's rule."""
    assert op.SHAPE_RULE is not None
    operands = [*operands, *[None] * (len(op.OPERANDS) - len(operands))]
    settings = {key: setting.default for key, setting in op.SETTINGS.items()} | settings
    shape = op.SHAPE_RULE(*(operand and operand.shape for operand in operands), **settings)
    return build(op, operands, shape, dtypes, **settings)


def apply(op: type[TableOp], *operands: Tensor | None, dtype: DType | None = None, **settings: Any) -> Tensor:
    """Inserts an op with one result, by default of its data's type."""
    if dtype is None:
        data = operands[1 if op in (ttir.Where, ttir.Embedding) else 0]
        assert data is not None
        dtype = BOOL if op in ttir.PREDICATES else data.dtype
    return apply_all(op, operands, dtype, **settings)[0]


def _fits(value: Number, dtype: DType) -> bool:
    return value != value or dtype.convert(value) == value


def full(shape: Shape, value: Number, dtype: DType) -> Tensor:
    if is_symbolic(value):
        return apply(ttir.Full, dtype=I32, shape=shape, fill_value=value).to(dtype)
    value = dtype.convert(value)
    if _fits(value, F32 if dtype.is_float else I32):
        return apply(ttir.Full, dtype=dtype, shape=shape, fill_value=value if dtype.is_float else int(value))
    return constant(np.array(value, dtype.numpy)).expand(*shape)


def constant(values: NDArray[Any]) -> Tensor:
    return apply(ttir.Constant, dtype=BY_NUMPY_NAME[values.dtype.name], value=values)


def arange(size: int, start: int = 0, step: int = 1, dtype: DType = I64) -> Tensor:
    """``size`` numbers from ``start``."""
    if not size or not step:
        return full((size,), start, dtype)
    end: Number = start + size * step
    end = end if is_symbolic(end) else I64.convert(end)
    return build(ttir.Arange, [], (size,), [dtype], start=start, end=end, step=step, arange_dimension=0)[0]


def _tensors(*operands: Operand) -> list[Tensor]:
    """The operands, with each number as a scalar of the first tensor's type."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Tensor))
    return [operand if isinstance(operand, Tensor) else full((), operand, dtype) for operand in operands]


def elementwise(op: type[TableOp], *operands: Operand) -> Tensor:
    return apply(op, *_tensors(*operands))


def where(condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
    """At least one of the two choices must be a tensor."""
    return apply(ttir.Where, condition, *_tensors(chosen, otherwise))


def maximum(a: Operand, b: Operand) -> Tensor:
    return elementwise(ttir.Maximum, a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return elementwise(ttir.Minimum, a, b)


def concat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    filled = [tensor for tensor in tensors if tensor.shape[dim]] or [tensors[0]]
    return filled[0] if len(filled) == 1 else apply(ttir.Concat, *filled, dim=dim % filled[0].rank)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    product = apply(ttir.Matmul, a, b)
    return product.reshape() if a.rank == b.rank == 1 else product


def rows_at(table: Tensor, indices: Tensor) -> Tensor:
    """The rows of a matrix, for indices of any rank."""
    flat = indices if indices.rank in (1, 2) else indices.reshape(indices.size)
    return apply(ttir.Embedding, flat, table).reshape(*indices.shape, table.shape[1])


def repeated(x: Tensor, dim: int, times: int) -> Tensor:
    """With each slice along the dimension so many times in a row."""
    dim = shapes.axis(dim, x.rank)
    copies = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], times, *x.shape[dim + 1 :])
    return copies.reshape(*shapes.with_size(x.shape, dim, x.shape[dim] * times))
