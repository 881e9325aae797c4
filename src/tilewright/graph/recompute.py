"""Keeps a straight line of tasks within a memory budget, by dropping values and computing them again.

It walks the tasks as they would run. When memory is short it drops the value that is cheapest to have again, for its
size and the time until its next use. That is Dynamic Tensor Rematerialization (Kirisame and others, 2021), with the
future known.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from tilewright.errors import ResourceError

_MOST_GROWTH = 8  # runs for each task, beyond which a budget counts as out of reach
_TRIES = 16
_T = TypeVar("_T")


class Task(NamedTuple):
    reads: Sequence[Hashable]
    writes: Sequence[Hashable]
    #: The cost of running it again. Infinite if it must run only once.
    cost: float
    #: The last task before which it can run again, since what it reads is then overwritten.
    until: float = math.inf


class _Walk:
    """A value that has no size, as an argument has none, is always there."""

    def __init__(self, tasks: Sequence[Task], sizes: Mapping[Any, int], lasting: Collection[Any], room: int) -> None:
        self._tasks, self._sizes, self._room = tasks, sizes, room
        self._makers = {value: number for number, task in enumerate(tasks) for value in task.writes if value in sizes}
        self._uses: dict[Hashable, list[int]] = {value: [] for value in self._makers}
        for number, reads in enumerate([*(task.reads for task in tasks), lasting]):
            for value in filter(self._uses.__contains__, reads):
                self._uses[value].append(number)
        self._held, self._pinned = dict[Hashable, None](), Counter[Hashable]()
        self._now = self._used = 0
        self.order: list[int] = []

    def _next_use(self, value: Hashable) -> int | None:
        uses = self._uses[value]
        return uses[index] if (index := bisect_left(uses, self._now)) < len(uses) else None

    def _costs(self) -> dict[Hashable, float]:
        """The cost of having each value again at its next use, with the operands that will be gone by then."""
        costs: dict[Hashable, float] = {}
        for task in self._tasks[: self._now + 1]:
            for value in filter(self._makers.__contains__, task.writes):
                then = self._next_use(value) or self._now
                gone = (x for x in set(task.reads) & costs.keys() if x not in self._held or self._uses[x][-1] < then)
                costs[value] = task.cost + sum(map(costs.__getitem__, gone)) if then <= task.until else math.inf
        return costs

    def _drop(self, value: Hashable) -> None:
        del self._held[value]
        self._used -= self._sizes[value]

    def _make_room(self, count: int) -> None:
        while self._used + count > self._room:
            costs = self._costs()
            free = [x for x in self._held if not self._pinned[x] and self._sizes[x] and costs[x] < math.inf]
            if not free:
                return
            idle = {x: (self._next_use(x) or math.inf) - self._now + 1 for x in free}
            self._drop(min(free, key=lambda x: costs[x] / (self._sizes[x] * idle[x])))

    def _run(self, first: int) -> None:
        """The task, after those that make what it lacks."""
        stack: list[tuple[int, Iterator[Hashable]]] = [(first, iter(self._tasks[first].reads))]
        while stack and len(self.order) <= _MOST_GROWTH * len(self._tasks):
            number, unseen = stack[-1]
            if (value := next(filter(self._makers.__contains__, unseen), None)) is not None:
                self._pinned[value] += 1
                if value not in self._held:
                    stack.append((maker := self._makers[value], iter(self._tasks[maker].reads)))
                continue
            task = self._tasks[stack.pop()[0]]
            made = [x for x in task.writes if x in self._makers and x not in self._held]
            self._make_room(count := sum(map(self._sizes.__getitem__, made)))
            self._held, self._used = self._held | dict.fromkeys(made), self._used + count
            self.order.append(number)
            self._pinned.subtract(filter(self._makers.__contains__, task.reads))
            self._now += not stack
            for x in dict.fromkeys((*task.reads, *made)):
                if x in self._held and not self._pinned[x] and self._next_use(x) is None:
                    self._drop(x)

    def walk(self) -> list[int] | None:
        for number in range(len(self._tasks)):
            self._run(number)
        return self._needed() if self._now == len(self._tasks) else None

    def _needed(self) -> list[int]:
        """The order, without the runs whose results were dropped before any use."""
        wanted, kept = {x for x, uses in self._uses.items() if uses and uses[-1] == len(self._tasks)}, []
        for number in reversed(self.order):
            task = self._tasks[number]
            if not task.writes or any(x in wanted or x not in self._makers for x in task.writes):
                wanted.difference_update(task.writes)
                wanted.update(task.reads)
                kept.append(number)
        return kept[::-1]


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count:,} bytes"


def within_budget(
    tasks: Sequence[Task],
    sizes: Mapping[Hashable, int],
    lasting: Collection[Hashable],
    budget: int,
    planned: Callable[[Sequence[int]], tuple[int, _T]],
) -> _T:
    """``planned`` takes the tasks' numbers in order, with repeats. It gives the bytes that they need, and its plan.

    Those bytes exceed the values' own by the gaps between them, so the walk may have to aim lower.
    """
    # What is given back is never dropped: nothing reads it again.
    tasks = [task._replace(cost=math.inf) if any(x in lasting for x in task.writes) else task for task in tasks]
    needed, plan = planned(range(len(tasks)))
    whole, least, room = needed, needed, budget
    for _ in range(_TRIES):
        if needed <= budget:
            return plan
        if (order := _Walk(tasks, sizes, lasting, room).walk()) is None:
            break
        needed, plan = planned(order)
        least, room = min(least, needed), room - max(budget // (2 * _TRIES), min(needed - budget, budget // 8))
    if needed <= budget:
        return plan
    room = least
    while (room := room * 3 // 4) > budget and (order := _Walk(tasks, sizes, lasting, room).walk()):
        least = min(least, planned(order)[0])
    raise ResourceError(
        f"the activations and gradients do not fit the memory_budget of {_size(budget)}: they take {_size(whole)}, "
        f"and the least that recomputing reached is {_size(least)}\n  hint: raise the budget, or use a smaller batch"
    )
