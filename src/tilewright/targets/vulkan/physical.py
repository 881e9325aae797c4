"""Finds Vulkan's devices, and what each has. An emitted program has a copy of this file."""

import re
from functools import cache
from typing import Any

from tilewright.targets.gpu.replay import DriverError
from tilewright.targets.vulkan.features import Features

DRIVERS = "install your GPU's Vulkan driver, or Mesa's lavapipe to run on the CPU"
try:
    import vulkan as vk
except OSError:
    raise DriverError(
        f"there is no Vulkan loader (libvulkan.so.1)\n  hint: install libvulkan1, and {DRIVERS}"
    ) from None

__all__ = ["find", "vk"]
_VERSION_2, _VERSION_3 = (1 << 22 | minor << 12 for minor in (2, 3))
_MATRICES, _FLOAT_ATOMICS = "VK_KHR_cooperative_matrix", "VK_EXT_shader_atomic_float"
_SUBGROUPS = ["subgroupSizeControl", "computeFullSubgroups"]
_MATRIX_FLAGS = ["cooperativeMatrix", "vulkanMemoryModel", "vulkanMemoryModelDeviceScope", "shaderFloat16"]
#: By `VkShaderFloatControlsIndependence`: the widths of floats that can only have a mode together.
_TOGETHER = [(32,), (16, 64)], [(16,), (32,), (64,)], [(16, 32, 64)]
#: By `VkPhysicalDeviceType`: discrete first, then integrated, virtual and the CPU.
_PREFERENCE = 2, 1, 3, 4, 0
#: Before this release, lavapipe silently ends a loop after 65,535 turns.
_OLDEST_LAVAPIPE = 26


@cache
def instance() -> Any:
    application = vk.VkApplicationInfo(pApplicationName="tilewright", apiVersion=_VERSION_3)
    try:
        return vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)
    except vk.VkError as error:
        raise DriverError(f"there is no Vulkan driver ({type(error).__name__})\n  hint: {DRIVERS}") from None


def chained(first: Any, *others: Any) -> Any:
    """The caller keeps the others alive."""
    for before, each in zip((first, *others), others, strict=False):
        before.pNext = vk.ffi.addressof(each)
    return first


def _text(chars: Any) -> str:
    return str(vk.ffi.string(chars).decode(errors="replace"))


def _widths(properties: Any, mode: str, independence: int) -> tuple[int, ...]:
    groups = (x for x in _TOGETHER[independence] if all(getattr(properties, f"shader{mode}Float{bits}") for bits in x))
    return tuple(bits for group in groups for bits in group)


