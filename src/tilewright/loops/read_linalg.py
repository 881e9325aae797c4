"""Reads back the linalg that `print_linalg` writes, nest for nest. Any other linalg is for the front end."""

from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects import affine, arith, cf, func, scf, tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineBinaryOpKind, AffineConstantExpr, AffineDimExpr

from tilewright.dtypes import BF16, F16, F64, INDEX
from tilewright.ir.definition import decode
from tilewright.ir.functions import functions, is_entry, replace_function, tags_of
from tilewright.ir.types import dtype_of, spec_of
from tilewright.ir.upstream import PREDICATE_NAMES, SCALAR_OPS
from tilewright.loops.affine import Affine, variables
from tilewright.loops.calls import read_calls
from tilewright.loops.code import IF_USED, STATUS
from tilewright.loops.expr import POSITION, Array, Expr, check, constant, guard, make, position
from tilewright.loops.flow_op import flow_function
from tilewright.loops.nest import Nest, identity, new_array
from tilewright.loops.print_linalg import PANEL, PINNED, TF32, iterators
from tilewright.loops.verify import verify
from tilewright.runtime.status import Status

_CASTS = "arith.extf", "arith.truncf"


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"is not in the form of a loop nest: {what}")


def _index(expr: Any, dims: Sequence[Affine]) -> Affine:
    if isinstance(expr, AffineDimExpr):
        return dims[expr.position]
    if isinstance(expr, AffineConstantExpr):
        return Affine(expr.value)
    left, right = _index(expr.lhs, dims), _index(expr.rhs, dims)
    if expr.kind == AffineBinaryOpKind.Add:
        return left + right
    _require(not right.terms, "an index must be affine")
    if expr.kind == AffineBinaryOpKind.Mul:
        return left * right.constant
    _require(right.constant > 0 and expr.kind != AffineBinaryOpKind.CeilDiv, "an index may only be divided downwards")
    return left % right.constant if expr.kind == AffineBinaryOpKind.Mod else left // right.constant


def _affine(expr: Expr) -> Affine:
    _require(expr.op == POSITION, "an index must follow from the loops")
    return expr.data  # type: ignore[no-any-return]


class _Body:
    def __init__(self, arrays: Mapping[SSAValue, Array], dims: Sequence[Affine]) -> None:
        self.values: dict[SSAValue, Expr] = {}
        self._arrays, self._dims = arrays, dims
        self._asserted: dict[SSAValue, str | Status] = {}

    def read(self, block: Block, last: Operation, value: SSAValue) -> Expr:
        """Reads the ops before ``last``, and gives one of their values."""
        ops = list(block.ops)
        for op in ops[: ops.index(last)]:
            if isinstance(op, cf.AssertOp):
                _require(op.attributes.keys() & {STATUS, IF_USED}, f"an assertion must be marked {IF_USED}")
                self._asserted[op.arg] = (
                    Status(decode(op.attributes[STATUS])) if STATUS in op.attributes else op.msg.data
                )
            else:
                _require(len(op.results) == 1, f"{op.name} must have one result")
                self.values[op.results[0]] = self._expr(op)
        _require(not self._asserted, "an assertion must choose between a value and zero")
        return self.values[value]

    def _expr(self, op: Operation) -> Expr:
        if isinstance(op, tensor.ExtractOp):
            array, indices = self._arrays[op.tensor], [self.values[index] for index in op.indices]
            if len(indices) == 1 and indices[0].op == "arith.addi":
                return array.at_offset(_affine(indices[0].args[0]), indices[0].args[1])
            return array.at(*map(_affine, indices))
        args, dtype = tuple(self.values[operand] for operand in op.operands), dtype_of(op.results[0].type)
        if isinstance(op, arith.ConstantOp):
            return constant(decode(op.value), dtype)
        if isinstance(op, linalg.IndexOp):
            return position(self._dims[op.dim.value.data])
        if isinstance(op, affine.ApplyOp):
            return position(_index(op.map.data.results[0], list(map(_affine, args))))
        if isinstance(op, scf.IfOp):
            test, ends = args[0], [region.block.last_op for region in op.regions]
            _require(test.data == "sge" and test.args[1] is constant(0, INDEX), "a branch must test an index's sign")
            return guard(_affine(test.args[0]), *(self.read(end.parent, end, end.operands[0]) for end in ends))  # type: ignore[union-attr,arg-type]
        if isinstance(op, arith.SelectOp) and op.cond in self._asserted and args[2] is constant(0, dtype):
            return check(args[0], args[1], self._asserted.pop(op.cond))
        _require(op.name in SCALAR_OPS, f"{op.name} is not a scalar op")
        types = {dtype, *(arg.dtype for arg in args)}
        moves = op.name in ("arith.select", "arith.bitcast") or (op.name in _CASTS and F64 not in types)
        _require(moves or not types & {F16, BF16}, "16-bit floats must be computed in f32")
        names = PREDICATE_NAMES.get(op.name)
        return make(op.name, args, dtype, names and names[decode(op.properties["predicate"])])


