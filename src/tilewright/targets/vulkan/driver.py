"""One device, through Vulkan. An emitted program has a copy of this file, so it needs only the package vulkan.

Work gathers in command buffers, which are submitted together when a call ends or something is to be read. So there are
no streams. A span's address is its buffer's serial number, above its offset.
"""

import itertools
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from tilewright.targets.gpu.replay import ALIGNMENT, NOTHING, DriverError, Launch, OutOfMemoryError, Span
from tilewright.targets.vulkan.features import Features
from tilewright.targets.vulkan.physical import find, vk

_OFFSET_BITS, _STAGING_BYTES, _PUSHED_BYTES, _FOREVER = 40, 16 << 20, 128, (1 << 64) - 1
_COMPUTE, _STORAGE = vk.VK_SHADER_STAGE_COMPUTE_BIT, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_MAPPED = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_STAGES = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_READS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_HOST_READ_BIT
_FULL_SUBGROUPS = 2  # VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT, which the package lacks
_BARRIER = vk.VkMemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=_WRITES | _READS)
_LOST = "the Vulkan device is lost\n  hint: start the process again; a kernel may have run past the system's time limit"


class _Held:
    """Something of the driver's, which is given back once this is dropped."""

    def __init__(self, gpu: "Gpu", handle: Any, release: Callable[..., None], *needs: Any) -> None:
        self.handle, self.needs = handle, needs
        weakref.finalize(self, release, gpu.device, handle, None).atexit = False


class _Commands:
    """A command buffer, in which each command waits for the last."""

    def __init__(self, gpu: "Gpu") -> None:
        wish = vk.VkCommandPoolCreateInfo(queueFamilyIndex=gpu.family)
        self._gpu, self._pool = gpu, _Held(gpu, vk.vkCreateCommandPool(gpu.device, wish, None), vk.vkDestroyCommandPool)
        wish = vk.VkCommandBufferAllocateInfo(commandPool=self._pool.handle, commandBufferCount=1)
        (self.handle,), self._used = vk.vkAllocateCommandBuffers(gpu.device, wish), list[Any]()
        vk.vkBeginCommandBuffer(self.handle, vk.VkCommandBufferBeginInfo())

    def _barrier(self) -> None:
        null, later = vk.ffi.NULL, _STAGES | vk.VK_PIPELINE_STAGE_HOST_BIT
        vk.lib.vkCmdPipelineBarrier(self.handle, _STAGES, later, 0, 1, vk.ffi.addressof(_BARRIER), 0, null, 0, null)

    def copy(self, source: Span, target: Span) -> None:
        region = vk.ffi.new("VkBufferCopy*", [_offset(source), _offset(target), source.nbytes])
        vk.lib.vkCmdCopyBuffer(self.handle, source.owner.handle, target.owner.handle, 1, region)
        self._used += [source, target]
        self._barrier()

    def _sets(self, launches: Sequence[Launch]) -> Any:
        device, layouts = self._gpu.device, [each.kernel.layouts[0].handle for each in launches]
        size = vk.VkDescriptorPoolSize(_STORAGE, sum(sum(each.kernel.pieces) for each in launches))
        pool = vk.vkCreateDescriptorPool(
            device, vk.VkDescriptorPoolCreateInfo(maxSets=len(layouts), pPoolSizes=[size]), None
        )
        self._used += [_Held(self._gpu, pool, vk.vkDestroyDescriptorPool), list(launches)]
        return vk.vkAllocateDescriptorSets(
            device, vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=layouts)
        )

    def dispatch(self, launches: Sequence[Launch]) -> None:
        ffi, lib, point = vk.ffi, vk.lib, vk.VK_PIPELINE_BIND_POINT_COMPUTE
        for launch, own in zip(launches, self._sets(launches) if launches else (), strict=True):
            kernel, most = launch.kernel, self._gpu.physical.limits.maxComputeWorkGroupCount[0]
            spans = [each if each.nbytes else self._gpu.spare for each in launch.spans]
            bindings = ffi.new("VkDescriptorBufferInfo[]", list(kernel.bindings(spans)))
            write = {"sType": vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, "dstSet": own, "descriptorType": _STORAGE}
            write |= {"descriptorCount": len(bindings), "pBufferInfo": bindings}
            lib.vkUpdateDescriptorSets(self._gpu.device, 1, ffi.new("VkWriteDescriptorSet*", write), 0, ffi.NULL)
            lib.vkCmdBindPipeline(self.handle, point, kernel.pipeline.handle)
            lib.vkCmdBindDescriptorSets(self.handle, point, kernel.layouts[1].handle, 0, 1, [own], 0, ffi.NULL)
            shifts = bytes(_offset(each) % kernel.alignment for each in spans if kernel.alignment > ALIGNMENT)
            for first in range(0, launch.blocks, most):
                pushed = (struct.pack(f"<{1 + len(launch.sizes)}i", first, *launch.sizes) + shifts).ljust(
                    _PUSHED_BYTES, b"\0"
                )
                lib.vkCmdPushConstants(self.handle, kernel.layouts[1].handle, _COMPUTE, 0, _PUSHED_BYTES, pushed)
                lib.vkCmdDispatch(self.handle, min(launch.blocks - first, most), 1, 1)
            self._barrier()

    def close(self) -> "_Commands":
        vk.vkEndCommandBuffer(self.handle)
        return self


