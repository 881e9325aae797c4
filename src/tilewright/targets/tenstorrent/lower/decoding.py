"""The steps of text generation. `limits` lets through only those that may overwrite their operands."""

from xdsl.ir import SSAValue

from tilewright.ir import host, ttnn
from tilewright.ir.definition import as_written
from tilewright.ir.host import DecodeAttention
from tilewright.ir.tensor import Tensor
from tilewright.ir.ttnn import ROW_MAJOR
from tilewright.targets.tenstorrent.decoding import INDICES, POSITIONS, is_start
from tilewright.targets.tenstorrent.demands.decoding import choose_flash
from tilewright.targets.tenstorrent.demands.table import as_buffer
from tilewright.targets.tenstorrent.lower.lowerer import Lowerer, held, lowers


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
    rows = b.reshape(b.card(b.before_reshape(values), "bf16"), (1, users, heads, depth))
    return b.make(ttnn.UpdateCache, [b.as_made(cache), rows, b.as_made(positions)], out)


@lowers(DecodeAttention)
def attention(b: Lowerer, out: Tensor, *operands: Tensor, scale: float) -> SSAValue:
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
