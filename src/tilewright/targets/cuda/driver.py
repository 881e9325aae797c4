"""One GPU, through NVIDIA's driver. An emitted program has a copy of this file, so it needs only cuda-bindings."""

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from tilewright.targets.cuda.replay import NOTHING, Launch, Span

_OLDEST_DRIVER = 13000
_DRIVER = "install NVIDIA's driver 580 or later"


class DriverError(RuntimeError):
    """The driver is missing, or has refused something."""


class OutOfMemoryError(DriverError):
    pass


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


class Graph:
    def __init__(self, gpu: "Gpu", graph: Any, nodes: list[int]) -> None:
        self._graph, self._nodes = _Held(gpu, graph, cu.cuGraphDestroy), nodes
        self._ready = _Held(gpu, _call(cu.cuGraphInstantiate, graph, 0), cu.cuGraphExecDestroy)

    def update(self, number: int, launch: Launch) -> None:
        settings = _call(cu.cuGraphKernelNodeGetParams, self._nodes[number])
        settings.kernelParams = _parameters(launch)
        _call(cu.cuGraphExecKernelNodeSetParams, self._ready.handle, self._nodes[number], settings)

    def launch(self, stream: int) -> None:
        _call(cu.cuGraphLaunch, self._ready.handle, stream)


class Gpu:
    """It shares its context with torch. A stream is the driver's handle, and 0 the default one."""

    def __init__(self, index: int) -> None:
        self.index, self._device = index, _start(index)
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.arch, self._context = f"sm_{major}{minor}", _call(cu.cuDevicePrimaryCtxRetain, self._device)
        self._capturing, self._dropped = threading.Lock(), deque[tuple[Any, Any]]()
        self._overlap = cu.CUlaunchAttribute()
        self._overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self._overlap.value.programmaticStreamSerializationAllowed = 1
        self._can_overlap = major >= 9

    def attribute(self, name: str) -> int:
        return int(
            _call(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self._device)
        )

    @contextmanager
    def current(self) -> Iterator[None]:
        """Whatever takes a stream must be called within this."""
        _call(cu.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            _call(cu.cuCtxPopCurrent)

    def release(self, how: Callable[[Any], Any], handle: Any) -> None:
        """A kernel may still be using it. Waiting for that would spoil a capture, so then it is left until later."""
        self._dropped.append((how, handle))
        if self._capturing.acquire(blocking=False):
            try:
                with suppress(DriverError), self.current():
                    _call(cu.cuCtxSynchronize)
                    while self._dropped:
                        _call(*self._dropped.popleft())
            finally:
                self._capturing.release()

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

    def mark(self, stream: int, event: Any = None) -> Any:
        """An event at the present end of the stream. It may be one that is used again."""
        event = event or _Held(self, _call(cu.cuEventCreate, 0), cu.cuEventDestroy)
        _call(cu.cuEventRecord, event.handle, stream)
        return event

    def wait(self, stream: int, event: Any) -> None:
        _call(cu.cuStreamWaitEvent, stream, event.handle, 0)

    def seconds(self, start: Any, end: Any) -> float:
        return float(_call(cu.cuEventElapsedTime, start.handle, end.handle)) / 1000

    def load(self, kernel: Any) -> Any:
        """It has a ``cubin`` and a ``symbol``."""
        module = _Held(self, _call(cu.cuModuleLoadData, kernel.cubin), cu.cuModuleUnload)
        return _call(cu.cuModuleGetFunction, module.handle, kernel.symbol.encode()), module

    def launch(self, launch: Launch, stream: int) -> None:
        """The cubin says how many threads a block has. Each kernel itself waits for the one before."""
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
        config.blockDimX = config.blockDimY = config.blockDimZ = 1
        config.hStream = stream
        if self._can_overlap:
            config.attrs, config.numAttrs = [self._overlap], 1
        _call(cu.cuLaunchKernelEx, config, launch.kernel[0], _parameters(launch), 0)

    def record(self, launches: Sequence[Launch]) -> Graph:
        with self._capturing:
            stream, nodes = _call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING), []
            try:
                _call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
                try:
                    for each in launches:
                        self.launch(each, int(stream))
                        nodes.append(int(_call(cu.cuStreamGetCaptureInfo, stream)[3][0]))
                finally:
                    graph = _call(cu.cuStreamEndCapture, stream)
            finally:
                _call(cu.cuStreamDestroy, stream)
        return Graph(self, graph, nodes)


#: By its index, with one object for each.
open_gpu = cache(Gpu)
