"""A GPU or its simulator as a device, and a program on it."""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.dtypes import Spec
from tilewright.errors import CallError, DeviceError, OptionError, UnsupportedError
from tilewright.runtime.arrays import Array, dtype_name, is_lazy, is_on_gpu
from tilewright.runtime.executable import Binder, Bound, Entry, Weights
from tilewright.runtime.locks import ForkSafeLock
from tilewright.targets.cuda.artifact import CudaArtifact
from tilewright.targets.cuda.finding import allows_tf32, as_our_errors, find_gpu, torch_cuda, torch_has_cuda
from tilewright.targets.cuda.gpus import GPUS
from tilewright.targets.cuda.image import Image
from tilewright.targets.cuda.replay import NOTHING, Code, Launch, Replay, Span, Workspace, uploaded
from tilewright.targets.interface import Device
from tilewright.targets.schedules import Schedules
from tilewright.targets.timing import Log, Timed

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp


_ALIGNMENT = 16  # that kernels assume
_TICK = 1e-9


def _is_ready(tensor: Any) -> bool:
    return tensor.is_contiguous() and not is_lazy(tensor) and not tensor.data_ptr() % _ALIGNMENT


def _ready(tensor: Any) -> Any:
    """The tensor as a kernel reads it. Copied only if need be."""
    return tensor if _is_ready(tensor) else tensor.detach().clone(memory_format=sys.modules["torch"].contiguous_format)


def _span(tensor: Any) -> Span:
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
            return _span(_ready(array).detach())
        with self.gpu.current():
            return uploaded(self.gpu, array)

    def empty(self, spec: Spec) -> Any:
        """A torch tensor on the GPU."""
        torch = sys.modules["torch"]
        return torch.empty(
            spec.shape, dtype=getattr(torch, dtype_name(spec.dtype.numpy)), device=f"cuda:{self.gpu.index}"
        )

    def load(self, artifact: CudaArtifact) -> "CudaExecutable":
        return CudaExecutable(artifact, self)


class LoadedImage:
    def __init__(self, image: Image, arch: str, device: CudaDevice) -> None:
        gpu, self._workspace = device.open()
        if not device.is_simulated and gpu.arch != arch:
            raise DeviceError(
                f"the program is for {arch}, and the GPU is an {gpu.arch}\n  hint: leave out arch to run it here"
            )
        with as_our_errors(), gpu.current():
            self._code = Code(gpu, image.code, image.constants)
        self._arch, self._device, self._updates = arch, device, {pair[0]: pair[1] for pair in image.updates}
        self._binder = Binder(image, device, shares_memory=False, watch_gpu=partial(_watch, image, arch, device))
        self._take(image)

    def _take(self, image: Image) -> None:
        self.image, self._replay = image, Replay(self._code, image.settled_plan(), self._workspace)

    def at(self, image: Image) -> "LoadedImage":
        """For the same code at other sizes. The two share their weights and their memory."""
        (other := copy(self))._take(image)
        return other

    def _prepare(self, entry: Entry, buffers: Sequence[Span]) -> None:
        self._replay.prepare(entry.symbol, buffers, self._device.stream())

    def bind(self, weights: Weights) -> Bound:
        with as_our_errors():
            bound = self._binder.bind(weights, self._prepare)
        if bound.handles is None:
            is_on = any(is_on_gpu(each.find()) for each in weights.values() if hasattr(each, "find"))
            bound.handles = [bound.buffers.get(n, NOTHING) for n in range(len(self.image.used))], is_on
        return bound

    def _timed(self, log: Log, call: Callable[..., None], stream: int) -> None:
        gpu, events = self._device.gpu, list[tuple[int, Any, Any]]()

        def watch(number: int, launch: Launch) -> None:
            start = gpu.mark(stream)
            gpu.launch(launch, stream)
            events.append((number, start, gpu.mark(stream)))

        with gpu.current():
            call(watch)
            gpu.synchronize(stream)
            rows = [(n, *(round(gpu.seconds(events[0][1], x) / _TICK) for x in ends)) for n, *ends in events]
        records = [(number, thread, start, end) for number, start, end in rows for thread in (Log.WHOLE, 0)]
        log.count, log.seconds_per_tick, kept = len(records), _TICK, records[: len(log.records)]
        log.records[: len(kept)] = kept

    def call(self, arguments: Sequence[Any], results: Sequence[Any], log: Log | None = None) -> None:
        """As `Replay.call`, on the caller's stream."""
        call = partial(self._replay.call, arguments, results, stream := self._device.stream())
        with as_our_errors():
            self._timed(log, call, stream) if log else call()

    def run(self, bound: Bound, arguments: Mapping[int, Any], log: Log | None = None) -> Sequence[Any]:
        """Its results are on the GPU if any argument or weight is."""
        (held, has_weights_on_gpu), device = bound.handles, self._device
        given = list(held)
        for position, x in arguments.items():
            given[position] = x if isinstance(x, np.ndarray) else _span(x)
        is_on = has_weights_on_gpu or not all(isinstance(x, np.ndarray) for x in arguments.values())
        make = device.empty if is_on else lambda spec: np.empty(spec.shape, spec.dtype.numpy)
        results = [
            arguments[self._updates[n]] if n in self._updates else make(x) for n, x in enumerate(self.image.results)
        ]
        self.call(given, [x if isinstance(x, np.ndarray) else _span(x) for x in results], log)
        return results

    def __call__(self, arguments: dict[int, Any], weights: Weights, log: Log | None = None) -> Sequence[Any]:
        return self.run(self.bind(weights), arguments, log)


def _watch(
    image: Image, arch: str, device: CudaDevice, tensors: Mapping[int, tuple[str, Any]]
) -> Callable[[], dict[int, Hashable]]:
    """Kernels read a weight where it lies, unless it has been prepared or is not dense."""
    from tilewright.targets.cuda.checksums import Checksums

    for name, tensor in tensors.values():
        device.require_own(f"the weight {name}", tensor)
    prepared = {source for each in image.preparations for source in each.sources}
    copied = {n: x for n, (_, x) in tensors.items() if x.numel() and (n in prepared or not _is_ready(x))}
    return Checksums(copied, arch, lambda image: LoadedImage(image, arch, device)) if copied else dict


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
        return _ready(tensor)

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
        with as_our_errors(), (gpu := self._device.gpu).current():
            gpu.synchronize(self._device.stream())

    def peak_flops(self) -> float:
        """This and `memory_speed` are from the GPU's clocks. The peak is that for halves."""
        gpu = self._real_gpu()
        return float(gpu.attribute("MULTIPROCESSOR_COUNT") * gpu.attribute("CLOCK_RATE") * 1e3 * GPUS[gpu.arch][2])

    def memory_speed(self) -> float:
        gpu = self._real_gpu()
        return float(2 * gpu.attribute("MEMORY_CLOCK_RATE") * 1e3 * gpu.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8)

    def with_schedules(self, schedules: Schedules) -> "CudaExecutable":
        return self._device.load(replace(self.artifact, schedules=schedules))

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
