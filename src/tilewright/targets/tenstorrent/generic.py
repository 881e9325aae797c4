"""What the compiler needs to know of a tile kernel's program, which an op holds as text."""

from functools import lru_cache
from typing import NamedTuple

from tilewright.ir import ttkernel
from tilewright.ir.chips import Chip
from tilewright.ir.ttnn import Held
from tilewright.targets.tenstorrent.buffers import alignment, round_up


class Generic(NamedTuple):
    program: ttkernel.Op
    #: How it wants each operand, and last how it gives its result.
    held: list[Held]

    def scratch(self, chip: Chip) -> int:
        buffers = ttkernel.declared(self.program, ttkernel.CircularBuffer)
        return sum(round_up(op["pages"] * op["page_bytes"], alignment(chip)) for op in buffers)


@lru_cache(maxsize=256)
def generic(text: str) -> Generic:
    from tilewright.kernels.pipeline import parse  # it is slow to import, and most models have no kernel

    program = parse(text)
    return Generic(program, [Held(op["format"], op["layout"]) for op in ttkernel.declared(program, ttkernel.Tensor)])
