"""What each TTNN op computes, in TTIR.

A meaning takes the op as a `Step`, then its operands as the card holds them, and its settings by keyword. The result
is rounded to the op's format afterwards. Floats compute in f32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from tilewright.dtypes import BOOL, F32, I32, DType, Number, Shape
from tilewright.ir import host, ttir, ttnn
from tilewright.ir import mesh as spanning
from tilewright.ir.definition import TableOp
from tilewright.ir.meaning import inlined
from tilewright.ir.tensor import Tensor, apply, concat, full, rows_at
from tilewright.targets.tenstorrent import rounding
from tilewright.targets.tenstorrent.decoding import seen_from

_F = TypeVar("_F", bound=Callable[..., Tensor])
MEANINGS: dict[type[TableOp], Callable[..., Tensor]] = {}
_ACTIVATIONS = {"relu": ttir.Relu, "gelu": ttir.Gelu, "silu": ttir.Silu}


class Step(NamedTuple):
    shape: Shape
    #: The type that its result is held in.
    dtype: DType
    #: Whether to compute as the card does, and not in full precision.
    rounds: bool


def means(*ops: type[TableOp]) -> Callable[[_F], _F]:
    def enter(meaning: _F) -> _F:
        MEANINGS.update(dict.fromkeys(ops, meaning))
        return meaning

    return enter


@means(ttnn.ToLayout, ttnn.Typecast, ttnn.Reshape, ttnn.FromDevice)
def same(step: Step, x: Tensor) -> Tensor:
    return x.reshape(*step.shape)


@means(ttnn.ToDevice, ttnn.PrepareConvBias)
def upload(step: Step, x: Tensor, **_: Any) -> Tensor:
    return (rounding.kept_finite(x) if step.rounds else x).reshape(*step.shape)


@means(ttnn.PrepareConvWeights)
def as_matrix(step: Step, weight: Tensor, **_: Any) -> Tensor:
    return upload(step, weight.permute(2, 3, 1, 0))


@means(ttnn.Full)
def filled(step: Step, *, fill_value: Number) -> Tensor:
    return full(step.shape, fill_value, step.dtype)


def _elementwise(
    op: type[TableOp], step: Step, x: Tensor, y: Tensor | None = None, scalar: Number | None = None
) -> Tensor:
    return apply(op, x, *([y] if y else [] if scalar is None else [full((), scalar, x.dtype)]))


def _reduction(op: type[TableOp], step: Step, x: Tensor, *, dim: Shape, keepdim: bool, **_: Any) -> Tensor:
    return x.reduce(op, dim, keepdim)


def _scan(op: type[TableOp], step: Step, x: Tensor, *, dim: int) -> Tensor:
    return apply(op, x, dim=dim)


for _family, _meaning in (ttnn.UNARY | ttnn.BINARY, _elementwise), (ttnn.REDUCTIONS, _reduction), (ttnn.SCANS, _scan):
    MEANINGS |= {op: partial(_meaning, twin) for twin, op in _family.items()}

MEANINGS |= {
    ttnn.LeakyRelu: lambda _, x, negative_slope: apply(ttir.LeakyRelu, x, parameter=negative_slope),
    ttnn.Permute: lambda _, x, dims: x.permute(*dims),
    ttnn.Repeat: lambda step, x, repeats: x.expand(*step.shape),
    ttnn.Concat: lambda _, *parts, dim: concat(parts, dim),
    ttnn.Slice: lambda _, x, starts, ends, steps: apply(ttir.SliceStatic, x, begins=starts, ends=ends, step=steps),
    ttnn.Pad: lambda _, x, padding, value: apply(ttir.Pad, x, padding=padding, value=value),
    ttnn.Embedding: lambda _, indices, table: rows_at(table, indices),
    ttnn.Gather: lambda _, x, indices, dim: apply(ttir.Gather, x, indices, dim=dim),
    ttnn.Softmax: lambda _, x, dim, **__: apply(ttir.Softmax, x, dimension=dim),
    ttnn.Upsample: lambda _, x, scale_factor: apply(ttir.Upsample2d, x, scale_factor=scale_factor),
}


MEANINGS |= {
    ttnn.Shard: lambda _, x, dims, mesh: spanning.sharded(x, dims, mesh),
    ttnn.Unshard: lambda _, x, dims, mesh: spanning.unsharded(x, dims, mesh),
    ttnn.AllGather: lambda _, x, dim, cluster_axis, mesh: spanning.all_gather(x, dim, cluster_axis, mesh),
    ttnn.AllReduce: lambda _, x, cluster_axis, mesh: spanning.all_reduce(x, "sum", cluster_axis, mesh),
    ttnn.ReduceScatter: lambda _, x, dim, cluster_axis, mesh: spanning.reduce_scatter(
        x, "sum", dim, cluster_axis, mesh
    ),
    ttnn.MeshPartition: lambda _, x, dim, cluster_axis, mesh: spanning.partition(x, dim, cluster_axis, mesh),
}


@means(ttnn.GenericOp)
def generic_op(step: Step, *operands: Tensor, meaning: str, **_: Any) -> Tensor:
    """The kernel's own rounding is not modelled."""
    return inlined(meaning, operands).reshape(*step.shape)


@means(ttnn.Where)
def where(step: Step, predicate: Tensor, *choices: Tensor | None, true_scalar: Any, false_scalar: Any) -> Tensor:
    given = (x or full((), number, step.dtype) for x, number in zip(choices, (true_scalar, false_scalar), strict=True))
    return apply(ttir.Where, predicate.to(BOOL), *given)


