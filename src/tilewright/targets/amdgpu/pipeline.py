"""From threads to assembly, for one chip."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from tilewright.dtypes import BF16, F16, F32
from tilewright.ir import thread
from tilewright.ir.definition import decode
from tilewright.ir.functions import make_function
from tilewright.ir.text import to_text
from tilewright.loops.blocks.policy import BlockPolicy
from tilewright.loops.blocks.schedules import GpuModel
from tilewright.loops.threads.functions import expand
from tilewright.loops.threads.machine import Machine, MatrixUnit
from tilewright.targets.amdgpu.assembly import assemble
from tilewright.targets.amdgpu.chips import SHARED_BYTES, Chip
from tilewright.targets.amdgpu.select import select
from tilewright.targets.gpu.image import Kernel
from tilewright.targets.gpu.threaded import ThreadedRecipe

_THREADS, _MOST_BUFFERS = 256, 32
# A sum of terms has no order, so a lane takes neighbouring terms, whatever the instruction calls them. On RDNA the
# columns are dealt out so that a lane's sums are neighbours too.
_MFMA = (16, 16, 16), "r0 r1 r2 r3 t2 t3", "c0 c1 c2 c3 t2 t3", "r0 r1 r2 r3 c2 c3"
_WMMA = (16, 16, 16), "r0 r1 r2 r3 -", "c3 c0 c1 c2 -", "r0 r1 r2 r3 c3"
_UNITS = {
    "gfx942": (
        MatrixUnit("v_mfma_f32_16x16x4_f32", F32, *_MFMA, terms=1),
        *(MatrixUnit(f"v_mfma_f32_16x16x16_{each}", each, *_MFMA, terms=4) for each in (F16, BF16)),
    ),
    "gfx1100": tuple(MatrixUnit(f"v_wmma_f32_16x16x16_{each}", each, *_WMMA, terms=16) for each in (F16, BF16)),
}


@dataclass(frozen=True)
class Recipe(ThreadedRecipe):
    chip: Chip
    policy = BlockPolicy(partial(expand, fuses=True, own={"math.exp"}), _MOST_BUFFERS)

    @cached_property
    def machine(self) -> Machine:
        return Machine(self.chip.wave, self.chip.wave, _THREADS, SHARED_BYTES, units=_UNITS[self.chip.name])

    @cached_property
    def model(self) -> GpuModel:
        """A thread holds up to 64 sums, and two blocks fit in shared memory."""
        chip, warps = self.chip, _THREADS // self.chip.wave
        model = GpuModel(chip.compute_units, SHARED_BYTES, 2048 if chip.is_cdna else 512, warps, 64 * chip.wave)
        model = model._replace(plain_warps=warps // 2, single_flops=256 * chip.is_cdna, stages=2.5, plain_stages=6)
        return model._replace(most_terms=64, takes_occupancy=False)

    def spell(self, kernel: func.FuncOp, sizes: Sequence[str]) -> Kernel:
        counts = {
            "threads": decode(kernel.attributes[thread.THREADS]),
            "buffers": len(kernel.args),
            "sizes": len(sizes),
        }
        return assemble(select(kernel, self.chip, sizes), kernel.sym_name.data, self.chip, **counts)

    def text(self, module: ModuleOp, stage: str) -> str:
        if stage != "amdgcn":
            return super().text(module, stage)
        with self.planned(module) as planner:
            kernels, sizes = self.threads(planner)
            return to_text(ModuleOp([make_function(x.sym_name.data, select(x, self.chip, sizes), []) for x in kernels]))
