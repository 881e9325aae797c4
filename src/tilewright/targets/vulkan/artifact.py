"""A program in SPIR-V, and the device that runs it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import xxhash

from tilewright.errors import DeviceError, needing
from tilewright.options import Group
from tilewright.runtime.saved import Saved
from tilewright.targets.gpu.artifact import GpuArtifact
from tilewright.targets.gpu.device import GpuDevice, as_our_errors
from tilewright.targets.schedules import Schedules
from tilewright.targets.vulkan.features import Features

if TYPE_CHECKING:
    from tilewright.targets.vulkan.pipeline import Recipe


class VulkanDevice(GpuDevice):
    def find(self) -> Any:
        with needing("vulkan", "running on a Vulkan device", DeviceError):
            from tilewright.targets.vulkan.driver import open_gpu

        index = (self.name or "").partition(":")[2]
        return open_gpu(int(index) if index else None)


def features_for(options: Any) -> tuple[Features, str]:
    """With a name for them."""
    if options.arch != "portable":
        with suppress(*(() if options.arch else [DeviceError])), as_our_errors():
            gpu = VulkanDevice(options.device).find()
            return gpu.features, f"{gpu.physical.name} {xxhash.xxh32_hexdigest(repr(gpu.features).encode())}"
    return Features(), "portable"


@dataclass
class VulkanArtifact(GpuArtifact):
    features: Features

    @classmethod
    def of(cls, ttir: str, options: Any) -> Self:
        features, name = features_for(options)
        return cls(ttir, options, Schedules.of(options, name), name, features)

    @property
    def identity(self) -> str:
        return repr((self.features, self.options.given(Group.PRECISION)))

    @property
    def recipe(self) -> "Recipe":
        from tilewright.targets.vulkan.pipeline import Recipe

        return Recipe(self.features, **self.choices)

    def write_folder(self, source: Saved, folder: Path) -> None:
        """Each kernel alone, and all of them as one module."""
        from tilewright.targets.gpu.emit import source_of, write_numpy_folder
        from tilewright.targets.vulkan.spirv.binary import binary

        (whole, names), code = self.recipe.combined(self.module()), self.image.code
        modules = {"model": binary(whole)} | {f"kernels/{each.symbol}": each.binary for each in code}
        data = {f"{stem}_{xxhash.xxh32_hexdigest(each)}.spv": each for stem, each in modules.items()}
        kernels = [[name, next(iter(data)), each.facts] for name, each in zip(names, code, strict=True)]
        texts = {name: source_of(__package__, name) for name in ("driver.py", "physical.py", "features.py")}
        write_numpy_folder(self, source, folder, kernels, texts, data)
