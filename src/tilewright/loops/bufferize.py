"""The pass from tensors to buffers.

Entry functions and subroutines come to take bytes: a buffer for each argument, one for each result, and last an arena.
Where a result updates an argument in place, the caller passes one buffer for both.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects import bufferization, cf, func, memref, scf
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass

from tilewright.dtypes import BOOL, I8, I32, INDEX
from tilewright.ir.control import MAX_ITERATIONS
from tilewright.ir.definition import INT64, decode
from tilewright.ir.functions import (
    MEMORY_BUDGET,
    functions,
    is_entry,
    is_routine,
    make_function,
    replace_function,
    returned,
    tags_of,
    updates,
)
from tilewright.ir.locations import at
from tilewright.ir.types import dense_attribute, memref_type, spec_of, tensor_type, value_type
from tilewright.loops.arena import ALIGNMENT
from tilewright.loops.budget import place_within, with_cheap_repeats
from tilewright.loops.code import Code
from tilewright.loops.expr import Storage
from tilewright.loops.kernel import BYTES, CHECKS, FLOPS, OVERWRITES
from tilewright.loops.nest import Call, Flow, Window
from tilewright.loops.order import in_order
from tilewright.loops.placement import Callee, bytes_of, place
from tilewright.loops.read import read
from tilewright.loops.vector_code import stored_type

_FLOPS_A_BYTE = 8  # about what a core does in the time that it moves one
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

    def copy(self, source: Home, target: Home, size: int) -> None:
        if size and source != target:
            self.add(memref.CopyOp(*(self.view(home, memref_type(size, I8)) for home in (source, target))))

    def finish(self) -> func.FuncOp:
        tags = [*tags_of(self._function), *[{}] * (len(self.results) + 1)]
        return make_function(self._function.sym_name.data, self.block, [], public=is_entry(self._function), tags=tags)


def _constants(code: _Routine, name: str, flow: Flow, module: ModuleOp) -> dict[Storage, Home]:
    homes: dict[Storage, Home] = {}
    for number, (storage, values) in enumerate(flow.constants.items()):
        type, symbol = memref_type(bytes_of(storage), I8), f"{name}_constant_{number}"
        data = dense_attribute(np.frombuffer(values.tobytes(), np.int8), tensor_type((bytes_of(storage),), I8))
        alignment: Any = INT64.encode(ALIGNMENT)
        module.body.block.add_op(
            memref.GlobalOp.get(StringAttr(symbol), type, data, constant=UnitAttr(), alignment=alignment)
        )
        homes[storage] = code.add(memref.GetGlobalOp(symbol, type))[0], 0
    return homes


def _straight_line(function: func.FuncOp, callees: dict[str, Callee], module: ModuleOp) -> func.FuncOp:
    flow, own = replace(read(function), is_entry=is_entry(function)), updates(function)

    def callee_of(call: Call) -> Callee:
        return callees[call.callee]

    flow.steps = list(in_order(flow, own, callee_of))
    flow = with_cheap_repeats(flow, own, callee_of) if own else flow
    if MEMORY_BUDGET in function.attributes:
        flow, plan = place_within(decode(function.attributes[MEMORY_BUDGET]), flow, own, callee_of)
    else:
        plan = place(flow, own, callee_of)
    code = _Routine(function, plan.arena_bytes)
    homes = _constants(code, function.sym_name.data, flow, module)
    homes |= {array.storage: (buffer, 0) for array, buffer in zip(flow.arguments, code.arguments, strict=True)}
    homes |= {root: (code.results[number], 0) for root, number in plan.results.items()}

    def home(storage: Storage) -> Home:
        root = plan.root(storage)
        return homes.get(root) or (code.arena, plan.offsets.get(root, 0))

    for call in flow.steps:
        assert isinstance(call, Call)
        callee, windows = callees[call.callee], [*call.operands, *(Window(each, 0, each.size) for each in call.results)]
        places = [(home(storage)[0], home(storage)[1] + start * storage.dtype.bytes) for storage, start, _ in windows]
        for result, position in callee.updates.items():
            code.copy(places[position], home(call.results[result]), bytes_of(call.results[result]))
            places[position] = home(call.results[result])
        if callee.arena_bytes is None:
            types = [memref_type(size, stored_type(storage.dtype)) for storage, _, size in windows]
        else:
            types = [
                memref_type(size, I8)
                for size in (*(n * each.dtype.bytes for each, _, n in windows), callee.arena_bytes)
            ]
            places.append((code.arena, plan.offsets[call]))
        code.add(op := func.CallOp(call.callee, list(map(code.view, places, types)), []))
        op.location = call.location
    # Every result ends in a buffer of its own. Those that overwrite an argument go last, since others may read it.
    sources = [home(array.storage) for array in flow.results]
    for number, array in enumerate(flow.results):
        if number in plan.offsets:
            code.copy(sources[number], (code.arena, plan.offsets[number]), bytes_of(array.storage))
            sources[number] = code.arena, plan.offsets[number]
    for number in sorted(range(len(sources)), key=own.__contains__):
        target = code.arguments[own[number]] if number in own else code.results[number]
        code.copy(sources[number], (target, 0), bytes_of(flow.results[number].storage))
    return code.finish()


def _control(function: func.FuncOp, op: Operation, callees: dict[str, Callee]) -> func.FuncOp:
    """The arena holds a loop's condition, then the arena of whichever subroutine is running."""
    names = [call.callee.string_value() for call in op.walk() if isinstance(call, func.CallOp)]
    code = _Routine(function, ALIGNMENT + max(callees[name].arena_bytes or 0 for name in names))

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
            code.add(
                cf.AssertOp(
                    within,
                    f"the loop{at(op.location)} has not ended after {limit:,} iterations; "
                    "max_iterations raises the limit",
                )
            )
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
        elif isinstance(op, bufferization.ToTensorOp | func.ReturnOp | memref.CopyOp):
            op.drop_all_references()
        else:
            block.add_op(op)
    return make_function(function.sym_name.data, block, [])


def _leaf(function: func.FuncOp, in_place: dict[int, int]) -> Callee:
    """A kernel or a procedure."""
    facts = {key: decode(value) for key, value in function.attributes.items()}
    moved = facts.get(BYTES) or sum(spec_of(argument).bytes for argument in function.args)
    may_fail = (
        facts.get(CHECKS, False) if OVERWRITES in facts else any(isinstance(op, cf.AssertOp) for op in function.walk())
    )
    return Callee(in_place, None, facts.get(OVERWRITES), may_fail, moved + facts.get(FLOPS, 0) / _FLOPS_A_BYTE)


class Bufferize(ModulePass):
    name = "bufferize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        callees: dict[str, Callee] = {}
        for function in sorted(functions(op), key=lambda each: (is_routine(each), is_entry(each))):
            in_place, new = updates(function), function
            control = next(
                (each for each in function.body.block.ops if isinstance(each, scf.WhileOp | scf.IndexSwitchOp)), None
            )
            if is_routine(function):
                new = _control(function, control, callees) if control else _straight_line(function, callees, op)
            elif any(isinstance(each, bufferization.ToBufferOp) for each in function.body.block.ops):
                new = _procedure(function)
            callees[function.sym_name.data] = (
                Callee(in_place, spec_of(new.args[-1]).bytes) if is_routine(function) else _leaf(new, in_place)
            )
            if new is not function:
                replace_function(function, new)