class Physical:
    def __init__(self, handle: Any) -> None:
        self.handle, self._basics = handle, vk.VkPhysicalDeviceProperties2()
        self._properties = (
            vk.VkPhysicalDeviceVulkan11Properties(),
            vk.VkPhysicalDeviceVulkan12Properties(),
            vk.VkPhysicalDeviceVulkan13Properties(),
        )
        version = vk.vkGetPhysicalDeviceProperties(handle).apiVersion
        #: How many of the versions from 1.1 on it describes.
        self._versions = 3 if version >= _VERSION_3 else 2 if version >= _VERSION_2 else 0
        vk.vkGetPhysicalDeviceProperties2(handle, chained(self._basics, *self._properties[: self._versions]))
        self.name, self.limits = _text(self._basics.properties.deviceName), self._basics.properties.limits
        self.rank, self.most_bytes = (
            _PREFERENCE.index(self._basics.properties.deviceType),
            self._properties[0].maxMemoryAllocationSize,
        )
        self._extensions = {each.extensionName for each in vk.vkEnumerateDeviceExtensionProperties(handle, None)}

    def _structures(self) -> dict[str, Any]:
        """Blank ones, for all the features that it can be asked about."""
        names = ["Features2", *(f"Vulkan1{n + 1}Features" for n in range(self._versions))]
        names += ["CooperativeMatrixFeaturesKHR"] * (_MATRICES in self._extensions)
        names += ["ShaderAtomicFloatFeaturesEXT"] * (_FLOAT_ATOMICS in self._extensions)
        made = {name: getattr(vk, f"VkPhysicalDevice{name}")() for name in names}
        chained(*made.values())
        return made

    def _flags(self, structures: dict[str, Any]) -> dict[str, Any]:
        """Maps each feature's name to the structure that has it."""
        holders = structures["Features2"].features, *list(structures.values())[1:]
        return {name: each for each in holders for name, _ in vk.ffi.typeof(each).fields}

    def _matrix(self) -> tuple[int, ...]:
        half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
        name, count = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", vk.ffi.new("uint32_t*")
        query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(instance(), name.encode()))
        query(self.handle, count, vk.ffi.NULL)
        found = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", [vk.VkCooperativeMatrixPropertiesKHR()] * count[0])
        query(self.handle, count, found)
        wanted = half, half, single, single, vk.VK_SCOPE_SUBGROUP_KHR
        shapes = [
            (x.MSize, x.NSize, x.KSize) for x in found if (x.AType, x.BType, x.CType, x.ResultType, x.scope) == wanted
        ]
        return max((each for each in shapes if all(size >= 8 and not size & size - 1 for size in each)), default=())

    def features(self) -> Features:
        limits, (first, second, third) = self.limits, self._properties
        mesa = re.match(r"Mesa (\d+)", _text(second.driverInfo))
        if not self._versions or not second.shaderSignedZeroInfNanPreserveFloat32:
            raise DriverError(
                f"{self.name} lacks Vulkan 1.2, or cannot keep infinity and NaN\n  hint: update its driver"
            )
        if second.driverID == vk.VK_DRIVER_ID_MESA_LLVMPIPE and mesa and int(mesa[1]) < _OLDEST_LAVAPIPE:
            hint = f"install Mesa {_OLDEST_LAVAPIPE} or later, such as conda-forge's mesa-lavapipe"
            raise DriverError(f"the lavapipe of {mesa[0]} may cut long loops short\n  hint: {hint}")
        vk.vkGetPhysicalDeviceFeatures2(self.handle, (structures := self._structures())["Features2"])
        has = {name for name, holder in self._flags(structures).items() if getattr(holder, name) == 1}
        shuffles = first.subgroupSupportedOperations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
        is_fixed = third.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
        subgroup = first.subgroupSize if shuffles and is_fixed and has >= set(_SUBGROUPS) else 1
        most = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        most = min(most, third.maxComputeWorkgroupSubgroups * subgroup) if subgroup > 1 else most
        denormals = _widths(second, "DenormPreserve", second.denormBehaviorIndependence)
        rounding = _widths(second, "RoundingModeRTE", second.roundingModeIndependence)
        is_cpu = self._basics.properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
        keeps_halves = 16 in rounding and (16 in denormals or is_cpu) and second.shaderSignedZeroInfNanPreserveFloat16
        return Features(
            subgroup=subgroup,
            most_threads=1 << most.bit_length() - 1,
            shared_bytes=limits.maxComputeSharedMemorySize,
            binding_bytes=min(1 << limits.maxStorageBufferRange.bit_length() - 1, 1 << 30),
            alignment=limits.minStorageBufferOffsetAlignment,
            most_bindings=min(limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers),
            storage=tuple(bits for bits in (8, 16) if f"storageBuffer{bits}BitAccess" in has),
            has_halves=bool("shaderFloat16" in has and keeps_halves),
            has_doubles=bool("shaderFloat64" in has and second.shaderSignedZeroInfNanPreserveFloat64),
            adds_floats_atomically="shaderBufferFloat32AtomicAdd" in has,
            denormals=denormals,
            rounding=rounding,
            matrix=self._matrix() if subgroup > 1 and has >= set(_MATRIX_FLAGS) else (),
            is_cpu=is_cpu,
        )

    def open(self, family: int, features: Features) -> Any:
        """A logical device with those features, and no other."""
        wanted = [f"storageBuffer{bits}BitAccess" for bits in features.storage] + _SUBGROUPS * (features.subgroup > 1)
        wanted += ["shaderFloat16"] * features.has_halves + ["shaderFloat64"] * features.has_doubles
        wanted += ["shaderBufferFloat32AtomicAdd"] * features.adds_floats_atomically + _MATRIX_FLAGS * bool(
            features.matrix
        )
        holders = self._flags(structures := self._structures())
        for name in wanted:
            setattr(holders[name], name, 1)
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])
        extensions = sorted({_MATRICES, _FLOAT_ATOMICS, "VK_KHR_portability_subset"} & self._extensions)
        wish = vk.VkDeviceCreateInfo(
            pNext=structures["Features2"], pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions
        )
        return vk.vkCreateDevice(self.handle, wish, None)


def find(index: int | None) -> Physical:
    """By default, the most powerful kind that there is."""
    try:
        found = list(map(Physical, vk.vkEnumeratePhysicalDevices(instance())))
    except vk.VkError:
        found = []
    if len(found) <= (index or 0):
        seen = ", ".join(f"{number} is {each.name}" for number, each in enumerate(found))
        raise DriverError(
            f"there is no Vulkan device {index}: {seen}" if found else f"there is no Vulkan device\n  hint: {DRIVERS}"
        )
    return min(found, key=lambda each: each.rank) if index is None else found[index]
