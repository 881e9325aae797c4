"""Chooses which of the exact ops the host runs. The card runs the rest in f32."""

import math

from xdsl.dialects import func
from xdsl.ir import BlockArgument, Operation

from tilewright.chips import Chip
from tilewright.graph.simplify import splat
from tilewright.ir import host, ttir
from tilewright.ir.control import read_by
from tilewright.ir.tensor import Tensor
from tilewright.tenstorrent.exact import needs
from tilewright.tenstorrent.exact.needs import Need
from tilewright.tenstorrent.exact.trace import Trace
from tilewright.tenstorrent.exact.traits import FINISHES, PRODUCTS, Survey, floats_read, is_layer
from tilewright.tenstorrent.limits import refusal
from tilewright.tenstorrent.rounding import LARGEST_BF16


def _is_inexact_in_f32(op: Operation, need: Need) -> bool:
    """The multiplier reads only some of the bits, and the lowest f32, which a mask may be tested for, is clamped."""
    numbers = (float(splat(x) or 0) for x in floats_read(op))
    is_clamped = need.reason == needs.COMPARISON.reason and any(
        LARGEST_BF16 < abs(number) < math.inf for number in numbers
    )
    return is_layer(op) or isinstance(op, PRODUCTS + FINISHES) or (is_clamped and type(op) not in ttir.PREDICATES)


def for_host(survey: Survey, trace: Trace, chip: Chip) -> dict[Operation, Need]:
    """The host is exact in every op, so it takes those that come before any layer or that border on its own work."""
    moved: dict[Operation, Need] = {}
    early: dict[object, Need] = {}

    def may_move(op: Operation) -> bool:
        return bool(op.operands) and not isinstance(op, ttir.MESH_OPS) and host.IN_F32 not in op.attributes

    def is_on_host(op: object) -> bool:
        if not isinstance(op, Operation) or isinstance(op, (func.ReturnOp, *ttir.MESH_OPS)):
            return False
        return op in moved or op.parent is not survey.ops[0].parent or refusal(op, chip) is not None

    for op in reversed(survey.ops):
        need = trace.exact.get(op)
        if need and op in trace.suppliers and survey[Tensor(op.results[0])].depth <= need.reach:
            early[op] = need
        if op in early:  # whatever it reads comes along, or that would go to the card and back
            early |= {x.owner: early[op] for x in read_by(op) if x.owner not in early}
        users = (use.operation for result in op.results for use in result.uses)
        if may_move(op) and (op in early or (need and (_is_inexact_in_f32(op, need) or all(map(is_on_host, users))))):
            moved[op] = need or early[op]
    for op in filter(may_move, survey.ops):
        if op in trace.exact and op not in moved:
            sources = [x for x in read_by(op) if x not in survey.fixed]
            made = [x.owner for x in sources if x in survey.resident or not isinstance(x, BlockArgument)]
            if made and all(map(is_on_host, made)):
                moved[op] = trace.exact[op]
    return moved
