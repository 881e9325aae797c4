"""Holds the weights of products in fewer bits. Const-eval rounds them once, and kernels widen them in registers."""

from typing import Any

from xdsl.dialects import func, scf

from tilewright.dtypes import BF16, F32, I8
from tilewright.graph.const_eval import fixed_values
from tilewright.graph.paths import chosen_for, require_paths
from tilewright.graph.rewrite import Rules, kind_of, rewrite
from tilewright.ir import ttir
from tilewright.ir.formulas import round_to_even
from tilewright.ir.passes import PARAMETRIC_GRAPH, Pass
from tilewright.ir.scan import SCAN
from tilewright.ir.tensor import Tensor, apply, where
from tilewright.options import ByPath


def _quantize(weight: Tensor, contracted: int) -> tuple[Tensor, Tensor]:
    """Each output's weights as whole multiples of one scale. If one is not finite, nor is the scale."""
    scale = abs(weight.widen()).max(contracted, keep=True) / I8.highest
    return round_to_even(weight.widen() / where(scale.eq(0), 1, scale)).to(I8), scale


def _is_in_scan(x: Tensor) -> bool:
    return isinstance(loop := x.value.owner.parent_op(), scf.WhileOp) and SCAN in loop.attributes


class NarrowWeights(Pass):
    """Holds the weights of matrix products in bf16 or int8."""

    name = "narrow-weights"
    takes = PARAMETRIC_GRAPH
    weight_dtype: ByPath

    def apply_to(self, function: func.FuncOp) -> None:
        require_paths("weight_dtype", self.weight_dtype, function.walk())
        rules, fixed = Rules(), fixed_values(function)

        @rules.on(ttir.Matmul, ttir.Linear)
        def narrow(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None, **flags: Any) -> Tensor | None:
            is_matrix = weight.rank == 2 or _is_in_scan(out)  # a recurrent layer has one for each direction
            if weight.value not in fixed or x.value in fixed or not is_matrix or weight.dtype.widened is not F32:
                return None
            wanted = chosen_for(out.value.owner, self.weight_dtype, "f32")  # type: ignore[arg-type]
            if wanted == "bf16" and weight.dtype is F32:
                return apply(kind_of(out), x, weight.to(BF16), *[bias] * bool(bias), dtype=out.dtype, **flags)
            if wanted != "int8" or not weight.size:
                return None
            whole, scale = _quantize(weight, weight.rank - 2 + int(flags["transpose_b"]))
            row = scale.reshape(scale.size) if weight.rank == 2 else scale.transpose()
            product = apply(ttir.Matmul, x, whole, dtype=F32, **flags) * row
            return (product + bias.to(F32) if bias else product).to(out.dtype)

        rewrite(function, rules)
