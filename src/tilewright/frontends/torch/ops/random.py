"""Torch's distributions, drawn from the seed that the program gets for each call."""

import math
from functools import partial
from typing import Any

from tilewright.dtypes import BOOL, F32, F64, DType, Shape
from tilewright.frontends import random
from tilewright.frontends.torch.ops.promotion import as_type
from tilewright.frontends.torch.ops.reductions import sort_along
from tilewright.frontends.torch.table import Call, Lowering, aten, lowers, lowers_each, prims
from tilewright.ir import ttir
from tilewright.ir.formulas import cos, floor, log, log1p, shift_right, sqrt
from tilewright.ir.tensor import Operand, Tensor, full, where


def unit_uniform(call: Call, shape: Shape, dtype: DType) -> Tensor:
    return random.unit_uniform(call.fresh_seed(), shape, dtype)


def _uniform(call: Call, low: float = 0, high: float = 1) -> Tensor:
    return unit_uniform(call, call.shape, call.dtype) * (high - low) + low


def _normal(call: Call, mean: Operand = 0, deviation: Operand = 1) -> Tensor:
    """By the Box-Muller transform."""
    dtype = call.dtype.widened
    radius, turn = (unit_uniform(call, call.shape, dtype) for _ in range(2))
    return sqrt(-2 * log(1 - radius)) * cos(math.tau * turn) * as_type(deviation, dtype) + as_type(mean, dtype)


def _waiting_time(call: Call) -> Tensor:
    return -log1p(-unit_uniform(call, call.shape, F64))


def _integers(call: Call, low: int, high: int) -> Tensor:
    return shift_right(random.random_bits(call.fresh_seed(), call.shape), 1) % (high - low) + low


def chance(call: Call, shape: Shape, probability: Operand) -> Tensor:
    dtype = F64 if call.dtype is F64 else F32
    return unit_uniform(call, shape, dtype) < as_type(probability, dtype)


DISTRIBUTIONS: dict[Any, Lowering] = {
    (aten.rand, aten.rand_like): lambda call, *_, **__: _uniform(call),
    aten.uniform: lambda call, _, low, high, **__: _uniform(call, low, high),
    prims.uniform: lambda call, _, *, low, high, **__: _uniform(call, low, high),
    (aten.randn, aten.randn_like): lambda call, *_, **__: _normal(call),
    aten.normal: lambda call, mean, deviation, *_, **__: _normal(call, mean, deviation),
    aten.normal_functional: lambda call, _, mean, deviation, **__: _normal(call, mean, deviation),
    prims.normal: lambda call, _, *, mean, std, **__: _normal(call, mean, std),
    aten.randint.default: lambda call, high, _, **__: _integers(call, 0, high),
    aten.randint.low: lambda call, low, high, _, **__: _integers(call, low, high),
    aten.randint_like.default: lambda call, _, high, **__: _integers(call, 0, high),
    aten.randint_like.low_dtype: lambda call, _, low, high, **__: _integers(call, low, high),
    aten.randperm: lambda call, *_, **__: sort_along(random.random_bits(call.fresh_seed(), call.shape), 0)[1],
    aten.bernoulli: lambda call, x, p=None, **_: chance(call, call.shape, x if p is None else p),
    aten.exponential: lambda call, _, rate, **__: _waiting_time(call) / rate,
    aten.geometric: lambda call, _, p, **__: floor(_waiting_time(call) / -math.log1p(-p)) + 1,
}
lowers_each(DISTRIBUTIONS)


def drop(call: Call, x: Tensor, rate: float, mask_shape: Shape) -> list[Tensor]:
    """The values that survive, scaled to keep their mean, and which they are."""
    kept = chance(call, mask_shape, 1 - rate)
    return [x.widen() * (kept.to(x.dtype.widened) * (1 / (1 - rate) if rate < 1 else 0)), kept]


def dropout(by_channel: bool, call: Call, x: Tensor, rate: float, training: bool) -> Tensor:
    shape = (*x.shape[:2], *(1,) * (x.rank - 2)) if by_channel else x.shape
    return drop(call, x, rate, shape)[0] if training and rate else x


lowers(aten.dropout)(partial(dropout, False))
lowers(aten.feature_dropout)(partial(dropout, True))


@lowers(aten.native_dropout)
def native_dropout(call: Call, x: Tensor, rate: float, training: bool | None) -> list[Tensor]:
    return [x, full(x.shape, True, BOOL)] if training is False else drop(call, x, rate, x.shape)


@lowers(aten.rrelu)
def rrelu(call: Call, x: Tensor, low: float, high: float, training: bool, _generator: object) -> Tensor:
    x = x.widen()
    return where(x > 0, x, x * (_uniform(call, low, high) if training else (low + high) / 2))


@lowers(aten.rrelu_with_noise_functional)
def rrelu_with_slopes(call: Call, x: Tensor, noise: Tensor, low: float, high: float, training: bool, _: object) -> Any:
    slopes = where(x > 0, 1, _uniform(call, low, high) if training else full((), (low + high) / 2, x.dtype.widened))
    return [x.widen() * slopes, slopes if training else noise]


@lowers(aten.multinomial)
def multinomial(call: Call, weights: Tensor, count: int, replacement: bool, **_: Any) -> Tensor:
    """A race of exponential clocks, each running at its weight: they ring in the order of successive draws."""
    if replacement:
        weights = weights.unsqueeze(-2).expand(*call.shape, weights.shape[-1])
    speeds = weights.to(F64) / -log(unit_uniform(call, weights.shape, F64))
    return speeds.reduce(ttir.Argmax, -1) if replacement else sort_along(speeds, -1, True)[1].slice(-1, 0, count)
