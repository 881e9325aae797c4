"""The values that eager refuses, op by op. A trace sees no values, so each condition becomes an assertion.

A row takes a `Call` and the op's arguments, as a lowering does. It yields conditions, each with eager's message. One
on Python numbers is decided at once, and costs nothing if it holds. Most indices need no row: the ops that read or
write at an index check it themselves.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import ml_dtypes
from torch._ops import OpOverload

from tilewright.dtypes import BOOL, F64, I64, U8, DType
from tilewright.frontends.torch.ops.promotion import as_type, common_type
from tilewright.frontends.torch.table import Call, aten, enters, named, prims
from tilewright.ir import formulas as f
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.tensor import Operand, Tensor

Conditions: TypeAlias = Iterator[tuple[Tensor | bool, str]]
_PRECONDITIONS: dict[OpOverload, Callable[..., Conditions]] = {}


def assert_preconditions(op: OpOverload, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    for condition, message in _PRECONDITIONS[op](call, *args, **kwargs) if op in _PRECONDITIONS else ():
        f.assert_all(condition, f"{op.overloadpacket.__name__}: {message}")


_guards = partial(enters, _PRECONDITIONS)


def _within(x: Any, low: float, high: float) -> Any:
    """False for NaN."""
    return (x >= low) & (x <= high)


@_guards(*named("div divide floor_divide remainder fmod"))
def _nonzero_divisor(call: Call, a: Operand, b: Operand, **_: Any) -> Conditions:
    if not call.dtype.is_float:
        dtype = common_type(a, b)
        is_known = not isinstance(b, Tensor) and not is_symbolic(b)
        yield dtype.convert(b) != 0 if is_known else as_type(b, dtype).ne(0), "ZeroDivisionError"  # type: ignore[arg-type]


@_guards(aten.pow.Tensor_Scalar)
def _natural_exponent(call: Call, base: Tensor, exponent: Operand) -> Conditions:
    if not call.dtype.is_float:
        exponent = as_type(exponent, I64) if is_symbolic(exponent) else exponent
        yield exponent >= 0, "Integers to negative integer powers are not allowed"


@_guards(aten.bernoulli)
def _probability(call: Call, x: Tensor, p: Operand | None = None, **_: Any) -> Conditions:
    yield _within(x if p is None else p, 0, 1), "expects p to be in [0, 1]"


@_guards(aten.normal)
def _deviation(call: Call, mean: Operand, deviation: Operand, *_: Any, **__: Any) -> Conditions:
    yield deviation >= 0, "expects all elements of std >= 0.0"


_guards(aten.normal_functional)(lambda call, _, mean, deviation, **__: _deviation(call, mean, deviation))
_guards(prims.normal)(lambda call, _, *, mean, std, **__: _deviation(call, mean, std))


@_guards(aten.uniform)
def _interval(call: Call, x: Tensor, low: float, high: float, **_: Any) -> Conditions:
    yield low <= high, "expects to return a [from, to) range, but found from > to"


@_guards(aten.randint_like.default, aten.randint_like.low_dtype)
def _integer_interval(call: Call, x: Tensor, *bounds: int, **_: Any) -> Conditions:
    low, high = (0, *bounds)[-2:]
    yield bool(low < high), "expects `from` to be less than `to`"


@_guards(aten.dropout, aten.feature_dropout)
def _rate(call: Call, x: Tensor, rate: float, _training: bool) -> Conditions:
    yield _within(rate, 0, 1), "dropout probability has to be between 0 and 1"


@_guards(aten.multinomial)
def _distribution(call: Call, weights: Tensor, *_: Any, **__: Any) -> Conditions:
    yield (weights >= 0) & (weights < math.inf), "probability tensor contains either `inf`, `nan` or element < 0"
    yield weights.max(-1) > 0, "invalid multinomial distribution (sum of probabilities <= 0)"


@_guards(aten.binary_cross_entropy)
def _probabilities(call: Call, x: Tensor, target: Tensor, *_: Any) -> Conditions:
    yield _within(x, 0, 1), "all elements of input should be between 0 and 1"
    yield _within(target, 0, 1), "all elements of target should be between 0 and 1"


@_guards(aten.quantile.default, aten.nanquantile.default)
def _quantiles(call: Call, x: Tensor, q: Tensor, *_: Any, **__: Any) -> Conditions:
    yield _within(q, 0, 1), "q values must be in the range [0, 1]"


@_guards(aten.histc)
def _finite_range(call: Call, x: Tensor, _bins: int, start: float, end: float) -> Conditions:
    yield f.isfinite(x) if start == end else math.isfinite(end - start), "the range is not finite"
    yield start <= end, "max must be larger than min"


@_guards(aten.repeat_interleave.Tensor)
def _repeats(call: Call, repeats: Tensor, **_: Any) -> Conditions:
    yield repeats >= 0, "repeats can not be negative"
    yield repeats.to(I64).sum().eq(call.shape[0]), "allocated size does not match required size"


@_guards(aten.index_put, aten._index_put_impl)
def _one_value_a_place(call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, *_: Any) -> Conditions:
    (first, mask), *others = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    from_end = x.rank - first - mask.rank + 1
    if mask.dtype in (BOOL, U8) and not others and values.rank >= from_end and (count := values.shape[-from_end]) != 1:
        yield mask.to(BOOL).to(I64).sum().eq(count), "the values do not match the places that the mask selects"


def _finite_limits(dtype: DType) -> tuple[float, float]:
    largest = float(ml_dtypes.finfo(dtype.numpy).max) if dtype.is_float else dtype.highest
    return -largest if dtype.is_float else dtype.lowest, largest


def _representable(value: Operand | None, dtype: DType) -> Conditions:
    """Eager rounds a number to the type, but does not let it overflow. An unsigned type wraps a negative integer."""
    if value is None or dtype is BOOL or is_symbolic(value):
        return
    source = value.dtype if isinstance(value, Tensor) else F64 if isinstance(value, float) else I64
    (low, high), (least, most) = _finite_limits(dtype), _finite_limits(source)
    low = -high if dtype.kind == "unsigned" and not source.is_float else low
    if least < low or most > high or (source.is_float and not dtype.is_float):
        number = value.to(F64) if isinstance(value, Tensor) else value
        fits = _within(number, low, high)
        if dtype.is_float:
            fits |= ~f.isfinite(number) if isinstance(number, Tensor) else not math.isfinite(number)
        yield fits, f"value cannot be converted to type {dtype} without overflow"


@_guards(aten.masked_fill, aten.index_fill, aten.scatter.value, aten.constant_pad_nd, aten.threshold)
def _written_value(call: Call, *arguments: Any) -> Conditions:
    yield from _representable(arguments[-1], call.dtype)


@_guards(aten.full.default, aten.full_like, aten.new_full, aten.fill.Scalar)
def _fill_value(call: Call, *arguments: Any, **_: Any) -> Conditions:
    """For a single element, eager rounds to a half type unchecked."""
    yield from _representable(arguments[-1], call.dtype.widened if math.prod(call.shape) == 1 else call.dtype)


@_guards(aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default)
def _limits(call: Call, x: Tensor, *limits: Operand | None) -> Conditions:
    for limit in limits if call.dtype.is_float else ():
        yield from _representable(limit, call.dtype)
