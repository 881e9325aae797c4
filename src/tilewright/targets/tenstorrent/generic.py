"""What the compiler needs to know of a tile kernel's program, which an op holds as text."""

from functools import lru_cache
from typing import NamedTuple

from tilewright.ir import ttkernel
from tilewright.ir.ttnn import Held


class Generic(NamedTuple):
    program: ttkernel.Op
    #: How it wants each operand, and last how it gives its result.
    held: list[Held]


@lru_cache(maxsize=256)
def generic(text: str) -> Generic:
    from tilewright.kernels.pipeline import parse  # it is slow to import, and most models have no kernel

    program = parse(text)
    return Generic(program, [Held(op["format"], op["layout"]) for op in ttkernel.declared(program, ttkernel.Tensor)])
