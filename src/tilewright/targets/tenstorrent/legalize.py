"""Rewrites TTIR into the forms that ttnn's ops take. Each keeps the op's meaning, so the host may still run it."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from xdsl.dialects import func
from xdsl.ir import BlockArgument, SSAValue

from tilewright.dtypes import BOOL, I32
from tilewright.graph.const_eval import fixed_values
from tilewright.graph.decompose import DECOMPOSITIONS
from tilewright.graph.decompose.collectives import REDUCTIONS
from tilewright.graph.decompose.table import decompose
from tilewright.graph.rewrite import Rules, kind_of, made_by, operand_of, rewrite, used_once
from tilewright.graph.simplify import SIMPLIFICATIONS, splat
from tilewright.ir import host, shapes, ttir
from tilewright.ir.functions import resident
from tilewright.ir.host import RunningArgmax
from tilewright.ir.mesh import all_gather
from tilewright.ir.passes import DEVICE_GRAPH, Pass
from tilewright.ir.tensor import Tensor, apply, full, where
from tilewright.ir.ttnn import TILE_SIDE
from tilewright.options import Mesh
from tilewright.targets.tenstorrent.decoding import DECODING, INDICES, stays_as
from tilewright.targets.tenstorrent.patches import patch_rules

_NARROWEST = 3
_HIGHEST_RANK = 6
_LOWEST_SCORE = -(2.0**100)  # far below any score, and still finite once ttnn has divided it by the scale
_LEAST_SCALE = 2.0**-20

LEGALIZATIONS = DECOMPOSITIONS.only(
    ttir.BatchNormInference, ttir.GroupNorm, ttir.ConvTranspose2d, ttir.Selu, RunningArgmax
)
LEGALIZATIONS |= SIMPLIFICATIONS.only(ttir.Reshape, ttir.Broadcast)
legalizes = LEGALIZATIONS.on


@legalizes(ttir.Upsample2d)
def bilinear(out: Tensor, x: Tensor, **settings: Any) -> Any:
    """ttnn's own wants its input sharded."""
    return decompose(out, x, **settings) if settings["mode"] == "bilinear" else None


_LOGICAL = {ttir.BitwiseNot: ttir.LogicalNot, ttir.BitwiseAnd: ttir.LogicalAnd, ttir.BitwiseOr: ttir.LogicalOr}
_LOGICAL |= {ttir.BitwiseXor: ttir.LogicalXor}


@legalizes(*_LOGICAL)
def on_bools(out: Tensor, *operands: Tensor) -> Tensor | None:
    return apply(_LOGICAL[kind_of(out)], *operands) if out.dtype is BOOL else None


@legalizes(ttir.Typecast)
def to_bool(out: Tensor, x: Tensor) -> Tensor | None:
    return x.ne(0) if out.dtype is BOOL and x.dtype is not BOOL else None


@legalizes(ttir.Pow)
def negative_exponent(out: Tensor, x: Tensor, exponent: Tensor) -> Tensor | None:
    """ttnn's kernel gives NaN for zero to such a power, where its reciprocal gives infinity."""
    if not out.dtype.is_float or (number := splat(exponent)) is None or not number < 0:
        return None
    power = x.to(out.dtype) if number == -1 else apply(ttir.Pow, x, full((), -number, out.dtype), dtype=out.dtype)
    return apply(ttir.Reciprocal, power).expand(*out.shape)


@legalizes(ttir.Permute)
def moves_only_ones(out: Tensor, x: Tensor, *, permutation: Sequence[int]) -> Tensor | None:
    """ttnn may answer such a permute with a view, and only a reshape's views are tracked."""
    moved = [dim for dim in permutation if x.shape[dim] != 1]
    return x.reshape(*out.shape) if moved == sorted(moved) else None


@legalizes(ttir.SliceStatic, ttir.Pad, ttir.Concat, ttir.Cumsum, ttir.Cumprod)
def does_nothing(out: Tensor, x: Tensor, *_: Tensor, **settings: Any) -> Tensor | None:
    """ttnn may answer these with a view too, when they change nothing."""
    idle = min(settings.get("step", (1,))) > 0 and not any(settings.get("padding", ()))
    idle &= kind_of(out) not in (ttir.Cumsum, ttir.Cumprod) or x.shape[settings["dim"]] == 1
    return x.to(out.dtype) if idle and x.shape == out.shape else None


@legalizes(*ttir.REDUCTIONS - {ttir.Argmax})
def over_ones(out: Tensor, x: Tensor, **_: Any) -> Tensor | None:
    return x.to(out.dtype).reshape(*out.shape) if x.size == out.size > 0 else None


