"""Bounds on the elements of a function's tensors, from the ops that make them. A NaN may stand anywhere."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any, TypeAlias

from xdsl.dialects import func
from xdsl.dialects.builtin import TensorType
from xdsl.ir import SSAValue

from tilewright.graph.rewrite import OpTable
from tilewright.graph.simplify import splat
from tilewright.ir import ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.tensor import Tensor

Range: TypeAlias = tuple[float, float]
_ANY, _NOT_NEGATIVE = (-math.inf, math.inf), (0, math.inf)
#: What a bound that is worked out allows for rounding.
_SLACK = 1 / 64
_RANGES = OpTable[Range]()


def _widened(low: float, high: float) -> Range:
    return _ANY if math.isnan(low) or math.isnan(high) else (low - abs(low) * _SLACK, high + abs(high) * _SLACK)


def _union(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _magnitude(x: Range) -> Range:
    return max(x[0], -x[1], 0), max(-x[0], x[1])


def _product(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0 for x, y in product(a, b)]
    return _widened(min(corners), max(corners))


def _constant(low: float, high: float) -> Callable[..., Range]:
    return lambda *_: (low, high)


_RANGES.on(ttir.Sigmoid, ttir.Softmax, ttir.Hardsigmoid)(_constant(0, 1))
_RANGES.on(ttir.Tanh, ttir.Sin, ttir.Cos, ttir.Erf, ttir.Sign, ttir.Softsign)(_constant(-1, 1))
_RANGES.on(ttir.Relu6)(_constant(0, 6))
_RANGES.on(ttir.Exp)(lambda x: (0, 1) if x[1] <= 0 else _NOT_NEGATIVE)
_RANGES.on(ttir.Sqrt)(lambda x: _widened(math.sqrt(max(x[0], 0)), math.sqrt(max(x[1], 0))))
_RANGES.on(ttir.Abs)(_magnitude)
_RANGES.on(ttir.Neg)(lambda x: (-x[1], -x[0]))
_RANGES.on(ttir.Relu)(lambda x: (max(x[0], 0), max(x[1], 0)))
_RANGES.on(ttir.Maximum)(lambda a, b: (max(a[0], b[0]), max(a[1], b[1])))
_RANGES.on(ttir.Minimum)(lambda a, b: (min(a[0], b[0]), min(a[1], b[1])))
_RANGES.on(ttir.Add)(lambda a, b: _widened(a[0] + b[0], a[1] + b[1]))
_RANGES.on(ttir.Subtract)(lambda a, b: _widened(a[0] - b[1], a[1] - b[0]))
_RANGES.on(ttir.Multiply)(_product)
_RANGES.on(ttir.Where)(lambda _, a, b: _union(a, b))
_RANGES.on(ttir.Sum, ttir.Cumsum, ttir.Mean)(lambda x: (-math.inf if x[0] < 0 else 0, math.inf if x[1] > 0 else 0))
_RANGES.on(ttir.Typecast)(lambda x: _widened(*x))
_RANGES.on(ttir.Reshape, ttir.Permute, ttir.Broadcast, ttir.SliceStatic, ttir.Reverse, ttir.Concat)(_union)
_RANGES.on(ttir.Max, ttir.Min)(_union)


def _of_type(x: Tensor) -> Range:
    return float(x.dtype.lowest), float(x.dtype.highest)


def ranges_in(function: func.FuncOp) -> Callable[[SSAValue], Range]:
    found: dict[SSAValue, Range] = {}

    def range_of(value: Any) -> Range:
        return found.get(value) or (_of_type(Tensor(value)) if isinstance(value.type, TensorType) else _ANY)

    for op in (op for op in function.walk() if isinstance(op, TableOp) and len(op.results) == 1):
        out, args = Tensor(op.results[0]), list(map(range_of, op.operands))
        if not out.dtype.is_float:
            continue
        if (value := splat(out)) is not None and not math.isnan(value):
            found[out.value] = value, value
        elif isinstance(op, ttir.Multiply) and op.operands[0] is op.operands[1]:
            found[out.value] = _product(_magnitude(args[0]), _magnitude(args[0]))
        elif type(op) in _RANGES:
            low, high = (out.dtype.convert(each) for each in _RANGES[type(op)](*args))
            found[out.value] = low, high
    return range_of
