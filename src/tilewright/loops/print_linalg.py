"""Writes a `Flow` as a function of linalg ops on tensors, which is how nests are printed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache

from xdsl.dialects import affine, func, tensor
from xdsl.dialects.builtin import AffineMapAttr, ArrayAttr, UnitAttr
from xdsl.dialects.linalg import ops as linalg
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap

from tilewright.dtypes import INDEX
from tilewright.ir.definition import INT32_ARRAY, INT64
from tilewright.ir.types import tensor_type, value_type
from tilewright.loops.affine import DIV, VAR, Affine, variable, variables
from tilewright.loops.calls import CallWriter
from tilewright.loops.code import Code
from tilewright.loops.expr import GUARD, LOAD, POSITION, Array, Expr, call, constant, position, rewrite
from tilewright.loops.nest import Flow, Nest, Step, identity

PINNED, PANEL, TF32 = "tilewright.pinned", "tilewright.panel", "tilewright.tf32"


def affine_expr(index: Affine) -> AffineExpr:
    total: AffineExpr | None = None
    for (kind, of, by), k in index.terms:
        term = (
            AffineExpr.dimension(of) if kind == VAR else affine_expr(of) // by if kind == DIV else affine_expr(of) % by
        )
        total = term * k if total is None else total + term * k
    return AffineExpr.constant(index.constant) if total is None else total + index.constant


@lru_cache(maxsize=4096)
def _map(rank: int, indices: tuple[Affine, ...]) -> AffineMapAttr:
    return AffineMapAttr(AffineMap(rank, 0, tuple(map(affine_expr, indices))))


def _dimensions(first: int, count: int) -> tuple[Affine, ...]:
    return variables((2,) * count, first)  # the extent plays no part in a map, but one of 1 would vanish


@cache
def iterators(parallel: int, reduced: int) -> Attribute:
    return ArrayAttr([IteratorTypeAttr.parallel()] * parallel + [IteratorTypeAttr.reduction()] * reduced)


def _mapped_loads(nest: Nest) -> list[Expr]:
    """The loads that can be operands: those that always run, at affine indices that imply no wrong loop bound."""
    whole = {index: extent for index, extent in zip(variables(nest.extents), nest.extents, strict=True) if extent > 1}
    found: dict[Expr, bool] = {}

    def visit(expr: Expr) -> None:
        if expr not in found:
            found[expr] = expr.op == LOAD and not expr.args and fits(*expr.data)
            for arg in () if expr.op == GUARD else expr.args:
                visit(arg)

    def fits(array: Array, indices: tuple[Affine, ...], _start: int) -> bool:
        is_affine = all(index.is_plain for index in indices)
        return is_affine and all(
            whole.get(index, size) == size for index, size in zip(indices, array.shape, strict=True)
        )

    visit(nest.body)
    return [expr for expr, mapped in found.items() if mapped]


class _Body(Code):
    def __init__(self, block: Block, writer: "_Writer") -> None:
        super().__init__(block)
        self._writer = writer

    def _spelled(self, index: Affine) -> Expr:
        """No affine map can hold a multiple or a divisor that comes at run time."""
        total = constant(index.constant, INDEX)
        for (kind, of, by), k in index.terms:
            term = position(variable(of, by) if kind == VAR else of)
            quotient = call("arith.floordivsi", term, by)
            total += (term if kind == VAR else quotient if kind == DIV else term - quotient * by) * k
        return total

    def _index(self, index: Affine) -> SSAValue:
        if not index.is_plain:
            return self.emit(self._spelled(index))
        used = sorted(index.variables)
        dims = [self.pure(linalg.IndexOp, (), value_type(INDEX), dim=INT64.encode(dim)) for dim in used]
        return self.pure(affine.ApplyOp, dims, value_type(INDEX), map=_map(len(used), (_renumber(index, used),)))

    def _build(self, expr: Expr) -> SSAValue:
        if expr.op == POSITION:
            return self._index(expr.data)
        if expr.op == GUARD:
            inside, outside = expr.args
            holds = self.not_negative(self._index(expr.data))
            return self.branch(holds, lambda: [self.emit(inside)], lambda: [self.emit(outside)])[0]
        if expr.op == LOAD:
            indices = [self._index(index) for index in expr.data.indices]
            if expr.args:
                indices = [self.apply("arith.addi", INDEX, indices[0], self.emit(expr.args[0]))]
            operands = [self._writer.value(expr.data.array), *indices]
            return self.pure(tensor.ExtractOp, operands, value_type(expr.dtype), self.scopes[-1].floor)
        return super()._build(expr)


def _renumber(index: Affine, used: list[int]) -> Affine:
    extents = {atom.of: atom.by for each in index.sums() for atom, _ in each.terms if atom.kind == VAR}
    return index.substitute({dim: variable(new, extents[dim]) for new, dim in enumerate(used)})


def _as_a_tensor(expr: Expr) -> Expr:
    """A load from a part of a tensor is printed as one from a flat tensor."""
    is_part = expr.op == LOAD and (expr.data.start or math.prod(expr.data.array.shape) != expr.data.array.size)
    return expr.data.array.at_offset(expr.data.offset, *expr.args) if is_part else expr


class _Writer(CallWriter):
    def _step(self, step: Step) -> None:
        if isinstance(step, Nest):
            self._nest(replace(step, body=rewrite(step.body, _as_a_tensor)))
        else:
            super()._step(step)

    def _nest(self, nest: Nest) -> None:
        dtype, rank, depth = nest.result.dtype, len(nest.shape), len(nest.extents)
        mapped = _mapped_loads(nest)
        inputs = [self.value(load.data.array) for load in mapped]
        maps = [_map(depth, load.data.indices) for load in mapped]
        bare = {index for load in mapped for index in load.data.indices}
        if not all(index.terms and index in bare for index in variables(nest.reduction, rank)):
            inputs.append(
                self._empty(tensor_type(nest.reduction, dtype))
            )  # linalg reads loop bounds from operands' shapes
            maps.append(_map(depth, _dimensions(rank, len(nest.reduction))))
        output = self._empty(tensor_type(nest.shape, dtype))
        if nest.combiner:
            start = Code(self.block).constant(identity(nest.combiner, dtype), dtype)
            output = self._add(linalg.FillOp([start], [output], [output.type]))
        types = [load.dtype for load in mapped] + [dtype] * (len(inputs) - len(mapped) + 1)
        block = Block(arg_types=map(value_type, types))
        body = _Body(block, self)
        body.scopes[0].built.update(zip(mapped, block.args, strict=False))
        value = body.emit(nest.body)
        block.add_op(
            linalg.YieldOp(body.apply(nest.combiner, dtype, block.args[-1], value) if nest.combiner else value)
        )
        marks: dict[str, Attribute] = {
            key: UnitAttr() for key, has in ((PINNED, nest.pinned), (TF32, nest.tf32)) if has
        }
        op = linalg.GenericOp.create(
            operands=[*inputs, output],
            result_types=[output.type],
            properties={
                "indexing_maps": ArrayAttr([*maps, _map(depth, _dimensions(0, rank))]),
                "iterator_types": iterators(rank, len(nest.reduction)),
                "operandSegmentSizes": INT32_ARRAY.encode([len(inputs), 1]),
            },
            attributes=marks | ({PANEL: INT64.encode(nest.panel)} if nest.panel else {}),
            regions=[Region(block)],
            location=nest.location,
        )
        self._define(nest.result, self._add(op))


def as_linalg(flow: Flow, name: str, *, public: bool, tags: Sequence[Mapping[str, Attribute]]) -> func.FuncOp:
    return _Writer(flow).function(name, public=public, tags=tags)