@legalizes(*ttir.REDUCTIONS - {ttir.Argmax})
def one_dimension(out: Tensor, x: Tensor, *, keep_dim: bool, dim_arg: Sequence[int] | None) -> Tensor | None:
    """Between several, ttnn would hold f32, which Tenstorrent's simulator rejects. Neighbours are merged instead."""
    dims = [dim for dim in shapes.axes(dim_arg, x.rank) if x.shape[dim] > 1]
    if len(dims) < 2 or not (x.dtype.is_float and x.dtype.bits <= 32 and x.size):
        return None
    first, last = dims[-2:]
    is_matrix = last == x.rank - 1 and x.shape[first] >= TILE_SIDE  # as one row, it would be padded to 32
    if math.prod(x.shape[first + 1 : last]) > 1 or is_matrix:
        return x.reduce(kind_of(out), last, keep=True).reduce(kind_of(out), dim_arg, keep_dim).to(out.dtype)
    merged = x.reshape(*x.shape[:first], *(1,) * (last - first), x.shape[first] * x.shape[last], *x.shape[last + 1 :])
    return apply(kind_of(out), merged, dtype=out.dtype, keep_dim=keep_dim, dim_arg=dim_arg)


@legalizes(ttir.Conv2d)
def widen_result(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any) -> Tensor | None:
    """ttnn's table of what to read overflows if a row of the result has under three pixels, so more are computed."""
    image = shapes.image(x.shape, **settings)
    unflattened: dict[str, Any] = settings | {"flattened_compat_info": None}
    batch, height, width, _ = shapes.convolution(image, weight.shape, None, rank=2, **unflattened)
    (top, bottom), (left, right) = shapes.paddings(settings["padding"], 2)
    is_product = weight.shape[2:] == (1, 1) and image[:3] == (batch, height, width) and settings["groups"] == 1
    if width >= _NARROWEST or batch * height == 1 or is_product or not x.size:
        return None
    extra = (_NARROWEST - width) * shapes.per_dimension(settings["stride"], 2)[1]
    unflattened["padding"] = top, left, bottom, right + extra
    wide = apply(ttir.Conv2d, x.reshape(*image), weight, bias, dtype=out.dtype, **unflattened)
    return wide.slice(2, 0, width).reshape(*out.shape)


@legalizes(ttir.Conv2d, ttir.MaxPool2d, ttir.AvgPool2d)
def flatten_image(out: Tensor, x: Tensor, *others: Tensor | None, **settings: Any) -> Tensor | None:
    if settings["flattened_compat_info"] or not x.size:
        return None
    flat, settings["flattened_compat_info"] = x.reshape(1, 1, math.prod(x.shape[:3]), x.shape[3]), x.shape[:3]
    return apply(kind_of(out), flat, *others, dtype=out.dtype, **settings).reshape(*out.shape)


@legalizes(ttir.Conv2d)
def pointwise(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any) -> Tensor | None:
    """ttnn would run it as a product too, but with blocks of its own choice. A depthwise one only scales."""
    unpadded = not any(sum(shapes.paddings(settings["padding"], 2), ()))
    steps = *weight.shape[2:], *shapes.per_dimension(settings["stride"], 2)
    if set(steps) != {1} or not unpadded or not x.size or not out.dtype.is_float:
        return None
    if settings["groups"] > 1:
        if not settings["groups"] == x.shape[3] == out.shape[3]:
            return None
        scaled = x.to(out.dtype) * weight.reshape(weight.size).to(out.dtype)
        return scaled + bias.reshape(bias.size).to(out.dtype) if bias else scaled
    operands = [x, weight.reshape(*weight.shape[:2]).transpose(), *([bias.reshape(bias.size)] if bias else [])]
    flags = {"transpose_a": False, "transpose_b": False}
    return apply(ttir.Linear if bias else ttir.Matmul, *operands, dtype=out.dtype, **flags)


def _flat_source(x: Tensor) -> Tensor | None:
    source = operand_of(x, ttir.Reshape)
    return source if source and x.rank == 4 and source.shape == (1, 1, math.prod(x.shape[:3]), x.shape[3]) else None


