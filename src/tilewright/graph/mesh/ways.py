"""The ways in which chips can share an op: each does the op itself, on a part of some of its operands."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from tilewright.ir import host, shapes, ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.mesh import WHOLE
from tilewright.ir.tensor import Tensor


class Way(NamedTuple):
    #: The dimension of each operand that is split. Those that are not listed are whole.
    operands: tuple[int, ...]
    result: int
    #: If each chip gets a partial result, which is whole in shape: how those combine.
    combine: str | None = None

    def dim_of(self, operand: int) -> int:
        return self.operands[operand] if operand < len(self.operands) else WHOLE


_F = TypeVar("_F", bound=Callable[..., Iterable[Way]])
#: A row takes the op's result and operands, and its settings by keyword. An op with no row runs whole on every chip.
WAYS: dict[type[TableOp], Callable[..., Iterable[Way]]] = {}
_COMBINES = {ttir.Sum: "sum", ttir.Mean: "mean", ttir.Max: "max", ttir.Min: "min"}


def _splits(*ops: type[TableOp]) -> Callable[[_F], _F]:
    def enter(row: _F) -> _F:
        WAYS.update(dict.fromkeys(ops, row))
        return row

    return enter


def _aligned(x: Tensor | None, out: Tensor, dim: int) -> int:
    """The operand's dimension that lines up with the result's from the back, unless it is broadcast."""
    own = dim - out.rank + (x.rank if x else 0)
    return own if x and own >= 0 and x.shape[own] == out.shape[dim] else WHOLE


def _each_of(dims: Iterable[int], operands: int = 1) -> list[Way]:
    return [Way((dim,) * operands, dim) for dim in dims]


@_splits(*ttir.ELEMENTWISE, host.CheckedIndices)
def elementwise(out: Tensor, *operands: Tensor, **_: Any) -> list[Way]:
    return [Way(tuple(_aligned(x, out, dim) for x in operands), dim) for dim in range(out.rank)]


@_splits(*ttir.REDUCTIONS)
def reduction(out: Tensor, x: Tensor, *, keep_dim: bool, dim_arg: Sequence[int] | None) -> Iterator[Way]:
    reduced, combine = shapes.axes(dim_arg, x.rank), _COMBINES.get(type(out.value.owner))  # type: ignore[arg-type]
    for dim in range(x.rank):
        if dim not in reduced:
            yield Way((dim,), dim if keep_dim else dim - sum(each < dim for each in reduced))
        elif combine and x.dtype.is_float:
            yield Way((dim,), WHOLE, combine)


@_splits(ttir.Matmul, ttir.Linear)
def product(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None, **flags: Any) -> Iterator[Way]:
    """The way by columns comes first."""
    if min(a.rank, b.rank) < 2 or out.shape != shapes.matmul(a.shape, b.shape, **flags):
        return
    rows, depth_a = (a.rank - 1, a.rank - 2) if flags["transpose_a"] else (a.rank - 2, a.rank - 1)
    depth_b, columns = (b.rank - 1, b.rank - 2) if flags["transpose_b"] else (b.rank - 2, b.rank - 1)
    yield Way((WHOLE, columns, _aligned(bias, out, out.rank - 1)), out.rank - 1)
    yield Way((rows, WHOLE, _aligned(bias, out, out.rank - 2)), out.rank - 2)
    yield Way((depth_a, depth_b), WHOLE, "sum")
    yield from elementwise(out, a, b, bias)[:-2]  # type: ignore[arg-type]


@_splits(ttir.Reshape)
def reshape(out: Tensor, x: Tensor, **_: Any) -> list[Way]:
    """Two dimensions are split alike if as many elements come before each."""
    before = {math.prod(out.shape[:dim]): dim for dim in range(out.rank) if out.shape[dim] > 1}
    found = ((dim, before.get(math.prod(x.shape[:dim]))) for dim in range(x.rank) if x.shape[dim] > 1)
    return [Way((dim,), result) for dim, result in found if result is not None]


@_splits(ttir.Permute)
def permute(out: Tensor, x: Tensor, *, permutation: Sequence[int]) -> list[Way]:
    return [Way((source,), dim) for dim, source in enumerate(permutation)]


@_splits(ttir.Broadcast)
def broadcast(out: Tensor, x: Tensor, **_: Any) -> list[Way]:
    return _each_of(dim for dim in range(x.rank) if x.shape[dim] == out.shape[dim])


@_splits(ttir.SliceStatic)
def slice_static(out: Tensor, x: Tensor, *, step: Sequence[int], **_: Any) -> list[Way]:
    return [way for way in broadcast(out, x) if step[way.result] == 1]


@_splits(ttir.Pad)
def pad(out: Tensor, x: Tensor, *, padding: Sequence[int], **_: Any) -> list[Way]:
    return _each_of(dim for dim in range(x.rank) if not any(padding[2 * dim : 2 * dim + 2]))


@_splits(ttir.Reverse)
def reverse(out: Tensor, x: Tensor, *, dimensions: Sequence[int]) -> list[Way]:
    return _each_of(sorted(set(range(x.rank)) - set(shapes.axes(dimensions, x.rank))))


@_splits(ttir.Concat, ttir.Softmax, ttir.Cumsum, ttir.Cumprod, ttir.Sort, ttir.Gather, ttir.Scatter)
def along_one_dimension(out: Tensor, *operands: Tensor, **settings: Any) -> list[Way]:
    own = shapes.axis(settings["dim" if "dim" in settings else "dimension"], out.rank)
    others = (dim for dim in range(out.rank) if dim != own and all(x.shape[dim] == out.shape[dim] for x in operands))
    return _each_of(others, len(operands))


@_splits(ttir.LayerNorm, ttir.RMSNorm)
def trailing_norm(out: Tensor, *_: Tensor | None, normalized_shape: Sequence[int], **__: Any) -> list[Way]:
    return _each_of(range(out.rank - len(normalized_shape)))


@_splits(ttir.Conv2d, ttir.Conv3d, ttir.ConvTranspose2d, ttir.Upsample2d, ttir.BatchNormInference, ttir.GroupNorm)
@_splits(ttir.MaxPool2d, ttir.AvgPool2d, ttir.MaxPool2dWithIndices)
def image_by_image(out: Tensor, *_: Tensor | None, **settings: Any) -> list[Way]:
    channels = settings.get("dimension", settings.get("channel_dim", -1)) % out.rank
    return _each_of([0] if channels and not settings.get("flattened_compat_info") else [])


@_splits(host.WeightGradient)
def weight_gradient(out: Tensor, image: Tensor, grad: Tensor, **_: Any) -> list[Way]:
    return [Way((0, 0), WHOLE, "sum")]


@_splits(ttir.Embedding)
def embedding(out: Tensor, indices: Tensor, table: Tensor) -> list[Way]:
    return _each_of(range(indices.rank))


@_splits(ttir.Attention)
def attention(out: Tensor, query: Tensor, key: Tensor, value: Tensor, *others: Tensor | None, **_: Any) -> list[Way]:
    """The way by heads comes first. Neighbouring queries share a key, so both are split into runs."""
    shared = [1 if key.shape[1] > 1 else WHOLE, _aligned(key, out, 0)]
    return [
        Way((dim, own, own, *(_aligned(x, out, dim) for x in others)), dim)
        for dim, own in zip((1, 0), shared, strict=True)
    ]
