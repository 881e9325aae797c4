"""Keeps bf16 away from what must be exact: indices, angles, comparisons, poles, margins and state.

Needs start at the sinks and flow back, until they meet a value that bf16 holds exactly or that is already a layer's
estimate. The ops on the way go to the host where that adds no round trip, and else run in f32.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.passes import ModulePass

from tilewright.chips import Chip
from tilewright.ir import host
from tilewright.ir.functions import entries
from tilewright.tenstorrent.exact.sides import for_host
from tilewright.tenstorrent.exact.trace import Trace, state_of
from tilewright.tenstorrent.exact.traits import Survey
from tilewright.tenstorrent.limits import refusal


@dataclass(frozen=True)
class KeepExact(ModulePass):
    name = "keep-exact"
    chip: Chip
    #: How many of the last results are new values of arguments, whether or not they are tagged so.
    written: int = 0

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in entries(op):
            survey = Survey(function)
            trace = Trace(survey, state_of(function, self.written, survey))
            moved = for_host(survey, trace, self.chip)
            for each, need in (trace.exact | moved).items():
                if each.operands and refusal(each, self.chip) is None:
                    each.attributes[host.SHOULD_HOIST if each in moved else host.WHY_F32] = StringAttr(need.reason)
