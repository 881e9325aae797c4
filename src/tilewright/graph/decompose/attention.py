"""Attention."""

import math
from functools import partial
from typing import Any, NamedTuple

from tilewright.dtypes import BOOL, I32
from tilewright.graph.decompose.table import decomposes
from tilewright.ir import host, ttir
from tilewright.ir.parameters.sizes import most
from tilewright.ir.tensor import Tensor, apply, arange, maximum, where

_SHORT = 256  # keys, among which skipping would save less than it costs


class Attending(NamedTuple):
    """What suits a target."""

    #: Whether to say which keys are hidden at the end of each row, so that they can be left out.
    skips_causal: bool = False
    skips_masked: bool = False
    #: Whether both products take halves as they are, as matrix units do. The weights are then rounded to halves too.
    multiplies_halves: bool = False


PLAINLY = Attending()


def _ends(mask: Tensor | None, length: int, value: Tensor) -> Tensor:
    """For each query, the place after the last key that it sees. No mask stands for the causal one.

    Under a given mask, a hidden value that is not finite still spoils every row, as in eager. Then no key is left out.
    """
    if mask is None:
        return arange(length, 1, dtype=I32).unsqueeze(1)
    seen = mask if mask.dtype is BOOL else mask.ne(-math.inf)
    places, total = arange(value.shape[2], 1, dtype=I32), value.widen().sum()
    return where(apply(ttir.Isfinite, total), where(seen, places, 0).max(-1, keep=True), places.max())


@decomposes(ttir.Attention)
def attention(out: Tensor, *operands: Any, how: Attending = PLAINLY, **settings: Any) -> Tensor:
    """Scales before the first product and divides after the second, where there is less. A masked row gives zeros.

    A sink is one more score for each head, which takes its share of the softmax and has no value.
    """
    query, key, value, mask, sink = operands
    batch, heads, length, depth = query.shape
    shared, sources = key.shape[1:3]

    def grouped(x: Tensor) -> Tensor:
        return x.reshape(batch, shared, heads // shared, *x.shape[2:])

    mask, ends = None if settings["is_causal"] else mask, None
    if (how.skips_causal if settings["is_causal"] else mask and how.skips_masked) and most(sources) > _SHORT:
        ends = _ends(mask, length, value)
    elif settings["is_causal"]:
        mask = arange(sources, dtype=I32) <= arange(length, dtype=I32).unsqueeze(1)

    def within(x: Tensor, fill: float) -> Tensor:
        return apply(host.Within, x, ends, fill=fill) if ends else x

    scale = 1 / math.sqrt(max(depth, 1)) if settings["scale"] is None else settings["scale"]
    product = partial(apply, ttir.Matmul, dtype=query.dtype.widened)
    if how.multiplies_halves:
        scores = product(grouped(query), key.unsqueeze(2), transpose_b=True) * scale
    else:
        scores = product(grouped(query.widen() * scale), key.widen().unsqueeze(2), transpose_b=True)
    scores = scores.reshape(batch, heads, length, sources)
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype is BOOL else scores + mask.to(scores.dtype)
    largest = within(scores, -math.inf).max(-1, keep=True)
    largest = largest if sink is None else maximum(largest, sink.to(scores.dtype))
    largest = where(largest.eq(-math.inf), 0, largest)
    powers = within(apply(ttir.Exp, scores - largest), 0)
    total = powers.sum(-1, keep=True)
    total = total if sink is None else total + apply(ttir.Exp, sink.to(scores.dtype) - largest)
    powers, value = (powers.to(value.dtype), value) if how.multiplies_halves else (powers, value.widen())
    mixed = product(grouped(powers), value.unsqueeze(2)).reshape(*out.shape)
    return (mixed * where(total.eq(0), 0, 1 / total)).to(out.dtype)
