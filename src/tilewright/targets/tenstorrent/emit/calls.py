"""Each TTNN op as a call of Python's."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.graph.to_torch.torch_ops import type_name
from tilewright.ir import ttnn
from tilewright.ir.definition import TableOp
from tilewright.ir.ttnn import DRAM, HEIGHT, Held, held_of
from tilewright.ir.types import spec_of
from tilewright.targets.tenstorrent.demands import Site, site_of
from tilewright.targets.tenstorrent.demands.banks import BANKS, in_l1
from tilewright.targets.tenstorrent.demands.images import padded_out_channels
from tilewright.targets.tenstorrent.demands.products import is_batched
from tilewright.targets.tenstorrent.emit.configs import Configs, call, dtype, scheme
from tilewright.targets.tenstorrent.emit.decoding import DECODING_CALLS
from tilewright.targets.tenstorrent.memory.lifetimes import is_view

_PATHS = {
    ttnn.Attention: "transformer.scaled_dot_product_attention",
    ttnn.RotaryEmbedding: "experimental.rotary_embedding",
}
# The settings that follow the operands with no keyword.
_POSITIONAL = {"scalar", "negative_slope", "dims", "repeats", "starts", "ends", "steps", "scale_factor"}
_POOLS = (ttnn.MaxPool2d, ttnn.AvgPool2d)
# Unless told otherwise, these leave their results sharded. The others follow their operands.
_SHARDING = (ttnn.Conv2d, *_POOLS, ttnn.Upsample)


def _value(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return "torch.nan" if math.isnan(value) else "torch.inf" if value > 0 else "-torch.inf"
    return repr(value)


def layout(name: str) -> str:
    return f"ttnn.{name.upper()}_LAYOUT"


def _convolution(op: TableOp, operands: Sequence[str | None], configs: Configs, memory: str | None) -> str:
    """A convolution and the preparing of its weights must agree, so they share its settings."""
    settings = op.settings
    if isinstance(op, ttnn.PrepareConvBias):
        width = str(padded_out_channels(settings))
        return call("prepare_conv_bias", operands[0], "device", dtype(settings["weights_dtype"]), width)
    own = {key: settings.pop(key) for key in ("has_bias", "input_dtype", "input_layout") if key in settings}
    spelled = configs.convolution(settings, own.get("input_layout") or held_of(op.operands[0]).layout)  # type: ignore[union-attr]
    fields = {key: _value(value) for key, value in settings.items()} | spelled
    shared = "**" + configs.constant(
        "CONV", "{" + ", ".join(f"{key!r}: {value}" for key, value in fields.items()) + "}"
    )
    if isinstance(op, ttnn.Conv2d):
        tensors = dict(zip(("input_tensor", "weight_tensor", "bias_tensor"), operands, strict=True))
        return call("ttnn.conv2d", **tensors, device="device", memory_config=memory)[:-1] + f", {shared})"
    given = dtype(own["input_dtype"]), layout(own["input_layout"])
    return call("prepare_conv_weights", operands[0], "device", *given, f"has_bias={own['has_bias']}", shared)


def _by_table(op: TableOp, operands: Sequence[str | None], configs: Configs) -> str:
    kind, settings, positional, keywords = type(op), op.settings, [], dict[str, object]()
    for name, operand in zip(op.OPERANDS, operands, strict=True):
        if name.endswith("?") and kind not in ttnn.BINARY.values():
            keywords[name[:-1]] = operand
        else:
            positional.append(operand)
    spelled: dict[str, object] = {}
    settings.pop("mesh", None)  # it is the device's
    if kind is ttnn.Linear:
        spelled["program_config"] = configs.matmul(settings, is_batched=is_batched(site_of(op, configs.chip)))
    if kind in _POOLS:
        spelled |= {"config_tensor_in_dram": True, "applied_shard_scheme": scheme(HEIGHT)}
        spelled["reallocate_halo_output"] = False
    if "math_fidelity" in settings:
        spelled["compute_kernel_config"] = configs.compute(settings)
    for key, value in settings.items():
        if value != op.SETTINGS[key].default:
            positional.append(_value(value)) if key in _POSITIONAL else keywords.update({key: _value(value)})
    is_plain_product = kind is ttnn.Linear and not operands[2]
    name = "matmul" if is_plain_product else _PATHS.get(kind, op.name.removeprefix("ttnn."))
    return call(f"ttnn.{name}", *positional, **keywords, **spelled)


def _from_banks(op: TableOp, site: Site, operands: Sequence[str | None], configs: Configs) -> str:
    """The shards in L1 have no names, so Python frees each when the call that takes it returns."""
    left, right = map(configs.memory, in_l1(site))
    product = _by_table(op, [call("ttnn.to_memory_config", operands[0], left), *operands[1:]], configs)
    return call("ttnn.to_memory_config", f"{product[:-1]}, memory_config={right})", configs.memory(site.out))


def call_for(op: TableOp, operands: Sequence[str | None], configs: Configs) -> str:
    """``operands`` has each one's Python, and None for an optional one that is absent."""
    kind, settings = type(op), op.settings
    if not op.results:
        return call(op.name, *operands)
    (shape, element), held = spec_of(op.results[0]), held_of(op.results[0]) or Held("bf16")
    site = site_of(op, configs.chip)
    if settings.get("split") == BANKS:
        return _from_banks(op, site, operands, configs)
    is_placed = kind in _SHARDING or held.banks or any(each.place != DRAM for each in site.buffers)
    memory = (
        configs.memory(site.out) if site.out and is_placed and not is_view(op) and kind not in ttnn.IN_PLACE else None
    )
    if kind in (ttnn.Conv2d, ttnn.PrepareConvWeights, ttnn.PrepareConvBias):
        return _convolution(op, operands, configs, memory)
    special = {
        **dict.fromkeys(DECODING_CALLS, lambda *tensors: DECODING_CALLS[kind](site, configs, *tensors)),
        ttnn.ToDevice: lambda x: call("upload", x, "device", dtype(held.format), layout(held.layout)),
        ttnn.FromDevice: lambda x: call("download", x, str(shape), type_name(element)),
        ttnn.Shard: lambda x: call("shard", x, str(settings["dims"])),
        ttnn.Unshard: lambda x: call("unshard", x, str(settings["dims"])),
        ttnn.ToLayout: lambda x: call(op.name, x, layout(held.layout)),
        ttnn.Typecast: lambda x: call(op.name, x, dtype(held.format)),
        ttnn.Reshape: lambda x: call(op.name, x, str(shape)),
        ttnn.Full: lambda: call(
            op.name,
            str(shape),
            _value(settings["fill_value"]),
            dtype=dtype(held.format),
            layout=layout(held.layout),
            device="device",
        ),
        ttnn.Where: lambda test, a, b: call(
            op.name, test, a or _value(settings["true_scalar"]), b or _value(settings["false_scalar"])
        ),
        ttnn.Concat: lambda *parts: call(op.name, f"[{', '.join(parts)}]", dim=settings["dim"]),
        ttnn.Pad: lambda x: call(
            op.name,
            x,
            str(list(zip(settings["padding"][::2], settings["padding"][1::2], strict=True))),
            value=_value(settings["value"]),
        ),
        ttnn.Embedding: lambda indices, table: call(op.name, indices, table, layout=layout(held.layout)),
        ttnn.GenericOp: lambda *tensors: call(configs.launchers[settings["program"]], "device", *tensors),
        ttnn.Gather: lambda x, indices: call(op.name, x, str(settings["dim"]), indices),
    }
    text: str = special[kind](*operands) if kind in special else _by_table(op, operands, configs)  # type: ignore[operator]
    return f"{text[:-1]}, memory_config={memory})" if memory else text
