"""The pass that plans a program's memory, and rewrites it to follow the plan."""

from itertools import pairwise

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Attribute, Block, Operation, SSAValue

from tilewright.ir import ttnn
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import MEMORY_BUDGET, entries, make_function, replace_function, returned, tags_of
from tilewright.ir.passes import Pass
from tilewright.ir.ttnn import TTNN_CALLS, Place, card_type, held_of
from tilewright.ir.types import spec_of
from tilewright.targets.tenstorrent.memory.auto import in_program_order
from tilewright.targets.tenstorrent.memory.fit import Fitted, fit
from tilewright.targets.tenstorrent.memory.graph import Graph
from tilewright.targets.tenstorrent.memory.interface import DRAM
from tilewright.targets.tenstorrent.memory.lifetimes import is_view
from tilewright.targets.tenstorrent.memory.policies import run_policy
from tilewright.targets.tenstorrent.memory.read import graph_of, planned_ops
from tilewright.targets.tenstorrent.options import CardOptions

#: On the entry: what its policy says of the plan.
NOTE = "tilewright.plan_note"


def type_at(value: SSAValue, place: Place) -> Attribute:
    held = held_of(value)
    return card_type(*spec_of(value), held._replace(place=place)) if held else value.type


def copy_to_dram(value: SSAValue, user: Operation) -> TableOp:
    types = [type_at(value, ttnn.DRAM)]
    return ttnn.ToMemoryConfig.create(operands=[value], result_types=types, location=user.location)


def _why_dram(graph: Graph, fitted: Fitted, number: int) -> str:
    op = graph.ops[number]
    if op.why_dram:
        return op.why_dram
    if (least := min(filter(None, op.places.values()), default=0)) > graph.l1_bytes:
        return f"it needs {least:,} bytes a core, and L1 has {graph.l1_bytes:,}"
    return fitted.evicted.get(number, "the policy chose so")


class _Rewriter:
    def __init__(self, function: func.FuncOp) -> None:
        self.block = Block(arg_types=function.body.block.arg_types)
        #: The newest copy of each value that is no view.
        self.copies: dict[SSAValue, SSAValue] = dict(zip(function.args, self.block.args, strict=True))
        self.views: dict[tuple[SSAValue, SSAValue], SSAValue] = {}

    def value(self, old: SSAValue) -> SSAValue:
        """A view is made when it is first needed, of the copy that its buffer has then."""
        if old in self.copies:
            return self.copies[old]
        view = old.owner
        assert isinstance(view, Operation) and is_view(view)
        source = self.value(view.operands[0])
        if (old, source) not in self.views:
            self.views[old, source] = self.add(view, held_of(source).place).results[0]  # type: ignore[union-attr]
        return self.views[old, source]

    def add(self, op: Operation, place: Place) -> Operation:
        operands, types = [*map(self.value, op.operands)], [type_at(result, place) for result in op.results]
        self.block.add_op(made := op.create(operands=operands, result_types=types, location=op.location))
        made.properties, made.attributes = dict(op.properties), dict(op.attributes)
        return made

    def spill(self, op: Operation) -> Operation:
        self.block.add_op(copy := copy_to_dram(self.copies[op.results[0]], op))
        self.copies[op.results[0]] = copy.results[0]
        return copy


def _apply_plan(function: func.FuncOp, graph: Graph, fitted: Fitted) -> None:
    ops, plan, rewriter = planned_ops(function), fitted.plan, _Rewriter(function)
    spills: dict[int, list[int]] = {}
    for tensor, before in plan.spills.items():
        spills.setdefault(before, []).append(tensor)
    for before, number in pairwise([plan.order[0], *plan.order] if plan.order else []):
        if graph.ops[before].phase != graph.ops[number].phase:  # a trace would hold on to the first call's view
            rewriter.views.clear()
        for tensor in spills.get(number, ()):
            rewriter.spill(ops[tensor]).attributes[ttnn.WHY_DRAM] = StringAttr(_why_dram(graph, fitted, tensor))
        made = rewriter.add(ops[number], graph.ops[number].place(plan.places.get(number, DRAM)))
        rewriter.copies.update(zip(ops[number].results, made.results, strict=True))
        if graph.ops[number].is_persistent:
            made.attributes[ttnn.PERSISTENT] = UnitAttr()
        if number not in plan.places and held_of(made.results[0]):
            made.attributes[ttnn.WHY_DRAM] = StringAttr(_why_dram(graph, fitted, number))
    results = list(map(rewriter.value, returned(function)))
    planned = make_function(function.sym_name.data, rewriter.block, results, public=True, tags=tags_of(function))
    planned.attributes |= {NOTE: StringAttr(fitted.note)} if fitted.note else {}
    replace_function(function, planned)


class PlanMemory(Pass):
    """Orders the ops, and places each tensor in L1 or DRAM.

    Only the entry is planned. What prepares weights runs once, and stays in DRAM.
    """

    name = "plan-memory"
    takes = TTNN_CALLS
    options: CardOptions

    def apply(self, module: ModuleOp) -> None:
        graph = graph_of(main := entries(module)[0], self.options)
        if MEMORY_BUDGET in main.attributes and self.options.policy == "auto":
            _apply_plan(main, graph, fit(graph, in_program_order(graph), evicts=True))
        else:
            _apply_plan(main, graph, run_policy(graph, self.options.policy, self.options.solver_seconds))
