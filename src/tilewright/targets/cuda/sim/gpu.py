"""The simulator as a GPU. Its memory is the host's, and starts as NaN."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from tilewright.runtime import memory
from tilewright.runtime.arrays import Array, address_of
from tilewright.targets.cuda.replay import Launch, Span
from tilewright.targets.cuda.sim.kernel import SimulatedKernel
from tilewright.targets.cuda.sim.memory import array_at

_POISON = 0xFF


@dataclass
class _Graph:
    launches: list[Launch]

    def update(self, number: int, launch: Launch) -> None:
        self.launches[number] = launch

    def launch(self, stream: int) -> None:
        for each in self.launches:
            each.kernel.run(each)


class SimulatedGpu:
    """A `Runner` that does everything at once."""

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

    def load(self, kernel: Any) -> SimulatedKernel:
        return SimulatedKernel(kernel.text)

    def launch(self, launch: Launch, stream: int) -> None:
        launch.kernel.run(launch)

    def graph(self, launches: Sequence[Launch]) -> _Graph:
        return _Graph(list(launches))
