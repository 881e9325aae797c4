"""A program for a GPU: its kernels, from the cache or else from the compiler, which is imported only then."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from tilewright.errors import DeviceError
from tilewright.options import Group
from tilewright.runtime.saved import Saved
from tilewright.targets.cuda.assembler import toolchain
from tilewright.targets.cuda.finding import allows_tf32, find_gpu
from tilewright.targets.cuda.gpus import USUAL
from tilewright.targets.cuda.image import Image
from tilewright.targets.cuda.replay import MAIN
from tilewright.targets.interface import Unit
from tilewright.targets.scheduled import ScheduledArtifact
from tilewright.targets.schedules import Schedules

if TYPE_CHECKING:
    from tilewright.targets.cuda.pipeline import Recipe


def _arch_for(options: Any) -> str:
    with suppress(DeviceError):
        if not options.arch and options.device != "sim":
            return str(find_gpu(options.device).arch)
    return options.arch or USUAL


@dataclass
class CudaArtifact(ScheduledArtifact[Image]):
    arch: str
    tf32: bool
    assembles: bool
    image_type = Image

    @classmethod
    def of(cls, unit: Unit, options: Any) -> Self:
        arch = _arch_for(options)
        made = cls(unit.ttir, options, Schedules.of(options, arch), arch, allows_tf32(), options.device != "sim")
        made.image = made.fetch_or_compile(unit.take_module)
        return made

    @property
    def identity(self) -> str:
        return repr((self.arch, self.tf32, self.assembles and toolchain(), self.options.given(Group.PRECISION)))

    @property
    def recipe(self) -> "Recipe":
        from tilewright.targets.cuda.pipeline import Recipe

        return Recipe(self.arch, self.assembles, self.tf32, self.options.weight_dtype, self.schedules, self.options)

    def text(self, stage: str) -> str:
        return "\n".join(kernel.text for kernel in self.image.code) if stage == "cuda_tile" else super().text(stage)

    def summary(self, source: Saved) -> tuple[dict[str, Any], str]:
        plan, (facts, words) = self.image.settled_plan(), self.sizes(source)
        launches = len(plan["routines"][MAIN]["steps"])
        facts |= {"arch": self.arch, "kernels": len(self.image.code), "launches": launches, "flops": plan["flops"]}
        return facts, f"{launches:,} launches for {self.arch}, {words}"
