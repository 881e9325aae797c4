"""Spells out the attention whose mask bf16 cannot hold."""

from typing import Any

from xdsl.dialects import func

from tilewright.graph.decompose.table import decompose
from tilewright.graph.rewrite import Rules, rewrite
from tilewright.ir import ttir
from tilewright.ir.passes import Pass
from tilewright.ir.tensor import Tensor
from tilewright.targets.tenstorrent.exact.traits import Survey


class UnfuseBiasedAttention(Pass):
    """Spells out attention that adds a bias, such as ALiBi's.

    ttnn's attention takes its mask only in bf16. Spelled out, it can add a bias such as ALiBi's in f32.
    """

    name = "unfuse-biased-attention"

    def apply_to(self, function: func.FuncOp) -> None:
        attentions = (op for op in function.body.block.ops if isinstance(op, ttir.Attention))
        masks = {op.results[0]: mask for op in attentions if (mask := op.arguments[3]) and Tensor(mask).dtype.is_float}
        if not masks:
            return
        survey, rules = Survey(function), Rules()
        biased = {result for result, mask in masks.items() if survey[Tensor(mask)].is_ramp}

        @rules.on(ttir.Attention)
        def unfused(out: Tensor, *operands: Tensor | None, **settings: Any) -> Any:
            return decompose(out, *operands, **settings) if out.value in biased else None

        rewrite(function, rules)
