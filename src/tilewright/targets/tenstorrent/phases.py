"""Cuts a program into the runs of device ops that can be traced. A trace holds no host work and no transfer."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Operation

from tilewright.ir import ttnn
from tilewright.ir.ttnn import held_of
from tilewright.targets.tenstorrent.memory.lifetimes import is_view

# ttnn cannot say beforehand how long a trace will be. Its docs show 0.75 MB for a whole model, so this is generous.
_TRACE_BYTES_PER_OP, _LEAST_TRACE_BYTES = 64 << 10, 4 << 20


def is_traced(op: Operation) -> bool:
    on_card = bool(op.results) and held_of(op.results[0]) is not None
    return isinstance(op, ttnn.Deallocate) or (on_card and not isinstance(op, ttnn.UPLOADS))


def trace_region_bytes(function: func.FuncOp) -> int:
    return _LEAST_TRACE_BYTES + _TRACE_BYTES_PER_OP * sum(bool(op.results) for op in function.body.block.ops)


def runs_of(ops: Sequence[Operation]) -> list[tuple[bool, list[Operation]]]:
    """Planned ops, in runs that are traced or not. A view launches nothing, and goes with the op that it is for."""
    traced, following = {}, False
    for op in reversed(ops):
        traced[op] = following = following if is_view(op) else is_traced(op)
    return [(is_trace, list(run)) for is_trace, run in groupby(ops, traced.__getitem__)]


def phases_of(function: func.FuncOp) -> dict[Operation, int]:
    """The earliest phase of each op. Traces are the odd phases; the host and the transfers have the even ones."""
    phases: dict[Any, int] = {}
    for op in function.body.block.ops:
        latest = max((phases.get(value.owner, 0) for value in op.operands), default=0)
        phases[op] = latest if is_view(op) or latest % 2 == is_traced(op) else latest + 1
    commits = [op for op in phases if isinstance(op, ttnn.COMMITS)]
    last = max((phase for op, phase in phases.items() if op.results and op not in commits), default=0)
    return phases | dict.fromkeys(commits, last + 1 + last % 2)


def crosses_phases(op: Operation, phases: Mapping[Operation, int]) -> bool:
    """Whether its result, or a view of it, goes into a trace or comes out of one."""
    users = (use.operation for use in op.results[0].uses)
    return not is_traced(op) or any(crosses_phases(x, phases) if is_view(x) else phases[x] != phases[op] for x in users)
