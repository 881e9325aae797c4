"""Rewrites that hold for every input, NaN and infinity included."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.dialects import func

from tilewright.dtypes import BOOL, Number, Shape
from tilewright.graph.permutes import PERMUTES
from tilewright.graph.rewrite import Rules, kind_of, made_by, operand_of, rewrite, used_once
from tilewright.ir import host, shapes, ttir
from tilewright.ir.definition import as_written
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.passes import PARAMETRIC_GRAPH, Pass
from tilewright.ir.tensor import Tensor, apply, full

SIMPLIFICATIONS = Rules()
simplifies = SIMPLIFICATIONS.on
_MOVES = (ttir.Reshape, ttir.Permute, ttir.Broadcast, ttir.SliceStatic, ttir.Reverse)


def splat(x: Tensor) -> Number | None:
    """The value of a constant whose elements are all the same."""
    while moved := made_by(x, ttir.Reshape, ttir.Broadcast):  # `moved_fill` sees to the other moves
        x = moved.operands[0]
    made = made_by(x, ttir.Full, ttir.Constant)
    if made and made.op is ttir.Full:
        return None if is_symbolic(value := made.settings["fill_value"]) else x.dtype.convert(value)
    return made.settings["value"].item() if made and x.size == 1 else None


@simplifies(*_MOVES, ttir.MeshShard, ttir.AllGather, ttir.MeshPartition)
def moved_fill(out: Tensor, x: Tensor, **_: Any) -> Tensor | None:
    made = made_by(x, ttir.Full)
    return made and full(out.shape, made.settings["fill_value"], out.dtype)


@simplifies(ttir.Arange)
def one_number(out: Tensor, *, start: int, **_: Any) -> Tensor | None:
    return full(out.shape, start, out.dtype) if out.size == 1 else None


@simplifies(ttir.Reshape, ttir.Broadcast, ttir.Typecast)
def no_change(out: Tensor, x: Tensor, **_: Any) -> Tensor | None:
    return x if (x.shape, x.dtype) == (out.shape, out.dtype) else None


@simplifies(ttir.Reshape)
def two_reshapes(out: Tensor, x: Tensor, *, shape: Shape) -> Tensor | None:
    inner = made_by(x, ttir.Reshape)
    return inner and inner.operands[0].reshape(*shape)


@simplifies(ttir.Typecast)
def cast_and_back(out: Tensor, x: Tensor) -> Tensor | None:
    source = operand_of(x, ttir.Typecast)
    is_lossless = out.dtype is BOOL or (x.dtype.kind == out.dtype.kind and x.dtype.bits > out.dtype.bits)
    return source if source and source.dtype is out.dtype and is_lossless else None


@simplifies(*ttir.ELEMENTWISE)
def broadcast_afterwards(out: Tensor, *operands: Tensor, **settings: Any) -> Tensor | None:
    """Works on the small tensors, and broadcasts the result if it must."""
    small = [operand_of(x, ttir.Broadcast) or x for x in operands]
    if small == list(operands):
        return None
    return apply(kind_of(out), *small, dtype=out.dtype, **settings).expand(*out.shape)


# The right operand that leaves the left as it is. For a float sum that is -0.0, since -0.0 + 0.0 is 0.0.
_NEUTRAL = {ttir.Multiply: 1, ttir.Div: 1, ttir.Pow: 1, ttir.Add: -0.0, ttir.Subtract: 0.0}
_NEUTRAL |= {ttir.LogicalAnd: True, ttir.LogicalOr: False}
_COMMUTATIVE = (ttir.Multiply, ttir.Add, ttir.LogicalAnd, ttir.LogicalOr)


@simplifies(*_NEUTRAL)
def neutral_operand(out: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    op = kind_of(out)
    for kept, other in [(a, b), (b, a)][: 1 + (op in _COMMUTATIVE)]:
        if kept.dtype is out.dtype and repr(splat(other)) == repr(out.dtype.convert(_NEUTRAL[op])):
            return kept.expand(*out.shape)
    return None


@simplifies(ttir.Pow)
def square(out: Tensor, x: Tensor, exponent: Tensor) -> Tensor | None:
    return (x * x).expand(*out.shape) if splat(exponent) == 2 else None


@simplifies(ttir.Where)
def known_condition(out: Tensor, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor | None:
    known = splat(condition)
    return None if known is None else (chosen if known else otherwise).to(out.dtype).expand(*out.shape)


@simplifies(ttir.SliceStatic)
def part_of_product(out: Tensor, x: Tensor, **cut: Any) -> Tensor | None:
    """Multiplies only the rows and columns that are wanted, as for a language model's last token."""
    made = made_by(x, ttir.Matmul, ttir.Linear)
    if not made or not used_once(x) or out.shape[:-2] != x.shape[:-2] or {*cut["step"][:-2]} - {1} or not out.size:
        return None
    operands: list[Any] = [*made.operands, None]
    a, b, bias = operands[:3]
    rows, columns = a.shape[-2 + made.settings["transpose_a"] :][:1], b.shape[-1 - made.settings["transpose_b"] :][:1]
    if min(a.rank, b.rank) < 2 or (bias and bias.rank > 1) or (*rows, *columns) != x.shape[-2:]:
        return None

    def part(operand: Tensor, dim: int, of: int) -> Tensor:
        if out.shape[of] == x.shape[of] and cut["step"][of] == 1:
            return operand
        whole: dict[str, Any] = {"begins": (0,) * operand.rank, "ends": operand.shape, "step": (1,) * operand.rank}
        whole |= {key: shapes.with_size(each, dim, cut[key][of]) for key, each in whole.items()}
        return apply(ttir.SliceStatic, operand, **whole)

    a, b = part(a, -2 + made.settings["transpose_a"], -2), part(b, -1 - made.settings["transpose_b"], -1)
    biases = [part(bias, 0, -1) if bias.size != 1 else bias] if bias else []
    return apply(made.op, a, b, *biases, dtype=out.dtype, **made.settings)


