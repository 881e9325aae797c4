"""Products and the ops on images, with the activation that follows where ttnn can fuse it."""

import math
from typing import Any

from xdsl.ir import SSAValue

from tilewright.dtypes import Shape
from tilewright.graph.rewrite import kind_of, made_by, used_once
from tilewright.ir import shapes, ttir, ttnn
from tilewright.ir.tensor import Tensor
from tilewright.ir.ttnn import ROW_MAJOR, TILE_SIDE, Held
from tilewright.tenstorrent.buffers import Buffer
from tilewright.tenstorrent.builder import Builder, held
from tilewright.tenstorrent.demands.images import choose_pool_split, choose_sharing
from tilewright.tenstorrent.demands.products import choose_banked_tiling, choose_tiling
from tilewright.tenstorrent.demands.table import as_buffer
from tilewright.tenstorrent.lower.table import LOWERINGS, lowers


def _wants_bias(b: Builder) -> bool:
    """With a bias, ttnn adds up f32 partial sums in L1. With none it reloads them into Dst, which on Wormhole takes a
    workaround that Tenstorrent's simulator rejects."""
    return b.precision.fp32_accumulation and b.chip.architecture == "wormhole_b0"


@lowers(ttir.Matmul, ttir.Linear)
def linear(b: Builder, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None, **settings: Any) -> SSAValue:
    offsets = b.card(bias) if bias else None
    if _wants_bias(b) and bias is None and weight.rank == 2:
        offsets = b.zeros((1, out.shape[-1]), out.dtype)
    operands, settings = [b.card(x), b.weight(weight), offsets], settings | b.compute
    buffers, may_stream = [as_buffer(*each) for each in enumerate(operands)], b.is_step and weight.rank == 2
    if may_stream and weight.value in b.fixed and math.prod(out.shape[:-2]) == 1 and out.shape[-2] <= TILE_SIDE:
        settings["streams"] = True
    site, tiling = b.site(ttnn.Linear, buffers, out, settings), None
    if may_stream and all(b.is_uploaded_once(each) for each in (weight, bias) if each):
        tiling = choose_banked_tiling(site, b.scratch_budget, traced=b.traced)
    if tiling:  # ttnn would read an interleaved bias as if it were sharded too, and say nothing
        operands[1] = b.in_banks(weight, b.precision.weight_dtype)
        if bias:
            operands[2] = b.in_banks(bias, b.format_of(bias.dtype))
        elif offsets:
            operands[2] = b.zeros((1, out.shape[-1]), out.dtype, b.chip.dram_banks)
    return b.make(ttnn.Linear, operands, out, **settings, **(tiling or choose_tiling(site, b.scratch_budget))._asdict())


def _window(kernel: Shape, settings: dict[str, Any]) -> dict[str, Any]:
    padding = sum(shapes.paddings(settings["padding"], 2), ())
    return {"kernel_size": kernel, "stride": shapes.per_dimension(settings["stride"], 2), "padding": padding}


@lowers(ttir.Conv2d)
def convolution(b: Builder, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any) -> SSAValue:
    format = b.precision.weight_dtype if weight.value in b.fixed else b.format_of(weight.dtype)
    conv = _window(weight.shape[2:], settings) | b.compute | {"weights_dtype": format, "groups": settings["groups"]}
    conv |= dict(zip(("batch_size", "input_height", "input_width"), settings["flattened_compat_info"], strict=True))
    conv |= {"in_channels": x.shape[3], "out_channels": out.shape[3], "activation": settings.get("activation")}
    conv["dilation"] = shapes.per_dimension(settings["dilation"], 2)
    # A few channels would be padded to a tile's 32.
    image = b.card(x, layout=ROW_MAJOR if x.shape[3] < TILE_SIDE else b.layout_of(x))
    matrix = Buffer(1, (weight.size // out.shape[3], out.shape[3]), Held(format))
    buffers = [as_buffer(0, image), matrix, Buffer(2, (1, out.shape[3]), Held(format)) if bias else None]
    if sharing := choose_sharing(b.site(ttnn.Conv2d, buffers, out, conv), b.scratch_budget, b.l1_limit):
        conv |= sharing._asdict()
    given = conv | {"input_dtype": held(image).format, "input_layout": held(image).layout}
    taps = b.make(ttnn.PrepareConvWeights, [b.host(weight)], weight, *matrix[1:], has_bias=bool(bias), **given)
    offsets = bias and b.make(ttnn.PrepareConvBias, [b.host(bias)], bias, None, Held(format), **given)
    return b.make(ttnn.Conv2d, [image, taps, offsets], out, None, Held(held(image).format), **conv)


@lowers(ttir.Relu, ttir.Gelu, ttir.Silu)
def fused_activation(b: Builder, out: Tensor, x: Tensor) -> SSAValue | None:
    made = made_by(x, ttir.Matmul, ttir.Linear, ttir.Conv2d)
    if not made or not used_once(x) or (made.op is ttir.Conv2d and kind_of(out) is not ttir.Relu):
        return None
    b.stand_for(x.value.owner)  # type: ignore[arg-type]
    activation = kind_of(out).name.removeprefix("ttir.")
    return LOWERINGS[made.op][0](b, out, *made.operands, **made.settings, activation=activation)


@lowers(ttir.MaxPool2d, ttir.AvgPool2d)
def pool(b: Builder, out: Tensor, x: Tensor, *, ceil_mode: bool, **settings: Any) -> SSAValue:
    window = _window(shapes.per_dimension(settings["kernel"], 2), settings) | {"ceil_mode": ceil_mode}
    sizes = shapes.image(x.shape, **settings)
    window |= dict(zip(("batch_size", "input_h", "input_w", "channels"), sizes, strict=True))
    image = b.card(x, "bf16", ROW_MAJOR)
    if kind_of(out) is ttir.MaxPool2d:
        op, window["dilation"] = ttnn.MaxPool2d, shapes.per_dimension(settings["dilation"], 2)
    else:
        op, window = ttnn.AvgPool2d, window | b.compute | {"count_include_pad": settings["count_include_pad"]}
    split = choose_pool_split(b.site(op, [as_buffer(0, image)], out, window, ROW_MAJOR))
    return b.make(op, [image], out, **window, split=split)


@lowers(ttir.Upsample2d)
def upsample(b: Builder, out: Tensor, x: Tensor, *, scale_factor: int | Shape, **_: Any) -> SSAValue:
    return b.make(ttnn.Upsample, [b.card(x, layout=ROW_MAJOR)], out, scale_factor=shapes.per_dimension(scale_factor, 2))
