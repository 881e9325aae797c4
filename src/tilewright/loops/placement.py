"""Decides where each storage of a function lives, and which updates happen in place."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.loops.arena import Arena, Place
from tilewright.loops.expr import Storage
from tilewright.loops.nest import Call, Flow
from tilewright.loops.sizes import typical


class Callee(NamedTuple):
    #: For each result that must start as a copy of an argument, that argument's position.
    updates: Mapping[int, int]
    #: The arena that it needs, if it is a subroutine.
    arena_bytes: int | None
    #: For a kernel: the arguments that its result may be written over, since it reads each element just before.
    overwrites: Collection[int] | None = None
    may_fail: bool = True
    #: Of calling it again, in bytes moved or their like.
    cost: float = math.inf

    @property
    def is_kernel(self) -> bool:
        return self.overwrites is not None


def bytes_of(storage: Storage) -> int:
    return storage.size * storage.dtype.bytes


def typical_bytes(storage: Storage) -> int:
    return typical(bytes_of(storage))


@dataclass
class Placement:
    #: For a result that takes over an operand's memory, the storage that had it first.
    roots: dict[Storage, Storage] = field(default_factory=dict)
    #: The roots that are written straight to a result's buffer.
    results: dict[Storage, int] = field(default_factory=dict)
    #: Offsets in the arena: of the other roots, of each subroutine's own arena, and of results set aside.
    offsets: dict[Storage | Call | int, int] = field(default_factory=dict)
    arena_bytes: int = 0

    def root(self, storage: Storage) -> Storage:
        return self.roots.get(storage, storage)


def _first_safe(calls: list[Call], callee: Callable[[Call], Callee]) -> int:
    """The position after the last call that may fail."""
    return max((number + 1 for number, call in enumerate(calls) if callee(call).may_fail), default=0)


def _share(
    flow: Flow, calls: list[Call], writable: set[Storage], callee: Callable[[Call], Callee]
) -> dict[Storage, Storage]:
    """An update takes over its operand's memory if nothing reads the old values afterwards."""
    last_read = {storage: call for call in calls for storage in call.reads}
    returned, roots = {array.storage for array in flow.results}, dict[Storage, Storage]()
    safe, callers = _first_safe(calls, callee) * flow.is_entry, {array.storage for array in flow.arguments}
    for number, call in enumerate(calls):
        for result, position in callee(call).updates.items():
            old, _, size = call.operands[position]
            dies = last_read[old] is call and old not in returned and call.reads.count(old) == 1
            if dies and old in writable and size == old.size and (number >= safe or old not in callers):
                roots[call.results[result]] = roots.get(old, old)
        writable.update(call.results)
    return roots


def overwriters(
    flow: Flow, calls: list[Call], updates: Mapping[int, int], callee: Callable[[Call], Callee]
) -> dict[Call, Storage]:
    """The kernels that make an argument's new value and could write it over the old, each with that argument."""
    makers, returned = {storage: call for call in calls for storage in call.results}, {x.storage for x in flow.results}
    found = {}
    for result, position in updates.items():
        call, old = makers.get(flow.results[result].storage), flow.arguments[position].storage
        if call and (allowed := callee(call).overwrites) is not None and old not in returned:
            uses = [(number, each) for number, each in enumerate(call.operands) if each.storage is old]
            if all(number in allowed and each.size == old.size for number, each in uses):
                found[call] = old
    return found


def _overwritten(
    flow: Flow, calls: list[Call], updates: Mapping[int, int], callee: Callable[[Call], Callee]
) -> dict[Storage, Storage]:
    """Those that come after the last other read, and after the last call that may fail."""
    last_read = {storage: number for number, call in enumerate(calls) for storage in call.reads}
    safe = _first_safe(calls, callee)
    targets = overwriters(flow, calls, updates, callee)
    return {
        call.results[0]: targets[call]
        for number, call in enumerate(calls)
        if call in targets and number >= max(safe, last_read.get(targets[call], 0))
    }


def place(flow: Flow, updates: Mapping[int, int], callee: Callable[[Call], Callee]) -> Placement:
    """``updates`` gives the function's own results that share a buffer with an argument."""
    calls = [step for step in flow.steps if isinstance(step, Call)]
    written = {flow.arguments[position].storage: result for result, position in updates.items()}
    roots = _overwritten(flow, calls, updates, callee)
    plan, arena = Placement(roots | _share(flow, calls, set(written) - set(roots.values()), callee)), Arena()
    made = {storage for call in calls for storage in call.results} - set(plan.roots)
    for number, array in enumerate(flow.results):
        if plan.root(array.storage) in made and number not in updates:
            plan.results.setdefault(plan.root(array.storage), number)
    last_use = {plan.root(storage): call for call in calls for storage in (*call.results, *call.reads)}
    lasting = {plan.root(array.storage) for array in flow.results}
    places: dict[Storage | Call | int, Place] = {}
    for call in calls:
        for storage in call.results:
            if storage in made and storage not in plan.results:
                places[storage] = arena.take(bytes_of(storage))
        if (needed := callee(call).arena_bytes) is not None:
            places[call] = arena.take(needed)
            arena.give_back(places[call])
        for root in dict.fromkeys(map(plan.root, (*call.reads, *call.results))):
            if last_use[root] is call and root in places and root not in lasting:
                arena.give_back(places[root])
    # Where one argument's new value lies in another's buffer, as in a swap, it is set aside before any is overwritten.
    for number in updates:
        if written.get(root := plan.root(flow.results[number].storage), number) != number:
            places[number] = arena.take(bytes_of(root))
    plan.offsets, plan.arena_bytes = {key: arena.offset(each) for key, each in places.items()}, arena.size
    return plan
