"""A body that is written for scalars runs at many points at once: each of its scalars is a tensor of lanes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from tilewright.dtypes import Shape
from tilewright.frontends.mlir.attributes import dimension
from tilewright.frontends.mlir.table import Source, reads
from tilewright.ir.tensor import Tensor


@dataclass(frozen=True)
class Lanes:
    #: What each scalar broadcasts to. It is None where one point runs at a time, so control flow can really branch.
    shape: Shape | None = None
    #: For each loop, what builds the value of ``linalg.index``.
    indices: Sequence[Callable[[], Tensor]] = ()
    #: The lanes that have taken the branches which lead here, unless all have. The others must not fail.
    active: Tensor | None = None

    def where(self, condition: Tensor) -> "Lanes":
        return replace(self, active=condition if self.active is None else self.active & condition)


_lanes: ContextVar[Lanes | None] = ContextVar("lanes", default=None)


def current_lanes() -> Lanes:
    return _lanes.get() or Lanes()


@contextmanager
def on_lanes(lanes: Lanes) -> Iterator[None]:
    token = _lanes.set(lanes)
    try:
        yield
    finally:
        _lanes.reset(token)


@reads("linalg.index")
def loop_index(source: Source) -> Tensor:
    indices = current_lanes().indices
    return indices[dimension(source, "dim", len(indices))]()
