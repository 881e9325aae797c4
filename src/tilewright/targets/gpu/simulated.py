"""A simulator of kernels as a GPU. Its memory is the host's, and starts as NaN."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tilewright.errors import KernelError
from tilewright.runtime import memory
from tilewright.runtime.arrays import Array, address_of
from tilewright.targets.gpu.replay import Launch, LaunchList, Span

_POISON = 0xFF


def hazard(kind: str, symbol: str, what: str) -> KernelError:
    error = KernelError(f"{kind} in the kernel {symbol}: {what}")
    error.hazard = kind
    return error


def array_at(span: Span) -> Array:
    return (
        np.frombuffer(memoryview((ctypes.c_char * span.nbytes).from_address(span.address)), np.uint8)
        if span.nbytes
        else np.empty(0, np.uint8)
    )


class SimulatedGpu:
    """A `Runner` that does everything at once."""

    def __init__(self, parse: Callable[[str], Any]) -> None:
        """``parse`` takes a kernel's text, and gives what can `run` a launch."""
        self._parse = parse

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def allocate(self, nbytes: int) -> Span:
        memory.require(nbytes, "the simulated GPU")
        (array := memory.allocate(nbytes)).fill(_POISON)
        return Span(address_of(array) * bool(nbytes), nbytes, array)

    def upload(self, span: Span, data: Array, stream: int) -> None:
        array_at(span)[: data.size] = data

    def download(self, data: Array, span: Span, stream: int) -> None:
        data[:] = array_at(span)

    def synchronize(self, *_: Any, **__: Any) -> None:
        pass

    begin = end = synchronize

    def load(self, kernel: Any) -> Any:
        return self._parse(kernel.text)

    def launch(self, launch: Launch, stream: int) -> None:
        launch.kernel.run(launch)

    def graph(self, launches: Sequence[Launch]) -> LaunchList:
        return LaunchList(self, list(launches))
