"""An NVIDIA GPU or its simulator as a device, and torch's tensors as its buffers."""

import sys
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

from tilewright.dtypes import Spec
from tilewright.errors import CallError, DeviceError
from tilewright.runtime.arrays import dtype_name, is_lazy, is_on_gpu
from tilewright.runtime.watch import WatchGpu
from tilewright.targets.cuda.artifact import CudaArtifact
from tilewright.targets.cuda.finding import find_gpu, torch_cuda
from tilewright.targets.gpu.device import GpuDevice
from tilewright.targets.gpu.image import Image
from tilewright.targets.gpu.loaded import LoadedImage
from tilewright.targets.gpu.replay import ALIGNMENT, Span


def is_ready(tensor: Any) -> bool:
    return tensor.is_contiguous() and not is_lazy(tensor) and not tensor.data_ptr() % ALIGNMENT


def made_ready(tensor: Any) -> Any:
    """The tensor as a kernel reads it. Copied only if need be."""
    return tensor if is_ready(tensor) else tensor.detach().clone(memory_format=sys.modules["torch"].contiguous_format)


def span_of(tensor: Any) -> Span:
    return Span(tensor.data_ptr(), tensor.nbytes, tensor)


class CudaDevice(GpuDevice):
    def find(self) -> Any:
        if not self.is_simulated:
            return find_gpu(self.name)
        from tilewright.targets.cuda.sim.kernel import SimulatedKernel
        from tilewright.targets.gpu.simulated import SimulatedGpu

        return SimulatedGpu(SimulatedKernel)

    def require_arch(self, arch: str) -> None:
        if not self.is_simulated and self.gpu.arch != arch:
            hint = "leave out arch to run it here"
            raise DeviceError(f"the program is for {arch}, and the GPU is an {self.gpu.arch}\n  hint: {hint}")

    def stream(self) -> int:
        """The caller's."""
        return (
            cuda.current_stream(self.gpu.index).cuda_stream if not self.is_simulated and (cuda := torch_cuda()) else 0
        )

    def require_own(self, name: str, tensor: Any) -> None:
        if self.is_simulated:
            raise CallError(f"{name} is on {tensor.device}, and the simulator takes tensors on the CPU")
        if tensor.get_device() != self.gpu.index:
            hint = f'move it there, or compile with device="cuda:{tensor.get_device()}"'
            raise CallError(
                f"{name} is on cuda:{tensor.get_device()}, and the program on cuda:{self.gpu.index}\n  hint: {hint}"
            )

    def wrap(self, array: Any) -> Span:
        if not is_on_gpu(array):
            return super().wrap(array)
        self.require_own("a weight", array)
        return span_of(made_ready(array).detach())

    def span_of(self, tensor: Any) -> Span:
        return span_of(tensor)

    def empty(self, spec: Spec) -> Any:
        """A torch tensor on the GPU."""
        torch = sys.modules["torch"]
        return torch.empty(
            spec.shape, dtype=getattr(torch, dtype_name(spec.dtype.numpy)), device=f"cuda:{self.gpu.index}"
        )

    def watch(self, image: Image, arch: str) -> WatchGpu:
        return partial(_watch, image, arch, self)

    def load(self, artifact: Any) -> Any:
        from tilewright.targets.cuda.executable import CudaExecutable

        return CudaExecutable(artifact, self) if isinstance(artifact, CudaArtifact) else super().load(artifact)


def _watch(
    image: Image, arch: str, device: CudaDevice, tensors: Mapping[int, tuple[str, Any]]
) -> Callable[[], dict[int, Hashable]]:
    """Kernels read a weight where it lies, unless it has been prepared or is not dense."""
    from tilewright.targets.cuda.checksums import Checksums

    for name, tensor in tensors.values():
        device.require_own(f"the weight {name}", tensor)
    prepared = {source for each in image.preparations for source in each.sources}
    copied = {n: x for n, (_, x) in tensors.items() if x.numel() and (n in prepared or not is_ready(x))}
    return Checksums(copied, arch, lambda image: LoadedImage(image, arch, device)) if copied else dict
