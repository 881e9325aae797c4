"""Constant folding, for the values that later passes can make use of: masks, and small tensors.

The others depend on no input either, and const-eval computes them once without putting them in the IR.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from tilewright.dtypes import BOOL
from tilewright.errors import ExecutionError
from tilewright.graph.const_eval import outline
from tilewright.graph.rewrite import Rules, made_by, rewrite
from tilewright.graph.simplify import splat, true_assertion
from tilewright.ir import host, ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import MAIN
from tilewright.ir.parameters.expression import Expression
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.passes import PARAMETRIC_GRAPH, Pass
from tilewright.ir.tensor import Tensor, apply, constant, full
from tilewright.runtime.arrays import Array

_SMALL = 64
_LARGEST_MASK = 1 << 22


def _is_sized(op: Operation) -> bool:
    is_formula = any(isinstance(each, Expression) for each in op.properties.values())
    return is_formula or any(is_symbolic(Tensor(result).shape) for result in op.results)


def _candidates(function: func.FuncOp) -> tuple[list[Operation], list[SSAValue]]:
    """The ops that depend on no argument, and their results that are worth knowing."""
    fixed: dict[Operation, None] = {}
    for op in function.body.block.ops:
        can_fold = isinstance(op, TableOp) and not isinstance(op, (*ttir.MESH_OPS, host.Assert))
        if can_fold and not _is_sized(op) and all(operand.owner in fixed for operand in op.operands):
            fixed[op] = None
    used = (Tensor(r) for op in fixed for r in op.results if any(use.operation not in fixed for use in r.uses))
    computed = (x for x in used if splat(x) is None and not made_by(x, ttir.Constant, ttir.Arange))
    return list(fixed), [x.value for x in computed if 0 < x.size <= (_LARGEST_MASK if x.dtype is BOOL else _SMALL)]


def _rules(known: dict[SSAValue, Array]) -> Rules:
    rules = Rules({host.Assert: [true_assertion]})

    @rules.on(*{type(value.owner) for value in known if len(value.owner.results) == 1})  # type: ignore[arg-type,union-attr]
    def fold(out: Tensor, *_: Tensor | None, **__: Any) -> Tensor | None:
        values = known.get(out.value)
        if values is None:
            return None
        if values.tobytes() == values.flat[0].tobytes() * values.size:
            return full(out.shape, values.item(0), out.dtype)
        return constant(values) if values.size <= _SMALL else None

    @rules.on(ttir.Attention)
    def causal(out: Tensor, *operands: Any, **settings: Any) -> Tensor | None:
        query, key, value, mask, sink = operands
        written = made_by(mask, ttir.Constant)
        values = written.settings["value"] if written else known.get(mask.value) if mask else None
        length = query.shape[2]
        if values is None or values.dtype != np.bool_ or (*values.shape[-2:], key.shape[2]) != (length,) * 3:
            return None
        is_causal = settings["is_causal"] = bool((values == np.tri(length, dtype=np.bool_)).all())
        return apply(ttir.Attention, query, key, value, None, sink, **settings) if is_causal else None

    return rules


class FoldConstants(Pass):
    """Evaluates masks and small constants."""

    name = "fold-constants"
    takes = PARAMETRIC_GRAPH
    #: Runs a module whose main function takes no arguments.
    evaluate: Callable[[ModuleOp], Sequence[Array]]

    def apply_to(self, function: func.FuncOp) -> None:
        ops, wanted = _candidates(function)
        known: dict[SSAValue, Array] = {}
        if wanted:
            main = outline(MAIN, [], ops, wanted, public=True)
            with suppress(ExecutionError):  # it is reported when the program runs
                known = dict(zip(wanted, self.evaluate(ModuleOp([main])), strict=True))
        rewrite(function, _rules(known))
