"""Seeded inputs for a program that has no example."""

import math
from collections.abc import Callable

import numpy as np

from tilewright.dtypes import Spec
from tilewright.graph.index_bounds import index_bounds
from tilewright.ir.functions import entries
from tilewright.ir.text import parse_ttir
from tilewright.runtime import memory
from tilewright.runtime.arrays import Array
from tilewright.runtime.signature import Signature

_PERIOD = 1_048_573  # drawing is slow, so a larger tensor repeats; a prime keeps its rows from doing so
_LARGEST_FLOAT_INDEX = 256  # bf16 holds every integer up to this


def _drawing(random: np.random.Generator, spec: Spec, bound: int | None, is_weight: bool) -> Callable[[int], Array]:
    """Gives so many values for one input."""
    if bound is not None or not spec.dtype.is_float:
        most = _LARGEST_FLOAT_INDEX if spec.dtype.is_float else min(int(spec.dtype.highest) + 1, 1 << 62)
        return lambda count: random.integers(min(2 if bound is None else max(bound, 1), most), size=count)
    if not is_weight:
        return lambda count: random.standard_normal(count, np.float32)
    if sum(size > 1 for size in spec.shape) > 1:
        width = math.sqrt(12 * max(spec.shape[0], 1) / max(spec.size, 1))
        return lambda count: (random.random(count, np.float32) - 0.5) * width
    return lambda count: random.random(count, np.float32) / 2 + 0.5  # it may be a variance, so it is positive


def seeded(ttir: str, signature: Signature) -> list[Array]:
    """Normal floats, and small integers. Indices stay in range, and weights are scaled so that values stay finite."""
    if not signature.inputs:
        return []

    random, fixed = np.random.default_rng(0), signature.fixed
    memory.require(sum(each._spec.bytes for each in signature.inputs), "its inputs")
    bounds, arrays = index_bounds(entries(parse_ttir(ttir))[0]), []
    for position, each in enumerate(signature.inputs):
        draw = _drawing(random, each._spec, bounds.get(position), position in fixed)
        flat = np.empty(each._spec.size, each.dtype)
        flat[:_PERIOD] = draw(min(_PERIOD, flat.size))
        for start in range(_PERIOD, flat.size, _PERIOD):
            flat[start : start + _PERIOD] = flat[: min(_PERIOD, flat.size - start)]
        arrays.append(flat.reshape(each.shape))
    return arrays
