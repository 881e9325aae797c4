"""Finds the linear layers, and readies them for a split by columns that lasts through attention's heads."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, TypeGuard

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from tilewright.graph.const_eval import fixed_values
from tilewright.graph.mesh.ways import ways_of
from tilewright.graph.rewrite import Rules, made_by, rewrite, used_once
from tilewright.ir import shapes, ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import resident, weights
from tilewright.ir.mesh import WHOLE
from tilewright.ir.tensor import Tensor, apply, building, cursor, repeated

#: How many chips are to share an op by tensor.
Sharers = Callable[[Operation], int]


def _is_product(op: object) -> TypeGuard[TableOp]:
    return isinstance(op, ttir.Matmul | ttir.Linear) and Tensor(op.operands[1]).rank == 2


def layer_weights(function: func.FuncOp) -> set[SSAValue]:
    """The weights. StableHLO tags none, so there an argument counts if it is only ever a product's matrix or bias."""
    is_tagged = any(weights(function)) or resident(function)
    untagged = (x for x in function.args if all(use.index and _is_product(use.operation) for use in x.uses))
    return fixed_values(function).union(() if is_tagged else untagged)


def is_layer(op: object, fixed: set[SSAValue]) -> bool:
    """Whether it multiplies an activation by a matrix of weights."""
    return _is_product(op) and op.operands[1] in fixed and op.results[0] not in fixed


def _sliced_dim(op: Operation) -> int | None:
    """Of a slice that takes neighbouring elements of one dimension, and all of the others."""
    if not isinstance(op, ttir.SliceStatic) or set(op.settings["step"]) != {1}:
        return None
    sizes = zip(Tensor(op.operands[0]).shape, Tensor(op.results[0]).shape, strict=True)
    dims = [dim for dim, (whole, part) in enumerate(sizes) if whole != part]
    return dims[0] if len(dims) == 1 and Tensor(op.results[0]).size else None


def _unpack(function: func.FuncOp, sharers: Sharers) -> None:
    """A layer whose columns are only sliced apart, as packed queries, keys and values are, becomes one for each."""
    rules, fixed = Rules(), fixed_values(function)

    def columns(x: Tensor, dim: int, first: Fraction, share: Fraction) -> Tensor | None:
        """That share of ``x``, made from the same share of a layer's weights."""
        op, made = x.value.owner, made_by(x, ttir.Reshape, ttir.Permute, ttir.Matmul, ttir.Linear)
        if not made or not isinstance(op, TableOp) or any((each * x.shape[dim]) % 1 for each in (first, share)):
            return None
        way = next((way for way in ways_of(op) if way.result == dim and way.scale == 1), None)
        if way and made.op in (ttir.Reshape, ttir.Permute):
            part = columns(made.operands[0], way.operands[0], first, share) if used_once(made.operands[0]) else None
            shape = shapes.with_size(x.shape, dim, int(share * x.shape[dim]))
            return part and (part.reshape(*shape) if made.op is ttir.Reshape else apply(made.op, part, **made.settings))
        start, count = int(first * x.shape[dim]), int(share * x.shape[dim])
        if not (way and dim == x.rank - 1 and is_layer(op, fixed) and sharers(op) > 1 and count % sharers(op) == 0):
            return None
        with building(cursor()[0], op.location):
            pairs = zip(made.operands, way.operands, strict=False)
            parts = (each if own == WHOLE else each.narrow(own, start, count) for each, own in pairs)
            layer = apply(made.op, *parts, dtype=x.dtype, **made.settings)
        layer.value.owner.attributes.update(op.attributes)  # type: ignore[union-attr]
        return layer

    @rules.on(ttir.SliceStatic)
    def packed(out: Tensor, x: Tensor, *, begins: list[int], **_: Any) -> Tensor | None:
        dim, *others = {_sliced_dim(use.operation) for use in x.value.uses}
        if dim is None or others:
            return None
        return columns(x, dim, Fraction(begins[dim] % x.shape[dim], x.shape[dim]), Fraction(out.size, x.size))

    rewrite(function, rules)


def _layers_before(values: list[SSAValue], fixed: set[SSAValue]) -> set[Operation]:
    """The nearest ones that the values come from."""
    seen, found = set[SSAValue](), set[Operation]()
    while values:
        if (value := values.pop()) not in seen and isinstance(op := value.owner, Operation):
            seen.add(value)
            if is_layer(op, fixed):
                found.add(op)
            else:
                values += op.operands
    return found


def prepare_heads(function: func.FuncOp, sharers: Sharers) -> set[Operation]:
    """Heads of keys that are too few to share are repeated. Gives their layers, which are best left whole."""
    _unpack(function, sharers)
    fixed, whole = layer_weights(function), set[Operation]()
    for op in [op for op in function.body.block.ops if isinstance(op, ttir.Attention)]:
        heads, key_heads = (Tensor(value).shape[1] for value in op.operands[:2])
        if heads % (chips := sharers(op)) == 0 and key_heads % chips:
            whole |= _layers_before([*op.operands[1:3]], fixed) - _layers_before([op.operands[0]], fixed)
            times = math.lcm(key_heads, chips) // key_heads
            with building(op, op.location):
                for n in (1, 2) if key_heads > 1 else ():  # every query shares a single head as it is
                    op.operands[n] = repeated(Tensor(op.operands[n]), 1, times).value
    return whole
