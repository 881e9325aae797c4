"""Places a function's storages within its memory budget, by calling some kernels again."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tilewright.graph.recompute import Task, within_budget
from tilewright.loops.expr import Storage
from tilewright.loops.nest import Call, Flow
from tilewright.loops.placement import Callee, Placement, bytes_of, place


def _repeated(calls: Sequence[Call], order: Sequence[int]) -> tuple[list[Call], set[Call]]:
    """The calls in that order, and those that are repeats. A repeat has results of its own, which later calls read."""
    newest: dict[Storage, Storage] = {}
    steps, repeats, seen = [], set(), set()
    for number in order:
        call = calls[number]
        operands = tuple(each._replace(storage=newest.get(each.storage, each.storage)) for each in call.operands)
        if number in seen:
            newest |= {storage: Storage(storage.size, storage.dtype) for storage in call.results}
        steps.append(replace(call, operands=operands, results=tuple(newest.get(each, each) for each in call.results)))
        repeats.update(steps[-1:] * (number in seen))
        seen.add(number)
    return steps, repeats


def place_within(
    budget: int, flow: Flow, updates: Mapping[int, int], callee: Callable[[Call], Callee]
) -> tuple[Flow, Placement]:
    calls, first = [step for step in flow.steps if isinstance(step, Call)], place(flow, updates, callee)
    arguments = {array.storage for array in flow.arguments}
    overwritten = {first.root(x): n for n, call in enumerate(calls) for x in call.results if first.root(x) in arguments}
    tasks = [
        Task(
            call.reads,
            call.results,
            callee(call).cost,
            min((overwritten.get(x, math.inf) for x in call.reads), default=math.inf),
        )
        for call in calls
    ]
    sizes = {x: bytes_of(x) for call in calls for x in call.results if first.root(x) in first.offsets}

    def planned(order: Sequence[int]) -> tuple[int, tuple[Flow, Placement]]:
        steps, repeats = _repeated(calls, order)
        longer = replace(flow, steps=list(steps))
        plan = place(
            longer, updates, lambda call: callee(call)._replace(may_fail=callee(call).may_fail and call not in repeats)
        )
        return plan.arena_bytes, (longer, plan)

    return within_budget(tasks, sizes, {array.storage for array in flow.results}, budget, planned)  # type: ignore[arg-type]
