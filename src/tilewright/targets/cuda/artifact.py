"""A program for an NVIDIA GPU."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from tilewright.errors import DeviceError
from tilewright.options import Group
from tilewright.targets.cuda.assembler import toolchain
from tilewright.targets.cuda.finding import allows_tf32, find_gpu
from tilewright.targets.cuda.gpus import USUAL
from tilewright.targets.gpu.artifact import GpuArtifact
from tilewright.targets.schedules import Schedules

if TYPE_CHECKING:
    from tilewright.targets.cuda.pipeline import Recipe


def _arch_for(options: Any) -> str:
    with suppress(DeviceError):
        if not options.arch and options.device != "sim":
            return str(find_gpu(options.device).arch)
    return options.arch or USUAL


@dataclass
class CudaArtifact(GpuArtifact):
    tf32: bool
    assembles: bool

    @classmethod
    def of(cls, ttir: str, options: Any) -> Self:
        arch = _arch_for(options)
        return cls(ttir, options, Schedules.of(options, arch), arch, allows_tf32(), options.device != "sim")

    @property
    def identity(self) -> str:
        return repr((self.arch, self.tf32, self.assembles and toolchain(), self.options.given(Group.PRECISION)))

    @property
    def recipe(self) -> "Recipe":
        from tilewright.targets.cuda.pipeline import Recipe

        return Recipe(self.arch, self.assembles, tf32=self.tf32, **self.choices)

    def text(self, stage: str) -> str:
        return self.listing() if stage == "cuda_tile" else super().text(stage)