def _offset(span: Span) -> int:
    return span.address & (1 << _OFFSET_BITS) - 1


class _Kernel:
    def __init__(self, gpu: "Gpu", kernel: Any) -> None:
        facts, wanted = (
            kernel.facts,
            Features._make(tuple(x) if isinstance(x, list) else x for x in kernel.facts["features"]),
        )
        self.pieces, self.alignment, self._piece_bytes = facts["pieces"], wanted.alignment, wanted.binding_bytes
        if lacks := gpu.features.lacks(wanted) + ["most_bindings"] * (sum(self.pieces) > gpu.features.most_bindings):
            hint = 'compile it on this machine, or with arch="portable"'
            raise DriverError(f"{gpu.physical.name} falls short of the program in {', '.join(lacks)}\n  hint: {hint}")
        self.layouts, wish = (
            gpu.layouts(sum(self.pieces)),
            vk.VkShaderModuleCreateInfo(codeSize=len(kernel.binary), pCode=kernel.binary),
        )
        module = _Held(gpu, vk.vkCreateShaderModule(gpu.device, wish, None), vk.vkDestroyShaderModule)
        threads = vk.ffi.new("uint32_t*", facts["threads"])
        constants = vk.VkSpecializationInfo(
            pMapEntries=[vk.VkSpecializationMapEntry(0, 0, 4)], dataSize=4, pData=threads
        )
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=wanted.subgroup)
        full = {"pNext": size, "flags": _FULL_SUBGROUPS} if facts["subgroups"] else {}
        stage = vk.VkPipelineShaderStageCreateInfo(
            stage=_COMPUTE, module=module.handle, pName=kernel.symbol, pSpecializationInfo=constants, **full
        )
        wish = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layouts[1].handle)
        self.pipeline = _Held(
            gpu, vk.vkCreateComputePipelines(gpu.device, None, 1, [wish], None)[0], vk.vkDestroyPipeline
        )

    def bindings(self, spans: Sequence[Span]) -> Iterator[tuple[Any, int, int]]:
        """A piece that lies beyond a short span is never used, and repeats the first."""
        for span, count in zip(spans, self.pieces, strict=True):
            first, end = (
                _offset(span) - _offset(span) % self.alignment,
                -(-(_offset(span) + span.nbytes) // ALIGNMENT) * ALIGNMENT,
            )
            for start in (first + n * self._piece_bytes for n in range(count)):
                start = start if start < end else first
                yield span.owner.handle, start, min(end - start, self._piece_bytes)


class Graph:
    """Recorded once, and again only when a buffer has moved."""

    def __init__(self, gpu: "Gpu", launches: Sequence[Launch]) -> None:
        self._gpu, self._launches = gpu, list(launches)
        self._commands: _Commands | None = None

    def update(self, number: int, launch: Launch) -> None:
        self._launches[number], self._commands = launch, None

    def launch(self, stream: int) -> None:
        if self._commands is None:
            (commands := _Commands(self._gpu)).dispatch(self._launches)
            self._commands = commands.close()
        self._gpu.enqueue(self._commands)


class Gpu:
    def __init__(self, index: int | None) -> None:
        self.physical, self._turn, self._serials = find(index), threading.RLock(), itertools.count(1)
        self.features, self._is_lost = self.physical.features(), False
        self._pending: list[_Commands] = []
        self._open: _Commands | None = None
        families = list(vk.vkGetPhysicalDeviceQueueFamilyProperties(self.physical.handle))
        self.family = next(n for n, each in enumerate(families) if each.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
        self._timestamp_bits, self.layouts = families[self.family].timestampValidBits, cache(self._layouts)
        with self.current():
            self.device = self.physical.open(self.family, self.features)
            self._queue = vk.vkGetDeviceQueue(self.device, self.family, 0)
            self._fence = vk.vkCreateFence(self.device, vk.VkFenceCreateInfo(), None)
            self.spare, self._staged = self.allocate(ALIGNMENT), 0
            self._staging = self._buffer(_STAGING_BYTES, _MAPPED, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT)
            mapped = vk.vkMapMemory(self.device, self._staging.owner.needs[0].handle, 0, _STAGING_BYTES, 0)
            self._mapped = np.frombuffer(mapped, np.uint8)

    @contextmanager
    def current(self) -> Iterator[None]:
        with self._turn:
            if self._is_lost:
                raise DriverError(_LOST)
            try:
                yield
            except (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory, vk.VkErrorTooManyObjects):
                hint = "free what else is on it, or use a smaller batch or type"
                raise OutOfMemoryError(f"{self.physical.name} is out of memory\n  hint: {hint}") from None
            except vk.VkError as error:
                self._is_lost = isinstance(error, vk.VkErrorDeviceLost)
                raise DriverError(
                    _LOST if self._is_lost else f"Vulkan has failed with {type(error).__name__}"
                ) from None

    def _layouts(self, count: int) -> tuple[_Held, _Held]:
        bindings = [vk.VkDescriptorSetLayoutBinding(n, _STORAGE, 1, _COMPUTE) for n in range(count)]
        own = vk.vkCreateDescriptorSetLayout(self.device, vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings), None)
        wish = vk.VkPipelineLayoutCreateInfo(
            pSetLayouts=[own], pPushConstantRanges=[vk.VkPushConstantRange(_COMPUTE, 0, _PUSHED_BYTES)]
        )
        whole = vk.vkCreatePipelineLayout(self.device, wish, None)
        return _Held(self, own, vk.vkDestroyDescriptorSetLayout), _Held(self, whole, vk.vkDestroyPipelineLayout)

    def _buffer(self, nbytes: int, needed: int, preferred: int) -> Span:
        wish = vk.VkBufferCreateInfo(size=-(-nbytes // ALIGNMENT) * ALIGNMENT, usage=_USAGE)
        held = _Held(self, vk.vkCreateBuffer(self.device, wish, None), vk.vkDestroyBuffer)
        needs, types = (
            vk.vkGetBufferMemoryRequirements(self.device, held.handle),
            vk.vkGetPhysicalDeviceMemoryProperties(self.physical.handle),
        )
        flags = {
            n: types.memoryTypes[n].propertyFlags for n in range(types.memoryTypeCount) if needs.memoryTypeBits >> n & 1
        }
        kind = min((n for n in flags if flags[n] & needed == needed), key=lambda n: not flags[n] & preferred)
        memory = vk.vkAllocateMemory(
            self.device, vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=kind), None
        )
        held.needs = (_Held(self, memory, vk.vkFreeMemory),)
        vk.vkBindBufferMemory(self.device, held.handle, memory, 0)
        return Span(next(self._serials) << _OFFSET_BITS, nbytes, held)

    def allocate(self, nbytes: int) -> Span:
        if nbytes + ALIGNMENT > self.physical.most_bytes:
            sizes = (
                f"{nbytes >> 20:,} MiB in one piece, and the device gives at most {self.physical.most_bytes >> 20:,}"
            )
            raise OutOfMemoryError(f"the program needs {sizes}\n  hint: use a smaller batch or type")
        with self.current():
            return self._buffer(nbytes, 0, vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT) if nbytes else NOTHING

    def _commands(self) -> _Commands:
        self._open = self._open or _Commands(self)
        return self._open

    def enqueue(self, *more: _Commands) -> None:
        self._pending += [*([self._open.close()] if self._open else []), *more]
        self._open = None

    def synchronize(self, stream: int) -> None:
        self.enqueue()
        pending, self._pending, self._staged = self._pending, [], 0
        if pending:
            vk.vkResetFences(self.device, 1, [self._fence])
            vk.vkQueueSubmit(
                self._queue, 1, [vk.VkSubmitInfo(pCommandBuffers=[each.handle for each in pending])], self._fence
            )
            vk.vkWaitForFences(self.device, 1, [self._fence], True, _FOREVER)

    def _stretches(self, nbytes: int) -> Iterator[tuple[int, Span, np.ndarray]]:
        """The start of each, its place in the staging buffer, and that place as the host sees it."""
        for start in range(0, nbytes, _STAGING_BYTES):
            if self._staged + (size := min(nbytes - start, _STAGING_BYTES)) > _STAGING_BYTES:
                self.synchronize(0)
            first, self._staged = self._staged, self._staged + size
            yield start, self._staging.part(first, size), self._mapped[first : first + size]

    def upload(self, span: Span, data: np.ndarray, stream: int) -> None:
        for start, place, host in self._stretches(data.size):
            host[:] = data[start : start + host.size]
            self._commands().copy(place, span.part(start, host.size))

    def download(self, data: np.ndarray, span: Span, stream: int) -> None:
        for start, place, host in self._stretches(data.size):
            self._commands().copy(span.part(start, host.size), place)
            self.synchronize(0)
            data[start : start + host.size] = host

    def begin(self, stream: int, after: int) -> None:
        """Each call has ended before the next begins."""

    end = synchronize

    def load(self, kernel: Any) -> _Kernel:
        """It has a ``symbol``, its module as ``binary``, and ``facts``."""
        return _Kernel(self, kernel)

    def launch(self, launch: Launch, stream: int) -> None:
        self._commands().dispatch([launch])

    def graph(self, launches: Sequence[Launch]) -> Graph:
        return Graph(self, launches)

    def seconds(self, launch: Launch, stream: int) -> float:
        """Makes the launch."""
        if not self._timestamp_bits:
            raise DriverError(f"{self.physical.name} cannot time its kernels")
        wish = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=2)
        pool, commands = (
            _Held(self, vk.vkCreateQueryPool(self.device, wish, None), vk.vkDestroyQueryPool),
            self._commands(),
        )
        vk.vkCmdResetQueryPool(commands.handle, pool.handle, 0, 2)
        vk.vkCmdWriteTimestamp(commands.handle, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool.handle, 0)
        commands.dispatch([launch])
        vk.vkCmdWriteTimestamp(commands.handle, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool.handle, 1)
        self.synchronize(0)
        ticks, flags = vk.ffi.new("uint64_t[2]"), vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        vk.vkGetQueryPoolResults(self.device, pool.handle, 0, 2, 16, ticks, 8, flags)
        return float((ticks[1] - ticks[0]) % (1 << self._timestamp_bits) * self.physical.limits.timestampPeriod * 1e-9)


#: By its index, with one object for each.
open_gpu = cache(Gpu)
