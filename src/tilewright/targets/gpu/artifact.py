"""A program for a GPU: its kernels, from the cache or else from the compiler, which is imported only then."""

from dataclasses import dataclass
from typing import Any

from tilewright.runtime.saved import Saved
from tilewright.targets.gpu.image import Image
from tilewright.targets.gpu.replay import MAIN
from tilewright.targets.scheduled import ScheduledArtifact


@dataclass
class GpuArtifact(ScheduledArtifact[Image]):
    #: Names what it is for, in messages and in the tuning file.
    arch: str
    image_type = Image

    @property
    def choices(self) -> dict[str, Any]:
        """The keywords that every `GpuRecipe` takes."""
        return {"weight_dtype": self.options.weight_dtype, "chosen": self.schedules, "options": self.options}

    def listing(self) -> str:
        return "\n".join(kernel.text for kernel in self.image.code)

    def summary(self, source: Saved) -> tuple[dict[str, Any], str]:
        plan, (facts, words) = self.image.settled_plan(), self.sizes(source)
        launches = len(plan["routines"][MAIN]["steps"])
        facts |= {"arch": self.arch, "kernels": len(self.image.code), "launches": launches, "flops": plan["flops"]}
        return facts, f"{launches:,} launches for {self.arch}, {words}"
