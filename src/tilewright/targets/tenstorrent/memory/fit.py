"""Makes a plan fit: walks it through the allocator, and sends a tensor to DRAM wherever L1 runs out."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tilewright.errors import OptionError
from tilewright.targets.tenstorrent.heap import Heap
from tilewright.targets.tenstorrent.memory.graph import Graph, OpCost
from tilewright.targets.tenstorrent.memory.interface import DRAM, Plan

#: To take a tensor out of L1 from its birth, the walk starts again there. So an older one is copied instead.
_FARTHEST_BACK = 64
#: The tensors whose loss is worked out, for one eviction.
_MOST_WEIGHED = 8


class Fitted(NamedTuple):
    plan: Plan
    seconds: float
    traffic: int
    #: For each tensor that had to leave L1, why.
    evicted: dict[int, str]
    #: The steps that it took to make it fit.
    effort: int
    #: What the policy has to say of its plan.
    note: str = ""

    @property
    def cost(self) -> tuple[float, int]:
        return round(self.seconds, 12), self.traffic


class _State(NamedTuple):
    """What L1 holds before an op, and before the spills that precede that op."""

    depth: int
    holes: list[tuple[int, int]]
    #: Where each tensor in L1 starts.
    live: dict[int, int]
    #: The bytes of those tensors, and the scratch of the last kernel.
    held: int
    scratch: int
    seconds: float
    traffic: int


class _Walk:
    def __init__(self, graph: Graph, plan: Plan, evicts: bool, kept: Collection[int]) -> None:
        self.graph, self.ops, self.evicts, self.kept = graph, graph.ops, evicts, kept
        self.order = sorted(plan.order, key=lambda number: graph.ops[number].phase)
        self.position = {number: position for position, number in enumerate(self.order)}
        self.reads = [sorted(self.position[user] for user in op.users) for op in self.ops]
        asked = (plan.places.get(n, "") for n in range(len(self.ops)))
        self.places = [place if place in self.ops[n].places else graph.floor(n) for n, place in enumerate(asked)]
        #: For each position, the tensors that are copied to DRAM before it, if they are still in L1.
        self.spills: dict[int, list[int]] = {}
        for tensor, before in plan.spills.items():
            if not self.ops[tensor].is_pinned:
                self.spills.setdefault(self.position[before], []).append(tensor)
        denied = (n for n, place in plan.places.items() if place != self.places[n] == DRAM)
        why = "its op and its users cannot all have it {}, as the policy asked"
        self.evicted = {n: why.format(plan.places[n]) for n in denied}
        self.effort = 0
        self.states = [_State(0, [], {}, 0, 0, 0.0, 0)]

    def size(self, tensor: int) -> int:
        return self.ops[tensor].places[self.places[tensor]]

    def step(self, number: int, live: Collection[int], without: int | None = None) -> OpCost | None:
        places = [self.places[n] if n in live and n != without else DRAM for n in self.ops[number].inputs]
        return self.graph.step(number, (*places, DRAM if number == without else self.places[number]))

    def advance(self) -> None:
        """Runs one op, or else changes the plan and goes back as far as that requires."""
        position, self.effort = len(self.states) - 1, self.effort + 1
        depth, holes, live, held, scratch, seconds, traffic = self.states[-1]
        number, heap, live = self.order[position], Heap(depth, holes), dict(live)
        for tensor in self.spills.get(position, ()):
            if tensor in live:
                copy = self.graph.spill(tensor, self.places[tensor])
                if (needed := heap.run(copy.events)[0]) > self.graph.l1_bytes:
                    return self.demote(tensor, number, needed)
                heap.free(live.pop(tensor), self.size(tensor))
                held, scratch = held - self.size(tensor), copy.tally.left or 0
                seconds, traffic = seconds + copy.seconds, traffic + copy.traffic
        if (step := self.step(number, live)) is None:
            free = (n for n in (*reversed(self.ops[number].inputs), number) if not self.ops[n].is_pinned)
            return self.demote(next(n for n in free if n in live or n == number), number, 0)
        needed, start = heap.run(step.events)
        if needed > self.graph.l1_bytes:
            if self.make_room(position, live, step, needed):
                return None
            self.require_no_pins(number, live, needed)
        # A plan also keeps to the limit by ttnn's own count, so that its tools show no more than a user allowed.
        counted = held + max(step.tally.most, step.tally.first + scratch)
        if counted > self.graph.l1_bytes and self.make_room(position, live, step, counted):
            return None
        if start is not None:
            live[number], held = start, held + self.size(number)
        for tensor in (*self.ops[number].inputs, number):
            if tensor in live and (self.reads[tensor] or [position])[-1] == position:
                heap.free(live.pop(tensor), self.size(tensor))
                held -= self.size(tensor)
        scratch = scratch if step.tally.left is None else step.tally.left
        seconds, traffic = seconds + step.seconds, traffic + step.traffic
        self.states.append(_State(heap.depth, heap.holes, live, held, scratch, seconds, traffic))
        return None

    def explain(self, tensor: int, blame: int, needed: int) -> None:
        other = "its own op" if blame == tensor else _named(self.graph, blame)
        lack = f"would need {needed:,} bytes a core, of {self.graph.l1_bytes:,}"
        self.evicted[tensor] = f"with it in L1, {other} {lack if needed else 'would not take its other tensors'}"

    def demote(self, tensor: int, blame: int, needed: int) -> None:
        self.explain(tensor, blame, needed)
        self.places[tensor] = DRAM
        del self.states[self.position[tensor] + 1 :]

    def loss(self, tensor: int, numbers: Iterator[int]) -> float:
        """The time that some of its ops lose if it is in DRAM."""
        total = 0.0
        for number in numbers:
            inputs = self.ops[number].inputs
            before, after = self.step(number, inputs), self.step(number, inputs, tensor)
            total += after.seconds - before.seconds if before and after else 0.0
        return total

    def room(self, tensor: int, position: int) -> float:
        """What evicting it is worth: more for more bytes, and for bytes that stay free longer."""
        span = (self.reads[tensor] or [position])[-1] - position + 2
        return self.size(tensor) * math.sqrt(span) / (1e6 if tensor in self.kept else 1)

    def choices(self, position: int, live: dict[int, int], line: int) -> Iterator[tuple[float, int, bool]]:
        """A score for each way to make room, the tensor, and whether it is copied out. Scratch ends at ``line``."""
        number = self.order[position]
        intruders = {tensor for tensor, start in live.items() if start + self.size(tensor) > line}
        free = [n for n in (*live, number) if self.places[n] != DRAM and not self.ops[n].is_pinned]
        self.effort += len(free) // 8 + min(len(free), _MOST_WEIGHED)
        if self.evicts and len(free) > _MOST_WEIGHED:
            free = heapq.nlargest(_MOST_WEIGHED, free, key=lambda n: (n in intruders, self.room(n, position)))
        for tensor in free:
            reads, born = self.reads[tensor], self.position[tensor]
            is_young, first = position - born <= _FARTHEST_BACK, bisect_left(reads, position)
            if not self.evicts:
                yield -live.get(tensor, self.graph.l1_bytes), tensor, not is_young
                continue
            room = self.room(tensor, position)  # and a few reads stand for all:
            later = 1e-9 + self.loss(tensor, (self.order[each] for each in reads[first : first + 8]))
            if is_young:
                earlier = self.loss(tensor, (self.order[each] for each in (born, *reads[:first])))
                yield (later + earlier) / room, tensor, False
            if tensor != number and (not is_young or not intruders or tensor in intruders):
                idle = 1e6 if intruders and tensor not in intruders else 1
                yield idle * (later + self.graph.spill(tensor, self.places[tensor]).seconds) / room, tensor, True

    def make_room(self, position: int, live: dict[int, int], step: OpCost, needed: int) -> bool:
        """Evicts one tensor. False if L1 holds none that can be evicted."""
        number = self.order[position]
        choices = self.choices(position, live, self.graph.l1_bytes - step.peak + self.size(number))
        if best := min(choices, default=None):
            _, tensor, is_copied = best
            if is_copied:
                self.spills.setdefault(position, []).append(tensor)
                self.explain(tensor, number, needed)
            else:
                self.demote(tensor, number, needed)
        return best is not None

    def require_no_pins(self, number: int, live: dict[int, int], needed: int) -> None:
        """By itself an op may need more than the user's cap."""
        if pinned := [n for n in (*live, number) if self.ops[n].is_pinned]:
            op, size = self.ops[pinned[-1]], self.size(pinned[-1])
            place, free = op.place(self.places[pinned[-1]]), max(self.graph.l1_bytes - needed + size, 0)
            when = "" if pinned[-1] == number else f" while {_named(self.graph, number)} runs"
            raise OptionError(
                f"layouts puts the result of {_named(self.graph, pinned[-1])} in {place}, "
                f"where it needs {size:,} bytes a core, and {free:,} are free{when}"
            )


def _named(graph: Graph, number: int) -> str:
    op = graph.ops[number]
    op = graph.ops[op.inputs[0]] if op.is_pinned and op.name == "ttnn.to_memory_config" else op  # what the user named
    return op.name + f" at {op.path}" * bool(op.path)


def fit(graph: Graph, plan: Plan, *, evicts: bool = False, kept: Collection[int] = ()) -> Fitted:
    """An op that lacks room gives up its result's place first, then that of the lowest tensor.

    With ``evicts``, the tensor goes whose loss costs least, and those in ``kept`` go last.
    """
    walk = _Walk(graph, plan, evicts, kept)
    while len(walk.states) <= len(walk.order):
        walk.advance()
    places = {number: place for number, place in enumerate(walk.places) if place != DRAM}
    spills = {n: walk.order[at] for at, tensors in walk.spills.items() for n in tensors if n in walk.states[at].live}
    end = walk.states[-1]
    return Fitted(Plan(walk.order, places, spills), end.seconds, end.traffic, walk.evicted, walk.effort)
