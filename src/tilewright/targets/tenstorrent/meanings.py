"""What each TTNN op computes, in TTIR.

A meaning takes the op's `Output`, then its operands as the card holds them, and its settings by keyword. The result
is rounded to the op's format afterwards. Floats compute in f32.
"""

from functools import partial
from typing import Any, NamedTuple

from tilewright.dtypes import BOOL, F32, I32, DType, Shape
from tilewright.graph.rewrite import OpTable
from tilewright.ir import host, ttir, ttnn
from tilewright.ir import mesh as spanning
from tilewright.ir.definition import TableOp
from tilewright.ir.meaning import inlined
from tilewright.ir.tensor import Tensor, apply, concat, full, rows_at
from tilewright.targets.tenstorrent import rounding
from tilewright.targets.tenstorrent.decoding import seen_from

MEANINGS = OpTable[Tensor]()
means = MEANINGS.on
_ACTIVATIONS = {"relu": ttir.Relu, "gelu": ttir.Gelu, "silu": ttir.Silu}


class Output(NamedTuple):
    """What an op must give."""

    shape: Shape
    #: The type that it is held in.
    dtype: DType
    #: Whether to compute as the card does, and not in full precision.
    rounds: bool


@means(ttnn.ToLayout, ttnn.Typecast, ttnn.Reshape, ttnn.FromDevice)
def same(out: Output, x: Tensor) -> Tensor:
    return x.reshape(*out.shape)


@means(ttnn.ToDevice, ttnn.PrepareConvBias)
def upload(out: Output, x: Tensor, **_: Any) -> Tensor:
    return (rounding.kept_finite(x) if out.rounds else x).reshape(*out.shape)


def _twin(op: type[TableOp], _: Output, x: Tensor, y: Tensor | None = None, scalar: Any = None, **same: Any) -> Tensor:
    """For an op that TTIR has too, with the same settings. Its right operand may be a number."""
    return apply(op, x, *([y] if y else [] if scalar is None else [full((), scalar, x.dtype)]), **same)


def _reduction(op: type[TableOp], out: Output, x: Tensor, *, dim: Shape, keepdim: bool, **_: Any) -> Tensor:
    return x.reduce(op, dim, keepdim)


for _family, _meaning in (ttnn.UNARY | ttnn.BINARY | ttnn.SCANS, _twin), (ttnn.REDUCTIONS, _reduction):
    MEANINGS |= {op: partial(_meaning, twin) for twin, op in _family.items()}

