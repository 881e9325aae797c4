"""The pass from tensors to buffers, which writes each function's launch plan out as calls.

Entry functions and subroutines come to take bytes: a buffer for each argument, one for each result, and last an arena.
Where a result updates an argument in place, the caller passes one buffer for both.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from xdsl.dialects import bufferization, cf, func, memref, scf
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Block, BlockArgument, Operation, Region, SSAValue

from tilewright.dtypes import BOOL, I8, I32, INDEX
from tilewright.ir.control import MAX_ITERATIONS, endless_loop_message
from tilewright.ir.definition import INT64, decode
from tilewright.ir.functions import (
    functions,
    is_entry,
    is_routine,
    make_function,
    replace_function,
    returned,
    tags_of,
    updates,
)
from tilewright.ir.parameters.sizes import larger
from tilewright.ir.passes import Level, Pass
from tilewright.ir.types import dense_attribute, memref_type, spec_of, tensor_type, value_type
from tilewright.loops.arena import ALIGNMENT
from tilewright.loops.code import Code
from tilewright.loops.kernel import BYTES, CHECKS, FLOPS, OVERWRITES
from tilewright.loops.launches import control_of, plan_of
from tilewright.loops.placement import Callee
from tilewright.loops.policy import LoopPolicy
from tilewright.loops.sizes import typical
from tilewright.loops.vector_code import stored_type
from tilewright.runtime.arrays import Array

Home = tuple[SSAValue, int]  # a buffer, and an offset in it


class _Routine(Code):
    """The body of a function that takes bytes."""

    def __init__(self, function: func.FuncOp, arena_bytes: int) -> None:
        sizes = [spec_of(value).bytes for value in (*function.args, *returned(function))]
        self.block = Block(arg_types=[memref_type(size, I8) for size in (*sizes, arena_bytes)])
        super().__init__(self.block)
        self._function, count = function, len(function.args)
        self.arguments, self.results, self.arena = (
            self.block.args[:count],
            self.block.args[count:-1],
            self.block.args[-1],
        )

    def view(self, home: Home, type: Any) -> SSAValue:
        return self.pure(memref.ViewOp, [home[0], self.constant(home[1])], type)

    def finish(self) -> func.FuncOp:
        tags = [*tags_of(self._function), *[{}] * (len(self.results) + 1)]
        return make_function(self._function.sym_name.data, self.block, [], public=is_entry(self._function), tags=tags)


def _constant(code: _Routine, symbol: str, values: Array, module: ModuleOp) -> SSAValue:
    type = memref_type(values.nbytes, I8)
    data = dense_attribute(np.frombuffer(values.tobytes(), np.int8), tensor_type((values.nbytes,), I8))
    alignment: Any = INT64.encode(ALIGNMENT)
    module.body.block.add_op(
        memref.GlobalOp.get(StringAttr(symbol), type, data, constant=UnitAttr(), alignment=alignment)
    )
    return code.add(memref.GetGlobalOp(symbol, type))[0]


def _straight_line(function: func.FuncOp, callees: dict[str, Callee], module: ModuleOp) -> func.FuncOp:
    plan = plan_of(function, callees.__getitem__)
    code, name = _Routine(function, plan.arena_bytes), function.sym_name.data
    constants = [_constant(code, f"{name}_constant_{n}", values, module) for n, values in enumerate(plan.constants)]
    buffers = [*code.block.args, *constants]
    for callee, regions, location in plan.launches:
        takes_bytes = callee is None or callees[callee].arena_bytes is not None
        types = (
            memref_type(x.bytes, I8) if takes_bytes else memref_type(x.size, stored_type(x.dtype)) for x in regions
        )
        views = [code.view((buffers[x.buffer], x.offset), type) for x, type in zip(regions, types, strict=True)]
        code.add(op := memref.CopyOp(*views) if callee is None else func.CallOp(callee, views, []))
        op.location = location
    return code.finish()


def _control(function: func.FuncOp, op: Operation, names: Sequence[str], callees: dict[str, Callee]) -> func.FuncOp:
    """The arena holds a loop's condition, then the arena of whichever subroutine is running."""
    code = _Routine(function, ALIGNMENT + reduce(larger, (callees[name].arena_bytes or 0 for name in names)))

    def call(name: str, results: Sequence[SSAValue]) -> list[SSAValue]:
        arena = code.view((code.arena, ALIGNMENT), memref_type(callees[name].arena_bytes or 0, I8))
        return code.add(func.CallOp(name, [*code.arguments, *results, arena], []))

    def load(buffer: SSAValue) -> SSAValue:
        type = value_type(spec_of(buffer).dtype)
        return code.add(memref.LoadOp.create(operands=[buffer, code.constant(0)], result_types=[type]))[0]

    if isinstance(op, scf.IndexSwitchOp):
        index, default = load(code.view((code.arguments[0], 0), memref_type(1, I32))), code.constant(True, BOOL)
        for name, case in zip(names[1:], decode(op.cases), strict=True):
            taken = code.apply("arith.cmpi", BOOL, index, code.constant(case, I32), predicate="eq")
            default = code.apply("arith.select", BOOL, taken, code.constant(False, BOOL), default)
            code.branch(taken, lambda name=name: call(name, code.results), list)  # type: ignore[misc]
        code.branch(default, lambda: call(names[0], code.results), list)
        return code.finish()
    flag, counter = code.view((code.arena, 0), memref_type(1, I8)), [value_type(INDEX)]
    with code.scope(counter, guarded=True) as before:
        call(names[0], [flag])
        code.add(scf.ConditionOp(code.apply("arith.trunci", BOOL, load(flag)), *before.args))
    with code.scope(counter, guarded=True) as after:
        if MAX_ITERATIONS in op.attributes:
            limit = decode(op.attributes[MAX_ITERATIONS])
            within = code.apply("arith.cmpi", BOOL, after.args[0], code.constant(limit), predicate="slt")
            code.add(cf.AssertOp(within, endless_loop_message(op)))
        call(names[1], code.results)
        code.add(scf.YieldOp(code.apply("arith.addi", INDEX, after.args[0], code.constant(1))))
    code.add(scf.WhileOp([code.constant(0)], counter, Region(before), Region(after)))
    return code.finish()


