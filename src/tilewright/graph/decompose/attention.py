"""Attention."""

import math
from typing import Any

from tilewright.dtypes import BOOL, I32
from tilewright.graph.decompose.table import decomposes
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor, apply, arange, matmul, maximum, where


@decomposes(ttir.Attention)
def attention(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sink: Tensor | None, **settings: Any
) -> Tensor:
    """Scales before the first product and divides after the second, where there is less. A masked row gives zeros.

    A sink is one more score for each head, which takes its share of the softmax and has no value.
    """
    batch, heads, length, depth = query.shape
    shared, sources = key.shape[1:3]

    def grouped(x: Tensor) -> Tensor:
        return x.reshape(batch, shared, heads // shared, *x.shape[2:])

    scale = 1 / math.sqrt(max(depth, 1)) if settings["scale"] is None else settings["scale"]
    scores = apply(ttir.Matmul, grouped(query.widen() * scale), key.widen().unsqueeze(2), transpose_b=True)
    scores = scores.reshape(batch, heads, length, sources)
    if settings["is_causal"]:
        mask = arange(sources, dtype=I32) <= arange(length, dtype=I32).unsqueeze(1)
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype is BOOL else scores + mask.to(scores.dtype)
    largest = scores.max(-1, keep=True)
    largest = largest if sink is None else maximum(largest, sink.to(scores.dtype))
    largest = where(largest.eq(-math.inf), 0, largest)
    powers = apply(ttir.Exp, scores - largest)
    total = powers.sum(-1, keep=True)
    total = total if sink is None else total + apply(ttir.Exp, sink.to(scores.dtype) - largest)
    mixed = matmul(grouped(powers), value.widen().unsqueeze(2)).reshape(*out.shape)
    return (mixed * where(total.eq(0), 0, 1 / total)).to(out.dtype)
