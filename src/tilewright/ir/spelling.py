"""The dialect allows a little more than tt-mlir does. Before a module is printed, that is spelled tt-mlir's way."""

import math
from collections.abc import Callable
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from tilewright.dtypes import BOOL
from tilewright.ir import host, shapes, ttir
from tilewright.ir.formulas import running_argmax
from tilewright.ir.functions import IN_PLACE, entries, rebuilt, replace_function, returned, tags_of, updates
from tilewright.ir.meaning import inlined
from tilewright.ir.parameters.assumptions import assuming
from tilewright.ir.parameters.dialect import assumptions_of, declared
from tilewright.ir.tensor import Tensor, building, full, maximum, where
from tilewright.ir.text import to_text
from tilewright.ir.ttcore import MeshesAttr
from tilewright.ir.windows import weight_gradient


def _make_padding_even(op: Any) -> None:
    """tt-mlir's conv3d pads both sides of a dimension alike."""
    if len(shapes.per_dimension(op.settings["padding"], 3)) > 3:
        pairs = shapes.paddings(op.settings["padding"], 3)
        extra = {dim: (low - min(low, high), high - min(low, high)) for dim, (low, high) in enumerate(pairs, 1)}
        op.operands[0] = Tensor(op.operands[0]).pad(extra).value
        op.properties["padding"] = op.SETTINGS["padding"].encode(tuple(map(min, pairs)))


def _make_mask_additive(op: Any) -> None:
    """tt-mlir adds a mask to the scores, whatever its type."""
    if (mask := op.arguments[3]) and Tensor(mask).dtype is BOOL:
        op.operands[3] = where(Tensor(mask), full((), 0, Tensor(op.operands[0]).dtype), -math.inf).value


def _replace(op: Any, result: Tensor) -> None:
    op.results[0].replace_all_uses_with(result.value)
    op.parent.erase_op(op)


_RESPELLINGS: dict[type[Operation], Callable[[Any], None]] = {
    host.TileKernel: lambda op: _replace(op, inlined(op.settings["meaning"], list(map(Tensor, op.operands)))),
    host.WeightGradient: lambda op: _replace(op, weight_gradient(*map(Tensor, op.operands), **op.settings)),
    host.RunningArgmax: lambda op: _replace(op, running_argmax(Tensor(op.operands[0]), **op.settings)),
    ttir.Conv3d: _make_padding_even,
    ttir.Attention: _make_mask_additive,
}


def _seen_by_caller(function: func.FuncOp) -> set[Operation]:
    """The writes that lead from an argument to its new value."""
    found = set()
    for result, position in updates(function).items():
        value, chain = returned(function)[result], set()
        while isinstance(value, OpResult) and type(value.op) in ttir.WRITES:
            chain.add(value.op)
            value = value.op.operands[0]
        found |= chain if value is function.args[position] else set()
    return found


def _copy(value: SSAValue, before: Operation) -> SSAValue:
    """tt-mlir has no op that copies, and it folds those that plainly change nothing."""
    with building(before, before.location):
        return maximum(Tensor(value), Tensor(value)).value


def _restore_write(op: Operation, later: set[Operation], for_caller: bool) -> None:
    block, target = op.parent, op.operands[0]
    assert block is not None
    readers = [use for use in target.uses if block.find_ancestor_op_in_block(use.operation) in later]
    if for_caller and readers:
        kept = _copy(target, op)
        for use in readers:
            use.operation.operands[use.index] = kept
    elif not for_caller and (readers or isinstance(target, BlockArgument)):
        target = _copy(target, op)
    operands = [target, *op.operands[1:]]
    write = type(op).create(operands=operands, properties=op.properties, attributes=op.attributes, location=op.location)
    block.insert_op_before(write, op)
    op.results[0].replace_all_uses_with(target)
    block.erase_op(op)


def _drop_written_results(function: func.FuncOp) -> None:
    end = function.body.block.last_op
    assert end is not None
    done = {result: at for result, at in updates(function).items() if end.operands[result] is function.args[at]}
    end.operands = [value for number, value in enumerate(end.operands) if number not in done]
    tags = [{key: value for key, value in tag.items() if key != IN_PLACE} for tag in tags_of(function)]
    replace_function(function, rebuilt(function, function.sym_name.data, tags))


def _restore_writes(function: func.FuncOp) -> None:
    """Passes see a cache update as a new value, and tt-mlir as a write. Afterwards the function can only be printed."""
    ops = list(function.body.block.ops)
    if any(type(op) in ttir.WRITES for op in ops):
        later, for_caller = set(ops), _seen_by_caller(function)
        for op in ops:
            later.remove(op)
            if type(op) in ttir.WRITES:
                _restore_write(op, later, op in for_caller)
        _drop_written_results(function)


def _move_mesh_to_module(module: ModuleOp) -> None:
    """Where its functions have different meshes, each op keeps its own."""
    spanning = [op for op in module.walk() if isinstance(op, ttir.MESH_OPS)]
    if len(meshes := {op.settings["mesh"] for op in spanning}) == 1:
        module.attributes[MeshesAttr.name] = MeshesAttr("x".join(map(str, meshes.pop())))
        for op in spanning:
            del op.properties["mesh"]


def printed(module: ModuleOp, *, generic: bool = False) -> str:
    """The module's text, as other tools read it. The module is used up."""
    with assuming(assumptions_of(module)) as assumed:
        for function in entries(module):
            for kind, respell in _RESPELLINGS.items():
                for op in [op for op in function.walk() if type(op) is kind]:
                    with building(op, op.location):
                        respell(op)
            _restore_writes(function)
        _move_mesh_to_module(module)
    if assumed.ranges:  # a respelling may have assumed more
        declared(module, assumed)
    with assuming(assumptions_of(module).make_formal()):
        return to_text(module, generic=generic)
