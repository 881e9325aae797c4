"""A GPU or its simulator as a device, and torch's tensors as its buffers."""

import sys
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tilewright.dtypes import Spec
from tilewright.errors import CallError
from tilewright.runtime.arrays import dtype_name, is_lazy, is_on_gpu
from tilewright.runtime.locks import ForkSafeLock
from tilewright.targets.cuda.artifact import CudaArtifact
from tilewright.targets.cuda.finding import as_our_errors, find_gpu, torch_cuda
from tilewright.targets.cuda.replay import ALIGNMENT, Span, Workspace, uploaded
from tilewright.targets.interface import Device

if TYPE_CHECKING:
    from tilewright.targets.cuda.phased import PhasedArtifact


def is_ready(tensor: Any) -> bool:
    return tensor.is_contiguous() and not is_lazy(tensor) and not tensor.data_ptr() % ALIGNMENT


def made_ready(tensor: Any) -> Any:
    """The tensor as a kernel reads it. Copied only if need be."""
    return tensor if is_ready(tensor) else tensor.detach().clone(memory_format=sys.modules["torch"].contiguous_format)


def span_of(tensor: Any) -> Span:
    return Span(tensor.data_ptr(), tensor.nbytes, tensor)


class CudaDevice(Device):
    """It looks for its GPU only when that is needed, so a program can be compiled and emitted without one."""

    def __init__(self, name: str | None) -> None:
        self._name, self.is_simulated, self._turn = name, name == "sim", ForkSafeLock()
        self._opened: tuple[Any, Workspace] | None = None

    def open(self) -> tuple[Any, Workspace]:
        with self._turn:
            if self._opened is None:
                if self.is_simulated:
                    from tilewright.targets.cuda.sim.gpu import SimulatedGpu
                gpu = SimulatedGpu() if self.is_simulated else find_gpu(self._name)
                self._opened = gpu, Workspace(gpu)
            return self._opened

    @cached_property
    def gpu(self) -> Any:
        return self.open()[0]

    def stream(self) -> int:
        """The caller's."""
        return (
            cuda.current_stream(self.gpu.index).cuda_stream if not self.is_simulated and (cuda := torch_cuda()) else 0
        )

    def wait(self) -> None:
        with as_our_errors(), self.gpu.current():
            self.gpu.synchronize(self.stream())

    def require_own(self, name: str, tensor: Any) -> None:
        if self.is_simulated:
            raise CallError(f"{name} is on {tensor.device}, and the simulator takes tensors on the CPU")
        if tensor.get_device() != self.gpu.index:
            hint = f'move it there, or compile with device="cuda:{tensor.get_device()}"'
            raise CallError(
                f"{name} is on cuda:{tensor.get_device()}, and the program on cuda:{self.gpu.index}\n  hint: {hint}"
            )

    def allocate(self, count: int) -> Span:
        return self.gpu.allocate(count)  # type: ignore[no-any-return]

    def wrap(self, array: Any) -> Span:
        if is_on_gpu(array):
            self.require_own("a weight", array)
            return span_of(made_ready(array).detach())
        with self.gpu.current():
            return uploaded(self.gpu, array)

    def empty(self, spec: Spec) -> Any:
        """A torch tensor on the GPU."""
        torch = sys.modules["torch"]
        return torch.empty(
            spec.shape, dtype=getattr(torch, dtype_name(spec.dtype.numpy)), device=f"cuda:{self.gpu.index}"
        )

    def load(self, artifact: "CudaArtifact | PhasedArtifact") -> Any:
        from tilewright.targets.cuda.executable import CudaExecutable

        return CudaExecutable(artifact, self) if isinstance(artifact, CudaArtifact) else artifact.loaded_on(self)
