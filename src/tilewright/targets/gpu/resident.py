"""An array that stays on a GPU between calls, such as a generator's cache, where torch cannot hold one there."""

import math
from typing import Any

import numpy as np

from tilewright.dtypes import Spec
from tilewright.runtime.arrays import Array
from tilewright.targets.gpu.device import GpuDevice, as_our_errors
from tilewright.targets.gpu.replay import Span, bytes_of


class Resident:
    def __init__(self, device: GpuDevice, spec: Spec, span: Span) -> None:
        self._device, self._spec, self.span, self.shape = device, spec, span, spec.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        with as_our_errors(), (gpu := self._device.gpu).current():
            gpu.download(bytes_of(values := np.empty(self.shape, self._spec.dtype.numpy)), self.span, 0)
        return values

    def __deepcopy__(self, _: object) -> Array:
        return np.asarray(self)

    def __getitem__(self, rows: slice) -> "Resident":
        """A view."""
        (first, end, _), pitch = rows.indices(self.shape[0]), math.prod(self.shape[1:]) * self._spec.dtype.bytes
        spec = self._spec._replace(shape=(end - first, *self.shape[1:]))
        return Resident(self._device, spec, self.span.part(first * pitch, spec.bytes))

    def __setitem__(self, index: Any, values: Any) -> None:
        (whole := np.asarray(self))[index] = np.asarray(values)
        with as_our_errors(), (gpu := self._device.gpu).current():
            gpu.upload(self.span, bytes_of(whole), 0)
            gpu.synchronize(0)
