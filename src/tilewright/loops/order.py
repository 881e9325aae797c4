"""Orders the calls of a function that updates its arguments, so that each new value can be written over the old.

Such a write must follow every other read of the old value. It must also follow every call that may fail, so that a
failure changes nothing. Within that, a call that frees memory runs as soon as it can: a gradient is used, and gone,
before the next is made.
"""

from collections.abc import Callable, Iterable, Mapping

from tilewright.loops.expr import Storage
from tilewright.loops.nest import Call, Flow
from tilewright.loops.placement import Callee, overwriters, typical_bytes

_SMALL_BYTES = 4096


class _Order:
    def __init__(
        self, flow: Flow, calls: list[Call], targets: Mapping[Call, Storage], callee: Callable[[Call], Callee]
    ) -> None:
        self._targets, self._callee = targets, callee
        self._numbers = {call: number for number, call in enumerate(calls)}
        self._makers = {storage: call for call in calls for storage in call.results}
        self._lasting = {array.storage for array in flow.results}
        self._unread: dict[Storage, dict[Call, None]] = {}
        for call in calls:
            for storage in call.reads:
                self._unread.setdefault(storage, {})[call] = None
        self._writers = {storage: call for call, storage in targets.items()}
        self.done: dict[Call, None] = {}

    def _sources(self, call: Call) -> list[Call]:
        return [self._makers[x] for x in call.reads if x in self._makers and self._makers[x] not in self.done]

    def is_early(self, call: Call) -> bool:
        """Whether it would overwrite what another call is yet to read."""
        return call in self._targets and any(each is not call for each in self._unread.get(self._targets[call], ()))

    def _frees_memory(self, call: Call) -> bool:
        if call in self.done or self._sources(call) or self.is_early(call) or not self._callee(call).is_kernel:
            return False
        last = (
            x for x in set(call.reads) if x in self._makers and x not in self._lasting and len(self._unread[x]) == 1
        )
        return (
            call in self._targets
            or sum(map(typical_bytes, call.results)) <= sum(map(typical_bytes, last)) + _SMALL_BYTES
        )

    def _add(self, call: Call) -> list[Call]:
        """Gives the calls whose turn this may have brought."""
        self.done[call], others = None, list[Call]()
        for storage in dict.fromkeys(call.reads):
            del self._unread[storage][call]
            if len(self._unread[storage]) <= 1:
                others += [*self._unread[storage], *([self._writers[storage]] if storage in self._writers else ())]
        return others + [each for storage in call.results for each in self._unread.get(storage, ())]

    def run(self, wanted: Iterable[Call], *, eagerly: bool) -> None:
        """The calls and all that they need, in the order that they had."""
        needed = {call for call in wanted if call not in self.done}
        pending = list(needed)
        while pending:
            pending += (fresh := set(self._sources(pending.pop())) - needed)
            needed |= fresh
        for call in sorted(needed, key=self._numbers.__getitem__):
            if call not in self.done:
                following = self._add(call)
                self.hasten(following if eagerly else [])

    def hasten(self, calls: list[Call]) -> None:
        pending = calls[::-1]
        while pending:
            if self._frees_memory(call := pending.pop()):
                pending += self._add(call)[::-1]


def in_order(flow: Flow, updates: Mapping[int, int], callee: Callable[[Call], Callee]) -> list[Call]:
    calls = [step for step in flow.steps if isinstance(step, Call)]
    if not (targets := overwriters(flow, calls, updates, callee)) and not (updates and flow.is_entry):
        return calls
    order = _Order(flow, calls, targets, callee)
    order.run((call for call in calls if callee(call).may_fail), eagerly=False)
    if not targets:
        order.run(calls, eagerly=False)
    # Not yet those that only trade one large value for another: what they read may be cheaper to make again.
    order.hasten([call for call in calls if sum(map(typical_bytes, call.results)) <= _SMALL_BYTES])
    for call in calls:
        order.run([] if order.is_early(call) else [call], eagerly=True)
    order.run(calls, eagerly=True)
    return list(order.done)