def _starts_at_identity(output: SSAValue, combiner: str) -> bool:
    if not isinstance(fill := output.owner, linalg.FillOp) or not isinstance(fill.operands[0].owner, arith.ConstantOp):
        return False
    dtype = spec_of(output).dtype
    return constant(decode(fill.operands[0].owner.value), dtype) is constant(identity(combiner, dtype), dtype)


def _nest(op: Operation, arrays: Mapping[SSAValue, Array]) -> Nest | None:
    if isinstance(op, linalg.FillOp):  # it has no array, so only a reduction that it starts can use it
        return None
    _require(isinstance(op, linalg.GenericOp) and len(op.results) == len(op.outputs) == 1, "it must have one result")
    assert isinstance(op, linalg.GenericOp)
    maps, block = [attribute.data.results for attribute in op.indexing_maps], op.body.block
    bounds = {
        (expr.position, size)
        for operand, results in zip(op.operands, maps, strict=True)
        for expr, size in zip(results, spec_of(operand).shape, strict=True)
        if isinstance(expr, AffineDimExpr)
    }
    result, depth = new_array(*spec_of(op.results[0])), len(op.iterator_types)
    rank, extents = len(result.shape), tuple(size for _, size in sorted(bounds))
    _require(
        [dim for dim, _ in sorted(bounds)] == list(range(depth)) and all(extents), "each loop must have one extent"
    )
    is_in_order = maps[-1] == tuple(map(AffineDimExpr, range(rank)))
    _require(is_in_order and op.iterator_types == iterators(rank, depth - rank), "its result's loops must come first")
    body, end = _Body(arrays, dims := variables(extents)), block.last_op
    for operand, results, argument in zip(op.operands[:-1], maps, block.args, strict=False):
        if argument.first_use:
            body.values[argument] = arrays[operand].at(*(_index(expr, dims) for expr in results))
    assert end is not None
    value, combiner = end.operands[0], None
    if depth > rank:
        end = end.prev_op or end
        _require(value.owner is end and end.operands[0] is block.args[-1], "its last op must add a term to the total")
        _require(_starts_at_identity(op.outputs[0], combiner := end.name), "its total must start from the identity")
        _require(result.dtype not in (F16, BF16), "16-bit floats must be summed in f32")
        value = end.operands[1]
    marks = (
        PINNED in op.attributes,
        decode(op.attributes[PANEL]) if PANEL in op.attributes else 0,
        TF32 in op.attributes,
    )
    return Nest(result, body.read(block, end, value), extents[rank:], combiner, op.location, *marks)


def read_nests(module: ModuleOp, *, has_kernels: bool) -> None:
    """Replaces each function that has linalg ops by one of nests. Unless it has kernels, it may have nothing else."""
    _require(not any(isinstance(op, ModuleOp) for op in module.ops), "it has a module within it")
    for function in functions(module):
        has_calls = not is_entry(function) or any(isinstance(op, func.CallOp) for op in function.walk())
        _require(has_kernels or not has_calls, "it has a function that is no kernel")
        if not has_kernels or any(op.name.startswith("linalg.") for op in function.walk()):
            verify(flow := read_calls(function, _nest))
            if any(flow.nests):
                name, tags = function.sym_name.data, tags_of(function)
                replace_function(function, flow_function(flow, name, public=is_entry(function), tags=tags))
