"""Conversions, and the ops that work on a number's bits."""

import ml_dtypes

from tilewright.dtypes import BOOL, DType
from tilewright.errors import require
from tilewright.frontends.bitcasts import reinterpret
from tilewright.frontends.mlir.attributes import FLOATS, integer, require_kind
from tilewright.frontends.mlir.table import Source, reads
from tilewright.ir import formulas as f
from tilewright.ir.tensor import Tensor, full, where


def popcount(x: Tensor) -> Tensor:
    """Sums the bits in pairs, then in fours, then in bytes. A product adds the bytes up in the top one."""
    ones = (1 << x.dtype.bits) - 1
    x = x - (f.shift_right(x, 1) & ones // 3)
    x = (x & ones // 5) + (f.shift_right(x, 2) & ones // 5)
    x = (x + f.shift_right(x, 4)) & ones // 17
    return f.shift_right(x * (ones // 255), x.dtype.bits - 8)


def leading_zeros(x: Tensor) -> Tensor:
    for step in range(x.dtype.bits.bit_length() - 1):
        x |= f.shift_right(x, 1 << step)
    return popcount(~x)


def saturating_cast(x: Tensor, dtype: DType) -> Tensor:
    """As in XLA, a float beyond an integer's range saturates, and NaN becomes 0."""
    if not x.dtype.is_float or dtype.is_float or dtype is BOOL:
        return x.to(dtype)
    x = x.widen()
    inside = where(x > dtype.lowest, x.to(dtype), where(f.isnan(x), 0, full((), dtype.lowest, dtype)))
    return where(x >= dtype.highest + 1, dtype.highest, inside)


@reads("stablehlo.convert")
def convert(source: Source, x: Tensor) -> Tensor:
    return saturating_cast(x, source.dtype)


@reads("stablehlo.bitcast_convert")
def bitcast_convert(source: Source, x: Tensor) -> Tensor:
    return reinterpret(x, source.dtype)


@reads("stablehlo.reduce_precision")
def reduce_precision(source: Source, x: Tensor) -> Tensor:
    """Rounds the mantissa to even. What then lies outside the exponent's normal range becomes infinite or zero."""
    require_kind(FLOATS, x)
    exponent, mantissa = integer(source, "exponent_bits"), integer(source, "mantissa_bits")
    require(exponent >= 1 and mantissa >= 0, "needs at least 1 bit of exponent and 0 of mantissa")
    have = ml_dtypes.finfo(x.dtype.numpy)
    pattern, dropped = f.bits_of(x), have.nmant - mantissa
    if dropped > 0:
        pattern = (pattern + (f.shift_right(pattern, dropped) & 1) + ((1 << dropped - 1) - 1)) & -(1 << dropped)
    rounded = f.bitcast(pattern, x.dtype)
    if exponent < have.nexp:
        size, top = abs(rounded), 1 << exponent - 1
        limited = where(size >= 2.0**top, x.dtype.highest, where(size < 2.0 ** (2 - top), 0, size))
        rounded = f.copysign(limited, x)
    return where(f.isnan(x), x if mantissa else x.dtype.highest, rounded)  # NaN needs a bit of mantissa
