"""How nests are best fused and lowered for a CPU."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.dtypes import F32, DType
from tilewright.loops.affine import variables
from tilewright.loops.expr import Expr
from tilewright.loops.group import Group, with_one_row_dimension
from tilewright.loops.nest import Call, Flow, Nest, contraction, new_array
from tilewright.loops.policy import LoopPolicy, Winograd
from tilewright.loops.sizes import typical
from tilewright.targets.cpu.machine import Machine
from tilewright.targets.cpu.vector_math import expand_for

_FEWEST_ROWS = 32  # with fewer rows, a product takes as long as reading its weights does
_TRANSFORM = 32  # transforming one value takes about as long as this many multiplications in a product
_WORTHWHILE = 0.75
_FEWEST_TILES = 12  # a row of this many is enough for one product, if the filters stay in the cache
_CACHED_BYTES = 640 << 10
_MOST_COLUMNS_IN_PLACE = 2048
_RUN, _FEWEST_RUNS, _FEW_RESULTS = 2048, 8, 64 * 64
_NONE: Mapping[type, Any] = {}


def _summed_aside(group: Group) -> Group:
    """A wide product's partial sums go to scratch memory, since the result's rows lie too far apart for the cache."""
    *earlier, last = group.stages
    if not (
        contraction(last)
        and last.shape == group.rows
        and typical(last.shape[-1]) > _MOST_COLUMNS_IN_PLACE
        and len(last.shape) > 1
    ):
        return group
    sums = replace(last, result=new_array(last.shape, last.result.dtype))
    copy = Nest(last.result, sums.result.at(*variables(last.shape)), location=last.location)
    return Group([*earlier, sums, copy], group.rows)


@dataclass
class CpuPolicy(LoopPolicy):
    machine: Machine
    fewest_tasks = fewest_packed_rows = 8
    longest_streamed_side = 512
    longest_lone_row = 0
    reads_through_padding = False
    operand_alignment = 1
    lowerings = _NONE
    widens_left_operand = True
    cache_line_bytes = 64
    flops_per_byte = 8

    def __post_init__(self) -> None:
        self.vector_bytes, self.cache_bytes = self.machine.vector_bytes, self.machine.l2_bytes

    def with_math_spelled(self, body: Expr) -> Expr:
        return expand_for(self.machine)(body, False)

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

    def sum_run(self, results: int, terms: int) -> int | None:
        return _RUN if terms >= _FEWEST_RUNS * _RUN and results <= _FEW_RESULTS else None

    def can_fuse(self, group: Group) -> bool:
        return True

    def arrange(self, groups: Sequence[Group | Call], flow: Flow) -> list[Group | Call]:
        return [_summed_aside(with_one_row_dimension(each)) if isinstance(each, Group) else each for each in groups]
