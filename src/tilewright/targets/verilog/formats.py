"""Number formats, and the codes that stand for values in them."""

import math
import re
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import OptionError
from tilewright.runtime.arrays import Array

_NAMED = {"f64": (11, 52), "f32": (8, 23), "f16": (5, 10), "bf16": (8, 7)}
_WIDEST_FIXED = 48


@dataclass(frozen=True)
class Float:
    """As in IEEE 754: with subnormals, infinities and NaN."""

    exponent: int
    mantissa: int

    def __str__(self) -> str:
        own = self.exponent, self.mantissa
        return next((name for name, each in _NAMED.items() if each == own), f"e{self.exponent}m{self.mantissa}")

    @property
    def width(self) -> int:
        return 1 + self.exponent + self.mantissa

    @property
    def precision(self) -> int:
        return self.mantissa + 1

    @property
    def bias(self) -> int:
        return (1 << self.exponent - 1) - 1

    @property
    def infinity(self) -> int:
        return (1 << self.exponent) - 1 << self.mantissa

    @property
    def nan(self) -> int:
        return self.infinity | 1 << self.mantissa - 1

    @property
    def bounds(self) -> tuple[float, float]:
        """Of its finite values."""
        largest = math.ldexp(2 - 2.0**-self.mantissa, self.bias)
        return -largest, largest

    def _last_place(self, values: Array) -> Array:
        exponents = np.where(values == 0, -self.bias, np.frexp(values)[1] - 1)
        return np.clip(exponents, 1 - self.bias, self.bias) - self.mantissa  # type: ignore[no-any-return]

    def ulp(self, values: Array) -> Array:
        return np.ldexp(1.0, self._last_place(values))

    @np.errstate(all="ignore")
    def encode(self, values: Array | float) -> Array:
        values = np.asarray(values, np.float64)
        size = np.minimum(np.nan_to_num(abs(values)), np.ldexp(2.0, self.bias))
        place = self._last_place(size)
        codes = (place + self.bias + self.mantissa - 1).astype(np.uint64) << np.uint64(self.mantissa)
        codes = codes + np.rint(np.ldexp(size, -place)).astype(np.uint64)
        codes = np.where(np.isinf(values), np.uint64(self.infinity), codes)
        signed = codes | np.signbit(values).astype(np.uint64) << np.uint64(self.width - 1)
        return np.where(np.isnan(values), np.uint64(self.nan), signed)

    @np.errstate(over="ignore")
    def decode(self, codes: Array) -> Array:
        size = (codes & np.uint64((1 << self.width - 1) - 1)).astype(np.int64)
        field = np.maximum(size >> self.mantissa, 1)
        values = np.ldexp((size - (field - 1 << self.mantissa)).astype(np.float64), field - self.bias - self.mantissa)
        values = np.where(size < self.infinity, values, np.where(size == self.infinity, np.inf, np.nan))
        return np.where(codes >> np.uint64(self.width - 1), -values, values)

    def overflows(self, values: Array) -> Array:
        return np.isfinite(values) & np.isinf(self.decode(self.encode(values)))


def _signed(codes: Array, width: int) -> Array:
    return (codes << np.uint64(64 - width)).astype(np.int64) >> 64 - width


def _codes(integers: Array, width: int) -> Array:
    return integers.astype(np.int64).astype(np.uint64) & np.uint64((1 << width) - 1)


@dataclass(frozen=True)
class Fixed:
    """Two's complement. The sign is one of the integer's bits. It saturates, and takes NaN as 0."""

    integer: int
    fraction: int

    def __str__(self) -> str:
        return f"q{self.integer}.{self.fraction}"

    @property
    def width(self) -> int:
        return self.integer + self.fraction

    precision = width

    @property
    def bounds(self) -> tuple[float, float]:
        return -(2.0 ** (self.integer - 1)), 2.0 ** (self.integer - 1) - 2.0**-self.fraction

    def ulp(self, values: Array) -> Array:
        return np.full(np.shape(values), 2.0**-self.fraction)

    def encode(self, values: Array | float) -> Array:
        within = np.clip(np.nan_to_num(np.asarray(values, np.float64)), *self.bounds)
        return _codes(np.rint(np.ldexp(within, self.fraction)), self.width)

    def decode(self, codes: Array) -> Array:
        return np.ldexp(_signed(codes, self.width).astype(np.float64), -self.fraction)

    def overflows(self, values: Array) -> Array:
        return ~(abs(self.decode(self.encode(values)) - values) <= self.ulp(values) / 2)


@dataclass(frozen=True)
class Integer:
    """It wraps, as the model's own does. One bit is a bool."""

    width: int

    def __str__(self) -> str:
        return f"i{self.width}"

    def encode(self, values: Array | float) -> Array:
        return _codes(np.asarray(values), self.width)

    def decode(self, codes: Array) -> Array:
        return _signed(codes, self.width) if self.width > 1 else codes

    def overflows(self, values: Array) -> Array:
        return np.zeros(np.shape(values), bool)


@dataclass(frozen=True)
class Word:
    """Fixed point of so many bits, whose point is placed to suit each tensor's range."""

    width: int

    def __str__(self) -> str:
        return f"q{self.width}"


RealFormat: TypeAlias = Float | Fixed
Format: TypeAlias = Float | Fixed | Integer


def integer_bits(low: float, high: float) -> int:
    """Those that fixed point needs for a finite range, with the sign."""
    below = math.frexp(math.nextafter(-low, 0))[1] if low < 0 else -_WIDEST_FIXED
    return max(math.frexp(high)[1] if high > 0 else below, below, -_WIDEST_FIXED) + 1


def parse_format(name: str, given: Any) -> Float | Fixed | Word:
    text = given.strip().lower() if isinstance(given, str) else ""
    if text in _NAMED:
        return Float(*_NAMED[text])
    if found := re.fullmatch(r"e([0-9]{1,3})m([0-9]{1,3})", text):
        if 2 <= int(found[1]) <= 11 and 1 <= int(found[2]) <= 52:
            return Float(int(found[1]), int(found[2]))
        raise OptionError(f"{name} is {text}, but a float has 2 to 11 bits of exponent and 1 to 52 of mantissa")
    if found := re.fullmatch(r"q([0-9]{1,3})(?:\.([0-9]{1,3}))?", text):
        format = Fixed(int(found[1]), int(found[2])) if found[2] else Word(int(found[1]))
        if 2 <= format.width <= _WIDEST_FIXED and int(found[1]):
            return format
        raise OptionError(
            f"{name} is {text}, but fixed point has 2 to {_WIDEST_FIXED} bits, and the sign is the integer's"
        )
    raise OptionError(
        f"{name} must be f32, f16, bf16, a float such as e4m3, or fixed point such as q4.12 or q16, not {given!r}"
    )