@simplifies(host.Assert)
def true_assertion(out: Tensor, condition: Tensor, **_: Any) -> Tensor | None:
    return condition if splat(condition) else None


@simplifies(ttir.BatchNormInference)
def fold_batch_norm(out: Tensor, x: Tensor, *statistics: Tensor, epsilon: float, dimension: int) -> Tensor | None:
    """Scales the convolution's weights instead of its result. Halves would round the scaled weights, so they stay."""
    made = made_by(x, ttir.Conv2d, ttir.Conv3d)
    if not made or not used_once(x) or shapes.axis(dimension, x.rank) != x.rank - 1 or x.dtype.widened is not x.dtype:
        return None
    image, weight, bias = made.operands
    scale, offset, mean, variance = (each.to(x.dtype).along(-1, x.rank) for each in statistics)
    scale *= apply(ttir.Rsqrt, variance + as_written(epsilon))
    bias = (bias.along(-1, x.rank) - mean if bias else -mean) * scale + offset
    return apply(made.op, image, weight * scale.along(0, weight.rank), bias, **made.settings)


def _unrepeated(x: Tensor) -> Tensor | None:
    """The keys or values before each head was repeated for a group of queries."""
    if not (repeat := made_by(operand_of(x, ttir.Reshape), ttir.Broadcast)):
        return None
    source, times = repeat.operands[0], repeat.settings["broadcast_dimensions"]
    is_by_heads = len(times) == 5 and math.prod(times) == times[2]
    if not is_by_heads or (source.shape[0], *source.shape[2:]) != (x.shape[0], 1, *x.shape[2:]):
        return None
    return source.reshape(*source.shape[:2], *x.shape[2:])  # type: ignore[no-any-return]


@simplifies(ttir.Attention)
def shared_heads(out: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **settings: Any) -> Tensor | None:
    keys, values = _unrepeated(key), _unrepeated(value)
    if keys and values and keys.shape == values.shape:
        return apply(ttir.Attention, query, keys, values, *rest, **settings)
    return None


def _simpler_mask(mask: Tensor) -> Sequence[Tensor | None]:
    if splat(mask) == (mask.dtype is BOOL):  # all true, or all zero
        return [None]
    if source := operand_of(mask, ttir.Reshape):
        retyped = (each for each in _simpler_mask(source) if not each or each.dtype is not mask.dtype)
        return [each and each.expand(*source.shape).reshape(*mask.shape) for each in retyped]
    if source := operand_of(mask, ttir.Broadcast):
        return [source] if source.shape[-1:] == mask.shape[-1:] else []
    made = made_by(mask, ttir.Where)
    choices = [*map(splat, made.operands[1:])] if made and made.operands[0].dtype is BOOL else []
    if made and choices in ([0, -math.inf], [-math.inf, 0]):
        return [(made.operands[0] if choices[0] == 0 else ~made.operands[0]).expand(*mask.shape)]
    return []


@simplifies(ttir.Attention)
def boolean_mask(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sink: Tensor | None, **settings: Any
) -> Tensor | None:
    """Keeps a mask small and boolean, and drops one that hides nothing."""
    for simpler in _simpler_mask(mask) if mask else []:
        return apply(ttir.Attention, query, key, value, simpler, sink, **settings)
    return None


class Simplify(Pass):
    """Removes repeated and dead ops and identities, cancels permutes, and folds batch norms and masks."""

    name = "simplify"
    takes = PARAMETRIC_GRAPH

    def apply_to(self, function: func.FuncOp) -> None:
        rewrite(function, SIMPLIFICATIONS, PERMUTES)
