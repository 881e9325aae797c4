"""The configs that calls share, each spelled once as a constant of the emitted module."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tilewright.ir.chips import Chip
from tilewright.ir.ttnn import BLOCK, FIDELITIES, FORMATS, HEIGHT, TILE_SIDE, WIDTH, Place
from tilewright.targets.tenstorrent.buffers import Buffer, divide_up
from tilewright.targets.tenstorrent.demands.images import conv_grid, conv_window
from tilewright.targets.tenstorrent.demands.layouts import largest_divisor
from tilewright.targets.tenstorrent.demands.products import BANKS, BATCH, Tiling

_MATMULS = {BLOCK: "MultiCast", HEIGHT: "MultiCast1D", WIDTH: "MultiCast1D", BATCH: ""}


def call(function: str, *positional: str | None, **keywords: object) -> str:
    named = (f"{key}={value}" for key, value in keywords.items() if value is not None)
    return f"{function}({', '.join([*filter(None, positional), *named])})"


def dtype(format: str) -> str:
    return f"ttnn.{FORMATS[format].python}"


def scheme(split: str) -> str:
    return f"ttnn.TensorMemoryLayout.{split.upper()}"


def _activation(name: str | None) -> str | None:
    exact = ", 0.0" * (name == "gelu")  # its parameter asks for the approximation
    return name and f"ttnn.UnaryWithParam(ttnn.UnaryOpType.{name.upper()}{exact})"


class Configs(NamedTuple):
    """Those methods that take an op's settings remove the ones that they spell."""

    #: Gives the name of a constant, for a stem and the constant's Python.
    constant: Callable[[str, str], str]
    chip: Chip
    #: The function that launches each tile kernel, by its text.
    launchers: Mapping[str, str]

    def _cores(self, place: Place) -> str:
        if place.kind == BLOCK:
            cores = f"ttnn.CoreRangeSet({{ttnn.CoreRange((0, 0), ({place.columns - 1}, {place.rows - 1}))}})"
            return self.constant(f"CORES_{place.rows}X{place.columns}", cores)
        count, grid = place.rows * place.columns, f"ttnn.CoreCoord({self.chip.columns}, {self.chip.rows})"
        return self.constant(f"CORES_{count}", call("ttnn.num_cores_to_corerangeset", str(count), grid, row_wise=True))

    def _in_banks(self, buffer: Buffer) -> str:
        banks, (rows, columns) = buffer.held.banks, buffer.tile_grid
        shape = rows * TILE_SIDE, divide_up(columns, banks) * TILE_SIDE
        cores = self.constant("BANKS", f"ttnn.CoreRangeSet({{ttnn.CoreRange((0, 0), ({banks - 1}, 0))}})")
        spec = call("ttnn.ShardSpec", cores, str(shape), "ttnn.ShardOrientation.ROW_MAJOR")
        config = call("ttnn.MemoryConfig", scheme(WIDTH), "ttnn.BufferType.DRAM", spec)
        return self.constant("DRAM_SHARDS_{}X{}".format(*shape), config)

    def memory(self, buffer: Buffer) -> str:
        place = buffer.place
        if buffer.held.banks:
            return self._in_banks(buffer)
        if not place.is_sharded:
            return self.constant(place.kind.upper(), f"ttnn.{place.kind.upper()}_MEMORY_CONFIG")
        spec = call("ttnn.ShardSpec", self._cores(place), str(buffer.shard_shape), "ttnn.ShardOrientation.ROW_MAJOR")
        name = "{}_SHARDS_{}X{}".format(place.kind.partition("_")[0].upper(), *buffer.shard_shape)
        return self.constant(name, call("ttnn.MemoryConfig", scheme(place.kind), "ttnn.BufferType.L1", spec))

    def compute(self, settings: dict[str, Any]) -> str:
        fidelity, wide = settings.pop("math_fidelity"), settings.pop("fp32_dest_acc_en")
        keywords = {"math_fidelity": f"ttnn.MathFidelity.{FIDELITIES[fidelity]}", "math_approx_mode": False}
        config = call("ttnn.WormholeComputeKernelConfig", **keywords, fp32_dest_acc_en=wide, packer_l1_acc=True)
        return self.constant(f"{fidelity.upper()}{'_FP32' * wide}", config)

    def matmul(self, settings: dict[str, Any], *, is_batched: bool) -> str:
        split, (rows, columns), per_core, (height, width, step) = (settings.pop(name) for name in Tiling._fields)
        del settings["streams"]
        if split == BANKS:
            sizes = {"in0_block_w": step, "per_core_M": 1, "per_core_N": per_core[1]}
            name, activation = "ttnn.MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig", settings.pop("activation")
            return self.constant("MATMUL", call(name, **sizes, fused_activation=_activation(activation)))
        room = 4 if settings["fp32_dest_acc_en"] else 8  # tiles in half of Dst
        across = largest_divisor(width, room)
        down = largest_divisor(height, room // across) if across == width else 1
        keywords: dict[str, object] = {"compute_with_storage_grid_size": (columns, rows)}
        keywords |= {"per_core_M": per_core[0], "per_core_N": per_core[1]}
        keywords |= {"in0_block_w": step, "out_subblock_h": down, "out_subblock_w": across}
        if split != BATCH:
            keywords |= {"out_block_h": height, "out_block_w": width, "fuse_batch": not is_batched}
            keywords |= {"transpose_mcast": False} if split == BLOCK else {"mcast_in0": split == WIDTH}
            keywords["fused_activation"] = _activation(settings.pop("activation"))
        return self.constant("MATMUL", call(f"ttnn.MatmulMultiCoreReuse{_MATMULS[split]}ProgramConfig", **keywords))

    def convolution(self, settings: dict[str, Any], layout: str) -> dict[str, str]:
        keywords = {
            "weights_dtype": dtype(settings.pop("weights_dtype")),
            "activation": _activation(settings.pop("activation")),
            "config_tensors_in_dram": True,  # L1 has room for the tables of only a few convolutions
            "enable_kernel_stride_folding": False,  # it would overlook groups, and change what is allocated
        }
        split, slices = settings["split"], settings["slices"]
        keywords |= {"shard_layout": scheme(split), "act_block_h_override": 32 * settings["block_height"]}
        keywords["reallocate_halo_output"] = False
        sliced = call("ttnn.Conv2dSliceConfig", slice_type="ttnn.Conv2dDRAMSliceHeight", num_slices=slices)
        slicing = sliced if slices > 1 else "ttnn.Conv2dL1FullSliceConfig"
        if slices == 1:  # on a card with more cores, ttnn would otherwise take them
            place = Place(split, *conv_grid(settings, layout, conv_window(settings).pixels)[:2])
            keywords |= {"override_sharding_config": True, "core_grid": self._cores(place)}
        for name in ("split", "grid", "block_height", "slices"):
            del settings[name]
        config = self.constant("CONV_CONFIG", call("ttnn.Conv2dConfig", **keywords))
        return {"compute_config": self.compute(settings), "conv_config": config, "slice_config": slicing}
