"""The pipeline from TTIR to formulas with formats."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.dtypes import DType
from tilewright.graph.algebra import algebra_passes
from tilewright.graph.algebra.costs import Roofline
from tilewright.graph.decompose import Decompose
from tilewright.graph.mesh.unroll import UnrollMesh
from tilewright.graph.unroll_scans import UnrollScans
from tilewright.ir.passes import Stage
from tilewright.loops.group import Group
from tilewright.loops.nest import Call, Flow
from tilewright.loops.policy import LoopPolicy
from tilewright.loops.to_nests import ToNests
from tilewright.runtime.arrays import Array
from tilewright.targets.cpu.host import graph_passes
from tilewright.targets.verilog.real.choose_formats import ChooseFormats
from tilewright.targets.verilog.real.recover import RecoverReals

# An operation or a stored value takes about a cycle.
_COSTS = Roofline(8e8, weight_bytes=8e8, cached_bytes=8e8, launch_seconds=1e-7, columns=1)
_NONE: Mapping[type, Any] = {}


class _Plainly(LoopPolicy):
    """Nests as their ops define them: nothing is packed, cut up or transformed."""

    fewest_tasks = longest_lone_row = longest_streamed_side = fewest_packed_rows = 0
    widens_left_operand = reads_through_padding = False
    operand_alignment = flops_per_byte = 1
    cache_line_bytes = 64
    lowerings = _NONE

    def panel_width(self, columns: int, sum_type: DType) -> int:
        return 0

    def winograd(self, height: int, width: int, inputs: int, outputs: int) -> None:
        return None

    def sum_run(self, results: int, terms: int) -> None:
        return None

    def can_fuse(self, group: Group) -> bool:
        return False

    def arrange(self, groups: Sequence[Group | Call], flow: Flow) -> list[Group | Call]:
        return list(groups)


def pipeline(
    options: Any, weights: Mapping[int, Array], ranges: Sequence[Sequence[float]] | None = None
) -> list[Stage]:
    return [
        Stage("ttir"),
        Stage("optimized", [*algebra_passes(options, _COSTS), UnrollMesh(), UnrollScans(), *graph_passes()]),
        Stage("linalg", [Decompose(), ToNests(_Plainly())]),
        Stage("real", [RecoverReals(weights, options.activation_dtype, options.weight_dtype, options.units or 1)]),
        Stage("formats", [ChooseFormats(options.function_error, options.guard_bits, ranges or options.ranges)]),
    ]
