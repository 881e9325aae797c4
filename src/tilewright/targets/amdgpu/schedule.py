"""Orders instructions so that each waits little for its operands, within a budget of registers."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from tilewright.targets.amdgpu import dialect
from tilewright.targets.amdgpu.chips import Chip
from tilewright.targets.amdgpu.dialect import registers_of, row_of
from tilewright.targets.amdgpu.isa import MEMORY_LATENCIES, Unit

_FILES = "v", "s"
#: How many more registers of each file may be live than in the order that it is given, and the most in all.
_SLACK, _MOST = np.array([4, 16]), np.array([240, 88])
_WINDOW = 400


def latency(op: Operation, chip: Chip) -> int:
    """With the wait states that its readers need."""
    if (row := row_of(op)) is None:
        return 0
    if row.unit is Unit.SCALAR:
        return chip.scalar_latency
    extra = {Unit.TRANSCENDENTAL: 4 if chip.is_cdna else 5, Unit.MATRIX: 4}.get(
        row.unit, 2 * (row.result == "m" and chip.is_cdna)
    )
    return MEMORY_LATENCIES.get(row.unit, chip.vector_latency + row.passes - 1 + extra)


def _size(value: SSAValue) -> np.ndarray:
    file, count, _ = registers_of(value)
    return np.array([count * (file == each) for each in _FILES])


def _is_fixed(op: Operation) -> bool:
    """Nothing moves past a loop, or past a wait that was written by hand."""
    name = op.name.removeprefix("amdgcn.")
    return name in ("entry", "loop", "yield", "s_waitcnt", "s_waitcnt_depctr", "s_nop", "v_nop")


def _lifetimes(body: Block) -> tuple[dict[Operation, int], dict[SSAValue, int], np.ndarray]:
    """Each op's time; that of each value's last use; and the registers that are live after each op."""
    ops = list(body.walk())
    times, ends, changes = {op: n for n, op in enumerate(ops)}, dict[SSAValue, int](), np.zeros((len(ops) + 1, 2), int)
    for time, op in enumerate(ops):
        last = times[op.regions[0].block.last_op] if op.regions else time  # type: ignore[index]
        for value in (*op.results, *(op.regions[0].block.args if op.regions else ())):
            home, start = (op.parent, last) if value in op.results else (value.owner, time)
            ends[value] = max((_end(use.operation, home, times) for use in value.uses), default=start)
            changes[start] += _size(value)
            changes[max(ends[value], start)] -= _size(value)
    return times, ends, changes.cumsum(0)


def _end(user: Operation, home: object, times: dict[Operation, int]) -> int:
    """What a loop takes from outside is live until the loop is over."""
    while user.parent is not home:
        end, user = user.parent.last_op, user.parent_op()  # type: ignore[union-attr, assignment]
        if user.parent is home:
            return times[end]  # type: ignore[index]
    return times[user]


def _dependencies(ops: Sequence[Operation], chip: Chip) -> list[dict[int, int]]:
    """For each, those that must come before it, and by how many cycles."""
    numbers, found = {op: n for n, op in enumerate(ops)}, list[dict[int, int]]()
    writers: dict[Unit, list[int]] = {Unit.GLOBAL: [], Unit.SHARED: []}
    readers: dict[Unit, list[int]] = {Unit.GLOBAL: [], Unit.SHARED: []}
    pins: dict[tuple[str, int], int] = {}
    for number, op in enumerate(ops):
        row, before = row_of(op), dict[int, int]()
        spaces = [row.unit] if row and row.unit in writers and row.meaning else []
        if row and row.unit is Unit.SCALAR_MEMORY and not isinstance(op.operands[0].owner, dialect.Entry):
            spaces.append(Unit.GLOBAL)
        spaces += [Unit.SHARED, *[Unit.GLOBAL] * ("loads" in op.properties)] if row and row.name == "s_barrier" else []
        for space in spaces:
            before |= dict.fromkeys([*writers[space], *(() if op.results else readers[space])], 0)
            readers[space], writers[space] = (
                ([*readers[space], number], writers[space]) if op.results else ([], [number])
            )
        for file, count, first in map(registers_of, (*op.operands, *op.results)):
            for key in [] if first is None or type(op) is dialect.Entry else [(file, first + n) for n in range(count)]:
                before |= {pins[key]: 0} if pins.get(key, number) != number else {}
                pins[key] = number
        for maker in (each.owner for each in op.operands if each.owner in numbers):
            before[numbers[maker]] = latency(maker, chip)  # type: ignore[index, arg-type]
        found.append(before)
    return found


def _ordered(
    ops: Sequence[Operation], chip: Chip, live: np.ndarray, dying: set[SSAValue], limit: np.ndarray
) -> list[Operation]:
    """``live`` has the registers that are live after each op, as they stand. An op goes early only if all those
    before it can still follow in that order, so the budget always holds."""
    before, after = _dependencies(ops, chip), [dict[int, int]() for _ in ops]
    heights, earliest, waiting = [0] * len(ops), [0] * len(ops), list(map(len, before))
    for number in reversed(range(len(ops))):
        for other, cycles in before[number].items():
            after[other][number], heights[other] = cycles, max(heights[other], heights[number] + cycles + 1)
    users: dict[SSAValue, list[int]] = {}
    for number, op in enumerate(ops):
        for value in dying.intersection(op.operands):
            users.setdefault(value, []).append(number)
    gains = [sum((_size(x) for x in op.results if x.first_use), np.zeros(2, int)) for op in ops]
    ready, is_done, order, head, now = {n for n, count in enumerate(waiting) if not count}, [False] * len(ops), [], 0, 0

    def changed(number: int) -> np.ndarray:
        found = live[head:number] + gains[number]
        for value in (x for x in dying.intersection(ops[number].operands) if users[x][-1] == number):
            found[max(users[value][-2] - head, 0) if len(users[value]) > 1 else 0 :] -= _size(value)
        return found  # type: ignore[no-any-return]

    while ready:
        near = sorted((n for n in ready if n < head + _WINDOW), key=lambda n: (max(earliest[n], now), -heights[n], n))
        chosen = next(n for n in near if n == head or ((changed(n) <= limit) | (gains[n] == 0)).all())
        live[head:chosen] = changed(chosen)
        for value in dying.intersection(ops[chosen].operands):
            users[value].remove(chosen)
        ready.remove(chosen)
        is_done[chosen], start, row = True, max(earliest[chosen], now), row_of(ops[chosen])
        now = start + row.passes if row else now
        order.append(ops[chosen])
        for other, cycles in after[chosen].items():
            earliest[other], waiting[other] = max(earliest[other], start + cycles), waiting[other] - 1
            ready |= set() if waiting[other] else {other}
        while head < len(ops) and is_done[head]:
            head += 1
    return order


def schedule(body: Block, chip: Chip) -> None:
    times, ends, live = _lifetimes(body)
    limit = np.maximum(np.minimum(live.max(0) + _SLACK, _MOST), live.max(0))
    for block in [body, *(op.regions[0].block for op in body.walk() if op.regions)]:
        order: list[Operation] = []
        for is_fixed, group in groupby(list(block.ops), _is_fixed):
            ops = list(group)
            first, last = times[ops[0]], times[ops[-1]]
            dying = {value for op in ops for value in op.operands if ends[value] <= last}
            order += ops if is_fixed else _ordered(ops, chip, live[first : last + 1].copy(), dying, limit)
        for op in order:
            op.detach()
        block.add_ops(order)
