"""A program in AMDGPU assembly, and the device that runs it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.options import Group
from tilewright.runtime.saved import Saved
from tilewright.targets.amdgpu.chips import CHIPS
from tilewright.targets.gpu.artifact import GpuArtifact
from tilewright.targets.gpu.device import GpuDevice

if TYPE_CHECKING:
    from tilewright.targets.amdgpu.pipeline import Recipe


class AmdgpuDevice(GpuDevice):
    def find(self) -> Any:
        if self.is_simulated:
            from tilewright.targets.amdgpu.sim.kernel import SimulatedKernel
            from tilewright.targets.gpu.simulated import SimulatedGpu

            return SimulatedGpu(SimulatedKernel)
        from tilewright.targets.amdgpu.driver import open_gpu

        return open_gpu(int((self.name or "").partition(":")[2] or 0))


@dataclass
class AmdgpuArtifact(GpuArtifact):
    @property
    def identity(self) -> str:
        return repr((self.arch, self.options.given(Group.PRECISION)))

    @property
    def recipe(self) -> "Recipe":
        from tilewright.targets.amdgpu.pipeline import Recipe

        return Recipe(CHIPS[self.arch], **self.choices)

    def text(self, stage: str) -> str:
        return self.listing() if stage == "asm" else super().text(stage)

    def write_folder(self, source: Saved, folder: Path) -> None:
        from tilewright.targets.gpu.emit import source_of, write_numpy_folder

        files = {f"kernels/{each.symbol}.s": each for each in self.image.code}
        texts = {name: each.text for name, each in files.items()} | {"driver.py": source_of(__package__, "driver.py")}
        write_numpy_folder(self, source, folder, [[x.symbol, name, x.facts] for name, x in files.items()], texts)
