"""The conversions of ``arith``, and those that only rename a type."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tilewright.dtypes import BOOL, BY_NAME, I8, DType
from tilewright.errors import UnsupportedError, require
from tilewright.frontends.linalg.arith import SIGNLESS, as_signed, as_unsigned, choice, truncated
from tilewright.frontends.mlir.attributes import ANY_KIND, FLOATS, INTEGERS
from tilewright.frontends.mlir.table import Source, reads
from tilewright.frontends.special import next_after
from tilewright.frontends.stablehlo.sizes import known_size
from tilewright.ir.formulas import bitcast, copysign
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.tensor import Tensor, full, where

_ROUNDINGS = ("to_nearest_even", "downward", "upward", "toward_zero", "to_nearest_away")


class Cast(NamedTuple):
    takes: Sequence[str]
    gives: Sequence[str]
    function: Callable[[Tensor, DType], Tensor]
    #: What the widths of the operand and the result must meet.
    widths: Callable[[int, int], bool] = lambda *_: True


def _signed(x: Tensor, dtype: DType) -> Tensor:
    size = None if BOOL in (x.dtype, dtype) or x.rank else known_size(x)
    if size is not None and (not is_symbolic(size) or dtype.bits >= 32):  # it may yet give a shape
        return full((), size, dtype)
    return truncated(as_signed(x), dtype)


def _unsigned(x: Tensor, dtype: DType) -> Tensor:
    return truncated(as_unsigned(x), dtype)


def _from_float(prefix: str, x: Tensor, dtype: DType) -> Tensor:
    return truncated(x.to(I8 if dtype is BOOL else BY_NAME[f"{prefix}{dtype.bits}"]), dtype)


_CASTS = {
    "arith.extsi": Cast(SIGNLESS, SIGNLESS, _signed, operator.lt),
    "arith.extui": Cast(SIGNLESS, SIGNLESS, _unsigned, operator.lt),
    "arith.trunci": Cast(SIGNLESS, SIGNLESS, _signed, operator.gt),
    "arith.index_cast": Cast(SIGNLESS, SIGNLESS, _signed),
    "arith.index_castui": Cast(SIGNLESS, SIGNLESS, lambda x, dtype: x if x.dtype is dtype else _unsigned(x, dtype)),
    "arith.sitofp": Cast(SIGNLESS, FLOATS, lambda x, dtype: as_signed(x).to(dtype)),
    "arith.uitofp": Cast(SIGNLESS, FLOATS, _unsigned),
    "arith.fptosi": Cast(FLOATS, SIGNLESS, partial(_from_float, "i")),
    "arith.fptoui": Cast(FLOATS, SIGNLESS, partial(_from_float, "ui")),
    "arith.extf": Cast(FLOATS, FLOATS, Tensor.to, operator.lt),
    "arith.truncf": Cast(FLOATS, FLOATS, Tensor.to, operator.gt),
    "arith.bitcast": Cast(ANY_KIND, ANY_KIND, bitcast, operator.eq),
    "tensor.bitcast": Cast(ANY_KIND, ANY_KIND, bitcast, operator.eq),
}


def _directed(x: Tensor, nearest: Tensor, mode: str) -> Tensor:
    """Chooses between the nearest value and its neighbour on the other side of ``x``."""
    back = nearest.to(x.dtype)
    other = next_after(nearest, copysign(full((), nearest.dtype.highest, nearest.dtype), (x - back).to(nearest.dtype)))
    is_tie = (x - back).eq(other.to(x.dtype) - x)
    is_wrong = (back > x, back < x, abs(back) > abs(x), is_tie & (abs(back) < abs(x)))
    return where(is_wrong[_ROUNDINGS.index(mode) - 1], other, nearest)


@reads(*_CASTS)
def convert(source: Source, x: Tensor) -> Tensor:
    cast, dtype = _CASTS[source.name], source.dtype
    fits = x.dtype.kind in cast.takes and dtype.kind in cast.gives and cast.widths(x.dtype.bits, dtype.bits)
    require(fits, f"cannot make {dtype} of {x.dtype}")
    result = cast.function(x, dtype)
    if source.name == "arith.truncf" and "roundingmode" in source.settings:
        mode = choice(source, "roundingmode", _ROUNDINGS)
        return result if mode == _ROUNDINGS[0] else _directed(x, result, mode)
    return result


@reads("builtin.unrealized_conversion_cast")
def change_signedness(source: Source, x: Tensor) -> Tensor:
    """This is how a body gets at the elements of an unsigned tensor."""
    if x.dtype.kind not in INTEGERS or source.dtype.kind not in INTEGERS or x.dtype.bits != source.dtype.bits:
        raise UnsupportedError("it can only change the signedness of an integer")
    return bitcast(x, source.dtype)
