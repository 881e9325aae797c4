"""An AMD GPU as a target."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from tilewright.options import Group, choice, option
from tilewright.targets.amdgpu.chips import CHIPS, USUAL
from tilewright.targets.gpu.target import NO_SPARSE, NO_WIDE_ATOMICS, GpuOptions, GpuTarget, Lack, devices
from tilewright.targets.interface import Device

if TYPE_CHECKING:
    from tilewright.targets.gpu.artifact import GpuArtifact


@attrs.frozen(kw_only=True, slots=False)
class AmdgpuOptions(GpuOptions):
    arch: str = option(Group.TARGET, choice(*CHIPS), USUAL, "The architecture.")
    device: str | None = option(
        Group.RUN, devices("sim", "hip"), None, "What runs a call: by default, the first GPU.", saved=False
    )


class Amdgpu(GpuTarget):
    title = "an AMD GPU"
    options = AmdgpuOptions
    translations = "threads", "amdgcn", "asm"

    def artifact(self, ttir: str, options: AmdgpuOptions) -> "GpuArtifact":
        from tilewright.targets.amdgpu.artifact import AmdgpuArtifact
        from tilewright.targets.schedules import Schedules

        return AmdgpuArtifact(ttir, options, Schedules.of(options, options.arch), options.arch)

    def lacks(self, options: AmdgpuOptions) -> Sequence[Lack]:
        return [NO_SPARSE, NO_WIDE_ATOMICS]

    def device(self, options: AmdgpuOptions) -> Device:
        from tilewright.targets.amdgpu.artifact import AmdgpuDevice

        return AmdgpuDevice(options.device)
