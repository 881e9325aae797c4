"""Each TTNN op as a call of Python's."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from tilewright.graph.to_torch.torch_ops import python_literal, type_name
from tilewright.ir import ttnn
from tilewright.ir.definition import TableOp
from tilewright.ir.ttnn import DRAM, HEIGHT, Held, held_of
from tilewright.ir.types import spec_of
from tilewright.targets.tenstorrent.demands import Site, site_of
from tilewright.targets.tenstorrent.demands.decoding import by_user
from tilewright.targets.tenstorrent.demands.images import padded_out_channels
from tilewright.targets.tenstorrent.demands.products import BANKS, in_l1, is_batched
from tilewright.targets.tenstorrent.emit.configs import Configs, call, dtype, scheme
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
    fields = {key: python_literal(value) for key, value in settings.items()} | spelled
    items = ", ".join(f"{key!r}: {value}" for key, value in fields.items())
    shared = "**" + configs.constant("CONV", f"{{{items}}}")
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
        if value != op.SETTINGS[key].default and key in _POSITIONAL:
            positional.append(python_literal(value))
        elif value != op.SETTINGS[key].default:
            keywords[key] = python_literal(value)
    is_plain_product = kind is ttnn.Linear and not operands[2]
    name = "matmul" if is_plain_product else _PATHS.get(kind, op.name.removeprefix("ttnn."))
    return call(f"ttnn.{name}", *positional, **keywords, **spelled)


def _from_banks(op: TableOp, site: Site, operands: Sequence[str | None], configs: Configs) -> str:
    """The shards in L1 have no names, so Python frees each when the call that takes it returns."""
    left, right = map(configs.memory, in_l1(site))
    product = _by_table(op, [call("ttnn.to_memory_config", operands[0], left), *operands[1:]], configs)
    return call("ttnn.to_memory_config", f"{product[:-1]}, memory_config={right})", configs.memory(site.out))


def _update_cache(site: Site, configs: Configs, cache: str, rows: str, positions: str) -> str:
    """ttnn counts the positions along their first dimension."""
    users, shards = site.out.shape[0], call("ttnn.to_memory_config", rows, configs.memory(by_user(site.operands[1])))
    flat = call("ttnn.reshape", positions, str((users,))) if users > 1 else positions
    return call("ttnn.experimental.paged_update_cache", cache, shards, update_idxs_tensor=flat)


def _attention(site: Site, configs: Configs, query: str, keys: str, values: str, positions: str) -> str:
    settings = dict(site.settings)
    config = call(
        "ttnn.SDPAProgramConfig",
        compute_with_storage_grid_size=settings["grid"][::-1],
        q_chunk_size=ttnn.TILE_SIDE,
        k_chunk_size=settings["chunk"],
        exp_approx_mode=False,
        max_cores_per_head_batch=settings["cores_per_head"],
    )
    keywords = {"cur_pos_tensor": positions, "scale": settings["scale"]}
    keywords["program_config"] = configs.constant("ATTENTION", config)
    keywords["compute_kernel_config"] = configs.compute(settings)
    return call("ttnn.transformer.scaled_dot_product_attention_decode", query, keys, values, **keywords)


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
    allocates = site.out and not is_view(op) and kind not in ttnn.IN_PLACE
    memory = configs.memory(site.out) if allocates and is_placed else None
    if kind in (ttnn.Conv2d, ttnn.PrepareConvWeights, ttnn.PrepareConvBias):
        return _convolution(op, operands, configs, memory)
    format, laid_out = dtype(held.format), layout(held.layout)
    special = {
        ttnn.UpdateCache: partial(_update_cache, site, configs),
        ttnn.DecodeAttention: partial(_attention, site, configs),
        ttnn.Copy: lambda target, x: call("ttnn.copy", x, target),
        ttnn.ToDevice: lambda x: call("upload", x, "device", format, laid_out),
        ttnn.FromDevice: lambda x: call("download", x, str(shape), type_name(element)),
        ttnn.Shard: lambda x: call("shard", x, str(settings["dims"])),
        ttnn.Unshard: lambda x: call("unshard", x, str(settings["dims"])),
        ttnn.ToLayout: lambda x: call(op.name, x, laid_out),
        ttnn.Typecast: lambda x: call(op.name, x, format),
        ttnn.Reshape: lambda x: call(op.name, x, str(shape)),
        ttnn.Full: lambda: call(
            op.name, str(shape), python_literal(settings["fill_value"]), dtype=format, layout=laid_out, device="device"
        ),
        ttnn.Where: lambda test, a, b: call(
            op.name, test, a or python_literal(settings["true_scalar"]), b or python_literal(settings["false_scalar"])
        ),
        ttnn.Concat: lambda *parts: call(op.name, f"[{', '.join(parts)}]", dim=settings["dim"]),
        ttnn.Pad: lambda x: call(
            op.name, x, str(list(pairwise(settings["padding"]))[::2]), value=python_literal(settings["value"])
        ),
        ttnn.Embedding: lambda indices, table: call(op.name, indices, table, layout=laid_out),
        ttnn.GenericOp: lambda *tensors: call(configs.launchers[settings["program"]], "device", *tensors),
        ttnn.Gather: lambda x, indices: call(op.name, x, str(settings["dim"]), indices),
    }
    text: str = special[kind](*operands) if kind in special else _by_table(op, operands, configs)  # type: ignore[operator]
    return f"{text[:-1]}, memory_config={memory})" if memory else text
