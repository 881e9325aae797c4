"""This machine as a device, and a program on it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING

from tilewright.errors import ExecutionError, UnsupportedError
from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Launcher, Weights
from tilewright.runtime.memory import Workspace
from tilewright.runtime.status import InexactError
from tilewright.targets.cpu import roofline
from tilewright.targets.cpu.artifact import CpuArtifact
from tilewright.targets.cpu.machine import host, lacking
from tilewright.targets.cpu.runner import LoadedImage
from tilewright.targets.interface import Device
from tilewright.targets.schedules import Schedules
from tilewright.targets.timing import Log, Timed

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp


@dataclass(frozen=True)
class CpuDevice(Device):
    threads: int
    workspace: Workspace = field(default_factory=Workspace)

    def load(self, artifact: CpuArtifact) -> "CpuExecutable":
        return CpuExecutable(artifact, self)


class CpuExecutable(Timed):
    artifact: CpuArtifact

    def __init__(self, artifact: CpuArtifact, device: CpuDevice) -> None:
        self.artifact, self.threads = artifact, device.threads
        self.schedules, image = artifact.schedules, artifact.image
        self.kernels, self.calls, self.flops = image.kernels, image.calls, image.flops
        self.written, self.device_key = [pair[1] for pair in image.updates], artifact.machine.key(self.threads)
        self.has_schedules = bool(self.schedules.tuned)
        self._missing = lacking(artifact.machine)
        self._code = None if self._missing else self._load(artifact, device.workspace)
        self._sizes: Mapping[str, int] = {}
        self._direct = cache(lambda: self._load(artifact.without_winograd(), None))

    def _load(self, artifact: CpuArtifact, workspace: Workspace | None) -> LoadedImage:
        return LoadedImage(artifact.image, self.threads, workspace)

    def _runnable(self) -> LoadedImage:
        if self._code is None:
            hint = "leave out cpu to run it here, or write it out with `tilewright compile --emit object`"
            raise UnsupportedError(
                f"the program is for a CPU with {self._missing}, which this one lacks\n  hint: {hint}"
            )
        return self._code

    def at(self, sizes: Mapping[str, int]) -> "CpuExecutable | None":
        if (image := self.artifact.image.at(sizes)) is None:
            return None
        other = copy(self)
        other._code, other._sizes, other.flops = self._code and self._code.at(image), sizes, image.flops
        return other

    def launcher(self, inputs: int, weights: Weights) -> Launcher | None:
        return self._code.launcher(inputs, weights) if self._code else None

    def warm_up(self) -> None:
        self._runnable()

    def bind_weights(self, weights: Weights) -> None:
        if self._code:
            with suppress(InexactError):  # a call will turn to the direct sums
                self._code.bind(weights)

    def __call__(self, arguments: dict[int, Array], weights: Weights, log: Log | None = None) -> Sequence[Array]:
        try:
            return self._runnable()(arguments, weights, log)
        except InexactError:
            pass
        direct = self._direct()
        image = direct.image.at(self._sizes) if self._sizes else direct.image
        if image is None:
            raise ExecutionError("Winograd's method is not accurate here, and the direct sums need these sizes fixed")
        return direct.at(image)(arguments, weights)

    def stepper(self, arguments: dict[int, Array], weights: Weights) -> Callable[[], None]:
        return self._runnable().stepper(arguments, weights)

    def peak_flops(self) -> float:
        return roofline.peak_flops(host(), self.threads)

    def memory_speed(self) -> float:
        return roofline.memory_speed(host(), self.threads)

    def with_schedules(self, schedules: Schedules) -> "CpuExecutable":
        return CpuDevice(self.threads).load(replace(self.artifact, schedules=schedules))

    def load_scheduled(self, module: "ModuleOp") -> LoadedImage:
        return LoadedImage(self.artifact.recipe.compile(module, after="schedule"), self.threads)
