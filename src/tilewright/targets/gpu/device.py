"""A GPU or its simulator as a device."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.dtypes import Spec
from tilewright.errors import DeviceError, ExecutionError, ResourceError
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.watch import WatchGpu
from tilewright.targets.gpu.artifact import GpuArtifact
from tilewright.targets.gpu.image import Image
from tilewright.targets.gpu.replay import CheckFailedError, DriverError, OutOfMemoryError, Span, Workspace, uploaded
from tilewright.targets.interface import Device


@contextmanager
def as_our_errors() -> Iterator[None]:
    """The modules that an emitted program copies have errors of their own."""
    try:
        yield
    except CheckFailedError as error:
        raise ExecutionError(*error.args) from None
    except DriverError as error:
        raise (ResourceError if isinstance(error, OutOfMemoryError) else DeviceError)(*error.args) from None


class GpuDevice(Device):
    """It looks for its GPU only when that is needed, so a program can be compiled and emitted without one."""

    def __init__(self, name: str | None) -> None:
        self.name, self.is_simulated, self._turn = name, name == "sim", ForkSafeLock()
        self._opened: tuple[Any, Workspace] | None = None

    @abstractmethod
    def find(self) -> Any:
        """A `Runner`."""

    def open(self) -> tuple[Any, Workspace]:
        with self._turn, as_our_errors():
            if self._opened is None:
                self._opened = (gpu := self.find()), Workspace(gpu)
            return self._opened

    @cached_property
    def gpu(self) -> Any:
        return self.open()[0]

    def require_arch(self, arch: str) -> None:
        """Raises if code for that cannot run here."""

    def stream(self) -> int:
        """The caller's."""
        return 0

    def wait(self) -> None:
        with as_our_errors(), self.gpu.current():
            self.gpu.synchronize(self.stream())

    def allocate(self, count: int) -> Span:
        return self.gpu.allocate(count)  # type: ignore[no-any-return]

    def wrap(self, array: Any) -> Span:
        with self.gpu.current():
            return uploaded(self.gpu, array)

    def span_of(self, tensor: Any) -> Span:
        """For one that is on the GPU."""
        return tensor.span  # type: ignore[no-any-return]

    def empty(self, spec: Spec) -> Any:
        """For a result of a call that has a tensor on the GPU."""
        return np.empty(spec.shape, spec.dtype.numpy)

    def watch(self, image: Image, arch: str) -> WatchGpu | None:
        """For a device that takes torch's weights on the GPU."""
        return None

    def load(self, artifact: Any) -> Any:
        from tilewright.targets.gpu.executable import GpuExecutable

        return GpuExecutable(artifact, self) if isinstance(artifact, GpuArtifact) else artifact.loaded_on(self)