@legalizes(*ttir.ELEMENTWISE, ttir.Concat)
def stay_flat(out: Tensor, *operands: Tensor, **settings: Any) -> Tensor | None:
    """Between convolutions an image stays flat, since in tiles a reshape is a copy."""
    if out.rank != 4 or settings.get("dim", 3) % 4 != 3 or not any(_flat_source(x) for x in operands):
        return None
    pixels = math.prod(out.shape[:3])
    if pixels == out.shape[2] or any(math.prod(x.shape[:-1]) not in (1, pixels) for x in operands):
        return None
    flat = [x.reshape(1, 1, math.prod(x.shape[:-1]), x.shape[-1]) if x.rank else x for x in operands]
    return apply(kind_of(out), *flat, dtype=out.dtype, **settings).reshape(*out.shape)


def _is_row(bias: Tensor, out: Tensor) -> bool:
    return bias.rank > 0 and bias.size == bias.shape[-1] == out.shape[-1] and bias.rank <= out.rank


@legalizes(ttir.Matmul, ttir.Linear)
def product(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None, **flags: Any) -> Tensor | None:
    """ttnn takes matrices, a batch on the left or the same one on both sides, and a bias that is one row."""
    shape = shapes.matmul(a.shape, b.shape, **flags)
    is_plain = min(a.rank, b.rank) > 1 and math.prod(b.shape[:-2]) <= 1 and shape == out.shape
    if bias and not (is_plain and _is_row(bias, out)):
        return apply(ttir.Matmul, a, b, dtype=out.dtype, **flags) + bias.to(out.dtype)
    left, right = a.with_rank(max(a.rank, 2)), b.reshape(b.size, 1) if b.rank == 1 else b
    flags = {"transpose_a": flags["transpose_a"] and a.rank > 1, "transpose_b": flags["transpose_b"] and b.rank > 1}
    batch = shapes.broadcast_together(left.shape[:-2], right.shape[:-2])
    if math.prod(right.shape[:-2]) == 1:
        right = right.reshape(*right.shape[-2:])
    else:
        left, right = (x.expand(*batch, *x.shape[-2:]) for x in (left, right))
    left, right = (x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]) if x.rank > 4 else x for x in (left, right))
    if (left, right, bias and bias.rank) in ((a, b, None), (a, b, 1)):
        return None
    operands = [left, right, *([bias.reshape(bias.size)] if bias else [])]
    return apply(kind_of(out), *operands, dtype=out.dtype, **flags).reshape(*out.shape)


@legalizes(ttir.LayerNorm, ttir.RMSNorm)
def one_row(out: Tensor, x: Tensor, *factors: Tensor | None, normalized_shape: Sequence[int], **settings: Any) -> Any:
    if len(normalized_shape) == 1:
        return None
    width = math.prod(normalized_shape)
    rows = x.reshape(*x.shape[: -len(normalized_shape)], width)
    flat = (each and each.reshape(width) for each in factors)
    return apply(kind_of(out), rows, *flat, dtype=out.dtype, normalized_shape=(width,), **settings).reshape(*out.shape)


def _is_floored(mask: Tensor) -> bool:
    made = made_by(operand_of(mask, ttir.Pad) or mask, ttir.Maximum)
    return made is not None and splat(made.operands[1]) == mask.dtype.convert(_LOWEST_SCORE)


@legalizes(ttir.Attention)
def attention(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sink: Tensor | None, **settings: Any
) -> Any:
    """ttnn takes heads of whole tiles, and a mask to add with a row for each query."""
    if sink is not None:  # ttnn scales a sink as it does the scores
        return decompose(out, query, key, value, mask, sink, **settings)
    depth, scale = query.shape[3], settings["scale"]
    if scale is not None and not scale >= _LEAST_SCALE:  # ttnn subtracts the largest score before it scales them
        return apply(ttir.Attention, query * scale, key, value, mask, is_causal=settings["is_causal"], scale=1.0)
    if depth % TILE_SIDE:
        padded = (x.pad({3: (0, -depth % TILE_SIDE)}) for x in (query, key, value))
        settings["scale"] = 1 / math.sqrt(depth) if settings["scale"] is None else settings["scale"]
        return apply(ttir.Attention, *padded, mask, **settings).slice(3, 0, depth)
    if mask is None or _is_floored(mask):
        return None
    added = where(mask, full((), 0, query.dtype), -math.inf) if mask.dtype is BOOL else mask.to(query.dtype)
    added = added.expand(*mask.shape[:2], query.shape[2], key.shape[2])
    # A row that is all masked must give zeros, and on the card it gives neither those nor NaN.
    seen = (mask if mask.dtype is BOOL else mask.ne(-math.inf)).reduce(ttir.ReduceOr, -1, keep=True)
    # ttnn fills the last tile of a mask with zeros, which would let the keys' padding be seen.
    spare = 0, -key.shape[2] % TILE_SIDE
    floor = apply(ttir.Maximum, added, full((), _LOWEST_SCORE, query.dtype)).pad({3: spare}, 2 * _LOWEST_SCORE)
    key, value = key.pad({2: spare}), value.pad({2: spare})
    return apply(ttir.Attention, query, key, value, floor, **settings) * seen.to(out.dtype)


