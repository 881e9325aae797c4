"""A rough time for a hoisted function. No profile has any, so the rates are assumptions: a few cores running torch."""

from xdsl.dialects import func
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Operation
from xdsl.traits import SymbolTable

from tilewright.ir import ttir
from tilewright.ir.host import REASON
from tilewright.ir.tensor import Tensor
from tilewright.ir.types import spec_of

_OP_SECONDS, _BYTES_PER_SECOND, _FLOPS = 5e-6, 10e9, 100e9


def hoisted_ops(call: func.CallOp) -> list[Operation]:
    callee = SymbolTable.lookup_symbol(call, call.callee)
    assert isinstance(callee, func.FuncOp)
    return [
        op
        for op in callee.body.block.ops
        if REASON in op.attributes and any(isinstance(each, TensorType) for each in op.result_types[:1])
    ]


def op_seconds(op: Operation) -> float:
    """A loop counts as one pass over its operands."""
    flops = 0
    if isinstance(op, ttir.Matmul | ttir.Linear) and (a := Tensor(op.operands[0])).rank:
        flops = 2 * Tensor(op.results[0]).size * a.shape[-2 if op.settings["transpose_a"] and a.rank > 1 else -1]
    elif isinstance(op, ttir.Conv2d | ttir.Conv3d) and (weight := Tensor(op.operands[1])).size:
        flops = 2 * Tensor(op.results[0]).size * weight.size // weight.shape[0]
    moved = sum(spec_of(value).bytes for value in (*op.operands, *op.results) if isinstance(value.type, TensorType))
    return _OP_SECONDS + max(moved / _BYTES_PER_SECOND, flops / _FLOPS)


def host_seconds(call: func.CallOp) -> float:
    return sum(map(op_seconds, hoisted_ops(call)))
