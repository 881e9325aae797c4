"""Inserts init and reconfiguration calls where the state may differ from what a call needs, and nowhere else.

The analysis runs forwards. A part of the state is either known or `UNKNOWN`, and each block is summed up by the values
that it may leave in each part, so that a loop needs no iteration.
"""

from collections.abc import Hashable, Iterator
from functools import cache
from itertools import islice

from xdsl.dialects import scf
from xdsl.ir import Block, Operation
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.errors import KernelError
from tilewright.ir import metalium_calls as calls
from tilewright.ir import ttkernel
from tilewright.ir.definition import decode
from tilewright.ir.diagnostics import diagnostic
from tilewright.kernels import configuration
from tilewright.kernels.configuration import UNKNOWN, Need, SetupCall, closer, effects, needs, no_mask

State = dict[str, Hashable]
_KEPT = "kept"
_LOOPS = scf.ForOp, scf.WhileOp  # a loop may make no pass, and so leave the state as it was


def _reductions(op: Operation) -> Iterator[ttkernel.Op]:
    return (each for each in op.walk() if isinstance(each, ttkernel.Op) and each.word() == "reduce_tile")


def _surely_runs(op: Operation, within: Operation) -> bool:
    """Whether only loops whose bounds are known, and that make a pass, stand between the two."""
    loop = op.parent_op()
    if not isinstance(loop, scf.ForOp):
        return False
    start, stop = (getattr(x.owner, "properties", {}).get("value") for x in loop.operands[:2])
    has_a_pass = start is not None and stop is not None and decode(start) < decode(stop)
    return has_a_pass and (loop is within or _surely_runs(loop, within))


class _Flow:
    def __init__(self, thread: Operation) -> None:
        self._unmask = list(map(no_mask, islice(_reductions(thread), 1)))
        self._leaves = cache(self._summary)

    def _needs(self, op: Operation) -> list[Need]:
        """A reduction's mask would outlast `fill_tile`, and zero most of the tile."""
        return needs(op) + self._unmask * (op.name == "ttkernel.fill_tile")

    def first_needs(self, op: Operation) -> list[Need]:
        found: dict[str, Need] = {}
        for need in (need for each in op.walk() for need in self._needs(each)):
            found.setdefault(need.part, need)
        return list(found.values())

    def _invariants(self, loop: Operation) -> list[Need]:
        """The needs that can be met once, before the loop. A mask is not set for a reduction that may not run."""
        leaves, may_mask = self._leaves(loop), all(_surely_runs(each, loop) for each in _reductions(loop))
        kept = (each for each in self.first_needs(loop) if leaves[each.part] <= {each.value, _KEPT})
        return [each for each in kept if may_mask or not each.call or each.call.name != "reduce_init"]

    def _summary(self, op: Operation | Block) -> dict[str, frozenset[Hashable]]:
        """The values that it may leave in each part."""
        left = dict.fromkeys(configuration.PARTS, frozenset[Hashable]([_KEPT]))
        if isinstance(op, Block):
            for each in op.ops:
                for part, values in self._leaves(each).items():
                    left[part] = values - {_KEPT} | left[part] if _KEPT in values else values
        elif op.regions:
            ways = [self._leaves(region.block) for region in op.regions] + [left] * isinstance(op, _LOOPS)
            left = {part: frozenset().union(*(way[part] for way in ways)) for part in configuration.PARTS}
        else:
            last = {need.part: need.value for need in self._needs(op)} | (effects(end) if (end := closer(op)) else {})
            left |= {part: frozenset([value]) for part, value in last.items()}
        return left

    def _after(self, op: Operation, state: State) -> State:
        possible = {
            part: {state.get(part, UNKNOWN) if each is _KEPT else each for each in values}
            for part, values in self._leaves(op).items()
        }
        return {part: values.pop() if len(values) == 1 else UNKNOWN for part, values in possible.items()}

    def insert(self, call: SetupCall, point: InsertPoint, like: Operation, state: State) -> None:
        Rewriter.insert_op(calls.CALLS[call.name].make(*call.arguments, location=like.location), point)
        state.update(effects(call))

    def _meet(self, wanted: list[Need], op: Operation, state: State) -> None:
        for part, value, call in wanted:
            if call is not None and state.get(part, UNKNOWN) != value:
                self.insert(call, InsertPoint.before(op), op, state)

    def run(self, block: Block, state: State) -> None:
        for op in list(block.ops):
            if isinstance(op, _LOOPS):
                self._meet(self._invariants(op), op, state)
                state.update(self._after(op, state))
                self.run(op.regions[-1].block, dict(state))
            elif op.regions:
                after = self._after(op, state)
                for region in op.regions:
                    self.run(region.block, dict(state))
                state.update(after)
            else:
                self._meet(self._needs(op), op, state)
                if end := closer(op):
                    self.insert(end, InsertPoint.after(op), op, state)


def _check(op: Operation) -> None:
    if type(op) in calls.CONFIGURING:
        message = "the compiler inserts inits and reconfigurations\n  hint: remove it, or pass configure=False"
        raise diagnostic(KernelError, op.location, message)
    if isinstance(op, ttkernel.Only) and (
        inner := next(
            (each for each in op.walk() if any(configuration.PARTS[n.part] != op["thread"] for n in needs(each))), None
        )
        or next((each for each in op.walk() if type(each) in (*calls.FPU, *calls.BLOCKS)), None)
    ):
        message = f"this needs more than the {op['thread']} thread\n  hint: move it out of the with"
        raise diagnostic(KernelError, inner.location, message)


def configure(program: ttkernel.Op) -> None:
    for thread in ttkernel.declared(program, ttkernel.Thread):
        if not thread["configure"] or not any(needs(op) or type(op) in calls.DST for op in thread.walk()):
            continue
        for op in thread.walk():
            _check(op)
        flow = _Flow(thread)
        wanted = flow.first_needs(thread)
        first = {part: call.arguments[0] for part, _, call in wanted if call and call.arguments}
        buffers = [first[part] for part in ("srca", "pack") if part in first]
        buffers += [each.results[0] for each in ttkernel.declared(program, ttkernel.CircularBuffer)]
        if buffers:
            startup = SetupCall(
                configuration.STARTUP.word(), tuple(first.get(part, buffers[0]) for part in ("srca", "srcb", "pack"))
            )
            flow.run(thread.block, configuration.AT_START | effects(startup))
            flow.insert(startup, InsertPoint.at_start(thread.block), thread, {})
