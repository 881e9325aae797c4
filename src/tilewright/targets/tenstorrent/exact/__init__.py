"""Keeps bf16 away from what must be exact: indices, angles, comparisons, poles, margins and state.

Needs start at the sinks and flow back, until they meet a value that bf16 holds exactly or that is already a layer's
estimate. The ops on the way run in f32, or on the host.
"""

from xdsl.dialects import func
from xdsl.dialects.builtin import StringAttr

from tilewright.ir import host
from tilewright.ir.chips import Chip
from tilewright.ir.passes import DEVICE_GRAPH, Pass
from tilewright.targets.tenstorrent.exact.sides import for_host
from tilewright.targets.tenstorrent.exact.trace import Trace, state_of
from tilewright.targets.tenstorrent.exact.traits import Survey
from tilewright.targets.tenstorrent.limits import refusal


class KeepExact(Pass):
    """Marks the ops that bf16 would ruin, to run in f32 or on the host."""

    name = "keep-exact"
    takes = DEVICE_GRAPH
    chip: Chip
    #: How many of the last results are new values of arguments, whether or not they are tagged so.
    written: int = 0

    def apply_to(self, function: func.FuncOp) -> None:
        survey = Survey(function)
        trace = Trace(survey, state_of(function, self.written, survey))
        moved = for_host(survey, trace, self.chip)
        for each, need in (trace.exact | moved).items():
            if each.operands and refusal(each, self.chip) is None:
                each.attributes[host.SHOULD_HOIST if each in moved else host.WHY_F32] = StringAttr(need.reason)
