"""Scalar functions that readers and decompositions write their formulas in."""

from collections.abc import Callable

from tilewright.dtypes import BOOL, SIGNED_BY_BITS, DType
from tilewright.ir import host, ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.parameters.sizes import ceiling
from tilewright.ir.tensor import Operand, Tensor, apply, arange, elementwise, full, maximum, minimum, where


def _unary(op: type[TableOp]) -> Callable[[Tensor], Tensor]:
    return lambda x: apply(op, x)


exp, expm1, log, log1p = _unary(ttir.Exp), _unary(ttir.Expm1), _unary(ttir.Log), _unary(ttir.Log1P)
sqrt, rsqrt, tanh, sigmoid = _unary(ttir.Sqrt), _unary(ttir.Rsqrt), _unary(ttir.Tanh), _unary(ttir.Sigmoid)
floor, ceil, trunc = _unary(ttir.Floor), _unary(ttir.Ceil), _unary(ttir.Trunc)
sin, cos, tan = _unary(ttir.Sin), _unary(ttir.Cos), _unary(ttir.Tan)


def power(base: Operand, exponent: Operand) -> Tensor:
    return elementwise(ttir.Pow, base, exponent)


def shift_right(x: Tensor, by: Operand) -> Tensor:
    """Zeros come in from the left, whatever the sign."""
    return elementwise(ttir.LogicalRightShift, x, by)


def clamp(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return minimum(maximum(x, low), high)


def isnan(x: Tensor) -> Tensor:
    return x.ne(x)


def isfinite(x: Tensor) -> Tensor:
    return apply(ttir.Isfinite, x) if x.dtype.is_float else x.eq(x)


def isinf(x: Tensor) -> Tensor:
    return abs(x).eq(x.dtype.highest) if x.dtype.is_float else x.ne(x)


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    return x if dtype is x.dtype else apply(ttir.BitcastConvert, x, dtype=dtype)


def bits_of(x: Tensor) -> Tensor:
    return bitcast(x, SIGNED_BY_BITS[x.dtype.bits])


def signbit(x: Tensor) -> Tensor:
    return (bits_of(x) if x.dtype.is_float else x) < 0


def copysign(magnitude: Tensor, sign: Tensor) -> Tensor:
    return where(signbit(sign), -abs(magnitude), abs(magnitude))


def round_to_even(x: Tensor) -> Tensor:
    below = floor(x)
    odd = (floor(below * 0.5) * 2).ne(below)
    return where((x - below > 0.5) | ((x - below).eq(0.5) & odd), ceil(x), below)


def zeros_like(x: Tensor) -> Tensor:
    return full(x.shape, 0, x.dtype)


def assert_all(condition: Tensor | bool, message: str) -> None:
    """Fails each call in which an element of the condition is false."""
    if isinstance(condition, bool):
        if not condition:
            apply(host.Assert, full((), False, BOOL), message=message)
    elif condition.size:
        apply(host.Assert, condition.reduce(ttir.ReduceAnd) if condition.rank else condition, message=message)


def doubling_steps(size: int) -> list[int]:
    """For a scan in which each step looks twice as far back."""
    return [1 << level for level in range((ceiling(size) - 1).bit_length())]


def running_argmax(x: Tensor, *, dim: int) -> Tensor:
    """What `host.RunningArgmax` means."""
    place = arange(x.shape[dim]).along(dim, x.rank)
    found = [x, place.expand(*x.shape)]
    for step in doubling_steps(x.shape[dim]):
        earlier = [each.pad({dim: (step, -step)}) for each in found]
        stays = (place < step) | isnan(found[0]) | (found[0] >= earlier[0])
        found = [where(stays, own, other) for own, other in zip(found, earlier, strict=True)]
    return found[1]
