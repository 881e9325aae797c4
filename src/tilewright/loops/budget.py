"""Saves memory by calling some kernels again: the cheap ones always, and others to keep within a budget."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from tilewright.errors import UnsupportedError
from tilewright.graph.recompute import Task, within_budget
from tilewright.ir.parameters.assumptions import if_any
from tilewright.loops.expr import Storage
from tilewright.loops.nest import Call, Flow
from tilewright.loops.placement import Callee, Placement, place, typical_bytes

_PASSES = 2.5  # one to read and one to write, and some small operands
_LARGE_BYTES = 1 << 18
_LONG_WAIT = 16  # in calls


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


def _overwritten(calls: Sequence[Call], flow: Flow, plan: Placement) -> dict[Storage, int]:
    """For each argument that is written in place, the number of the call that does it."""
    arguments = {array.storage for array in flow.arguments}
    return {plan.root(x): n for n, call in enumerate(calls) for x in call.results if plan.root(x) in arguments}


def with_cheap_repeats(flow: Flow, updates: Mapping[int, int], callee: Callable[[Call], Callee]) -> Flow:
    """A value that waits long for its next reader is made again instead, if that is one pass over what is kept anyway.

    In a transformer, that is each activation function's result and each norm's: a third of what a step would keep.
    """
    calls = [step for step in flow.steps if isinstance(step, Call)]
    plan, uses = place(flow, updates, callee), dict[Storage, list[int]]()
    for number, call in enumerate(calls):
        for storage in call.reads:
            uses.setdefault(storage, []).append(number)
    until = {array.storage: len(calls) for array in flow.arguments} | _overwritten(calls, flow, plan)
    before: dict[int, list[int]] = {}
    for number, call in enumerate(calls):
        if not call.results:
            continue
        kernel, result = callee(call), call.results[0]
        until[result] = max(uses.get(result, [number]))
        is_cheap = kernel.is_kernel and not kernel.may_fail and kernel.cost <= _PASSES * typical_bytes(result)
        if is_cheap and result in plan.offsets and typical_bytes(result) >= _LARGE_BYTES:
            again = next((late for early, late in pairwise(uses.get(result, ())) if late - early > _LONG_WAIT), None)
            kept = (x for x in call.reads if x not in plan.offsets or 16 * typical_bytes(x) >= typical_bytes(result))
            if again and all(until.get(x, math.inf) + _LONG_WAIT * (x in plan.offsets) >= again for x in kept):
                before.setdefault(again, []).append(number)
                until[result] = -_LONG_WAIT
    order = [each for number in range(len(calls)) for each in (*before.get(number, ()), number)]
    return replace(flow, steps=list(_repeated(calls, order)[0])) if before else flow


def place_within(
    budget: int, flow: Flow, updates: Mapping[int, int], callee: Callable[[Call], Callee]
) -> tuple[Flow, Placement]:
    if if_any():
        raise UnsupportedError("a memory budget is planned for fixed sizes")
    calls, first = [step for step in flow.steps if isinstance(step, Call)], place(flow, updates, callee)
    overwritten = _overwritten(calls, flow, first)
    tasks = [
        Task(
            call.reads,
            call.results,
            callee(call).cost,
            min((overwritten.get(x, math.inf) for x in call.reads), default=math.inf),
        )
        for call in calls
    ]
    sizes = {x: typical_bytes(x) for call in calls for x in call.results if first.root(x) in first.offsets}

    def place_in(order: Sequence[int]) -> tuple[int, tuple[Flow, Placement]]:
        steps, repeats = _repeated(calls, order)
        longer = replace(flow, steps=list(steps))
        plan = place(
            longer, updates, lambda call: callee(call)._replace(may_fail=callee(call).may_fail and call not in repeats)
        )
        return plan.arena_bytes, (longer, plan)

    return within_budget(tasks, sizes, {array.storage for array in flow.results}, budget, place_in)  # type: ignore[arg-type]
