"""A program on a GPU, as the rest of the compiler sees it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tilewright.dtypes import Spec
from tilewright.errors import CallError, DeviceError, OptionError
from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Weights
from tilewright.targets.gpu.artifact import GpuArtifact
from tilewright.targets.gpu.device import GpuDevice, as_our_errors
from tilewright.targets.gpu.loaded import LoadedImage
from tilewright.targets.gpu.resident import Resident
from tilewright.targets.schedules import Schedules
from tilewright.targets.timing import Log, Timed

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

Settings = tuple[tuple[str, Hashable], ...]
_SQUARE = "tensor<{0}x{0}xf32>"
_PROBE = f"""func.func @main(%a: {_SQUARE}, %b: {_SQUARE}) -> {_SQUARE} {{{{
  %c = "ttir.{{1}}"(%a, %b) : ({_SQUARE}, {_SQUARE}) -> {_SQUARE}
  return %c : {_SQUARE}
}}}}"""
_PRODUCT_SIDE, _SUM_SIDE = 1024, 4096


class GpuExecutable(Timed):
    threads = 1

    def __init__(self, artifact: GpuArtifact, device: GpuDevice) -> None:
        self.artifact, self.device, self.device_key = artifact, device, artifact.arch
        self.schedules, image = artifact.schedules, artifact.image
        self.kernels, self.calls, self.written = image.kernels, image.calls, [pair[1] for pair in image.updates]
        self.has_schedules = bool(self.schedules.tuned)
        self._loaded = cache(partial(_load, artifact, device))
        self._here, self._image = self._loaded, image

    def settings(self) -> Settings:
        """The artifact's fields that each call decides afresh, with their values now."""
        return ()

    @property
    def flops(self) -> int:  # type: ignore[override]
        return int(self._image.settled_plan()["flops"])

    def at(self, sizes: Mapping[str, int]) -> Self | None:
        if (image := self.artifact.image.at(sizes)) is None:
            return None
        other = copy(self)
        other._here, other._image = cache(partial(_load_at, self._loaded, sizes)), image
        return other

    def _runnable(self) -> LoadedImage:
        return self._here(self.settings())

    def warm_up(self) -> None:
        self._runnable()

    def bind_weights(self, weights: Weights) -> None:
        with suppress(DeviceError):  # a call will say so
            self._runnable().bind(weights)

    def zeros(self, spec: Spec) -> Any:
        with as_our_errors():
            return Resident(self.device, spec, self.device.wrap(np.zeros(spec.bytes, np.uint8)))

    def __call__(self, arguments: dict[int, Array], weights: Weights, log: Log | None = None) -> Sequence[Array]:
        if log:
            self.real_gpu()
        return self._runnable()(arguments, weights, log)

    def stepper(self, arguments: dict[int, Array], weights: Weights) -> Callable[[], Any]:
        """It looks at the weights now, and not again."""
        return partial((code := self._runnable()).run, code.bind(weights), dict(arguments))

    def real_gpu(self) -> Any:
        if self.device.is_simulated:
            raise OptionError('the simulator says nothing of time: leave out device="sim" to time a GPU')
        return self.device.gpu

    def wait(self) -> None:
        self.device.wait()

    def _seconds(self, op: str, side: int) -> float:
        from tilewright.ir.text import parse_ttir

        self.real_gpu()
        code = LoadedImage(
            self.artifact.recipe.compile(parse_ttir(_PROBE.format(side, op))), self.device_key, self.device
        )
        for _ in range(2):
            code(dict.fromkeys(range(2), np.ones((side, side), np.float32)), {}, log := Log(2))
        return max(int(log.records["end"].max()), 1) * log.seconds_per_tick

    def peak_flops(self) -> float:
        """Where the driver does not tell, this is the rate of a large product, and `memory_speed` that of a sum."""
        return 2 * _PRODUCT_SIDE**3 / self._seconds("matmul", _PRODUCT_SIDE)

    def memory_speed(self) -> float:
        return 3 * 4 * _SUM_SIDE**2 / self._seconds("add", _SUM_SIDE)

    def with_schedules(self, schedules: Schedules) -> Self:
        return type(self)(replace(self.artifact, schedules=schedules), self.device)

    def load_scheduled(self, module: "ModuleOp") -> LoadedImage:
        return LoadedImage(self.artifact.recipe.compile(module, after="schedule"), self.artifact.arch, self.device)


def _load(artifact: GpuArtifact, device: GpuDevice, settings: Settings) -> LoadedImage:
    device.open()
    changed: dict[str, Any] = {name: value for name, value in settings if getattr(artifact, name) != value}
    return LoadedImage((replace(artifact, **changed) if changed else artifact).image, artifact.arch, device)


def _load_at(load: Callable[[Settings], LoadedImage], sizes: Mapping[str, int], settings: Settings) -> LoadedImage:
    if (image := (general := load(settings)).image.at(sizes)) is None:
        raise CallError("the precision of matrix products has changed, and these sizes need the program compiled again")
    return general.at(image)
