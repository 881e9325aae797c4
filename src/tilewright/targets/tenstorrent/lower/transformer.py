"""The fused ops of a transformer, and the steps of text generation.

Of the steps that overwrite an operand, `limits` lets through only those that may.
"""

import math
from typing import Any

from xdsl.ir import SSAValue

from tilewright.graph.rewrite import Made, kind_of, made_by, operand_of
from tilewright.ir import host, ttir, ttnn
from tilewright.ir.definition import as_written
from tilewright.ir.host import DecodeAttention
from tilewright.ir.tensor import Tensor
from tilewright.ir.ttnn import ROW_MAJOR, TILE_SIDE
from tilewright.targets.tenstorrent.decoding import INDICES, POSITIONS, is_start
from tilewright.targets.tenstorrent.demands.decoding import choose_flash
from tilewright.targets.tenstorrent.demands.table import as_buffer
from tilewright.targets.tenstorrent.lower.lowerer import Lowerer, from_back, held, lowers


def _half(x: Tensor | None, whole: Tensor, second: bool) -> bool:
    made, width = made_by(x, ttir.SliceStatic), whole.shape[-1] // 2
    if x is None or not made or made.operands[0] != whole or x.shape != (*whole.shape[:-1], width):
        return False
    return set(made.settings["step"]) == {1} and made.settings["begins"][-1] == width * second


def _is_turned(turned: Tensor, x: Tensor) -> bool:
    made = made_by(turned, ttir.Concat)
    if not made or len(made.operands) != 2 or turned.shape != x.shape:
        return False
    return _half(operand_of(made.operands[0], ttir.Neg), x, True) and _half(made.operands[1], x, False)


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


@lowers(host.WriteCache)
def fill_cache(b: Lowerer, out: Tensor, cache: Tensor, values: Tensor, positions: Tensor) -> SSAValue | None:
    """ttnn fills one user's part at a time."""
    if not is_start(positions):
        return None
    filled, (users, *shape) = b.as_made(cache), values.shape
    part = whole = b.card(values, held(filled).format)
    for user in range(users):
        if users > 1:
            bounds = {"starts": (user, 0, 0, 0), "ends": (user + 1, *shape), "steps": (1,) * 4}
            part = b.make(ttnn.Slice, [whole], values, (1, *shape), **bounds)
        filled = b.make(ttnn.FillCache, [filled, part], out, batch_idx=user)
    return filled


@lowers(host.WriteCache)
def update_cache(b: Lowerer, out: Tensor, cache: Tensor, values: Tensor, positions: Tensor) -> SSAValue:
    users, heads, _, depth = values.shape
    source = operand_of(values, ttir.Reshape) or values  # it is reshaped here anyway
    rows = b.reshape(b.card(source, "bf16"), (1, users, heads, depth))
    return b.make(ttnn.UpdateCache, [b.as_made(cache), rows, b.as_made(positions)], out)


@lowers(DecodeAttention)
def decode_attention(b: Lowerer, out: Tensor, *operands: Tensor, scale: float) -> SSAValue:
    values = [*(b.card(x, "bf16") for x in operands[:3]), b.card(operands[3], POSITIONS.format, POSITIONS.layout)]
    settings = b.compute | {"scale": as_written(scale)}
    site = b.site(ttnn.DecodeAttention, [as_buffer(*each) for each in enumerate(values)], out, settings)
    return b.make(ttnn.DecodeAttention, values, out, **settings, **choose_flash(site, b.scratch_budget)._asdict())


@lowers(host.Advance)
def advance(b: Lowerer, out: Tensor, positions: Tensor, *, by: int) -> SSAValue:
    return b.make(ttnn.PlusOne, [b.as_made(positions)], out)


@lowers(host.Greedy)
def greedy(b: Lowerer, out: Tensor, logits: Tensor) -> SSAValue:
    """On tiles ttnn would use one core. The logits keep their format, since rounding them would make ties."""
    rows = b.card(logits, held(b.as_made(logits)).format, ROW_MAJOR)
    return b.make(ttnn.Argmax, [rows], out, None, INDICES, dim=-1, keepdim=True)
