"""Reads a function of linalg ops on tensors as a `Flow`."""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects import affine, arith, cf, func, scf, tensor
from xdsl.dialects.builtin import TensorType
from xdsl.dialects.linalg import ops as linalg
from xdsl.dialects.linalg.attrs import IteratorType
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineBinaryOpKind, AffineConstantExpr, AffineDimExpr

from tilewright.errors import InvalidIRError
from tilewright.ir.definition import decode
from tilewright.ir.locations import at
from tilewright.ir.types import dtype_of, spec_of
from tilewright.ir.upstream import PREDICATE_NAMES, SCALAR_OPS
from tilewright.loops.affine import Affine, variables
from tilewright.loops.expr import Array, Expr, check, constant, guard, make, position
from tilewright.loops.nest import Call, Flow, Nest, Window, new_array
from tilewright.loops.write import PANEL, PINNED


def _index(expr: Any, dims: Sequence[Affine]) -> Affine:
    if isinstance(expr, AffineDimExpr):
        return dims[expr.position]
    if isinstance(expr, AffineConstantExpr):
        return Affine(expr.value)
    left, right = _index(expr.lhs, dims), _index(expr.rhs, dims)
    if expr.kind == AffineBinaryOpKind.Add:
        return left + right
    if expr.kind == AffineBinaryOpKind.Mul:
        return left * right.constant
    return left % right.constant if expr.kind == AffineBinaryOpKind.Mod else left // right.constant


def _illegal(op: Operation) -> InvalidIRError:
    return InvalidIRError(f"{op.name}{at(op.location)} cannot be part of a loop nest")


class _Body:
    def __init__(self, arrays: dict[SSAValue, Array], dims: Sequence[Affine]) -> None:
        self.values: dict[SSAValue, Expr] = {}
        self._arrays, self._dims = arrays, dims
        self._asserted: dict[SSAValue, str] = {}

    def read(self, block: Block, last: Operation | None) -> None:
        """Reads the ops before ``last``."""
        for op in block.ops:
            if op is last:
                return
            if isinstance(op, cf.AssertOp):
                self._asserted[op.arg] = op.msg.data
            else:
                self.values[op.results[0]] = self._expr(op)

    def _arm(self, block: Block) -> Expr:
        assert block.last_op is not None
        self.read(block, block.last_op)
        return self.values[block.last_op.operands[0]]

    def _expr(self, op: Operation) -> Expr:
        if isinstance(op, tensor.ExtractOp):
            array, indices = self._arrays[op.tensor], [self.values[index] for index in op.indices]
            if indices and indices[0].args:
                return array.at_offset(indices[0].args[0].data, indices[0].args[1])
            return array.at(*(index.data for index in indices))
        args, dtype = tuple(self.values[operand] for operand in op.operands), dtype_of(op.results[0].type)
        if isinstance(op, arith.ConstantOp):
            return constant(decode(op.value), dtype)
        if isinstance(op, linalg.IndexOp):
            return position(self._dims[op.dim.value.data])
        if isinstance(op, affine.ApplyOp):
            return position(_index(op.map.data.results[0], [arg.data for arg in args]))
        if isinstance(op, scf.IfOp):
            return guard(args[0].args[0].data, self._arm(op.true_region.block), self._arm(op.false_region.block))
        if isinstance(op, arith.SelectOp) and op.cond in self._asserted:
            return check(args[0], args[1], self._asserted.pop(op.cond))
        if op.name not in SCALAR_OPS:
            raise _illegal(op)
        names = PREDICATE_NAMES.get(op.name)
        return make(op.name, args, dtype, names and names[decode(op.properties["predicate"])])


def _nest(op: linalg.GenericOp, arrays: dict[SSAValue, Array]) -> Nest:
    maps = [attribute.data.results for attribute in op.indexing_maps]
    bounds = {
        expr.position: size
        for operand, results in zip(op.operands, maps, strict=True)
        for expr, size in zip(results, spec_of(operand).shape, strict=True)
        if isinstance(expr, AffineDimExpr)
    }
    extents = tuple(bounds[dim] for dim in range(len(op.iterator_types)))
    dims, block = variables(extents), op.body.block
    body = _Body(arrays, dims)
    for operand, results, argument in zip(op.operands[:-1], maps, block.args, strict=False):
        body.values[argument] = arrays[operand].at(*(_index(expr, dims) for expr in results))
    result = new_array(*spec_of(op.results[0]))
    assert block.last_op is not None
    value = block.last_op.operands[0]
    combiner: Any = None
    if any(iterator.data == IteratorType.REDUCTION for iterator in op.iterator_types):
        combiner = value.owner
        value = combiner.operands[1]
    body.read(block, combiner or block.last_op)
    reduction = extents[len(result.shape) :]
    marks = PINNED in op.attributes, decode(op.attributes[PANEL]) if PANEL in op.attributes else 0
    return Nest(result, body.values[value], reduction, combiner and combiner.name, op.location, *marks)


def read(function: func.FuncOp) -> Flow:
    arrays: dict[SSAValue, Array] = {argument: new_array(*spec_of(argument)) for argument in function.args}
    windows: dict[SSAValue, Window] = {}
    flow = Flow(list(arrays.values()))
    for op in function.body.block.ops:
        if isinstance(op, linalg.GenericOp):
            flow.steps.append(nest := _nest(op, arrays))
            arrays[op.results[0]] = nest.result
        elif isinstance(op, tensor.EmptyOp):
            arrays[op.results[0]] = new_array(*spec_of(op.results[0]))
        elif isinstance(op, tensor.ReshapeOp):
            arrays[op.result] = arrays[op.source].reshape(*spec_of(op.result).shape)
        elif isinstance(op, tensor.ExtractSliceOp):
            windows[op.result] = Window(arrays[op.source].storage, *decode(op.static_offsets), *decode(op.static_sizes))
        elif isinstance(op, arith.ConstantOp):
            # The others are the start of a reduction, or the shape of a reshape.
            if any(use.index == 0 or not isinstance(use.operation, tensor.ReshapeOp) for use in op.result.uses) and (
                isinstance(op.result.type, TensorType)
            ):
                array = arrays[op.result] = new_array(*spec_of(op.result))
                flow.constants[array.storage] = decode(op.value)
        elif isinstance(op, func.CallOp):
            operands = tuple(windows.get(v) or Window(arrays[v].storage, 0, arrays[v].size) for v in op.operands)
            arrays.update({result: new_array(*spec_of(result)) for result in op.results})
            results = tuple(arrays[result].storage for result in op.results)
            flow.steps.append(Call(op.callee.string_value(), operands, results, op.location))
        elif isinstance(op, func.ReturnOp):
            flow.results = [arrays[operand] for operand in op.operands]
        elif not isinstance(op, linalg.FillOp):  # a reduction's combiner implies its start
            raise _illegal(op)
    return flow
