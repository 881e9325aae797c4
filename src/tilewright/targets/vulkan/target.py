"""A Vulkan device as a target."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from tilewright.options import Group, choice, option
from tilewright.targets.gpu.target import NO_DOUBLES, NO_SPARSE, NO_WIDE_ATOMICS, GpuOptions, GpuTarget, Lack, devices
from tilewright.targets.interface import Device

if TYPE_CHECKING:
    from tilewright.targets.gpu.artifact import GpuArtifact


@attrs.frozen(kw_only=True, slots=False)
class VulkanOptions(GpuOptions):
    arch: str | None = option(
        Group.TARGET,
        choice("native", "portable"),
        None,
        "Whether to use all that this device has, or only what any has. By default `native`, if there is a device.",
        saved=False,
    )
    device: str | None = option(
        Group.RUN, devices("vulkan"), None, "What runs a call: by default, the most powerful kind of GPU.", saved=False
    )


class Vulkan(GpuTarget):
    title = "a Vulkan device"
    options = VulkanOptions
    translations = "threads", "spirv"

    def artifact(self, ttir: str, options: VulkanOptions) -> "GpuArtifact":
        from tilewright.targets.vulkan.artifact import VulkanArtifact

        return VulkanArtifact.of(ttir, options)

    def lacks(self, options: VulkanOptions) -> Sequence[Lack]:
        from tilewright.targets.vulkan.artifact import features_for

        return [NO_SPARSE, NO_WIDE_ATOMICS, *([] if features_for(options)[0].has_doubles else [NO_DOUBLES])]

    def device(self, options: VulkanOptions) -> Device:
        from tilewright.targets.vulkan.artifact import VulkanDevice

        return VulkanDevice(options.device)
