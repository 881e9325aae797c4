"""An NVIDIA GPU as a target."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from tilewright.options import Group, choice, option
from tilewright.runtime.saved import Saved
from tilewright.targets.cuda.gpus import GPUS, USUAL
from tilewright.targets.gpu.target import GpuOptions, GpuTarget, devices
from tilewright.targets.interface import Device

if TYPE_CHECKING:
    from tilewright.ir.passes import Stage
    from tilewright.targets.gpu.artifact import GpuArtifact


@attrs.frozen(kw_only=True, slots=False)
class CudaOptions(GpuOptions):
    arch: str | None = option(
        Group.TARGET, choice(*GPUS), None, f"The architecture: by default this GPU's, or else `{USUAL}`.", saved=False
    )
    device: str | None = option(
        Group.RUN, devices("sim", "cuda"), None, "What runs a call: by default, torch's current GPU.", saved=False
    )


class Cuda(GpuTarget):
    title = "a GPU"
    options = CudaOptions
    translations = ("cuda_tile",)
    shares_memory = True
    tensor_device = "cuda"

    def pipeline(self, options: CudaOptions) -> "list[Stage]":
        from tilewright.targets.cuda.pipeline import Recipe

        return Recipe(options.arch or USUAL, weight_dtype=options.weight_dtype, options=options).pipeline()

    def artifact(self, ttir: str, options: CudaOptions) -> "GpuArtifact":
        from tilewright.targets.cuda.artifact import CudaArtifact

        return CudaArtifact.of(ttir, options)

    def device(self, options: CudaOptions) -> Device:
        from tilewright.targets.cuda.device import CudaDevice

        return CudaDevice(options.device)

    def write_folder(self, artifact: Any, source: Saved, path: Path) -> None:
        from tilewright.targets.cuda.emit import emit_folder

        emit_folder(artifact, source, path)

    def is_rough(self) -> bool:
        from tilewright.targets.cuda.finding import allows_tf32

        return allows_tf32()
