"""A tensor's bits as another type, of any width."""

from tilewright.dtypes import BOOL, BY_NAME, DType
from tilewright.ir import formulas as f
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor, arange, elementwise


def _unsigned(bits: int) -> DType:
    return BOOL if bits == 1 else BY_NAME[f"ui{bits}"]


def reinterpret(x: Tensor, dtype: DType) -> Tensor:
    """Between widths, the narrow side has one more dimension, which starts from the lowest bits."""
    if dtype.bits == x.dtype.bits:
        return f.bitcast(x, dtype)
    narrow, wide = sorted((dtype.bits, x.dtype.bits))
    x, count = f.bitcast(x, _unsigned(x.dtype.bits)), wide // narrow
    places = arange(count, step=narrow).to(_unsigned(wide))
    if dtype.bits == narrow:
        pieces = f.shift_right(x.unsqueeze(-1), places) & (1 << narrow) - 1
        return f.bitcast(pieces.to(_unsigned(narrow)), dtype)
    if x.shape[-1:] != (count,):
        raise ValueError(f"needs a last dimension of {count} to make one {dtype}")
    return f.bitcast(elementwise(ttir.LogicalLeftShift, x.to(places.dtype), places).sum(-1), dtype)
