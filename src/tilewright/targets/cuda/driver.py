"""One GPU, through NVIDIA's driver. An emitted program has a copy of this file, so it needs only cuda-bindings."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from tilewright.targets.cuda.gpus import has_dependent_launch
from tilewright.targets.gpu.replay import NOTHING, DriverError, Launch, OutOfMemoryError, Span

_OLDEST_DRIVER = 13000
_DRIVER = "install NVIDIA's driver 580 or later"


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        kind = OutOfMemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DriverError
        raise kind(f"{function.__name__} has failed with {status.name}")
    return results[0] if len(results) == 1 else results


def _parameters(launch: Launch) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    types = (ctypes.c_void_p,) * len(launch.spans) + (ctypes.c_int32,) * len(launch.sizes)
    return (*(span.address for span in launch.spans), *launch.sizes), types


def _start(index: int) -> Any:
    try:
        version = _call(cu.cuDriverGetVersion)
    except RuntimeError:
        raise DriverError(f"there is no NVIDIA driver\n  hint: {_DRIVER}") from None
    if version < _OLDEST_DRIVER:
        raise DriverError(
            f"the driver is for CUDA {version // 1000}.{version % 1000 // 10}, and Tile IR needs 13\n  hint: {_DRIVER}"
        )
    status = cu.cuInit(0)[0]
    count = _call(cu.cuDeviceGetCount) if status == cu.CUresult.CUDA_SUCCESS else 0
    if index >= count:
        found = f"the driver sees {count}" if count else f"the driver gives {status.name}"
        raise DriverError(f"there is no GPU {index}: {found}\n  hint: check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return _call(cu.cuDeviceGet, index)


class _Held:
    """Something of the driver's, which is given back once this is dropped."""

    def __init__(self, gpu: "Gpu", handle: Any, release: Callable[[Any], Any]) -> None:
        self.handle = handle
        weakref.finalize(self, gpu.release, release, handle).atexit = False


def _node_parameters(launch: Launch) -> Any:
    """The cubin says how many threads a block has."""
    settings = cu.CUDA_KERNEL_NODE_PARAMS()
    settings.func, settings.kernelParams = launch.kernel[0], _parameters(launch)
    settings.gridDimX, settings.gridDimY, settings.gridDimZ = launch.blocks, 1, 1
    settings.blockDimX = settings.blockDimY = settings.blockDimZ = 1
    return settings


class Graph:
    """Built node by node. A stream's capture would forbid other threads to wait for the device meanwhile."""

    def __init__(self, gpu: "Gpu", launches: Sequence[Launch], between: Sequence[_Held] = ()) -> None:
        """``between`` may have two events, to record before and after the launches."""
        self._graph = _Held(gpu, graph := _call(cu.cuGraphCreate, 0), cu.cuGraphDestroy)
        self._nodes = [_call(cu.cuGraphAddKernelNode, graph, None, 0, _node_parameters(each)) for each in launches]
        marks = [_call(cu.cuGraphAddEventRecordNode, graph, None, 0, each.handle) for each in between]
        edge = cu.CUgraphEdgeData()
        if has_dependent_launch(gpu.arch) and not marks:
            edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        for first, second in pairwise([*marks[:1], *self._nodes, *marks[1:]]):
            _call(cu.cuGraphAddDependencies, graph, [first], [second], [edge], 1)
        self._ready = _Held(gpu, _call(cu.cuGraphInstantiate, graph, 0), cu.cuGraphExecDestroy)

    def update(self, number: int, launch: Launch) -> None:
        _call(cu.cuGraphExecKernelNodeSetParams, self._ready.handle, self._nodes[number], _node_parameters(launch))

    def launch(self, stream: int) -> None:
        _call(cu.cuGraphLaunch, self._ready.handle, stream)


