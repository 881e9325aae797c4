"""How nests are best fused and lowered for a CPU."""

import math
from dataclasses import dataclass

from tilewright.dtypes import F32, DType
from tilewright.loops.policy import LoopPolicy, Winograd
from tilewright.targets.cpu.machine import Machine

_FEWEST_ROWS = 32  # with fewer rows, a product takes as long as reading its weights does
_TRANSFORM = 32  # transforming one value takes about as long as this many multiplications in a product
_WORTHWHILE = 0.75
_FEWEST_TILES = 12  # a row of this many is enough for one product, if the filters stay in the cache
_CACHED_BYTES = 640 << 10


@dataclass
class CpuPolicy(LoopPolicy):
    machine: Machine
    fewest_tasks = fewest_packed_rows = 8
    longest_streamed_side = 512
    most_columns_in_place = 2048
    widens_left_operand = True
    cache_line_bytes = 64
    flops_per_byte = 8

    def panel_width(self, columns: int, sum_type: DType) -> int:
        return self.machine.panel_width(columns, sum_type)

    def winograd(self, height: int, width: int, inputs: int, outputs: int) -> Winograd | None:
        """The batch plays no part, so that programs for different batches share their transformed filters."""

        def cost(size: int) -> float:
            tiles = math.ceil(height / size) * math.ceil(width / size)
            return (size + 2) ** 2 * max(tiles, _FEWEST_ROWS) * (1 + _TRANSFORM / inputs + _TRANSFORM / outputs)

        size = min((2, 4), key=cost)
        filter_bytes = (size + 2) ** 2 * inputs * outputs * F32.bytes
        by_rows = math.ceil(width / size) >= _FEWEST_TILES and filter_bytes <= _CACHED_BYTES
        return Winograd(size, by_rows) if cost(size) < _WORTHWHILE * 9 * max(height * width, _FEWEST_ROWS) else None
