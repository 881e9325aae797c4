"""From threads to SPIR-V, for a device with certain features."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from tilewright.dtypes import F16
from tilewright.ir.text import to_text
from tilewright.loops.blocks.policy import BlockPolicy
from tilewright.loops.blocks.schedules import GpuModel
from tilewright.loops.threads.functions import expand
from tilewright.loops.threads.machine import Machine, MatrixUnit
from tilewright.targets.gpu.image import Kernel
from tilewright.targets.gpu.threaded import ThreadedRecipe
from tilewright.targets.vulkan.buffers import MOST_PUSHED
from tilewright.targets.vulkan.features import Features
from tilewright.targets.vulkan.lower import module_of
from tilewright.targets.vulkan.spirv.binary import binary
from tilewright.targets.vulkan.spirv.combine import combine

# Vulkan does not tell how many multiprocessors there are, so this is a middling GPU.
_MULTIPROCESSORS, _FEWEST_THREADS, _MOST_THREADS = 32, 32, 256


@dataclass(frozen=True)
class Recipe(ThreadedRecipe):
    features: Features

    @cached_property
    def machine(self) -> Machine:
        has = self.features
        units = (MatrixUnit("cooperative", F16, has.matrix),) if has.matrix else ()  # type: ignore[arg-type]
        fewest, most = max(has.subgroup, _FEWEST_THREADS), min(has.most_threads, _MOST_THREADS)
        fewest, most = (max(has.subgroup, 4),) * 2 if has.is_cpu else (fewest, most)
        return Machine(has.subgroup, fewest, most, has.shared_bytes, not has.is_cpu, has.has_halves, units)

    @cached_property
    def model(self) -> GpuModel:
        """On a CPU a block is one vector of threads, so that it needs no barrier."""
        threads, has = self.machine.most_threads, self.features
        model = GpuModel(_MULTIPROCESSORS, has.shared_bytes, 1024 if has.matrix else 128, 4, 8 * threads, plain_warps=4)
        model = model._replace(stages=1.5, plain_stages=1.5, most_terms=32, takes_occupancy=False)
        if not has.is_cpu:
            return model._replace(map_tile=4 * threads, fold_tile=16 * threads)
        model = model._replace(map_tile=8 * threads, fold_tile=16 * threads, sums_per_warp=128 * threads)
        return model._replace(multiprocessors=4, fewest_lanes=4, most_terms=4)

    @cached_property
    def policy(self) -> BlockPolicy:
        most = min(self.features.most_bindings, 3 * MOST_PUSHED)  # each may take a byte of the push constants
        return BlockPolicy(partial(expand, fuses=False), most, self.features.binding_bytes)

    def spell(self, kernel: func.FuncOp, sizes: Sequence[str]) -> Kernel:
        module, facts = module_of(kernel, self.features, sizes)
        return Kernel(kernel.sym_name.data, "", binary=binary(module), facts=facts)

    def combined(self, module: ModuleOp) -> tuple[Operation, list[str]]:
        """All the program's kernels as one module, and the entry point of each."""
        with self.planned(module) as planner:
            kernels, sizes = self.threads(planner)
            whole, names = combine(module_of(each, self.features, sizes)[0] for each in kernels)
        return whole, [renaming[name] for name, renaming in zip(planner.kernels, names, strict=True)]

    def text(self, module: ModuleOp, stage: str) -> str:
        return to_text(self.combined(module)[0]) if stage == "spirv" else super().text(module, stage)
