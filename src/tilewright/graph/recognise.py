"""Finds GELU, softmax, the norms and attention where a model spells them out.

Halves are left alone: spelled out they round after each op, and as one op they would not.
"""

import math
from collections.abc import Iterator

from xdsl.dialects import func

from tilewright.dtypes import BOOL, F32, F64, Shape
from tilewright.graph.permutes import PERMUTES
from tilewright.graph.rewrite import Rules, kind_of, made_by, operand_of, rewrite, used_once
from tilewright.graph.simplify import SIMPLIFICATIONS, splat
from tilewright.ir import shapes, ttir
from tilewright.ir.definition import TableOp, as_written
from tilewright.ir.passes import PARAMETRIC_GRAPH, Pass
from tilewright.ir.tensor import Tensor, apply, where

PATTERNS = Rules()
recognises = PATTERNS.on
_DEEPEST_PRODUCT = 3
_MASKED = -1e38  # a score this low stands for -inf


def _either_way(x: Tensor, op: type[TableOp]) -> Iterator[tuple[Tensor, Tensor]]:
    if made := made_by(x, op):
        a, b = made.operands
        yield from ((a, b), (b, a))


def _factors(x: Tensor, depth: int = _DEEPEST_PRODUCT) -> tuple[float, list[Tensor]]:
    """A product as one constant and its other factors."""
    if (value := splat(x)) is not None:
        return value, []
    made = made_by(x, ttir.Multiply, ttir.Div, ttir.Neg) if depth else None
    if made and made.op is ttir.Neg:
        constant, others = _factors(made.operands[0], depth - 1)
        return -constant, others
    if made and made.op is ttir.Multiply:
        (a, first), (b, second) = (_factors(operand, depth - 1) for operand in made.operands)
        return a * b, first + second
    if made and (divisor := splat(made.operands[1])):
        constant, others = _factors(made.operands[0], depth - 1)
        return constant / divisor, others
    return 1, [x]


def _unshaped(x: Tensor) -> Tensor:
    """What gave the same elements in the same order."""
    while made := made_by(x, ttir.Reshape, ttir.Permute):
        moved = [dim for dim in made.settings.get("permutation", ()) if made.operands[0].shape[dim] != 1]
        if moved != sorted(moved):
            break
        x = made.operands[0]
    return x


def _reduction(x: Tensor, op: type[TableOp]) -> tuple[Tensor, tuple[int, ...]] | None:
    if made := made_by(x := _unshaped(x), op):
        return made.operands[0], shapes.axes(made.settings["dim_arg"], made.operands[0].rank)
    quotient = made_by(x, ttir.Div) if op is ttir.Mean else None
    summed = _reduction(quotient.operands[0], ttir.Sum) if quotient and quotient.operands[0].shape == x.shape else None
    count = summed and math.prod(summed[0].shape[dim] for dim in summed[1])
    return summed if quotient and splat(quotient.operands[1]) == count else None


def _reduced(x: Tensor | None, op: type[TableOp]) -> tuple[Tensor, tuple[int, ...]] | None:
    """The operand and the dimensions of a reduction that keeps them, or has them put back."""
    if not x or not (found := _reduction(x, op)):
        return None
    return found if x.shape == shapes.reduction(found[0].shape, keep_dim=True, dim_arg=found[1]) else None


def _less_its(x: Tensor | None, op: type[TableOp], dims: tuple[int, ...]) -> Tensor | None:
    """``y``, if ``x`` is ``y`` less its own reduction."""
    made = made_by(x, ttir.Subtract)
    return made.operands[0] if made and _reduced(made.operands[1], op) == (made.operands[0], dims) else None


def _erf_arguments(gate: Tensor) -> Iterator[tuple[float, list[Tensor]]]:
    """The ways to read it as ``1 + erf(product)``, which is also ``erfc(-product)``."""
    for one, erf in _either_way(gate, ttir.Add):
        if splat(one) == 1 and (argument := operand_of(erf, ttir.Erf)):
            yield _factors(argument)
    if argument := operand_of(gate, ttir.Erfc):
        scale, scaled = _factors(argument)
        yield -scale, scaled