@legalizes(ttir.Embedding, ttir.Gather)
def check_indices(out: Tensor, *operands: Tensor, **settings: Any) -> Tensor | None:
    is_gather = kind_of(out) is ttir.Gather
    table, indices = operands if is_gather else operands[::-1]
    if made_by(indices, host.CheckedIndices) or not table.dtype.is_float or table.dtype.bits > 32 or not table.size:
        return None
    if not is_gather and stays_as(indices, INDICES):
        return None
    size = table.shape[settings.get("dim", 0)]
    indices = apply(host.CheckedIndices, indices, dtype=I32, size=size, user=kind_of(out).name)
    return apply(kind_of(out), *((table, indices) if is_gather else (indices, table)), dtype=out.dtype, **settings)


def _weight_rules(fixed: set[SSAValue]) -> Rules:
    rules = Rules()

    @rules.on(ttir.Matmul, ttir.Linear)
    def transpose_once(out: Tensor, a: Tensor, b: Tensor, *bias: Tensor | None, **flags: Any) -> Tensor | None:
        if not flags["transpose_b"] or b.value not in fixed or b.rank < 2:
            return None
        return apply(kind_of(out), a, b.transpose(), *bias, dtype=out.dtype, **flags | {"transpose_b": False})

    @rules.on(ttir.Add)
    def bias(out: Tensor, x: Tensor, added: Tensor) -> Tensor | None:
        made = made_by(x, ttir.Matmul)
        if not made or added.value not in fixed or not used_once(x) or x.shape != out.shape or not _is_row(added, out):
            return None
        return apply(ttir.Linear, *made.operands, added, dtype=out.dtype, **made.settings)

    return rules


def _collective_rules(fixed: set[SSAValue], kept: Collection[SSAValue]) -> Rules:
    """Leaves only the collectives that ttnn takes. The others go through the host, by ``mesh_shard``."""
    rules = Rules()

    @rules.on(*ttir.COLLECTIVES)
    def through_the_host(out: Tensor, x: Tensor, **settings: Any) -> Any:
        is_held = (x.dtype.is_float and x.dtype.bits <= 32) or (x.dtype is BOOL and "reduce_type" not in settings)
        return None if is_held and x.size and x.rank < _HIGHEST_RANK else decompose(out, x, **settings)

    @rules.on(ttir.MeshPartition)
    def before_it_is_uploaded(out: Tensor, x: Tensor, **settings: Any) -> Any:
        """Then no chip holds more than its part."""
        is_hosts = (isinstance(x.value, BlockArgument) and x.value not in kept) or x.value in fixed
        return decompose(out, x, **settings) if is_hosts else None

    @rules.on(ttir.ReduceScatter)
    def only_sums_scatter(out: Tensor, x: Tensor, **settings: Any) -> Any:
        return None if settings["reduce_type"] == "sum" else decompose(out, x, **settings)

    @rules.on(ttir.AllReduce)
    def only_sums(out: Tensor, x: Tensor, *, reduce_type: str, cluster_axis: int, mesh: Mesh) -> Tensor | None:
        if reduce_type == "sum":
            return None
        return all_gather(x.unsqueeze(0), 0, cluster_axis, mesh).reduce(REDUCTIONS[reduce_type], 0)

    return rules


def _comes_from(arguments: set[SSAValue], value: SSAValue) -> bool:
    """Whether any of the arguments goes into it."""
    pending, seen = [value] * bool(arguments), {value}
    while pending and arguments.isdisjoint(seen):
        pending += (fresh := set(getattr(pending.pop().owner, "operands", ())) - seen)
        seen |= fresh
    return not arguments.isdisjoint(seen)


class Legalize(Pass):
    """Rewrites ops into the forms that ttnn takes."""

    name = "legalize-for-ttnn"
    gives = DEVICE_GRAPH

    def apply_to(self, function: func.FuncOp) -> None:
        rewrite(function, patch_rules(partial(_comes_from, set(resident(function)))))
        rewrite(function, _weight_rules(fixed := fixed_values(function)), _collective_rules(fixed, resident(function)))
        if resident(function):  # in a sweep of its own, since `stay_flat` would undo its reshapes
            rewrite(function, DECODING)
        rewrite(function, LEGALIZATIONS)
