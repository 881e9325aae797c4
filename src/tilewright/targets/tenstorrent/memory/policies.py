"""Runs a policy, by name or a user's own, and gives a plan that fits."""

from collections.abc import Callable
from contextlib import suppress
from operator import index
from typing import Any

from tilewright.errors import OptionError, warn
from tilewright.targets.tenstorrent.memory.auto import auto
from tilewright.targets.tenstorrent.memory.fit import Fitted, fit
from tilewright.targets.tenstorrent.memory.graph import Graph
from tilewright.targets.tenstorrent.memory.heuristics import breadth_first, dram, greedy
from tilewright.targets.tenstorrent.memory.interface import DRAM, L1, SHARDED, Plan, PolicyGraph, PolicyOp
from tilewright.targets.tenstorrent.memory.optimal import OUT_OF_TIME, solve

SIMPLE: dict[str, Callable[[Graph], Plan]] = {"dram": dram, "greedy": greedy, "breadth-first": breadth_first}
HEURISTICS = (*SIMPLE, "auto")


def _public(graph: Graph) -> PolicyGraph:
    ops = []
    for number, op in enumerate(graph.ops):
        step = graph.step(number, tuple(map(graph.floor, (*op.inputs, number))))
        scratch = step.peak - op.places[graph.floor(number)] if step else 0
        ops.append(PolicyOp(op.name, op.path, op.inputs, op.users, dict(op.places), scratch))
    return PolicyGraph(tuple(ops), graph.l1_bytes)


def _as_plan(plan: Any) -> Plan:
    with suppress(TypeError, AttributeError):
        if isinstance(plan, Plan):
            places = {index(number): str(place) for number, place in plan.places.items()}
            return Plan([*map(index, plan.order)], places, {index(a): index(b) for a, b in plan.spills.items()})
    problem = "a policy must return a tilewright.Plan of ops' numbers and two dicts by number"
    raise OptionError(f"{problem}, not {plan!r:.80}")


def _validate(graph: Graph, plan: Plan) -> Plan:
    numbers, order = range(len(graph.ops)), plan.order
    if len(order) != len(numbers) or set(order) != set(numbers):
        raise OptionError(f"the policy's order must have each number from 0 to {len(numbers) - 1} once")
    position = {number: turn for turn, number in enumerate(order)}
    for number, op in enumerate(graph.ops):
        if late := [each for each in op.inputs if position[each] > position[number]]:
            raise OptionError(f"the policy puts op {number} ({op.name}) before its input, op {late[0]}")
    if strays := [each for each in (*plan.places, *plan.spills, *plan.spills.values()) if each not in position]:
        raise OptionError(f"the policy names op {strays[0]!r}, and the ops are 0 to {len(numbers) - 1}")
    if wrong := [each for each in plan.places.values() if each not in (DRAM, L1, SHARDED)]:
        raise OptionError(f"the policy names the place {wrong[0]!r}, and the places are {DRAM}, {L1} and {SHARDED}")
    return plan


def run_policy(graph: Graph, policy: Any, solver_seconds: float) -> Fitted:
    if not graph.ops:
        return fit(graph, dram(graph))
    if policy in (None, "auto"):
        return auto(graph)
    if policy == "optimal":
        fitted, _ = solve(graph, solver_seconds)
        if fitted.note.startswith(OUT_OF_TIME):
            warn(fitted.note)
        return fitted
    plan = SIMPLE[policy](graph) if isinstance(policy, str) else _validate(graph, _as_plan(policy(_public(graph))))
    return fit(graph, plan)
