"""Keeps a program's tensors on a card within its memory budget, by running some ops again."""

import math
from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from tilewright.graph.recompute import Task, within_budget
from tilewright.ir import ttnn
from tilewright.ir.chips import Chip
from tilewright.ir.definition import TableOp, decode
from tilewright.ir.functions import MEMORY_BUDGET, entries, make_function, replace_function, returned, tags_of
from tilewright.ir.passes import Pass
from tilewright.ir.ttnn import TTNN_CALLS, bytes_on_card, held_of
from tilewright.targets.tenstorrent.cost import total_seconds
from tilewright.targets.tenstorrent.demands import site_of
from tilewright.targets.tenstorrent.memory.lifetimes import buffer_of
from tilewright.targets.tenstorrent.memory.read import planned_ops


def _task(op: Operation, chip: Chip) -> Task:
    seconds = math.inf
    if isinstance(op, TableOp) and held_of(op.results[0]) and not isinstance(op, ttnn.IN_PLACE):
        seconds = total_seconds(site_of(op, chip).kernels(), chip, traced=False)
    return Task([*map(buffer_of, op.operands)], op.results, seconds)


def _peak(tasks: Sequence[Task], sizes: dict[SSAValue, int]) -> int:
    """From the last task back: a value is live from the task that makes it until it is last read."""
    live, used, peak = set[object](), 0, 0
    for task in reversed(tasks):
        used += sum(sizes.get(x, 0) for x in {*task.reads, *task.writes} - live)  # type: ignore[call-overload]
        peak, used = max(peak, used), used - sum(sizes.get(x, 0) for x in task.writes)  # type: ignore[call-overload]
        live.update(task.reads)
        live.difference_update(task.writes)
    return peak


def _in_order(function: func.FuncOp, ops: Sequence[Operation]) -> func.FuncOp:
    block = Block(arg_types=function.body.block.arg_types)
    newest: dict[SSAValue, SSAValue] = dict(zip(function.args, block.args, strict=True))

    def value(old: SSAValue) -> SSAValue:
        """A view is made for each use, of its buffer's newest copy."""
        return newest[old] if old in newest else copied(old.owner).results[0]  # type: ignore[arg-type]

    def copied(op: Operation) -> Operation:
        block.add_op(made := op.clone({each: value(each) for each in op.operands}))
        return made

    for op in ops:
        newest.update(zip(op.results, copied(op).results, strict=True))
    results = list(map(value, returned(function)))
    return make_function(function.sym_name.data, block, results, public=True, tags=tags_of(function))


class Recompute(Pass):
    """Repeats ops, so that a step of training keeps within its memory budget.

    The planner then keeps to this order. It counts all the tensors, so those that it puts in L1 are to spare.
    """

    name = "recompute"
    takes = TTNN_CALLS
    chip: Chip

    def apply(self, module: ModuleOp) -> None:
        if MEMORY_BUDGET not in (main := entries(module)[0]).attributes:
            return
        ops = planned_ops(main)
        tasks, lasting = [_task(each, self.chip) for each in ops], set(map(buffer_of, returned(main)))
        made = (each for each in ops if not isinstance(each, ttnn.IN_PLACE))
        sizes: dict[SSAValue, int] = {x: bytes_on_card(x) for each in made for x in each.results if held_of(x)}

        def peak_of(order: Sequence[int]) -> tuple[int, Sequence[int]]:
            return _peak([tasks[number] for number in order], sizes), order

        order = within_budget(tasks, sizes, lasting, decode(main.attributes[MEMORY_BUDGET]), peak_of)  # type: ignore[arg-type]
        replace_function(main, _in_order(main, [ops[number] for number in order]))
