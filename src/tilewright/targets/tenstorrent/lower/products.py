"""Products and the ops on images, with the activation that follows where ttnn can fuse it."""

import math
from typing import Any

from xdsl.ir import SSAValue

from tilewright.dtypes import Shape
from tilewright.graph.rewrite import kind_of, made_by, used_once
from tilewright.ir import shapes, ttir, ttnn
from tilewright.ir.definition import TableOp
from tilewright.ir.tensor import Tensor
from tilewright.ir.ttnn import ROW_MAJOR, TILE_SIDE, Held
from tilewright.targets.tenstorrent.choices import Precision
from tilewright.targets.tenstorrent.demands.images import choose_sharing, image_site
from tilewright.targets.tenstorrent.demands.products import choose_banked_tiling, choose_tiling
from tilewright.targets.tenstorrent.demands.table import as_buffer
from tilewright.targets.tenstorrent.lower.lowerer import Lowerer, held, lowers


def _wants_bias(b: Lowerer) -> bool:
    """With a bias, ttnn adds up f32 partial sums in L1. With none it reloads them into Dst, which on Wormhole takes a
    workaround that Tenstorrent's simulator rejects."""
    return b.precision.fp32_accumulation and b.chip.architecture == "wormhole_b0"


@lowers(ttir.Matmul, ttir.Linear)
def linear(b: Lowerer, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None, **settings: Any) -> SSAValue:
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


def window_settings(
    op: type[TableOp], inputs: int, outputs: int, taps: Shape, settings: dict[str, Any], precision: Precision
) -> tuple[type[TableOp], dict[str, Any]]:
    """ttnn's op and its settings, for TTIR's convolution or pool of a flat image with so many channels."""
    stride, dilation = (shapes.per_dimension(settings[name], 2) for name in ("stride", "dilation"))
    padding = sum(shapes.paddings(settings["padding"], 2), ())
    window: dict[str, Any] = {"kernel_size": taps, "stride": stride, "padding": padding}
    compute = {"math_fidelity": precision.math_fidelity, "fp32_dest_acc_en": precision.fp32_accumulation}
    batch, height, width = settings["flattened_compat_info"]
    if op is ttir.Conv2d:
        image = {"batch_size": batch, "input_height": height, "input_width": width}
        channels = {"groups": settings["groups"], "in_channels": inputs, "out_channels": outputs}
        return ttnn.Conv2d, window | compute | image | channels | {"dilation": dilation}
    window |= {"batch_size": batch, "input_h": height, "input_w": width, "channels": inputs}
    window["ceil_mode"] = settings["ceil_mode"]
    if op is ttir.MaxPool2d:
        return ttnn.MaxPool2d, window | {"dilation": dilation}
    return ttnn.AvgPool2d, window | compute | {"count_include_pad": settings["count_include_pad"]}


@lowers(ttir.Conv2d)
def convolution(b: Lowerer, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any) -> SSAValue:
    format = b.precision.weight_dtype if weight.value in b.fixed else b.format_of(weight.dtype)
    op, conv = window_settings(ttir.Conv2d, x.shape[3], out.shape[3], weight.shape[2:], settings, b.precision)
    conv |= {"weights_dtype": format, "activation": settings.get("activation")}
    # A few channels would be padded to a tile's 32.
    image = b.card(x, layout=ROW_MAJOR if x.shape[3] < TILE_SIDE else b.layout_of(x))
    site = image_site(op, conv, held(image), bool(bias), b.chip)
    conv |= choose_sharing(site, b.scratch_budget, b.l1_limit)._asdict()
    given, matrix = conv | {"input_dtype": held(image).format, "input_layout": held(image).layout}, site.operands[1]
    taps = b.make(ttnn.PrepareConvWeights, [b.host(weight)], weight, *matrix[1:], has_bias=bool(bias), **given)
    offsets = bias and b.make(ttnn.PrepareConvBias, [b.host(bias)], bias, None, Held(format), **given)
    return b.make(ttnn.Conv2d, [image, taps, offsets], out, None, Held(held(image).format), **conv)


@lowers(ttir.Relu, ttir.Gelu, ttir.Silu)
def fused_activation(b: Lowerer, out: Tensor, x: Tensor) -> SSAValue | None:
    made = made_by(x, ttir.Matmul, ttir.Linear, ttir.Conv2d)
    if not made or not used_once(x) or (made.op is ttir.Conv2d and kind_of(out) is not ttir.Relu):
        return None
    b.stand_for(x.value.owner)  # type: ignore[arg-type]
    name = kind_of(out).name.removeprefix("ttir.")
    return (convolution if made.op is ttir.Conv2d else linear)(b, out, *made.operands, **made.settings, activation=name)


@lowers(ttir.MaxPool2d, ttir.AvgPool2d)
def pool(b: Lowerer, out: Tensor, x: Tensor, **settings: Any) -> SSAValue:
    taps = shapes.per_dimension(settings["kernel"], 2)
    op, window = window_settings(kind_of(out), x.shape[3], x.shape[3], taps, settings, b.precision)
    return b.make(op, [b.card(x, "bf16", ROW_MAJOR)], out, **window)


@lowers(ttir.Upsample2d)
def upsample(b: Lowerer, out: Tensor, x: Tensor, *, scale_factor: int | Shape, **_: Any) -> SSAValue:
    return b.make(ttnn.Upsample, [b.card(x, layout=ROW_MAJOR)], out, scale_factor=shapes.per_dimension(scale_factor, 2))
