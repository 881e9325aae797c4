"""The launch plan of a function: its calls in order, each with the parts of buffers that it is given.

Buffers are numbered: the arguments, the results, the arena, and then the constants. Where a result updates an argument
in place, the caller passes one buffer for both.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr
from xdsl.ir import Operation

from tilewright.dtypes import I8, DType
from tilewright.ir.definition import decode
from tilewright.ir.functions import MEMORY_BUDGET, is_entry, updates
from tilewright.loops.budget import place_within, with_cheap_repeats
from tilewright.loops.expr import Window
from tilewright.loops.flow_op import flow_of
from tilewright.loops.nest import Call, Flow
from tilewright.loops.order import in_order
from tilewright.loops.placement import Callee, place
from tilewright.runtime.arrays import Array


class Region(NamedTuple):
    buffer: int
    #: In bytes, where ``size`` is in elements.
    offset: int
    size: int
    dtype: DType = I8

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes


class Launch(NamedTuple):
    #: None copies the first region to the second.
    callee: str | None
    #: The operands, the results, and for a subroutine its arena.
    regions: list[Region]
    location: LocationAttr = UNKNOWN_LOC


class LaunchPlan(NamedTuple):
    launches: list[Launch]
    arena_bytes: int
    constants: list[Array]


def control_of(function: func.FuncOp) -> tuple[Operation | None, list[str]]:
    """A subroutine's loop or branch, if it is one, and the subroutines that this calls."""
    op = next((op for op in function.body.block.ops if isinstance(op, scf.WhileOp | scf.IndexSwitchOp)), None)
    return op, [call.callee.string_value() for call in (op.walk() if op else ()) if isinstance(call, func.CallOp)]


def plan_of(function: func.FuncOp, callee: Callable[[str], Callee]) -> LaunchPlan:
    flow, budget = replace(flow_of(function), is_entry=is_entry(function)), function.attributes.get(MEMORY_BUDGET)
    return plan_launches(
        flow, updates(function), lambda call: callee(call.callee), None if budget is None else decode(budget)
    )


def plan_launches(
    flow: Flow, updates: Mapping[int, int], callee: Callable[[Call], Callee], budget: int | None = None
) -> LaunchPlan:
    """``updates`` gives the argument for each result that is written in place. ``budget`` limits the arena."""
    flow = replace(flow, steps=in_order(flow, updates, callee))
    flow = with_cheap_repeats(flow, updates, callee) if updates else flow
    flow, placement = (
        (flow, place(flow, updates, callee)) if budget is None else place_within(budget, flow, updates, callee)
    )
    first_result, arena, launches = len(flow.arguments), len(flow.arguments) + len(flow.results), list[Launch]()
    buffers = {storage: number for number, storage in enumerate(flow.constants, arena + 1)}
    buffers |= {array.storage: number for number, array in enumerate(flow.arguments)}
    buffers |= {root: first_result + number for root, number in placement.results.items()}

    def region(window: Window) -> Region:
        (storage, start, size), root = window, placement.root(window.storage)
        offset = placement.offsets.get(root, 0) + start * storage.dtype.bytes
        return Region(buffers.get(root, arena), offset, size, storage.dtype)

    def copy(source: Region, target: Region) -> Region:
        if source.size and source != target:
            launches.append(Launch(None, [source, target]))
        return target

    for call in flow.steps:
        assert isinstance(call, Call)
        operands, results = list(map(region, call.operands)), [region(each.whole) for each in call.results]
        for result, position in callee(call).updates.items():
            operands[position] = copy(operands[position], results[result])
        own = [] if (needed := callee(call).arena_bytes) is None else [Region(arena, placement.offsets[call], needed)]
        launches.append(Launch(call.callee, [*operands, *results, *own], call.location))
    # Every result ends in a buffer of its own. Those that overwrite an argument go last, since others may read it.
    sources = [region(array.storage.whole) for array in flow.results]
    for number, source in enumerate(sources):
        if number in placement.offsets:
            sources[number] = copy(source, source._replace(buffer=arena, offset=placement.offsets[number]))
    for number in sorted(range(len(sources)), key=updates.__contains__):
        copy(sources[number], sources[number]._replace(buffer=updates.get(number, first_result + number), offset=0))
    return LaunchPlan(launches, placement.arena_bytes, list(flow.constants.values()))
