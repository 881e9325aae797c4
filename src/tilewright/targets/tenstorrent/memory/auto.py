"""The default policy: several orders with each tensor in its fastest place, then a search if L1 is crowded."""

import math
import random
from collections.abc import Iterable, Iterator
from contextlib import suppress

from tilewright.errors import OptionError
from tilewright.targets.tenstorrent.memory.fit import Fitted, fit
from tilewright.targets.tenstorrent.memory.graph import Graph
from tilewright.targets.tenstorrent.memory.heuristics import breadth_first, dram, greedy
from tilewright.targets.tenstorrent.memory.interface import DRAM, L1, SHARDED, Plan

#: The steps that the search may take in all. It is a count and no time, so that a plan is the same everywhere.
_EFFORT = 60_000


def _seconds(graph: Graph, places: list[str], tensors: Iterable[int]) -> float:
    """The time of the ops that make or read the tensors."""
    numbers = {number for tensor in tensors for number in (tensor, *graph.ops[tensor].users)}
    steps = (graph.step(n, tuple(places[each] for each in (*graph.ops[n].inputs, n))) for n in sorted(numbers))
    return sum(step.seconds if step else 1e3 for step in steps)


def _chains(graph: Graph) -> list[list[int]]:
    """The sets of tensors that ops hand on in the same shards."""
    chains: dict[int, list[int]] = {}
    for number, op in enumerate(graph.ops):
        if SHARDED in op.places and not op.is_pinned:
            same = (chains[each] for each in op.inputs if each in chains and graph.ops[each].shards == op.shards)
            chains[number] = next(same, [])
            chains[number].append(number)
    return [chain for number, chain in chains.items() if chain[0] == number]


def _fastest_places(graph: Graph, *, sharding: bool) -> dict[int, str]:
    """As if L1 had no end. A chain is sharded as a whole or not at all, and then each of its tensors is tried alone."""
    plain = [L1 if L1 in op.places else graph.floor(number) for number, op in enumerate(graph.ops)]
    places, chains = list(plain), _chains(graph) * sharding
    for tensors in (*chains, *([each] for chain in chains for each in chain)):
        before, old = _seconds(graph, places, tensors), [places[each] for each in tensors]
        for each in tensors:
            places[each] = plain[each] if places[each] == SHARDED else SHARDED
        if _seconds(graph, places, tensors) >= before:
            for each, place in zip(tensors, old, strict=True):
                places[each] = place
    return dict(enumerate(places))


def _move_op(graph: Graph, order: list[int], chance: random.Random) -> list[int]:
    """Moves an op earlier with the ops that it needs, or later with those that need it."""
    start = chance.randrange(len(order))
    end, later = min(start + 2 + int(chance.expovariate(1 / 6)), len(order)), chance.random() < 0.5
    span = order[start:end] if later else order[start:end][::-1]
    moved = {span[0]}
    for number in span:
        if not moved.isdisjoint(graph.ops[number].inputs if later else graph.ops[number].users):
            moved.add(number)
    return [*order[:start], *sorted(order[start:end], key=lambda number: (number in moved) == later), *order[end:]]


def improve(graph: Graph, start: Fitted) -> Fitted:
    """Simulated annealing, seeded. A move changes the order or some places, and `fit` evicts what is in the way."""
    chance, wished = random.Random(0), _fastest_places(graph, sharding=True)
    movable = [number for number, op in enumerate(graph.ops) if len(op.places) > 1]
    best = current = start
    spent = start.effort
    while movable and spent < _EFFORT:
        spent += len(graph.ops)
        order, places, kept = list(current.plan.order), dict(current.plan.places), []
        if reorders := chance.random() < 0.5:
            order = _move_op(graph, order, chance)
        outside = [number for number in movable if number not in places or number in current.plan.spills]
        if outside and chance.random() < 0.7:
            kept = chance.sample(outside, min(chance.choice((1, 1, 2, 3)), len(outside)))
            places |= {number: chance.choice((wished[number], L1)) for number in kept}
        elif not reorders:
            number = chance.choice(movable)
            others = [each for each in graph.ops[number].places if each != places.get(number, DRAM)]
            places[number] = chance.choice(others)
        with suppress(OptionError):  # in this order, what the user placed does not fit
            tried = fit(graph, Plan(order, places), evicts=True, kept=() if reorders else kept)
            spent += tried.effort - len(graph.ops)
            heat = 0.1 * start.seconds / len(graph.ops) * max(1 - spent / _EFFORT, 0)
            if tried.seconds <= current.seconds - heat * math.log(1 - chance.random()):
                current, best = tried, min(best, tried, key=lambda each: each.cost)
    return explain_search(graph, best)


def explain_search(graph: Graph, fitted: Fitted) -> Fitted:
    """Adds the reason that the report gives for each tensor that a search left in DRAM."""
    reason = "the plan is faster with its room in L1 given to other tensors"
    return fitted._replace(evicted=dict.fromkeys(range(len(graph.ops)), reason) | fitted.evicted)


def _candidates(graph: Graph) -> Iterator[tuple[Plan, bool]]:
    others = [policy(graph) for policy in (dram, greedy, breadth_first)]
    wishes = [_fastest_places(graph, sharding=sharding) for sharding in (True, False)]
    for order in dict.fromkeys(tuple(each.order) for each in others):
        yield from ((Plan(order, places), True) for places in wishes[: 1 + (wishes[0] != wishes[1])])
    yield from ((plan, False) for plan in others)


def in_program_order(graph: Graph) -> Plan:
    """For a program whose order keeps it within a budget: another would undo that."""
    return Plan(range(len(graph.ops)), _fastest_places(graph, sharding=True))


def auto(graph: Graph) -> Fitted:
    fitted, errors = [], []
    for plan, evicts in _candidates(graph):
        try:
            fitted.append(fit(graph, plan, evicts=evicts))
        except OptionError as error:
            errors.append(error)
    if not fitted:
        raise errors[0]
    best = min(fitted, key=lambda each: each.cost)
    return best if best is fitted[0] and not best.evicted else improve(graph, best)
