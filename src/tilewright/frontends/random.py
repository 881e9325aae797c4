"""Random numbers, as a hash of a seed and of each element's position."""

import math

from tilewright.dtypes import DType, Shape
from tilewright.ir.formulas import shift_right
from tilewright.ir.tensor import Tensor, arange

# SplitMix64 (Steele, Lea and Flood, 2014): the step of its counter, and the shift and multiplier of each round.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_SIGNIFICANT_BITS = {"f64": 53, "f32": 24, "f16": 11, "bf16": 8}


def _mix(bits: Tensor) -> Tensor:
    for shift, multiplier in _ROUNDS:
        bits = (bits ^ shift_right(bits, shift)) * multiplier
    return bits ^ shift_right(bits, 31)


def random_bits(seed: Tensor, shape: Shape) -> Tensor:
    return _mix(_mix(seed) + arange(math.prod(shape)) * _STEP).reshape(*shape)


def unit_uniform(seed: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """In [0, 1) even once it is rounded to ``dtype``, and of the type that arithmetic on it is done in."""
    count = _SIGNIFICANT_BITS[dtype.name]
    return shift_right(random_bits(seed, shape), 64 - count).to(dtype.widened) * 2.0**-count
