"""Where a TTNN program runs its ops at each call."""

from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from tilewright.ir import ttnn
from tilewright.ir.definition import decode
from tilewright.ir.functions import entries, functions
from tilewright.ir.host import REASON
from tilewright.ir.locations import describe
from tilewright.targets.tenstorrent.memory.lifetimes import footprint


class Hoisted(NamedTuple):
    op: str
    place: str
    reason: str


class Summary(NamedTuple):
    device_ops: list[str]
    host_ops: list[Hoisted]
    #: How often the host waits for the card in mid-program, runs something, and hands back to it.
    round_trips: int
    weight_bytes: int
    activation_bytes: int


def summary_of(module: ModuleOp) -> Summary:
    ops = list((main := entries(module)[0]).body.block.ops)
    by_name = {function.sym_name.data: function.body.block.ops for function in functions(module)}
    called = (each for op in ops if isinstance(op, func.CallOp) for each in by_name[op.callee.string_value()])
    reasons = ((op, op.attributes.get(REASON)) for op in called)
    hoisted = [Hoisted(op.name, describe(op.location), decode(why)) for op, why in reasons if why is not None]
    trips: dict[object, int] = {}
    for op in ops:  # the most downloads on any path to the op
        before = max((trips.get(value.owner, 0) for value in op.operands), default=0)
        trips[op] = before + isinstance(op, ttnn.FromDevice)
    on_card = [op for op in ops if op.results and ttnn.held_of(op.results[0])]
    names = [op.name for op in on_card if not isinstance(op, ttnn.ToDevice)]
    return Summary(names, hoisted, max(map(trips.__getitem__, on_card), default=0), *footprint(main))
