"""Extraction: chooses a node for each class that is needed, so that the cost is low. What is shared counts once.

The least cost is NP-hard to find. This starts from the original program, and makes local changes whose exact effect on
the whole is a gain. So the result is never worse than the original, and where nothing is to gain, it is the original.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import and_, or_
from typing import NamedTuple, TypeAlias

import networkx as nx

_MOST_SWEEPS = 8


class Choice(NamedTuple):
    cost: float
    #: The classes that it needs, each once.
    args: tuple[int, ...]


Choices: TypeAlias = Sequence[Sequence[Choice]]
#: For each class, which of its choices. Each comes after the classes that it needs.
Selection: TypeAlias = dict[int, int]


def bottom_up(
    choices: Choices, classes: Iterable[int], known: Collection[int], rank: Callable[[int, int, float], float]
) -> Selection:
    """Knuth's form of Dijkstra's algorithm: each class takes the choice of least rank whose arguments are settled.

    ``rank`` takes a class, the number of a choice, and the sum of its arguments' ranks. ``known`` classes have rank 0.
    """
    ranks, chosen, waiting = dict[int, float](), Selection(), Counter[tuple[int, int]]()
    users, ready = defaultdict[int, list[tuple[int, int]]](list), list[tuple[float, int, int]]()
    for owner in classes:
        for number, choice in enumerate(choices[owner]):
            for each in (each for each in choice.args if each not in known):
                users[each].append((owner, number))
                waiting[owner, number] += 1
            if not waiting[owner, number]:
                heapq.heappush(ready, (rank(owner, number, 0), owner, number))
    while ready:
        value, owner, number = heapq.heappop(ready)
        if owner not in chosen:
            ranks[owner], chosen[owner] = value, number
            for user in users[owner]:
                waiting[user] -= 1
                if not waiting[user]:
                    below = sum(ranks.get(each, 0) for each in choices[user[0]][user[1]].args)
                    heapq.heappush(ready, (rank(*user, below), *user))
    return chosen


def _reach(starts: Iterable[int], onward: Callable[[int], Iterable[int]]) -> dict[int, None]:
    found = dict.fromkeys(pending := list(starts))
    while pending:
        new = [each for each in dict.fromkeys(onward(pending.pop())) if each not in found]
        found.update(dict.fromkeys(new))
        pending += new
    return found


def needed(choices: Choices, chosen: Mapping[int, int], roots: Iterable[int]) -> Selection:
    return {each: chosen[each] for each in _reach(roots, lambda owner: choices[owner][chosen[owner]].args)}


def cost_of(choices: Choices, chosen: Mapping[int, int]) -> float:
    return sum(choices[owner][number].cost for owner, number in chosen.items())


def _unavoidable(choices: Choices, order: Iterable[int], roots: Iterable[int]) -> set[int]:
    """The classes that every selection has. They cut the graph into pieces, which keeps each change local."""
    needs, is_stable = dict.fromkeys(order, -1), False
    while not is_stable:
        is_stable = True
        for owner, old in needs.items():
            ways = (reduce(or_, (needs.get(each, -1) for each in choice.args), 0) for choice in choices[owner])
            needs[owner] = reduce(and_, ways) | 1 << owner
            is_stable &= needs[owner] == old
    bits = reduce(or_, (needs[each] for each in roots), 0)
    return {number for number, bit in enumerate(f"{bits:b}"[::-1]) if bit == "1"}


class _Descent:
    def __init__(self, choices: Choices, roots: Sequence[int], start: Selection, margin: float) -> None:
        self._choices, self._margin, self.chosen = choices, margin, needed(choices, start, roots)
        self._pinned = _unavoidable(choices, start, roots)
        self._uses = Counter(each for owner in self.chosen for each in self._args(owner))
        self._graph = nx.DiGraph((n, each) for n in start for choice in choices[n] for each in choice.args)
        self._cycles = {each: part for part in nx.strongly_connected_components(self._graph) for each in part}

    def _args(self, owner: int) -> tuple[int, ...]:
        return self._choices[owner][self.chosen[owner]].args

    def _freed(self, owners: Collection[int]) -> tuple[Selection, list[int]]:
        """Those classes with all that only they use, and the ones among them that others still need."""
        dropped, freed, pending = Counter[int](), dict.fromkeys(owners), list(owners)
        while pending:
            for each in self._args(pending.pop()):
                dropped[each] += 1
                if dropped[each] == self._uses[each] and each not in self._pinned and each not in freed:
                    freed[each] = None
                    pending.append(each)
        still = [each for each in owners if each in self._pinned or dropped[each] < self._uses[each]]
        return {each: self.chosen[each] for each in freed}, still

    def _depends(self, start: int, on: Collection[int]) -> bool:
        """Only a class on a cycle with those can both depend on them and be used by them."""
        cycle = self._cycles[start]
        inside = _reach([start], lambda owner: (each for each in self._args(owner) if each in cycle))
        return any(each in on for each in inside)

    def reconsider(self, owners: Collection[int], banned: int | None = None, free: int | None = None) -> bool:
        """Chooses again for those classes, without one class or as if one cost nothing, and keeps that if it gains."""
        choices, (old, still) = self._choices, self._freed(owners)

        def is_open(each: int) -> bool:
            return each in old or each not in self.chosen

        seen = _reach(still, lambda n: (each for x in choices[n] for each in x.args) if is_open(n) else ())
        kept = {each for each in seen if not is_open(each) and not self._depends(each, old)}

        def rank(owner: int, number: int, below: float) -> float:
            cost = (choices[owner][number].cost + below) * (1e-6 if owner == free else 1)
            return cost * (1 - 1e-9 * (old.get(owner) == number))

        found = bottom_up(choices, (each for each in seen if is_open(each) and each != banned), kept, rank)
        if not all(each in found for each in still):
            return False
        new = {n: found[n] for n in _reach(still, lambda n: set(choices[n][found[n]].args) - kept)}
        saved, spent = (cost_of(choices, dict(a.items() - b.items())) for a, b in ((old, new), (new, old)))
        if spent >= saved * (1 - self._margin):
            return False
        for owner in old:
            self._uses.subtract(self._args(owner))
            del self.chosen[owner]
        self.chosen |= new
        self._uses.update(each for owner in new for each in self._args(owner))
        return True

    def sweep(self) -> Iterator[bool]:
        """A shared term goes only if all its users leave it at once, and may pay only if several take it at once."""
        for owner in sorted(self._graph):
            if owner in self.chosen and len(self._choices[owner]) > 1:
                yield self.reconsider([owner])
            users = [each for each in self._graph.predecessors(owner) if each in self.chosen]
            if owner not in self.chosen and len(users) > 1:
                yield self.reconsider(users, free=owner)
            elif owner in self.chosen and owner not in self._pinned and self._uses[owner] > 1:
                yield self.reconsider([each for each in users if owner in self._args(each)], banned=owner)


def extract(choices: Choices, roots: Sequence[int], start: Selection, margin: float = 0) -> Selection:
    """``start`` has every class that can be built. A change must save the share ``margin`` of what it replaces."""
    descent = _Descent(choices, roots, start, margin)
    for _ in range(_MOST_SWEEPS):
        if not any(list(descent.sweep())):
            break
    return needed(choices, descent.chosen, roots)
