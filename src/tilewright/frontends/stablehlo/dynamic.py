"""The ops that take sizes as operands. The sizes must follow from constants and shapes, or from the result's type."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import UnsupportedError, require
from tilewright.frontends.mlir.attributes import INTEGERS, require_kind, structure
from tilewright.frontends.mlir.limits import shape_of
from tilewright.frontends.mlir.table import Source, reads
from tilewright.frontends.stablehlo import movement, random, sort, windows
from tilewright.frontends.stablehlo.bodies import Group
from tilewright.frontends.stablehlo.convolution import convolution
from tilewright.frontends.stablehlo.gather import gather, slice_at
from tilewright.frontends.stablehlo.reductions import inputs_and_starts
from tilewright.frontends.stablehlo.sizes import known_size
from tilewright.graph.rewrite import made_by
from tilewright.ir import ttir
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.tensor import Tensor
from tilewright.runtime.arrays import Array

_ARITHMETIC = {ttir.Add: np.add, ttir.Subtract: np.subtract, ttir.Multiply: np.multiply}
_MOST_SIZES, _DEEPEST = 64, 8


def _fold_constants(x: Tensor, depth: int = _DEEPEST) -> Array | None:
    """The values of a short list that is put together from constants."""
    made = made_by(x, ttir.Full, ttir.Constant, ttir.Reshape, ttir.Broadcast, ttir.Concat, ttir.Typecast, *_ARITHMETIC)
    if not made or not depth or is_symbolic(x.shape) or x.size > _MOST_SIZES or x.dtype.is_float:
        return None
    if (value := known_size(x)) is not None:
        return np.fromiter([value] * x.size, object).reshape(x.shape)
    parts: list[Any] = [_fold_constants(each, depth - 1) for each in made.operands] or [made.settings["value"]]
    if any(part is None for part in parts):
        return None
    if made.op is ttir.Concat:
        return np.concatenate(parts, made.settings["dim"])
    values: Array = _ARITHMETIC[made.op](*parts) if made.op in _ARITHMETIC else parts[0]
    values = (np.broadcast_to if made.op is ttir.Broadcast else np.reshape)(values, x.shape)
    held = (each if is_symbolic(each) else int(x.dtype.convert(each)) for each in values.flat)
    return np.fromiter(held, object).reshape(x.shape)


def _constant(x: Tensor, what: str, *shape: int) -> Any:
    require_kind(INTEGERS, x)
    require(x.shape == shape, f"needs the shape {list(shape)} for its {what}")
    if (values := _fold_constants(x)) is None:
        raise UnsupportedError(f"its {what} must be constant")
    return tuple(values.tolist())


def _with_shape(source: Source, shape: Tensor) -> Source:
    written = shape_of(source.op.results[0].type, partly=True)
    require(shape.shape == (len(written),), f"needs {len(written)} sizes")
    if (values := _fold_constants(shape)) is None:
        return source
    fits = all(number in (None, size) and size >= 0 for number, size in zip(written, values, strict=True))
    require(fits, f"is given the sizes {values.tolist()}, not {list(written)}")
    return replace(source, given_shape=tuple(values.tolist()))


def _shaped(reader: Callable[[Source, Tensor], Tensor], source: Source, x: Tensor, shape: Tensor) -> Tensor:
    return reader(_with_shape(source, shape), x)


reads("stablehlo.dynamic_broadcast_in_dim")(partial(_shaped, movement.broadcast_in_dim))
reads("stablehlo.dynamic_reshape")(partial(_shaped, movement.reshape))
reads("stablehlo.dynamic_iota")(lambda source, shape: movement.iota(_with_shape(source, shape)))


@reads("stablehlo.dynamic_pad")
def dynamic_pad(source: Source, x: Tensor, value: Tensor, low: Tensor, high: Tensor, interior: Tensor) -> Tensor:
    return movement.pad_with(x, value, *(_constant(each, "padding", x.rank) for each in (low, high, interior)))


@reads("stablehlo.dynamic_gather")
def dynamic_gather(source: Source, x: Tensor, indices: Tensor, window: Tensor) -> Tensor:
    return gather(x, indices, structure(source, "dimension_numbers"), _constant(window, "slice sizes", x.rank))


@reads("stablehlo.dynamic_conv")
def dynamic_conv(source: Source, x: Tensor, kernel: Tensor, padding: Tensor) -> Tensor:
    return convolution(source, x, kernel, padding=_constant(padding, "padding", x.rank - 2, 2))


@reads("stablehlo.real_dynamic_slice")
def real_dynamic_slice(source: Source, x: Tensor, starts: Tensor, limits: Tensor, strides: Tensor) -> Tensor:
    steps = _constant(strides, "strides", x.rank)
    written, end = shape_of(source.op.results[0].type, partly=True), made_by(limits, ttir.Add)
    require(starts.shape == (x.rank,) == (len(written),), f"needs {x.rank} starts, and a result of that rank")
    if None not in written:
        window = tuple(max((size - 1) * step + 1, 0) for size, step in zip(written, steps, strict=True))
    elif end and end.operands[0] == starts and _fold_constants(starts) is None:
        window = _constant(end.operands[1], "sizes", x.rank)
    else:
        return movement.take_slice(x, _constant(starts, "starts", x.rank), _constant(limits, "limits", x.rank), steps)
    spanned = slice_at(x, [starts.slice(0, dim, dim + 1).reshape() for dim in range(x.rank)], window)
    return movement.take_slice(spanned, (0,) * x.rank, window, steps)


@reads("@stablehlo.dynamic_reduce_window")
def dynamic_reduce_window(source: Source, *operands: Tensor) -> Group:
    require(len(operands) >= 7 and source.settings["called_computations"], "needs inputs, five lists and a body")
    *data, taps, strides, base_dilations, dilations, padding = operands
    body, rank = source.walker.body(source.settings["called_computations"][0]), data[0].rank
    lists = [_constant(each, "window", rank) for each in (taps, strides, dilations, base_dilations)]
    axes = windows.axes_from(lists, _constant(padding, "padding", rank, 2), rank)
    return windows.reduce_windows(source, body, *inputs_and_starts(body, data), axes)


@reads("@stablehlo.dynamic_top_k")
def dynamic_top_k(source: Source, x: Tensor, count: Tensor) -> Group:
    return sort.top_k(source, x, count=_constant(count.reshape(count.size), "k", 1)[0])


@reads("@stablehlo.dynamic_approx_top_k")
def dynamic_approximate_top_k(source: Source, first: Tensor, *others: Tensor) -> Group:
    *operands, count = [first, *others]
    return sort.approximate_top_k(source, *operands, count=_constant(count.reshape(count.size), "k", 1)[0])


@reads("@stablehlo.dynamic_rng_bit_generator")
def dynamic_rng_bit_generator(source: Source, state: Tensor, shape: Tensor) -> Group:
    return random.rng_bit_generator(source, state, shape=_constant(shape, "shape", shape.size))
