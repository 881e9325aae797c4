"""The exact policy: OR-Tools' CP-SAT chooses the order, the places and the spills together.

It counts bytes and not addresses, so what it proves is a bound. `fit` then says whether the allocator reaches that.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from tilewright.errors import OptionError
from tilewright.targets.tenstorrent.memory.auto import auto, explain_search, improve
from tilewright.targets.tenstorrent.memory.fit import Fitted, fit
from tilewright.targets.tenstorrent.memory.graph import Graph, OpCost
from tilewright.targets.tenstorrent.memory.interface import DRAM, Plan

MOST_OPS = 2000
OUT_OF_TIME = "the solver ran out of time"
_MOST_INPUTS = 5  # an op with more takes them all from DRAM, or each from one other place
_TICKS = 1e9  # the solver counts nanoseconds
_UNIT = 32  # and bytes in these, which every buffer's size is a multiple of


def _ways(graph: Graph, number: int) -> Iterator[tuple[tuple[str, ...], OpCost]]:
    op = graph.ops[number]
    choices = [tuple(graph.ops[each].places) for each in op.inputs]
    ends = {tuple(each[min(rank, len(each) - 1)] for each in choices) for rank in range(3)}
    for inputs, place in product(product(*choices) if len(choices) <= _MOST_INPUTS else sorted(ends), op.places):
        if step := graph.step(number, (*inputs, place)):
            yield (*inputs, place), step


class _Model:
    """A position has two moments: an op allocates while the last one's scratch still counts, and then it runs."""

    def __init__(self, graph: Graph, model: Any) -> None:
        self.graph, self.model, count = graph, model, len(graph.ops)
        self.position = [model.new_int_var(0, count - 1, "") for _ in graph.ops]
        model.add_all_different(self.position)
        self.intervals: list[Any] = []
        self.demands: list[int] = []
        self.times: list[Any] = []
        self.ways = [self._op(number) for number in range(count)]
        #: For each tensor, the first position at which it is no longer in L1.
        self.ends = [model.new_int_var(1, count, "") for _ in graph.ops]
        self.spilled = [self._tensor(number) for number in range(count)]
        model.add_cumulative(self.intervals, self.demands, graph.l1_bytes // _UNIT)
        model.minimize(sum(self.times))

    def _op(self, number: int) -> dict[tuple[str, ...], Any]:
        graph, model, ways = self.graph, self.model, {}
        for each in graph.ops[number].inputs:
            model.add(self.position[each] < self.position[number])
        phases = [op.phase for op in graph.ops] if any(op.phase for op in graph.ops) else []
        for phase in phases[number : number + 1]:
            first = sum(each < phase for each in phases)
            model.add_linear_constraint(self.position[number], first, first + phases.count(phase) - 1)
        for places, step in _ways(graph, number):
            if step.peak <= graph.l1_bytes or set(places) == {DRAM}:  # alone, an op may exceed the user's cap
                ways[places] = chosen = model.new_bool_var("")
                for moment, size in enumerate((step.tally.first, step.peak, step.tally.left or 0)):
                    start = 2 * self.position[number] + moment
                    self.intervals.append(model.new_optional_fixed_size_interval_var(start, 1, chosen, ""))
                    self.demands.append(min(size, graph.l1_bytes) // _UNIT)
                self.times.append(int(step.seconds * _TICKS) * chosen)
        model.add_exactly_one(ways.values())
        return ways

    def _has(self, number: int, slot: int, place: str) -> Any:
        """Whether that input of the op, or with -1 its result, is in that place."""
        flag = self.model.new_bool_var("")
        self.model.add(flag == sum(chosen for places, chosen in self.ways[number].items() if places[slot] == place))
        return flag

    def _tensor(self, number: int) -> list[Any]:
        graph, model, op, end, flags = self.graph, self.model, self.graph.ops[number], self.ends[number], []
        for place in (each for each in op.places if each != DRAM):
            made, spilled = self._has(number, -1, place), model.new_bool_var("")
            length = model.new_int_var(0, 2 * len(graph.ops), "")
            start = 2 * self.position[number] + 2
            self.intervals.append(model.new_optional_interval_var(start, length, 2 * end, made, ""))
            self.demands.append(op.places[place] // _UNIT)
            self.times.append(int(graph.spill(number, place).seconds * _TICKS) * spilled)
            for user in op.users:
                reads = self._has(user, graph.ops[user].inputs.index(number), place)
                model.add_implication(reads, made)
                model.add(end > self.position[user]).only_enforce_if(reads)
                model.add(end <= self.position[user]).only_enforce_if(made, ~reads)
                model.add_bool_or(~made, reads, spilled)
            flags.append(spilled)
        return flags

    def hint(self, plan: Plan) -> None:
        for position, number in enumerate(plan.order):
            self.model.add_hint(self.position[number], position)

    def plan(self, solver: Any) -> Plan:
        order = sorted(range(len(self.ways)), key=lambda number: solver.value(self.position[number]))
        made = (next(places[-1] for places, chosen in ways.items() if solver.value(chosen)) for ways in self.ways)
        ends = {n: solver.value(end) for n, end in enumerate(self.ends) if any(map(solver.value, self.spilled[n]))}
        return Plan(order, dict(enumerate(made)), {n: order[end] for n, end in ends.items() if end < len(order)})


def solve(graph: Graph, seconds: float) -> tuple[Fitted, float]:
    """The best plan that was found, and a time that no plan can beat."""
    try:
        from ortools.sat.python import cp_model
    except ImportError:
        raise OptionError('policy="optimal" needs OR-Tools: install the extra [optimal]') from None
    if (count := len(graph.ops)) > MOST_OPS:
        raise OptionError(f'policy="optimal" takes at most {MOST_OPS:,} ops, and there are {count:,}; use "auto"')
    best, model, solver = auto(graph), _Model(graph, cp_model.CpModel()), cp_model.CpSolver()
    model.hint(best.plan)
    solver.parameters.max_time_in_seconds = seconds
    solver.parameters.num_workers = 8  # fewer leave out its best tactics
    status = solver.solve(model.model)
    bound = max(solver.best_objective_bound, 0) / _TICKS

    def is_best() -> bool:
        return best.seconds <= bound + 2 * len(graph.ops) / _TICKS

    if status in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        with suppress(OptionError):
            found = fit(graph, model.plan(solver), evicts=True)
            best = min(best, explain_search(graph, found), key=lambda each: each.cost)
            best = best if is_best() else min(best, improve(graph, found), key=lambda each: each.cost)
    gap = "not known to be near the optimum"
    if bound:
        gap = f"at most {best.seconds / bound - 1:.1%} slower than the optimum"
    if is_best():
        return best._replace(note="the solver proved this plan optimal"), bound
    if status == cp_model.OPTIMAL:
        return best._replace(note=f"the solver's plan did not survive fragmentation; this one is {gap}"), bound
    return best._replace(note=f"{OUT_OF_TIME} after {seconds:g} s; this is the best plan found, {gap}"), bound