MEANINGS |= {
    ttnn.LeakyRelu: lambda _, x, negative_slope: apply(ttir.LeakyRelu, x, parameter=negative_slope),
    ttnn.Permute: lambda _, x, dims: x.permute(*dims),
    ttnn.Repeat: lambda out, x, repeats: x.expand(*out.shape),
    ttnn.Concat: lambda _, *parts, dim: concat(parts, dim),
    ttnn.Slice: lambda _, x, starts, ends, steps: apply(ttir.SliceStatic, x, begins=starts, ends=ends, step=steps),
    ttnn.Pad: lambda _, x, padding, value: apply(ttir.Pad, x, padding=padding, value=value),
    ttnn.Embedding: lambda _, indices, table: rows_at(table, indices),
    ttnn.Gather: lambda _, x, indices, dim: apply(ttir.Gather, x, indices, dim=dim),
    ttnn.Softmax: lambda _, x, dim, **__: apply(ttir.Softmax, x, dimension=dim),
    ttnn.Upsample: lambda _, x, scale_factor: apply(ttir.Upsample2d, x, scale_factor=scale_factor),
    ttnn.FillCache: lambda _, cache, x, batch_idx: apply(ttir.FillCache, cache, x, batch_offset=batch_idx),
    ttnn.PlusOne: lambda _, x: x + 1,
    ttnn.Argmax: lambda _, x, **__: apply(host.Greedy, x, dtype=I32),
    ttnn.Copy: lambda _, target, x: x,
    ttnn.Full: lambda out, fill_value: full(out.shape, fill_value, out.dtype),
    ttnn.PrepareConvWeights: lambda out, weight, **_: upload(out, weight.permute(2, 3, 1, 0)),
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
def generic_op(out: Output, *operands: Tensor, meaning: str, **_: Any) -> Tensor:
    """The kernel's own rounding is not modelled."""
    return inlined(meaning, operands).reshape(*out.shape)


@means(ttnn.Where)
def where(out: Output, predicate: Tensor, *choices: Tensor | None, true_scalar: Any, false_scalar: Any) -> Tensor:
    given = (x or full((), number, out.dtype) for x, number in zip(choices, (true_scalar, false_scalar), strict=True))
    return apply(ttir.Where, predicate.to(BOOL), *given)


def _norm(op: type[TableOp], out: Output, x: Tensor, *factors: Tensor | None, epsilon: float, **_: Any) -> Tensor:
    flat = (each and each.reshape(each.size) for each in factors)
    return apply(op, x, *flat, normalized_shape=x.shape[-1:], epsilon=epsilon)


MEANINGS |= {ttnn.LayerNorm: partial(_norm, ttir.LayerNorm), ttnn.RMSNorm: partial(_norm, ttir.RMSNorm)}


@means(ttnn.RotaryEmbedding)
def rotary_embedding(out: Output, x: Tensor, cos: Tensor, sin: Tensor, **_: Any) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + concat([-x.slice(-1, half, None), x.slice(-1, 0, half)], -1) * sin


def _contract(out: Output, product: Any, a: Tensor, b: Tensor, dims: Shape | None, settings: dict[str, Any]) -> Tensor:
    """``dims`` are the dimensions that ``product`` contracts, if it can be taken a tile of them at a time."""

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        pairs = rounding.phases(a, b, settings["math_fidelity"]) if out.rounds else [(a, b)]
        terms: list[Tensor] = [product(*pair) for pair in pairs]
        return sum(terms[1:], terms[0])

    if not out.rounds or settings["fp32_dest_acc_en"] or dims is None:
        return multiply(a, b)
    return rounding.summed_in_bf16(multiply, a, dims[0], b, dims[1], out.shape)


def _epilogue(sums: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    sums = sums if bias is None else sums + bias.to(F32).reshape(bias.size)
    return apply(_ACTIVATIONS[activation], sums) if activation else sums


@means(ttnn.Linear)
def linear(out: Output, a: Tensor, b: Tensor, bias: Tensor | None, **settings: Any) -> Tensor:
    flags = {name: settings[name] for name in ("transpose_a", "transpose_b")}
    product = partial(apply, ttir.Matmul, dtype=F32, **flags)
    dims = -2 if flags["transpose_a"] else -1, -1 if flags["transpose_b"] else -2
    return _epilogue(_contract(out, product, a, b, dims, settings), bias, settings["activation"])


def _window(settings: dict[str, Any], height: str, width: str) -> dict[str, Any]:
    """TTIR's settings for ttnn's, whose ops have different names for the image's height and width."""
    padding, image = settings["padding"], (settings["batch_size"], settings[height], settings[width])
    steps = {"stride": settings["stride"], "dilation": settings.get("dilation", 1)}
    return steps | {"padding": padding[::2] + padding[1::2], "flattened_compat_info": image}


@means(ttnn.Conv2d)
def convolution(out: Output, x: Tensor, weight: Tensor, bias: Tensor | None, *, groups: int, **settings: Any) -> Tensor:
    weight = weight.reshape(*settings["kernel_size"], x.shape[3] // groups, out.shape[3]).permute(3, 2, 0, 1)
    product = partial(apply, ttir.Conv2d, dtype=F32, groups=groups, **_window(settings, "input_height", "input_width"))
    sums = _contract(out, product, x, weight, (3, 1) if groups == 1 else None, settings)
    return _epilogue(sums, bias, settings["activation"])


@means(ttnn.MaxPool2d, ttnn.AvgPool2d)
def pool(out: Output, x: Tensor, *, kernel_size: Shape, ceil_mode: bool, **settings: Any) -> Tensor:
    window = _window(settings, "input_h", "input_w")
    window |= {"kernel": kernel_size, "ceil_mode": ceil_mode}
    if "count_include_pad" in settings:
        return apply(ttir.AvgPool2d, x, **window, count_include_pad=settings["count_include_pad"])
    return apply(ttir.MaxPool2d, x, **window)


@means(ttnn.Attention)
def attention(out: Output, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **settings: Any) -> Tensor:
    """The fidelity cuts the operands. The kernel's own rounding of scores and sums is not modelled."""
    if out.rounds and settings["math_fidelity"] != "hifi3":
        (_, value), (query, key) = (rounding.phases(query, x, settings["math_fidelity"])[0] for x in (value, key))
    return apply(ttir.Attention, query, key, value, mask, is_causal=settings["is_causal"], scale=settings["scale"])


@means(ttnn.DecodeAttention)
def decode_attention(
    out: Output, query: Tensor, key: Tensor, value: Tensor, positions: Tensor, **settings: Any
) -> Tensor:
    rows, mask = query.reshape(*query.shape[1:3], 1, query.shape[3]), seen_from(positions, key)
    return attention(out, rows, key, value, mask, **settings, is_causal=False).reshape(*out.shape)


@means(ttnn.UpdateCache)
def update_cache(out: Output, cache: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
    users, heads, _, size = cache.shape
    return apply(host.WriteCache, cache, rows.reshape(users, heads, 1, size), positions.reshape(users))
