"""What the ops that touch no memory compute. A value's first dimension is the blocks, or 1 if all have the same."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.runtime.arrays import Array

_TF32_DROPPED = 13  # bits


def _signed(x: Array, sign: str) -> Array:
    """As that sign has it."""
    return x.view(f"u{x.itemsize}") if sign == "unsigned" else -x.astype(np.int8) if x.dtype == bool else x


def _with_sign(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, sign, **rest: function(*(_signed(x, sign) for x in operands), **rest)


def _divide(a: Array, b: Array, rounding: str) -> Array:
    return a // b if rounding else (a - np.fmod(a, b)) // b


def _extreme(function: Any, prefers_negative: bool) -> Callable[[Array, Array], Array]:
    """Of two zeros, the positive one is the larger."""
    return lambda a, b: np.where((a == b) & (np.signbit(a) == prefers_negative), a, np.where(a == b, b, function(a, b)))


def _fma(a: Array, b: Array, c: Array) -> Array:
    return np.asarray(a.astype(np.longdouble if a.dtype == np.float64 else np.float64) * b + c)


_TESTS = {"equal": operator.eq, "not_equal": operator.ne, "less_than": operator.lt, "greater_than": operator.gt}
_TESTS |= {"less_than_or_equal": operator.le, "greater_than_or_equal": operator.ge}


def _compare_floats(a: Array, b: Array, predicate: str, ordering: str) -> Array:
    is_unordered: Array = np.isnan(a) | np.isnan(b)
    return np.where(is_unordered, ordering == "unordered", _TESTS[predicate](a, b))


def to_tf32(x: Array) -> Array:
    bits = x.astype(np.float32).view(np.uint32)
    rounded = (bits + ((bits >> _TF32_DROPPED) & 1) + ((1 << _TF32_DROPPED - 1) - 1)) >> _TF32_DROPPED << _TF32_DROPPED
    return np.where(np.isnan(x), x, rounded.view(np.float32))


#: The result is then converted to its type.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("ceil", "cos", "floor", "log", "sin", "tan", "exp", "tanh", "sqrt")},
    **dict.fromkeys(("addf", "addi"), operator.add),
    **dict.fromkeys(("mulf", "muli"), operator.mul),
    **dict.fromkeys(("ftof", "trunci"), lambda x: x),
    **dict.fromkeys(("exti", "itof"), _signed),
    "subf": operator.sub,
    "subi": lambda a, b: a ^ b if a.dtype == bool else a - b,
    "absf": abs,
    "negf": operator.neg,
    "divf": operator.truediv,
    "remf": np.fmod,
    "fpowf": np.power,
    "atan2": np.arctan2,
    "fma": _fma,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": operator.lshift,
    "maxf": _extreme(np.maximum, prefers_negative=False),
    "minf": _extreme(np.minimum, prefers_negative=True),
    "maxi": _with_sign(np.maximum),
    "mini": _with_sign(np.minimum),
    "remi": _with_sign(np.fmod),
    "shri": _with_sign(operator.rshift),
    "divi": _with_sign(_divide),
    "cmpi": _with_sign(lambda a, b, predicate: _TESTS[predicate](a, b)),
    "cmpf": _compare_floats,
    "ftoi": lambda x, sign: x.astype(np.int64 if sign == "signed" else np.uint64),
    "select": np.where,
    "mmaf": lambda a, b, sums: sums + a.astype(sums.dtype, copy=False) @ b.astype(sums.dtype, copy=False),
}
ATOMICS = {"addf": np.add, "add": np.add, "max": np.maximum, "min": np.minimum, "umax": np.maximum, "umin": np.minimum}
