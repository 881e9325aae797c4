"""Splits a kernel that is written as one thread. Each of the three keeps the control flow, and its own calls."""

from typing import Any

from xdsl.ir import Operation, SSAValue

from tilewright.errors import KernelError
from tilewright.ir import metalium_calls as calls
from tilewright.ir import ttkernel
from tilewright.ir.definition import TEXT
from tilewright.ir.diagnostics import diagnostic
from tilewright.ir.ttkernel import COMPUTE, READER, SINGLE, WRITER
from tilewright.kernels.language.program import remove_dead_code

_HOMES = dict.fromkeys([*calls.READING, *calls.FILLING, ttkernel.Print, ttkernel.Assert], READER)
_HOMES |= dict.fromkeys(calls.WRITING, WRITER)
_COMPUTING = [*calls.DST, calls.PackTile, *calls.FPU, *calls.BLOCKS, *calls.SFPU, *calls.CONFIGURING]
_HOMES |= dict.fromkeys(_COMPUTING, COMPUTE)
_HINT = "  hint: write the kernel as @reader, @compute and @writer"


def _is_computed(cb: SSAValue, *, as_output: bool) -> bool:
    """Whether some tile call writes the buffer, or else whether some tile call reads it."""
    users: list[Any] = [use.operation for use in cb.uses]
    ops = (op for op in users if type(op) in (calls.PackTile, *calls.FPU, *calls.BLOCKS))
    return any(op[name] is cb and (name == "out") == as_output for op in ops for name, _, _ in op.PARAMETERS)


def _home(op: Operation) -> str | None:
    """The kind of thread that the op goes to. None for an op that each thread may repeat for itself."""
    if type(op) in calls.PRODUCING:
        return COMPUTE if _is_computed(op.operands[0], as_output=True) else READER
    if type(op) in calls.CONSUMING:
        return COMPUTE if _is_computed(op.operands[0], as_output=False) else WRITER
    if isinstance(op, ttkernel.Op) and op.THREADS and type(op) not in (*_HOMES, *calls.ADDRESSING):
        raise diagnostic(KernelError, op.location, f"a single thread cannot be split around {op.word()}\n{_HINT}")
    return _HOMES.get(type(op))  # type: ignore[arg-type]


def is_single(program: ttkernel.Op) -> bool:
    return any(thread["kind"] == SINGLE for thread in ttkernel.declared(program, ttkernel.Thread))


def split(program: ttkernel.Op) -> None:
    if not is_single(program):
        return
    (single,) = ttkernel.declared(program, ttkernel.Thread)
    homes, foreign = [_home(op) for op in single.walk()], list[Operation]()
    for kind in READER, COMPUTE, WRITER:
        if kind not in homes:
            continue
        program.block.add_op(thread := single.clone())
        thread.properties["kind"] = TEXT.encode(kind)
        for op, home in zip(list(thread.walk()), homes, strict=True):
            if home not in (None, kind) and op.results:
                foreign.append(op)
            elif home not in (None, kind):
                op.parent.erase_op(op)  # type: ignore[union-attr]
    program.block.erase_op(single)
    while foreign:
        remove_dead_code(program)
        needed = [op for op in foreign if op.results[0].first_use]
        if len(needed) == len(foreign):
            message = f"after the split, a thread would need this value from another\n{_HINT}"
            raise diagnostic(KernelError, needed[0].location, message)
        for op in foreign:
            if op not in needed and op.parent is not None:
                op.parent.erase_op(op)
        foreign = needed
    remove_dead_code(program)