def _norm(op: type[TableOp], step: Step, x: Tensor, *factors: Tensor | None, epsilon: float, **_: Any) -> Tensor:
    flat = (each and each.reshape(each.size) for each in factors)
    return apply(op, x, *flat, normalized_shape=x.shape[-1:], epsilon=epsilon)


MEANINGS |= {ttnn.LayerNorm: partial(_norm, ttir.LayerNorm), ttnn.RMSNorm: partial(_norm, ttir.RMSNorm)}


@means(ttnn.RotaryEmbedding)
def rotary_embedding(step: Step, x: Tensor, cos: Tensor, sin: Tensor, **_: Any) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + concat([-x.slice(-1, half, None), x.slice(-1, 0, half)], -1) * sin


def _contracted(
    step: Step,
    product: Callable[[Tensor, Tensor], Tensor],
    a: Tensor,
    b: Tensor,
    dims: tuple[int, int] | None,
    settings: dict[str, Any],
) -> Tensor:
    """``dims`` are those that the product contracts, if it can be taken a tile of them at a time."""

    def multiplied(a: Tensor, b: Tensor) -> Tensor:
        first, *rest = (product(*pair) for pair in rounding.phases(a, b, settings["math_fidelity"]))
        return sum(rest, first)

    if not step.rounds:
        return product(a, b)
    if settings["fp32_dest_acc_en"] or dims is None:
        return multiplied(a, b)
    return rounding.summed_in_bf16(multiplied, a, dims[0], b, dims[1], step.shape)


def _finished(sums: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    sums = sums if bias is None else sums + bias.to(F32).reshape(bias.size)
    return apply(_ACTIVATIONS[activation], sums) if activation else sums


@means(ttnn.Linear)
def linear(
    step: Step, a: Tensor, b: Tensor, bias: Tensor | None, *, transpose_a: bool, transpose_b: bool, **settings: Any
) -> Tensor:
    product = partial(apply, ttir.Matmul, dtype=F32, transpose_a=transpose_a, transpose_b=transpose_b)
    dims = -2 if transpose_a else -1, -1 if transpose_b else -2
    return _finished(_contracted(step, product, a, b, dims, settings), bias, settings["activation"])


def _window(image: Shape, settings: dict[str, Any]) -> dict[str, Any]:
    padding, dilation = settings["padding"], settings.get("dilation", 1)
    return {
        "stride": settings["stride"],
        "padding": padding[::2] + padding[1::2],
        "dilation": dilation,
        "flattened_compat_info": image,
    }


@means(ttnn.Conv2d)
def convolution(step: Step, x: Tensor, weight: Tensor, bias: Tensor | None, *, groups: int, **settings: Any) -> Tensor:
    window = _window(tuple(settings[key] for key in ("batch_size", "input_height", "input_width")), settings)
    weight = weight.reshape(*settings["kernel_size"], x.shape[3] // groups, step.shape[3]).permute(3, 2, 0, 1)
    product = partial(apply, ttir.Conv2d, dtype=F32, groups=groups, **window)
    sums = _contracted(step, product, x, weight, (3, 1) if groups == 1 else None, settings)
    return _finished(sums, bias, settings["activation"])


@means(ttnn.MaxPool2d, ttnn.AvgPool2d)
def pool(step: Step, x: Tensor, *, kernel_size: Shape, ceil_mode: bool, **settings: Any) -> Tensor:
    window = _window(tuple(settings[key] for key in ("batch_size", "input_h", "input_w")), settings)
    window |= {"kernel": kernel_size, "ceil_mode": ceil_mode}
    if "count_include_pad" in settings:
        return apply(ttir.AvgPool2d, x, **window, count_include_pad=settings["count_include_pad"])
    return apply(ttir.MaxPool2d, x, **window)


@means(ttnn.Attention)
def attention(step: Step, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **settings: Any) -> Tensor:
    """The fidelity cuts the operands. The kernel's own rounding of scores and sums is not modelled."""
    if step.rounds and settings["math_fidelity"] != "hifi3":
        (_, value), (query, key) = (rounding.phases(query, x, settings["math_fidelity"])[0] for x in (value, key))
    return apply(ttir.Attention, query, key, value, mask, is_causal=settings["is_causal"], scale=settings["scale"])


@means(ttnn.DecodeAttention)
def decode_attention(
    step: Step, query: Tensor, key: Tensor, value: Tensor, positions: Tensor, **settings: Any
) -> Tensor:
    rows, mask = query.reshape(*query.shape[1:3], 1, query.shape[3]), seen_from(positions, key)
    return attention(step, rows, key, value, mask, **settings, is_causal=False).reshape(*step.shape)


@means(ttnn.UpdateCache)
def update_cache(step: Step, cache: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
    users, heads, _, size = cache.shape
    return apply(host.WriteCache, cache, rows.reshape(users, heads, 1, size), positions.reshape(users))


MEANINGS |= {
    ttnn.FillCache: lambda _, cache, x, batch_idx: apply(ttir.FillCache, cache, x, batch_offset=batch_idx),
    ttnn.PlusOne: lambda _, x: x + 1,
    ttnn.Argmax: lambda _, x, **__: apply(host.Greedy, x, dtype=I32),
    ttnn.Copy: lambda _, target, x: x,
}
