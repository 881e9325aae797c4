"""The pass from ``scf.parallel`` to upstream's ``omp`` dialect."""

import re
from collections.abc import Iterator, Mapping
from enum import auto
from typing import Any

from xdsl import irdl
from xdsl.dialects import arith, cf, func, memref, omp, scf
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i32
from xdsl.dialects.utils import EnumAttribute
from xdsl.ir import Block, Operation, Region, SpacedOpaqueSyntaxAttribute
from xdsl.utils.str_enum import StrEnum

from tilewright.ir.definition import INT64
from tilewright.ir.functions import functions, is_entry
from tilewright.ir.passes import Level, Pass
from tilewright.loops.bufferize import Bufferize
from tilewright.targets.cpp.views import take_body

_HAS_NO_EFFECT = re.compile(r"(arith|math|param)\.|vector\.broadcast|memref\.(view|get_global|reinterpret_cast)")
_CONTROL = scf.IfOp, scf.WhileOp, scf.ForOp, scf.YieldOp, scf.ConditionOp, func.ReturnOp, cf.AssertOp


class _Kind(StrEnum):
    STATIC = auto()
    DYNAMIC = auto()
    GUIDED = auto()
    AUTO = auto()
    RUNTIME = auto()


@irdl.irdl_attr_definition
class _KindAttr(EnumAttribute[_Kind], SpacedOpaqueSyntaxAttribute):
    """xDSL's own lacks two of the kinds."""

    name = "omp.schedulekind"


def _outside_loops(op: Operation) -> Iterator[Operation]:
    """The ops within it, down to each parallel loop."""
    for inner in (each for region in op.regions for block in region.blocks for each in block.ops):
        yield inner
        yield from () if isinstance(inner, scf.ParallelOp) else _outside_loops(inner)


def _is_shared_out(op: Operation) -> bool:
    """One with a reduction stays as it is."""
    return isinstance(op, scf.ParallelOp) and not op.results


def _is_private(buffer: Any) -> bool:
    """Whether only one parallel loop uses it. Its iterations then cannot pass anything through it but by a race."""

    def loops(value: Any) -> set[Operation | None]:
        found: set[Operation | None] = set()
        for op in (use.operation for use in value.uses):
            if isinstance(op, memref.ViewOp):
                found |= loops(op.result)
                continue
            while op is not None and not _is_shared_out(op):
                op = op.parent_op()
            found.add(op)
        return found

    return len(found := loops(buffer)) <= 1 and None not in found


def _wrap_in_region(ops: list[Operation], wrapper: type[irdl.IRDLOperation], segments: int) -> None:
    block: Any = ops[0].parent
    block.insert_op_before(outer := wrapper.build(operands=[[]] * segments, regions=[Region(Block())]), ops[0])
    outer.regions[0].block.add_ops([*map(block.detach_op, ops), omp.TerminatorOp()])


class ToOpenMP(Pass):
    """Shares out each scf.parallel in a parallel region, which spans a whole function where it can."""

    name = "convert-scf-to-openmp"
    takes = Bufferize.gives
    gives = Level("OpenMP loops", f"omp {takes.dialects}", is_formal=True)
    #: As in OpenMP's clause.
    omp_schedule: str

    @classmethod
    def keywords(cls, given: Mapping[str, str]) -> dict[str, Any]:
        return {"omp_schedule" if name == "schedule" else name: x for name, x in super().keywords(given).items()}

    def _share_out(self, loop: Any) -> Operation:
        kind, _, chunk = self.omp_schedule.partition(",")
        body = take_body(loop, omp.YieldOp())
        nest = omp.LoopNestOp(operands=[loop.lowerBound, loop.upperBound, loop.step], regions=[body])
        nest.properties["collapse_num_loops"] = INT64.encode(len(loop.step))
        chunks = [arith.ConstantOp(IntegerAttr(int(chunk), i32))] if chunk else []
        shared = omp.WsLoopOp(operands=[*[[]] * 6, chunks], regions=[Region(Block([nest]))])
        shared.properties["schedule_kind"] = _KindAttr(_Kind(kind))
        loop.parent.insert_ops_before([*chunks, shared], loop)
        loop.parent.erase_op(loop)
        return shared

    def _team_functions(self, module: ModuleOp) -> set[str]:
        """The functions that every thread of a region may run, since all that they write is in parallel loops."""
        named = {each.sym_name.data: each for each in functions(module) if each.body.blocks}
        calls = [
            (op.callee.string_value(), name)
            for name in named
            for op in named[name].walk()
            if isinstance(op, func.CallOp)
        ]
        outside = {name: list(_outside_loops(function)) for name, function in named.items()}

        def is_harmless(op: Operation) -> bool:
            if isinstance(op, memref.AllocaOp):
                return _is_private(op.memref)
            if isinstance(op, scf.ParallelOp):
                return _is_shared_out(op) and not any(isinstance(each, func.CallOp) for each in op.walk())
            return isinstance(op, (*_CONTROL, func.CallOp, memref.CopyOp, memref.LoadOp)) or bool(
                _HAS_NO_EFFECT.match(op.name)
            )

        found = {
            name
            for name, each in named.items()
            if not each.function_type.outputs and all(map(is_harmless, outside[name]))
        }
        found -= {callee for callee, _ in calls if callee in named and is_entry(named[callee])}
        while apart := {name for pair in calls if not found.issuperset(pair) for name in pair} & found:
            found -= apart
        called = {callee for callee, _ in calls}
        return {name for name in found if name in called or is_entry(named[name])}

    def apply(self, module: ModuleOp) -> None:
        for_a_team = self._team_functions(module)
        for function in functions(module):
            is_for_a_team = function.sym_name.data in for_a_team
            for op in list(_outside_loops(function)):
                if _is_shared_out(op):
                    shared = self._share_out(op)
                    if not is_for_a_team:
                        _wrap_in_region([shared], omp.ParallelOp, 6)
                elif is_for_a_team and isinstance(op, memref.CopyOp):
                    _wrap_in_region([op], omp.SingleOp, 4)
                elif is_for_a_team and isinstance(op, memref.LoadOp) and op.parent:
                    op.parent.insert_op_after(omp.BarrierOp(), op)  # before a quicker thread writes there again
            if is_for_a_team and is_entry(function) and (ops := list(function.body.block.ops)[:-1]):
                _wrap_in_region(ops, omp.ParallelOp, 6)
