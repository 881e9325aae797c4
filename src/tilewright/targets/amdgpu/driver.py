"""One GPU, through HIP. An emitted program has a copy of this file, so it needs only NumPy, and LLVM's tools."""

import ctypes
import os
import shutil
import struct
import subprocess
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.targets.gpu.replay import NOTHING, DriverError, Launch, LaunchList, OutOfMemoryError, Span

_NO_GPU = 'with no GPU, device="sim" runs the kernels, and emit() writes them out'
# From hip_runtime_api.h: an error, the directions of a copy, and the markers among a launch's extra parameters.
_OUT_OF_MEMORY, _TO_DEVICE, _TO_HOST, _BUFFER, _BUFFER_SIZE, _END = 2, 1, 2, 1, 2, 3


def _rocm() -> Path:
    return Path(os.environ.get("ROCM_PATH", "/opt/rocm"))


def _tool(name: str) -> str:
    places = f"{_rocm()}/llvm/bin/{name}", f"{name}-22", name
    if (found := next(filter(None, map(shutil.which, places)), None)) is None:
        raise DriverError(f"making a code object needs {name}\n  hint: install ROCm's LLVM, or llvm-22 and lld-22")
    return found


def code_object(assembly: bytes) -> bytes:
    arch = assembly.partition(b"--")[2].partition(b'"')[0].decode()
    with tempfile.TemporaryDirectory() as folder:
        first = [_tool("llvm-mc"), "-triple=amdgcn-amd-amdhsa", f"-mcpu={arch}", "-filetype=obj", "-o", "kernel.o"]
        for command in first, [_tool("ld.lld"), "-shared", "kernel.o", "-o", "kernel.hsaco"]:
            if (
                done := subprocess.run(command, input=assembly, cwd=folder, capture_output=True, check=False)
            ).returncode:
                raise DriverError(
                    f"{Path(command[0]).name} refuses a kernel: {done.stderr.decode(errors='replace').strip()}"
                )
        return Path(folder, "kernel.hsaco").read_bytes()


class _Held:
    """Something of the driver's, which is given back once this is dropped."""

    def __init__(self, release: Any, handle: c_void_p) -> None:
        self.handle = handle
        weakref.finalize(self, release, handle).atexit = False


class Gpu:
    """All its work is on the default stream."""

    def __init__(self, index: int | None) -> None:
        library = _rocm() / "lib" / "libamdhip64.so"
        try:
            self._hip, self._index = ctypes.CDLL(str(library) if library.exists() else library.name), index or 0
        except OSError:
            raise DriverError(f"there is no HIP runtime ({library.name})\n  hint: install ROCm; {_NO_GPU}") from None
        self._hip.hipGetErrorString.restype, count = ctypes.c_char_p, ctypes.c_int()
        if self._hip.hipGetDeviceCount(byref(count)) or self._index >= count.value:
            raise DriverError(
                f"there is no AMD GPU {self._index}: HIP sees {count.value}\n  hint: check rocminfo; {_NO_GPU}"
            )

    def _call(self, name: str, *arguments: Any, hint: str = "") -> None:
        if status := getattr(self._hip, name)(*arguments):
            kind = OutOfMemoryError if status == _OUT_OF_MEMORY else DriverError
            raise kind(
                f"{name} has failed: {self._hip.hipGetErrorString(status).decode()}" + f"\n  hint: {hint}" * bool(hint)
            )

    def _made(self, name: str, release: str, *arguments: Any, hint: str = "") -> _Held:
        self._call(name, byref(handle := c_void_p()), *arguments, hint=hint)
        return _Held(getattr(self._hip, release), handle)

    @contextmanager
    def current(self) -> Iterator[None]:
        self._call("hipGetDevice", byref(before := ctypes.c_int()))
        self._call("hipSetDevice", self._index)
        try:
            yield
        finally:
            self._call("hipSetDevice", before)

    def allocate(self, nbytes: int) -> Span:
        if not nbytes:
            return NOTHING
        with self.current():
            held = self._made("hipMalloc", "hipFree", c_size_t(nbytes), hint="use a smaller batch or type")
        return Span(held.handle.value or 0, nbytes, held)

    def upload(self, span: Span, data: np.ndarray, stream: int) -> None:
        if data.size:
            self._call(
                "hipMemcpy", c_void_p(span.address), c_void_p(data.ctypes.data), c_size_t(data.nbytes), _TO_DEVICE
            )

    def download(self, data: np.ndarray, span: Span, stream: int) -> None:
        if data.size:
            self._call("hipMemcpy", c_void_p(data.ctypes.data), c_void_p(span.address), c_size_t(data.nbytes), _TO_HOST)

    def synchronize(self, stream: int) -> None:
        self._call("hipStreamSynchronize", None)

    def begin(self, stream: int, after: int = 0) -> None:
        """One stream keeps the calls in order."""

    end = begin

    def load(self, kernel: Any) -> Any:
        """It has a ``symbol``, its assembly as ``binary`` or ``text``, and ``facts``."""
        image = code_object(kernel.binary or kernel.text.encode())
        module = self._made(
            "hipModuleLoadData", "hipModuleUnload", image, hint="give arch the gfx name that rocminfo shows"
        )
        self._call("hipModuleGetFunction", byref(function := c_void_p()), module.handle, kernel.symbol.encode())
        return function, kernel.facts["threads"], module, image

    def launch(self, launch: Launch, stream: int) -> None:
        data = struct.pack(
            f"<{len(launch.spans)}Q{len(launch.sizes)}i", *(x.address for x in launch.spans), *launch.sizes
        )
        buffer, size, (function, threads, *_) = ctypes.create_string_buffer(data), c_size_t(len(data)), launch.kernel
        extra = (c_void_p * 5)(_BUFFER, ctypes.addressof(buffer), _BUFFER_SIZE, ctypes.addressof(size), _END)
        self._call("hipModuleLaunchKernel", function, launch.blocks, 1, 1, threads, 1, 1, 0, None, None, extra)

    def graph(self, launches: Sequence[Launch]) -> LaunchList:
        return LaunchList(self, list(launches))

    def seconds(self, launch: Launch, stream: int) -> float:
        """Makes the launch."""
        start, end = (self._made("hipEventCreate", "hipEventDestroy") for _ in range(2))
        self._call("hipEventRecord", start.handle, None)
        self.launch(launch, stream)
        self._call("hipEventRecord", end.handle, None)
        self._call("hipEventSynchronize", end.handle)
        self._call("hipEventElapsedTime", byref(milliseconds := ctypes.c_float()), start.handle, end.handle)
        return milliseconds.value / 1000


#: By its index, with one object for each.
open_gpu = cache(Gpu)
