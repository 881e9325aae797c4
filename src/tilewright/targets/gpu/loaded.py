"""An image whose kernels are on a device: it binds weights, and makes calls."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from tilewright.runtime.arrays import is_on_gpu
from tilewright.runtime.executable import Binder, Bound, Entry, Weights
from tilewright.runtime.weights import FrozenWeight, LiveWeight
from tilewright.targets.gpu.device import GpuDevice, as_our_errors
from tilewright.targets.gpu.image import Image
from tilewright.targets.gpu.replay import NOTHING, Code, Launch, Replay, Span
from tilewright.targets.timing import Log

_TICK = 1e-9


def _is_borrowed(tensor: Any) -> bool:
    """Whether its memory is another library's, which may free or read it with no regard for torch's stream."""
    return is_on_gpu(tensor) and not tensor.untyped_storage().resizable()


class LoadedImage:
    def __init__(self, image: Image, arch: str, device: GpuDevice) -> None:
        gpu, self._workspace = device.open()
        device.require_arch(arch)
        with as_our_errors(), gpu.current():
            self._code = Code(gpu, image.code, image.constants)
        self._arch, self._device, self._updates = arch, device, {pair[0]: pair[1] for pair in image.updates}
        self._binder = Binder(image, device, shares_memory=False, watch_gpu=device.watch(image, arch))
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
            is_on = any(
                is_on_gpu(each.tensor()) for each in weights.values() if isinstance(each, LiveWeight | FrozenWeight)
            )
            bound.handles = [bound.buffers.get(n, NOTHING) for n in range(len(self.image.used))], is_on
        return bound

    def _timed(self, log: Log, call: Callable[..., None], stream: int) -> None:
        """The kernels are timed one by one, and logged as if each followed the last at once."""
        records, now = list[tuple[int, int, int, int]](), 0

        def watch(number: int, launch: Launch) -> None:
            nonlocal now
            start, now = now, now + round(self._device.gpu.seconds(launch, stream) / _TICK)
            records.extend((number, thread, start, now) for thread in (Log.WHOLE, 0))

        call(watch)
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
            given[position] = x if isinstance(x, np.ndarray) else device.span_of(x)
        is_on = has_weights_on_gpu or not all(isinstance(x, np.ndarray) for x in arguments.values())
        make = device.empty if is_on else lambda spec: np.empty(spec.shape, spec.dtype.numpy)
        results = [
            arguments[self._updates[n]] if n in self._updates else make(x) for n, x in enumerate(self.image.results)
        ]
        self.call(given, [x if isinstance(x, np.ndarray) else device.span_of(x) for x in results], log)
        if is_on and any(map(_is_borrowed, arguments.values())):
            device.wait()
        return results

    def __call__(self, arguments: dict[int, Any], weights: Weights, log: Log | None = None) -> Sequence[Any]:
        return self.run(self.bind(weights), arguments, log)
