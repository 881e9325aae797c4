"""What the FPU and the SFPU compute, on 32×32 tiles."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dtypes import BF16
from tilewright.ir.chips import SRCA_BITS, SRCB_BITS
from tilewright.runtime.arrays import Array

_erf = np.vectorize(math.erf, otypes=[np.float32])
#: By the first words of a call's name.
SFPU: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "cos", "exp", "log", "negative", "sign", "sin", "sqrt", "square")},
    "erf": _erf,
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "recip": np.reciprocal,
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "add": np.add,
    "sub": np.subtract,
    "rsub": lambda x, value: value - x,
    "mul": np.multiply,
    "div": np.divide,
    "binary_max": np.maximum,
    "binary_min": np.minimum,
}
#: The part of a tile that is broadcast, by the name of a call's last word or of its ``dim``.
SPREAD: dict[str, Any] = {"row": np.s_[:1], "column": np.s_[:, :1], "scalar": np.s_[:1, :1]}
SPREAD |= {"rows": SPREAD["row"], "cols": SPREAD["column"]}
#: For a reduction: the axes that it removes, and where its result lies.
REDUCED: dict[str, tuple[Any, Any]] = {
    "row": (1, np.s_[:, :1]),
    "column": (0, np.s_[:1]),
    "scalar": ((0, 1), np.s_[:1, :1]),
}
#: What the packer's mask may let through: it works face by face. Beyond the result, that is whatever Dst holds.
UNMASKED: dict[str, Any] = {"row": np.s_[:, ::16], "column": np.s_[::16], "scalar": np.s_[::16, ::16]}


def truncate(x: Array, bits: int) -> Array:
    """Keeps the first ``bits`` significant bits of each f32, and zeroes the rest."""
    cut: Array = (x.view(np.int32) & -1 << 24 - bits).view(np.float32)
    return cut


def to_bf16(x: Array) -> Array:
    return x.astype(BF16.numpy).astype(np.float32)


def multiply(product: Callable[[Array, Array], Array], src_b: Array, src_a: Array, fidelity: str) -> Array:
    """The multiplier takes a few bits of each register in a pass, and a lower fidelity leaves out passes."""
    src_a = truncate(src_a, SRCA_BITS[1])
    if fidelity == "hifi4":
        return product(src_b, src_a)
    high_b, high_a = truncate(src_b, SRCB_BITS[0]), truncate(src_a, SRCA_BITS[0])
    if fidelity == "hifi3":
        return product(high_b, src_a) + product(np.where(np.isinf(src_b), 0, src_b - high_b), high_a)
    return product(high_b, src_a if fidelity == "hifi2" else high_a)
