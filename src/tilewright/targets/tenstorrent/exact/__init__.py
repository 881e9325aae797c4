"""Keeps bf16 away from what must be exact: indices, angles, comparisons, poles, margins and state.

Needs start at the sinks and flow back, until they meet a value that bf16 holds exactly or that is already a layer's
estimate. The ops on the way run in f32, or on the host.
"""

import math
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import BlockArgument, Operation

from tilewright.graph.decompose.table import decompose
from tilewright.graph.rewrite import Rules, rewrite
from tilewright.graph.simplify import splat
from tilewright.ir import host, ttir
from tilewright.ir.chips import Chip
from tilewright.ir.control import read_by
from tilewright.ir.passes import DEVICE_GRAPH, Pass
from tilewright.ir.tensor import Tensor
from tilewright.targets.tenstorrent.exact.needs import COMPARISON, STATE, Need
from tilewright.targets.tenstorrent.exact.trace import Trace, state_of
from tilewright.targets.tenstorrent.exact.traits import FINISHES, PRODUCTS, TOTALS, Survey, floats_read, is_layer
from tilewright.targets.tenstorrent.limits import refusal
from tilewright.targets.tenstorrent.rounding import LARGEST_BF16

#: Even in f32, the card's multiplier reads only some of the bits, and ttnn's other kernels for these take only bf16.
_NEVER_EXACT = (*PRODUCTS, *FINISHES)
#: In f32 these are close, which is enough for what comes from a layer. Sums go through the multiplier.
_NEARLY_EXACT = (*TOTALS, ttir.Cumprod, ttir.Softmax, ttir.Div, ttir.Remainder, ttir.Pow)


def _is_beyond_the_card(op: Operation, need: Need) -> bool:
    """A card clamps the lowest f32, so a mask that is filled with it there would not equal it on the host."""
    numbers = (float(splat(x) or 0) for x in floats_read(op))
    is_clamped = need.reason == COMPARISON.reason and any(LARGEST_BF16 < abs(n) < math.inf for n in numbers)
    return is_layer(op) or isinstance(op, _NEVER_EXACT) or (is_clamped and type(op) not in ttir.PREDICATES)


def _may_move(op: Operation) -> bool:
    return bool(op.operands) and not isinstance(op, ttir.MESH_OPS) and host.IN_F32 not in op.attributes


def _choose_host_ops(survey: Survey, trace: Trace, chip: Chip) -> dict[Operation, Need]:
    """Of the exact ops: those that the card cannot do exactly, those next to the host's work, and the host's state."""
    moved: dict[Operation, Need] = {}
    #: The ops before any layer of the card's. What they read comes along, or it would go to the card and back.
    early: dict[object, Need] = {}

    def is_on_host(op: object) -> bool:
        if not isinstance(op, Operation) or isinstance(op, (func.ReturnOp, *ttir.MESH_OPS)):
            return False
        return op in moved or op.parent is not survey.ops[0].parent or refusal(op, chip) is not None

    for op in reversed(survey.ops):
        if need := trace.exact.get(op):
            users = [is_on_host(use.operation) for result in op.results for use in result.uses]
            must_move = _is_beyond_the_card(op, need)
            is_drawn = must_move or any(users) or isinstance(op, _NEARLY_EXACT) or need.reason == STATE.reason
            if is_drawn and op in trace.suppliers and survey[Tensor(op.results[0])].depth <= need.reach:
                early[op] = need
            if _may_move(op) and (must_move or all(users)):
                moved[op] = need
        if op in early:
            early |= {x.owner: early[op] for x in read_by(op) if x.owner not in early}
            moved |= {op: early[op]} if _may_move(op) else {}
    for op in filter(_may_move, survey.ops):
        if op in trace.exact and op not in moved:
            sources = [x for x in read_by(op) if x not in survey.fixed]
            made = [x.owner for x in sources if x in survey.resident or not isinstance(x, BlockArgument)]
            if made and all(map(is_on_host, made)):
                moved[op] = trace.exact[op]
    return moved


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
        moved = _choose_host_ops(survey, trace, self.chip)
        for each, need in (trace.exact | moved).items():
            if each.operands and refusal(each, self.chip) is None:
                each.attributes[host.SHOULD_HOIST if each in moved else host.WHY_F32] = StringAttr(need.reason)


class UnfuseBiasedAttention(Pass):
    """Spells out attention that adds a bias, such as ALiBi's.

    ttnn's attention takes its mask only in bf16. Spelled out, it can add a bias such as ALiBi's in f32.
    """

    name = "unfuse-biased-attention"

    def apply_to(self, function: func.FuncOp) -> None:
        attentions = (op for op in function.body.block.ops if isinstance(op, ttir.Attention))
        masks = {op.results[0]: mask for op in attentions if (mask := op.arguments[3]) and Tensor(mask).dtype.is_float}
        if not masks:
            return
        survey, rules = Survey(function), Rules()
        biased = {result for result, mask in masks.items() if survey[Tensor(mask)].is_ramp}

        @rules.on(ttir.Attention)
        def unfused(out: Tensor, *operands: Tensor | None, **settings: Any) -> Any:
            return decompose(out, *operands, **settings) if out.value in biased else None

        rewrite(function, rules)
