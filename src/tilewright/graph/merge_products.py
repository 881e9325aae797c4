"""Makes one product of those that multiply one tensor by several weights, such as queries, keys and values."""

from collections.abc import Hashable
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from tilewright.graph.const_eval import fixed_values
from tilewright.graph.rewrite import rewrite
from tilewright.ir import ttir
from tilewright.ir.locations import fused
from tilewright.ir.passes import PARAMETRIC_GRAPH, Pass
from tilewright.ir.tensor import Tensor, apply, building, concat
from tilewright.ir.types import spec_of

#: Two are most often a gate and its values, which fuse into one kernel as they are, with no copy of their weights.
_FEWEST = 3


def _kind(op: Any, fixed: set[SSAValue]) -> Hashable | None:
    """Equal for products that can be merged."""
    if not isinstance(op, ttir.Matmul | ttir.Linear):
        return None
    x, weight, *bias = op.operands
    if x in fixed or not fixed.issuperset((weight, *bias)) or len(spec_of(weight).shape) != 2:
        return None
    if any(spec_of(each).shape != spec_of(op.results[0]).shape[-1:] for each in bias):
        return None
    return type(op), x, *op.settings.values(), *(spec_of(each).dtype for each in (weight, *bias, *op.results))


def _hoist(value: SSAValue, before: Operation, order: dict[Operation, int]) -> None:
    """Moves the work on a weight ahead of the op."""
    if isinstance(op := value.owner, Operation) and order.get(op, -1) > order[before]:
        for operand in op.operands:
            _hoist(operand, before, order)
        assert before.parent is not None
        before.parent.insert_op_before(before.parent.detach_op(op), before)
        order[op] = order[before]


def _merge(ops: list[Any], order: dict[Operation, int]) -> None:
    first, results = ops[0], [Tensor(op.results[0]) for op in ops]
    weights, *biases = zip(*(op.operands[1:] for op in ops), strict=True)
    for value in (value for each in (weights, *biases) for value in each):
        _hoist(value, first, order)
    with building(first, fused(op.location for op in ops)):
        weight = concat([*map(Tensor, weights)], 0 if first.settings["transpose_b"] else 1)
        bias = (concat([*map(Tensor, each)], 0) for each in biases)
        whole = apply(type(first), Tensor(first.operands[0]), weight, *bias, dtype=results[0].dtype, **first.settings)
        for result, part in zip(results, whole.split(-1, [x.shape[-1] for x in results]), strict=True):
            result.value.replace_all_uses_with(part.value)


class MergeProducts(Pass):
    """Makes one product of three or more that take the same tensor, each with a weight of its own."""

    name = "merge-products"
    takes = PARAMETRIC_GRAPH

    def apply_to(self, function: func.FuncOp) -> None:
        fixed, alike = fixed_values(function), dict[Hashable, list[Operation]]()
        order = {op: number for number, op in enumerate(function.body.block.ops)}
        for op in order:
            if kind := _kind(op, fixed):
                alike.setdefault(kind, []).append(op)
        for ops in (merged := [each for each in alike.values() if len(each) >= _FEWEST]):
            _merge(ops, order)
        if merged:
            rewrite(function)  # with no rules, it removes what is dead
