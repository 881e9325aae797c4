"""The simple policies. Each counts bytes alone, and leaves addresses to `fit`."""

import heapq
from collections.abc import Sequence
from itertools import combinations

from tilewright.targets.tenstorrent.memory.graph import Graph
from tilewright.targets.tenstorrent.memory.interface import L1, Plan

_MOST_CHOSEN = 6  # of a join's operands, only the largest are tried in every combination


def _need(graph: Graph, number: int, inputs_in_l1: Sequence[int], place: str) -> int | None:
    """The L1 that an op needs beside its operands."""
    places = (L1 if each in inputs_in_l1 else graph.floor(each) for each in graph.ops[number].inputs)
    step = graph.step(number, (*places, place))
    return step and step.peak


def dram(graph: Graph) -> Plan:
    return Plan(range(len(graph.ops)))


def _post_order(graph: Graph, inputs: Sequence[Sequence[int]]) -> list[int]:
    """Each op comes just after the ops that it needs, which run in the order that ``inputs`` gives."""
    import networkx  # it is slow to import

    results = [number for number, op in enumerate(graph.ops) if not op.users]
    return [*networkx.dfs_postorder_nodes(networkx.DiGraph({-1: results, **dict(enumerate(inputs))}), -1)][:-1]


def greedy(graph: Graph) -> Plan:
    """The join-node policy: an op keeps in L1 the most that fits of its operands and result. Forks go to DRAM."""
    ops, sizes = graph.ops, [op.places.get(L1, 0) for op in graph.ops]
    in_l1, peaks, inputs = set[int](), list[int](), list[list[int]]()
    for number, op in enumerate(ops):
        producers = sorted((each for each in op.inputs if each in in_l1), key=lambda each: -sizes[each])
        candidates = [*producers[:_MOST_CHOSEN], *[number] * (len(op.users) == 1 and L1 in op.places)]
        best: tuple[int, int, list[int], bool] = (-1, 0, [], False)
        for subset in (each for count in range(len(candidates) + 1) for each in combinations(candidates, count)):
            # Each producer's peak sits on the results of those before it, and this order makes the highest lowest.
            kept = sorted((each for each in subset if each != number), key=lambda each: sizes[each] - peaks[each])
            held = peak = 0
            for each in kept:
                held, peak = held + sizes[each], max(peak, held + peaks[each])
            need = _need(graph, number, kept, L1 if number in subset else graph.floor(number))
            if need is not None and (not subset or max(peak, held + need) <= graph.l1_bytes):
                best = max(best, (sum(sizes[each] for each in subset), -max(peak, held + need), kept, number in subset))
        _, lowered, kept, keeps_result = best
        in_l1.difference_update(set(producers) - set(kept))
        in_l1.update([number] * keeps_result)
        others = [each for each in op.inputs if each not in in_l1]
        peaks.append(max([-lowered, *(peaks[each] for each in others if len(ops[each].users) == 1)]))
        inputs.append(others + kept)
    return Plan(_post_order(graph, inputs), dict.fromkeys(in_l1, L1))


def breadth_first(graph: Graph) -> Plan:
    """List scheduling: the ready op goes next that takes least of L1, less what it frees. Forks can stay in L1."""
    ops, used = graph.ops, 0
    waiting, unread = [len(op.inputs) for op in ops], [set(op.users) for op in ops]
    order, live, places = dict[int, None](), dict[int, int](), dict[int, str]()

    def taken(number: int) -> int:
        if L1 not in ops[number].places:
            return 0
        need = _need(graph, number, [each for each in ops[number].inputs if each in live], L1)
        return ops[number].places[L1] if need is not None and used + need <= graph.l1_bytes else 0

    def rank(number: int) -> tuple[int, int]:
        return taken(number) - sum(live.get(each, 0) for each in ops[number].inputs if len(unread[each]) == 1), number

    ready = sorted(rank(number) for number, count in enumerate(waiting) if not count)
    while ready:
        _, number = entry = heapq.heappop(ready)
        if number in order:
            continue
        if (current := rank(number)) > entry:
            heapq.heappush(ready, current)
            continue
        order[number] = None
        if size := taken(number):
            live[number], places[number], used = size, L1, used + size
        changed: list[int] = []
        for each in ops[number].inputs:
            unread[each].remove(number)
            used -= 0 if unread[each] else live.pop(each, 0)
            changed += unread[each] if len(unread[each]) == 1 else []
        for each in ops[number].users:
            waiting[each] -= 1
        for each in (*changed, *ops[number].users):
            if not waiting[each]:
                heapq.heappush(ready, rank(each))
    return Plan(list(order), places)