class Gpu:
    """It shares its context with torch. A stream is the driver's handle, and 0 the default one."""

    def __init__(self, index: int) -> None:
        self.index, self._device = index, _start(index)
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.arch, self._context = f"sm_{major}{minor}", _call(cu.cuDevicePrimaryCtxRetain, self._device)
        #: For each stream, an event at the end of its latest call.
        self._ends: dict[int, Any] = {}
        self._overlap = cu.CUlaunchAttribute()
        self._overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self._overlap.value.programmaticStreamSerializationAllowed = 1

    def attribute(self, name: str) -> int:
        return int(
            _call(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self._device)
        )

    @contextmanager
    def current(self) -> Iterator[None]:
        _call(cu.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            _call(cu.cuCtxPopCurrent)

    def release(self, how: Callable[[Any], Any], handle: Any) -> None:
        """Once no kernel can be using it. The relaxed mode keeps that from spoiling a capture that is under way."""
        with suppress(DriverError), self.current():
            mode = _call(cu.cuThreadExchangeStreamCaptureMode, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                for event in list(self._ends.values()):
                    _call(cu.cuEventSynchronize, event)
                _call(how, handle)
            finally:
                _call(cu.cuThreadExchangeStreamCaptureMode, mode)

    def allocate(self, nbytes: int) -> Span:
        if not nbytes:
            return NOTHING
        with self.current():
            try:
                address = _call(cu.cuMemAlloc, nbytes)
            except OutOfMemoryError:
                free = _call(cu.cuMemGetInfo)[0]
                hint = "free what else is on it (torch.cuda.empty_cache() may), or use a smaller batch or type"
                sizes = f"{nbytes / 2**20:,.0f} MiB more of the GPU's memory, but only {free / 2**20:,.0f} MiB is free"
                raise OutOfMemoryError(f"the program needs {sizes}\n  hint: {hint}") from None
        return Span(int(address), nbytes, _Held(self, address, cu.cuMemFree))

    def upload(self, span: Span, data: np.ndarray, stream: int) -> None:
        """The driver has taken its copy of pageable memory by the time that this returns."""
        if data.size:
            _call(cu.cuMemcpyHtoDAsync, span.address, data.ctypes.data, data.nbytes, stream)

    def download(self, data: np.ndarray, span: Span, stream: int) -> None:
        if data.size:
            _call(cu.cuMemcpyDtoHAsync, data.ctypes.data, span.address, data.nbytes, stream)
        self.synchronize(stream)

    def synchronize(self, stream: int) -> None:
        _call(cu.cuStreamSynchronize, stream)

    def begin(self, stream: int, after: int) -> None:
        if stream and _call(cu.cuStreamIsCapturing, stream) != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE:
            raise DriverError("a program cannot be captured\n  hint: call it outside; it replays a graph of its own")
        if after != stream and after in self._ends:
            _call(cu.cuStreamWaitEvent, stream, self._ends[after], 0)

    def end(self, stream: int) -> None:
        if stream not in self._ends:
            self._ends.setdefault(stream, _call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        _call(cu.cuEventRecord, self._ends[stream], stream)

    def seconds(self, launch: Launch, stream: int) -> float:
        """Makes the launch. Its events are in one graph with it, so that no Python runs between them."""
        start, end = events = [_Held(self, _call(cu.cuEventCreate, 0), cu.cuEventDestroy) for _ in range(2)]
        (graph := Graph(self, [launch], events)).launch(stream)
        self.synchronize(stream)
        del graph
        return float(_call(cu.cuEventElapsedTime, start.handle, end.handle)) / 1000

    def load(self, kernel: Any) -> Any:
        """It has a ``symbol``, and its cubin as ``binary``."""
        module = _Held(self, _call(cu.cuModuleLoadData, kernel.binary), cu.cuModuleUnload)
        return _call(cu.cuModuleGetFunction, module.handle, kernel.symbol.encode()), module

    def launch(self, launch: Launch, stream: int) -> None:
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
        config.blockDimX = config.blockDimY = config.blockDimZ = 1
        config.hStream = stream
        if has_dependent_launch(self.arch):
            config.attrs, config.numAttrs = [self._overlap], 1
        _call(cu.cuLaunchKernelEx, config, launch.kernel[0], _parameters(launch), 0)

    def graph(self, launches: Sequence[Launch]) -> Graph:
        return Graph(self, launches)


#: By its index, with one object for each.
open_gpu = cache(Gpu)