def _procedure(function: func.FuncOp) -> func.FuncOp:
    """Its buffers become its arguments. The copy that starts an update goes, since the caller sees to that."""
    old, block = function.body.block, Block()
    for op in list(old.ops):
        op.detach()
        if isinstance(op, bufferization.ToBufferOp | memref.AllocOp):
            op.results[0].replace_all_uses_with(block.insert_arg(op.results[0].type, len(block.args)))
            op.drop_all_references()
        elif isinstance(op, bufferization.ToTensorOp | func.ReturnOp | memref.CopyOp):
            op.drop_all_references()
        else:
            block.add_op(op)
    return make_function(function.sym_name.data, block, [])


def leaf_callee(function: func.FuncOp, in_place: dict[int, int], policy: LoopPolicy) -> Callee:
    """A kernel or a procedure."""
    facts = {key: decode(value) for key, value in function.attributes.items()}
    moved = facts.get(BYTES) or sum(spec_of(argument).bytes for argument in function.args)
    may_fail = facts.get(CHECKS) or (
        OVERWRITES not in facts and any(isinstance(x, cf.AssertOp) for x in function.walk())
    )
    return Callee(
        in_place,
        None,
        facts.get(OVERWRITES),
        may_fail,
        typical(moved) + typical(facts.get(FLOPS, 0)) / policy.flops_per_byte,
    )


def _is_in_an_arena(op: Operation) -> bool:
    return isinstance(op, memref.ViewOp) and isinstance(op.operands[0], BlockArgument)


class Bufferize(Pass):
    """Orders the calls, plans the arena, and passes buffers in the place of tensors."""

    name = "bufferize"
    gives = Level("loops over buffers", "param vector arith math cf scf memref", is_formal=True)
    takes = Level("vector loops, called with tensors", f"tensor bufferization {gives.dialects}", _is_in_an_arena)
    policy: LoopPolicy

    def apply(self, module: ModuleOp) -> None:
        callees: dict[str, Callee] = {}
        for function in sorted(functions(module), key=lambda each: (is_routine(each), is_entry(each))):
            in_place, new = updates(function), function
            control, names = control_of(function)
            if is_routine(function):
                new = (
                    _control(function, control, names, callees)
                    if control
                    else _straight_line(function, callees, module)
                )
            elif any(isinstance(each, bufferization.ToBufferOp | memref.AllocOp) for each in function.body.block.ops):
                new = _procedure(function)
            callees[function.sym_name.data] = (
                Callee(in_place, spec_of(new.args[-1]).bytes)
                if is_routine(function)
                else leaf_callee(new, in_place, self.policy)
            )
            if new is not function:
                replace_function(function, new)
