"""A program on a GPU, as the rest of the compiler sees it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from tilewright.dtypes import Spec
from tilewright.errors import CallError, DeviceError, OptionError, UnsupportedError
from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Weights
from tilewright.targets.cuda.artifact import CudaArtifact
from tilewright.targets.cuda.device import CudaDevice, made_ready
from tilewright.targets.cuda.finding import allows_tf32, torch_has_cuda
from tilewright.targets.cuda.gpus import GPUS
from tilewright.targets.cuda.loaded import LoadedImage
from tilewright.targets.schedules import Schedules
from tilewright.targets.timing import Log, Timed

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp


class CudaExecutable(Timed):
    artifact: CudaArtifact
    threads = 1

    def __init__(self, artifact: CudaArtifact, device: CudaDevice) -> None:
        self.artifact, self._device, self.device_key = artifact, device, artifact.arch
        self.schedules, image = artifact.schedules, artifact.image
        self.kernels, self.calls, self.written = image.kernels, image.calls, [pair[1] for pair in image.updates]
        self.has_schedules = bool(self.schedules.tuned)
        #: By whether products may use TensorFloat-32, which torch's setting decides at each call.
        self._loaded = cache(partial(_load, artifact, device))
        self._here, self._image = self._loaded, image

    @property
    def flops(self) -> int:  # type: ignore[override]
        return int(self._image.settled_plan()["flops"])

    def at(self, sizes: Mapping[str, int]) -> "CudaExecutable | None":
        if (image := self.artifact.image.at(sizes)) is None:
            return None
        other = copy(self)
        other._here, other._image = cache(partial(_load_at, self._loaded, sizes)), image
        return other

    def _runnable(self) -> LoadedImage:
        return self._here(allows_tf32())

    def warm_up(self) -> None:
        self._runnable()

    def bind_weights(self, weights: Weights) -> None:
        with suppress(DeviceError):  # a call will say so
            self._runnable().bind(weights)

    def gpu_argument(self, name: str, tensor: Any) -> Any:
        self._device.require_own(name, tensor)
        return made_ready(tensor)

    def zeros(self, spec: Spec) -> Any:
        if self._device.is_simulated:
            return super().zeros(spec)
        if not torch_has_cuda():
            raise DeviceError(
                "a generator keeps its cache in torch's memory on the GPU\n  hint: install torch with CUDA"
            )
        return self._device.empty(spec).zero_()

    def __call__(self, arguments: dict[int, Array], weights: Weights, log: Log | None = None) -> Sequence[Array]:
        if log:
            self._real_gpu()
        return self._runnable()(arguments, weights, log)

    def stepper(self, arguments: dict[int, Array], weights: Weights) -> Callable[[], Any]:
        """It looks at the weights now, and not again."""
        return partial((code := self._runnable()).run, code.bind(weights), dict(arguments))

    def _real_gpu(self) -> Any:
        if self._device.is_simulated:
            raise OptionError('the simulator says nothing of time: leave out device="sim" to time a GPU')
        return self._device.gpu

    def wait(self) -> None:
        self._device.wait()

    def peak_flops(self) -> float:
        """This and `memory_speed` are from the GPU's clocks. The peak is that for halves."""
        gpu = self._real_gpu()
        return float(
            gpu.attribute("MULTIPROCESSOR_COUNT") * gpu.attribute("CLOCK_RATE") * 1e3 * GPUS[gpu.arch].half_flops
        )

    def memory_speed(self) -> float:
        gpu = self._real_gpu()
        return float(2 * gpu.attribute("MEMORY_CLOCK_RATE") * 1e3 * gpu.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8)

    def with_schedules(self, schedules: Schedules) -> "CudaExecutable":
        return CudaExecutable(replace(self.artifact, schedules=schedules), self._device)

    def load_scheduled(self, module: "ModuleOp") -> LoadedImage:
        from tilewright.targets.cuda.assembler import spills

        image = self.artifact.recipe.compile(module, after="schedule")
        if any(map(spills, image.code)):
            raise UnsupportedError("the schedule spills registers")
        return LoadedImage(image, self.artifact.arch, self._device)


def _load(artifact: CudaArtifact, device: CudaDevice, tf32: bool) -> LoadedImage:
    device.open()
    return LoadedImage(
        (artifact if tf32 == artifact.tf32 else replace(artifact, tf32=tf32)).image, artifact.arch, device
    )


def _load_at(load: Callable[[bool], LoadedImage], sizes: Mapping[str, int], tf32: bool) -> LoadedImage:
    if (image := (general := load(tf32)).image.at(sizes)) is None:
        raise CallError("the precision of matrix products has changed, and these sizes need the program compiled again")
    return general.at(image)
