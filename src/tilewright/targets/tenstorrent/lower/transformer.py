"""The fused ops of a transformer."""

import math
from typing import Any

from xdsl.ir import SSAValue

from tilewright.graph.rewrite import Made, kind_of, made_by
from tilewright.ir import ttir, ttnn
from tilewright.ir.definition import as_written
from tilewright.ir.tensor import Tensor
from tilewright.ir.ttnn import TILE_SIDE
from tilewright.targets.tenstorrent.lower.lowerer import Lowerer, from_back, lowers


def _half(x: Tensor | None, whole: Tensor, second: bool) -> bool:
    made, width = made_by(x, ttir.SliceStatic), whole.shape[-1] // 2
    if x is None or not made or made.operands[0] != whole or x.shape != (*whole.shape[:-1], width):
        return False
    return set(made.settings["step"]) == {1} and made.settings["begins"][-1] == width * second


def _is_turned(turned: Tensor, x: Tensor) -> bool:
    made = made_by(turned, ttir.Concat)
    if not made or len(made.operands) != 2 or turned.shape != x.shape:
        return False
    negated = made_by(made.operands[0], ttir.Neg)
    return negated is not None and _half(negated.operands[0], x, True) and _half(made.operands[1], x, False)


@lowers(ttir.Add)
def rotary_embedding(b: Lowerer, out: Tensor, *terms: Tensor) -> SSAValue | None:
    """``x * cos + concat(-x[half:], x[:half]) * sin``, if the heads share the angles and a half is whole tiles."""
    products: list[Made] = [made for made in (made_by(term, ttir.Multiply) for term in terms) if made]
    if len(products) < 2 or out.rank != 4 or out.shape[2] % TILE_SIDE or out.shape[3] % (2 * TILE_SIDE):
        return None
    for (x, cos), (turned, sin) in ((first.operands, second.operands) for first, second in (products, products[::-1])):
        if x.shape == out.shape and cos.shape == sin.shape == (1, 1, *out.shape[2:]) and _is_turned(turned, x):
            return b.make(ttnn.RotaryEmbedding, [b.card(each) for each in (x, cos, sin)], out, **b.compute)
    return None


@lowers(ttir.Softmax)
def softmax(b: Lowerer, out: Tensor, x: Tensor, *, dimension: int, **_: Any) -> SSAValue:
    return b.make(ttnn.Softmax, [b.card(x)], out, dim=from_back(dimension, x), **b.compute_in_its_format)


@lowers(ttir.LayerNorm, ttir.RMSNorm)
def norm(b: Lowerer, out: Tensor, *operands: Tensor | None, epsilon: float, **_: Any) -> SSAValue:
    op = ttnn.LayerNorm if kind_of(out) is ttir.LayerNorm else ttnn.RMSNorm
    return b.make(op, [x and b.card(x) for x in operands], out, epsilon=as_written(epsilon), **b.compute)


@lowers(ttir.Attention)
def attention(b: Lowerer, out: Tensor, *operands: Tensor | None, is_causal: bool, scale: float | None) -> SSAValue:
    scale = as_written(1 / math.sqrt(out.shape[3]) if scale is None else scale)
    values = [x and b.card(x, "bf16") for x in operands[:4]]
    return b.make(ttnn.Attention, values, out, is_causal=is_causal, scale=scale, **b.compute)