@recognises(ttir.Multiply, ttir.Div)
def gelu(out: Tensor, *_: Tensor) -> Tensor | None:
    constant, others = _factors(out)
    if out.dtype not in (F32, F64) or constant != 0.5 or len(others) != 2:
        return None
    for x, gate in (others, others[::-1]):
        scales = (scale for scale, scaled in _erf_arguments(gate) if scaled == [x])
        if any(math.isclose(scale, math.sqrt(0.5), rel_tol=2e-7 if x.dtype is F32 else 4e-16) for scale in scales):
            return apply(ttir.Gelu, x).expand(*out.shape)
    return None


@recognises(ttir.Div)
def softmax(out: Tensor, powers: Tensor, total: Tensor) -> Tensor | None:
    summed, dims = _reduced(total, ttir.Sum) or (None, ())
    x = _less_its(operand_of(powers, ttir.Exp), ttir.Max, dims)
    if out.dtype in (F32, F64) and x and summed == powers and len(dims) == 1:
        return apply(ttir.Softmax, x, dimension=dims[0], numericStable=True)
    return None


@recognises(ttir.Multiply, ttir.Div)
def norm(out: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    divides = kind_of(out) is ttir.Div
    for x, root in [(a, b)] if divides else [(a, b), (b, a)]:
        under = operand_of(root, ttir.Sqrt if divides else ttir.Rsqrt)
        for mean, small in _either_way(under, ttir.Add) if under and out.dtype in (F32, F64) else ():
            squares, dims = _reduced(mean, ttir.Mean) or (None, ())
            epsilon, trailing = splat(small), tuple(range(x.rank - len(dims), x.rank))
            if not squares or not dims or dims != trailing or epsilon is None or x.shape != out.shape:
                continue
            if (x, x) in _either_way(squares, ttir.Multiply) and x.dtype.convert(as_written(epsilon)) == epsilon:
                source = _less_its(x, ttir.Mean, dims)
                op = ttir.LayerNorm if source else ttir.RMSNorm
                return apply(op, source or x, normalized_shape=x.shape[dims[0] :], epsilon=epsilon)
    return None


@recognises(ttir.Multiply, ttir.Add)
def norm_weight_and_bias(out: Tensor, *_: Tensor) -> Tensor | None:
    for normal, factor in _either_way(out, kind_of(out)):
        made = made_by(normal, ttir.LayerNorm, ttir.RMSNorm)
        if not made or out.dtype not in (F32, F64) or not used_once(normal) or out.shape != normal.shape:
            continue
        shape = made.settings["normalized_shape"]
        if factor.shape[-len(shape) :] != shape or factor.size != math.prod(shape):
            continue
        (x, weight, bias), factor = made.operands, factor.reshape(*shape)
        if bias is None and kind_of(out) is ttir.Add:
            return apply(made.op, x, weight, factor, **made.settings)
        if bias is None and weight is None:
            return apply(made.op, x, factor, **made.settings)
    return None


def _masked(scores: Tensor) -> Iterator[tuple[Tensor, Tensor | None, bool]]:
    """The ways to read the scores as others under a mask, and whether what it hides is still finite."""
    yield scores, None, False
    yield from ((kept, mask, False) for kept, mask in _either_way(scores, ttir.Add))
    if (made := made_by(scores, ttir.Where)) and made.operands[0].dtype is BOOL:
        condition, chosen, otherwise = made.operands
        if (filler := splat(otherwise) or 0) < _MASKED:
            yield chosen, condition, math.isfinite(filler)
        elif (filler := splat(chosen) or 0) < _MASKED:
            yield otherwise, ~condition, math.isfinite(filler)


def _regrouped(mask: Tensor, old: Shape, new: Shape) -> Tensor:
    """A mask for scores that are reshaped. It still broadcasts along the leading dimensions that it did."""
    mask = mask.with_rank(len(old))
    if old == new:
        return mask.expand(*mask.shape[:-1], new[-1])
    first = next((dim for dim, size in enumerate(mask.shape[:-1]) if size != 1), len(old) - 1)
    tails = {math.prod(new[dim:]): new[dim:] for dim in range(len(new))}
    start = max(dim for dim in range(first + 1) if math.prod(old[dim:]) in tails)
    return mask.expand(*(1,) * start, *old[start:]).reshape(*tails[math.prod(old[start:])])


def _attention(normal: Tensor, shape: Shape, value: Tensor) -> Tensor | None:
    """``normal.reshape(shape) @ value``, if that is the softmax of a product."""
    made = made_by(normal, ttir.Softmax)
    if not made or not used_once(normal) or not normal.size:
        return None
    if made.settings["dimension"] not in (-1, normal.rank - 1) or normal.shape[-1] != shape[-1]:
        return None
    for scores, mask, is_finite in _masked(made.operands[0]):
        scale, others = _factors(_unshaped(scores))
        if len(others) != 1 or scores.size != normal.size or _unshaped(others[0]).shape != shape:
            continue
        product = made_by(_unshaped(others[0]), ttir.Matmul)
        if not product or value.dtype.convert(F32.convert(scale)) != value.dtype.convert(scale):
            continue
        query, key = product.operands
        if query.rank != len(shape) or key.rank != len(shape):
            continue
        query = query.transpose() if product.settings["transpose_a"] else query
        key = key if product.settings["transpose_b"] else key.transpose()
        if key.shape != value.shape or query.shape[:-2] != key.shape[:-2] or not key.size:
            continue
        mask = mask and _regrouped(mask, normal.shape, shape).with_rank(4)
        operands = [x.with_rank(4) for x in (query, key, value)]
        result = apply(ttir.Attention, *operands, mask, is_causal=False, scale=float(scale))
        if mask:  # where the op gives zeros for a row that is all masked, a softmax gives NaN or equal weights
            seen = (mask if mask.dtype is BOOL else mask.ne(-math.inf)).reduce(ttir.ReduceOr, -1, keep=True)
            result = where(seen, result, operands[2].mean(-2, keep=True) if is_finite else math.nan)
        return result.reshape(*query.shape)
    return None


def _weighted(weights: Tensor, value: Tensor) -> Tensor | None:
    """Where heads share their keys, the rows of the weights may be in another order than those of the scores."""
    source = _unshaped(weights)
    made = made_by(source, ttir.Permute)
    if not made:
        return _attention(source, weights.shape, value)
    normal, order = made.operands[0], made.settings["permutation"]
    fixed = next(dim for dim, origin in enumerate(order) if dim != origin)
    if order[-1] != normal.rank - 1 or math.prod(normal.shape[:fixed]) % (math.prod(weights.shape[:-2]) or 1):
        return None
    result = _attention(normal, weights.shape, value)
    return result and result.reshape(*normal.shape[:-1], value.shape[-1]).permute(*order).reshape(*result.shape)


@recognises(ttir.Matmul)
def attention(out: Tensor, a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool) -> Tensor | None:
    """An einsum may put the values on the left, which gives the transpose."""
    if out.dtype not in (F32, F64) or not a.rank == b.rank == out.rank or out.rank not in (2, 3, 4):
        return None
    if not transpose_a and used_once(a) and (result := _weighted(a, b.transpose() if transpose_b else b)):
        return result
    if transpose_b and used_once(b) and (result := _weighted(b, a if transpose_a else a.transpose())):
        return result.transpose()
    return None


class Recognise(Pass):
    """Finds GELU, softmax, the norms and attention."""

    name = "recognise"
    takes = PARAMETRIC_GRAPH

    def apply_to(self, function: func.FuncOp) -> None:
        rewrite(function, SIMPLIFICATIONS, PERMUTES, PATTERNS)
