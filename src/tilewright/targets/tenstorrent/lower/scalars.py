"""Constants that are beyond the range in which ttnn takes a Python number, and so are passed as tensors."""

from xdsl.ir import SSAValue

from tilewright.graph.rewrite import kind_of
from tilewright.ir import ttir, ttnn
from tilewright.ir.tensor import Tensor
from tilewright.targets.tenstorrent.builder import Builder
from tilewright.targets.tenstorrent.lower.table import lowers

#: ttnn documents it for ``maximum``. Its ``minimum`` is the same code.
_LARGEST_BOUND = 1 << 24


@lowers(ttir.Maximum, ttir.Minimum)
def large_bound(b: Builder, out: Tensor, *operands: Tensor) -> SSAValue | None:
    if all(number is None or abs(number) <= _LARGEST_BOUND for number in map(b.number, operands)):
        return None
    return b.make(ttnn.BINARY[kind_of(out)], [b.card(x) for x in operands], out)
