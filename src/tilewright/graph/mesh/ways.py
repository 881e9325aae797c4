"""The ways in which chips can share an op: each does the op itself, on a part of some of its operands."""

import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from tilewright.graph.mesh.splits import UNCUT, Cut
from tilewright.graph.rewrite import OpTable
from tilewright.ir import host, shapes, ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.mesh import WHOLE
from tilewright.ir.tensor import Tensor
from tilewright.options import Mesh


class Way(NamedTuple):
    #: The dimension of each operand that is split. Those that are not listed are whole.
    operands: tuple[int, ...]
    result: int
    #: If each chip gets a partial result, which is whole in shape: how those combine.
    combine: str | None = None
    #: The runs of the operands' cuts. No row gives them: an op that can split a dimension can take it in any order.
    runs: int = 1
    #: The result's runs, for each of those.
    scale: Fraction = Fraction(1)

    def cut_of(self, operand: int) -> Cut:
        dim = self.operands[operand] if operand < len(self.operands) else WHOLE
        return UNCUT if dim == WHOLE else Cut(dim, self.runs)

    @property
    def result_cut(self) -> Cut:
        return UNCUT if self.result == WHOLE else Cut(self.result, int(self.runs * self.scale))

    def cuts(self, op: TableOp) -> list[Cut]:
        """The result's, and then each operand's."""
        return [self.result_cut, *map(self.cut_of, range(len(op.arguments)))]

    def divides(self, op: TableOp, chips: int) -> bool:
        tensors = zip((op.results[0], *op.arguments), self.cuts(op), strict=True)
        remainders = (Tensor(x).shape[cut.dim] % (cut.runs * chips) for x, cut in tensors if x and cut != UNCUT)
        return (self.runs * self.scale) % 1 == 0 and not any(remainders)


def can_share(op: TableOp, ways: Sequence[Way], mesh: Mesh) -> bool:
    """Whether the mesh's rows can share the op in the first way, and its columns in the second."""
    rows, columns = ways
    if rows == columns:
        return rows.divides(op, math.prod(mesh))
    return all(way.divides(op, chips) for way, chips in zip(ways, mesh, strict=True)) and all(
        a == UNCUT or a.dim != b.dim or a.lies_within(b, mesh[1]) or b.lies_within(a, mesh[0])
        for a, b in zip(rows.cuts(op), columns.cuts(op), strict=True)
    )


#: A row takes the op's result and operands, and its settings by keyword. An op with no row runs whole on every chip.
WAYS = OpTable[Iterable[Way]]()
_splits = WAYS.on
_COMBINES = {ttir.Sum: "sum", ttir.Mean: "mean", ttir.Max: "max", ttir.Min: "min"}


def ways_of(op: TableOp) -> list[Way]:
    out, operands = Tensor(op.results[0]), (value and Tensor(value) for value in op.arguments)
    return list(WAYS[type(op)](out, *operands, **op.settings)) if type(op) in WAYS and out.size else []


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
    if b.rank < 2 or out.shape != shapes.matmul(a.shape, b.shape, **flags):
        return
    rows, depth_a = (a.rank - 1, max(a.rank - 2, 0)) if flags["transpose_a"] else (a.rank - 2, a.rank - 1)
    depth_b, columns = (b.rank - 1, b.rank - 2) if flags["transpose_b"] else (b.rank - 2, b.rank - 1)
    yield Way((WHOLE, columns, _aligned(bias, out, out.rank - 1)), out.rank - 1)
    yield Way((depth_a, depth_b), WHOLE, "sum")
    if a.rank > 1:
        yield Way((rows, WHOLE, _aligned(bias, out, out.rank - 2)), out.rank - 2)
        yield from elementwise(out, a, b, bias)[:-2]  # type: ignore[arg-type]


@_splits(ttir.Reshape)
def reshape(out: Tensor, x: Tensor, **_: Any) -> list[Way]:
    """Two cuts are alike if as many runs come before each, counting the dimensions in front."""
    return [
        Way((source,), dim, scale=Fraction(math.prod(x.shape[:source]), math.prod(out.shape[:dim])))
        for source in range(x.rank)
        for dim in range(out.rank)
        if x.shape[source] > 1 and out.shape[dim] > 1
    ]


def _unchanged(out: Tensor, x: Tensor, **_: Any) -> list[Way]:
    return _each_of(dim for dim in range(x.rank) if x.shape[dim] == out.shape[dim])


WAYS |= {
    ttir.Permute: lambda out, x, permutation: [Way((source,), dim) for dim, source in enumerate(permutation)],
    ttir.Broadcast: _unchanged,
    ttir.SliceStatic: lambda out, x, step, **_: [way for way in _unchanged(out, x) if step[way.result] == 1],
    ttir.Pad: lambda out, x, padding, **_: _each_of(n for n in range(x.rank) if not any(padding[2 * n : 2 * n + 2])),
    ttir.Reverse: lambda out, x, dimensions: _each_of(sorted({*range(x.rank)} - {*shapes.axes(dimensions, x.rank)})),
    ttir.LayerNorm: lambda out, *_, normalized_shape, **__: _each_of(range(out.rank - len(normalized_shape))),
    ttir.Embedding: lambda out, indices, table: _each_of(range(indices.rank)),
    host.WeightGradient: lambda *_, **__: [Way((0, 0), WHOLE, "sum")],
}
WAYS[ttir.RMSNorm] = WAYS[ttir.LayerNorm]


@_splits(ttir.Concat, ttir.Softmax, ttir.Cumsum, ttir.Cumprod, ttir.Sort, ttir.Gather, ttir.Scatter)
def along_one_dimension(out: Tensor, *operands: Tensor, **settings: Any) -> list[Way]:
    own = shapes.axis(settings["dim" if "dim" in settings else "dimension"], out.rank)
    others = (dim for dim in range(out.rank) if dim != own and all(x.shape[dim] == out.shape[dim] for x in operands))
    return _each_of(others, len(operands))


@_splits(ttir.Conv2d, ttir.Conv3d, ttir.ConvTranspose2d, ttir.Upsample2d, ttir.BatchNormInference, ttir.GroupNorm)
@_splits(ttir.MaxPool2d, ttir.AvgPool2d, ttir.MaxPool2dWithIndices)
def image_by_image(out: Tensor, *_: Tensor | None, **settings: Any) -> list[Way]:
    channels = settings.get("dimension", settings.get("channel_dim", -1)) % out.rank
    return _each_of([0] if channels and not settings.get("flattened_compat_info") else [])


@_splits(ttir.Attention)
def attention(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, *others: Tensor | None, is_causal: bool, **_: Any
) -> list[Way]:
    """The way by heads comes first. Neighbouring heads share a key, so both are split alike."""
    of_keys = {1: 1 if key.shape[1] > 1 else WHOLE, 0: _aligned(key, out, 0)} | ({} if is_causal else {2: WHOLE})
    return [Way((dim, own, own, *(_aligned(x, out, dim) for x in others)), dim) for dim, own in of_keys.items()]
