"""A program on an NVIDIA GPU, which takes torch's tensors there and follows torch's settings."""

from typing import TYPE_CHECKING, Any

from tilewright.dtypes import Spec
from tilewright.errors import DeviceError, UnsupportedError
from tilewright.runtime import memory
from tilewright.targets.cuda.assembler import spills
from tilewright.targets.cuda.device import CudaDevice, made_ready
from tilewright.targets.cuda.finding import allows_tf32, torch_has_cuda
from tilewright.targets.cuda.gpus import GPUS
from tilewright.targets.gpu.executable import GpuExecutable, Settings
from tilewright.targets.gpu.loaded import LoadedImage

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp


class CudaExecutable(GpuExecutable):
    device: CudaDevice

    def settings(self) -> Settings:
        return (("tf32", allows_tf32()),)

    def gpu_argument(self, name: str, tensor: Any) -> Any:
        self.device.require_own(name, tensor)
        return made_ready(tensor)

    def zeros(self, spec: Spec) -> Any:
        if self.device.is_simulated:
            return memory.zeros(spec)
        if not torch_has_cuda():
            hint = "install torch with CUDA"
            raise DeviceError(f"a generator keeps its cache in torch's memory on the GPU\n  hint: {hint}")
        return self.device.empty(spec).zero_()

    def peak_flops(self) -> float:
        """This and `memory_speed` are from the GPU's clocks. The peak is that for halves."""
        gpu = self.real_gpu()
        cycles = gpu.attribute("MULTIPROCESSOR_COUNT") * gpu.attribute("CLOCK_RATE") * 1e3
        return float(cycles * GPUS[gpu.arch].half_flops)

    def memory_speed(self) -> float:
        gpu = self.real_gpu()
        return float(2 * gpu.attribute("MEMORY_CLOCK_RATE") * 1e3 * gpu.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8)

    def load_scheduled(self, module: "ModuleOp") -> LoadedImage:
        if any(map(spills, (loaded := super().load_scheduled(module)).image.code)):
            raise UnsupportedError("the schedule spills registers")
        return loaded
