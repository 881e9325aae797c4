"""Runs every thread of every core in an order that a seed chooses, and explains why none can go on."""

import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xdsl.dialects import scf

from tilewright.errors import KernelError
from tilewright.ir import ttkernel
from tilewright.kernels.sim.actors import Stream, Waiting
from tilewright.kernels.sim.hazards import Hazard, count
from tilewright.kernels.sim.machine import Core, Machine, Processor
from tilewright.kernels.sim.translate import Coroutine, Instruction, translate

_MOST_NOTES = 8
# How many calls a thread may make in one turn. Each schedule takes one, so that some interleave finely, and in others a
# thread runs far ahead.
_TURNS = (4, 1, 64, 16)
_BARRIERS = {Stream.READS: "read", Stream.WRITES: "write", Stream.MULTICASTS: "write"}


@dataclass(eq=False)
class _Task:
    t: Processor
    run: Coroutine
    #: The call that it will make next. None once it has ended.
    call: tuple[Instruction, tuple[Any, ...]] | None = None
    waiting: Waiting | None = None
    steps: int = 0

    def advance(self, result: Any) -> None:
        try:
            self.call = self.run.send(result)
            self.t.op = self.call[0].op
        except StopIteration:
            self.call = None
            _check_at_exit(self.t)

    def is_blocked(self) -> bool:
        assert self.call
        (_, handler), arguments = self.call
        self.waiting = handler.wait(self.t, *arguments) if handler and handler.wait else None
        return self.waiting is not None


def _check_at_exit(t: Processor) -> None:
    unfinished = [
        (_BARRIERS[stream], event.op)
        for stream, (event, _) in t.started.items()
        if stream in _BARRIERS and t.clock[event.slot] < event.number
    ]
    if t.role in t.core.unanswered:
        unfinished.append(("atomic", t.core.unanswered[t.role]))
    for kind, op in unfinished:
        message = f"{t} ends while this may be under way"
        raise Hazard.UNFINISHED_TRANSFER.at(op, message, hint=f"call noc_async_{kind}_barrier before the end")


def _deadlock(blocked: list[_Task]) -> KernelError:
    """A thread that waits for one which has ended is the likeliest cause, so it comes first."""
    stuck = {(each.t.core, each.t.role) for each in blocked}
    alike: defaultdict[Any, list[tuple[Processor, str, bool]]] = defaultdict(list)
    for task in blocked:
        assert task.waiting
        t, on = task.t, sorted(task.waiting.on)
        others = [role for role in on if role != t.role and any(role == each.role for each in t.core.threads)]
        ended = [role for role in others if (t.core, role) not in stuck]
        text = task.waiting.what + (f"; the {ended[0]} thread has ended" if ended else "")
        alike[t.op, t.role].append((t, text, bool(ended) or not others))
    lines = []
    for (t, text, _), *more in sorted(alike.values(), key=lambda group: not group[0][2]):
        lines.append((t.op, f"{t} waits for {text}" + f" ({count(len(more), 'other core')} too)" * bool(more)))
    return Hazard.DEADLOCK.at(*lines[0], *lines[1 : _MOST_NOTES + 1])


def _endless(tasks: list[_Task], limit: int) -> KernelError:
    t = max((each for each in tasks if each.call), key=lambda each: each.steps).t
    op, around = t.op, t.op
    while around is not None:
        op, around = around if isinstance(around, scf.WhileOp) else op, around.parent_op()
    message = f"{t} is still in this loop when the kernel passes {limit:,} steps"
    return Hazard.STEP_LIMIT.at(op, message, hint="if it does end, raise step_limit, or --step-limit")


def _tasks(machine: Machine) -> list[_Task]:
    declarations = [op for op in machine.program.block.ops if isinstance(op, ttkernel.Op) and op.results]
    functions: dict[str, Callable[..., Coroutine]] = {
        t.role: translate(t.thread, t.role, declarations) for t in machine.cores[0].threads
    }
    values = ((core, [core.value_of(op) for op in declarations]) for core in machine.cores)
    return [_Task(t, functions[t.role](*known)) for core, known in values for t in core.threads]


def run(machine: Machine, seed: int, step_limit: int) -> None:
    """A step is a call, or a pass of a loop."""
    chance, tasks, steps = random.Random(seed), _tasks(machine), 0
    for task in tasks:
        task.advance(None)
    # A `Processor` stands for the next of its signals to land.
    ready: list[_Task | Processor] = [each for each in tasks if each.call]
    blocked: defaultdict[Core, list[_Task]] = defaultdict(list)
    while ready:
        position = chance.randrange(len(ready))
        ready[position], ready[-1] = ready[-1], ready[position]
        if isinstance(chosen := ready.pop(), Processor):
            core, land = chosen.core.in_flight[chosen.role].popleft()
            land()
            ready += blocked.pop(core, []) + blocked.pop(chosen.core, [])
            continue
        t, before = chosen.t, steps
        for _ in range(_TURNS[seed % len(_TURNS)]):
            if chosen.call is None or chosen.is_blocked():
                break
            (_, handler), arguments = chosen.call
            steps += max(arguments[0], 1) if handler is None else 1
            if steps > step_limit:
                chosen.steps += steps - before
                raise _endless(tasks, step_limit)
            chosen.advance(handler and handler.run(t, *arguments))
        if steps > before:
            chosen.steps += steps - before
            ready += machine.senders + blocked.pop(t.core, [])
            machine.senders.clear()
        if chosen.call:
            (blocked[t.core] if chosen.waiting else ready).append(chosen)
    if stuck := [each for each in tasks if each.call]:
        raise _deadlock(stuck)
