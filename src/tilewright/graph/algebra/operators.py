"""The operators of equations on tensors: how each is built in TTIR, and which TTIR ops are read as one.

An operator raises `ValueError` for shapes that it does not suit, and a rule is applied only if both its sides can be
built and have one shape. So equations need not spell out the conditions that shapes already imply. Dimensions count
from the last, as they do in broadcasting.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

from tilewright.dtypes import Shape
from tilewright.egraph import terms
from tilewright.egraph.syntax import OPERATOR_NAMES, parse
from tilewright.egraph.terms import Term, call, substitute
from tilewright.errors import require
from tilewright.ir import shapes, ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.tensor import Tensor, apply, arange, concat

_UNARY = "abs neg reciprocal sqrt rsqrt cbrt exp expm1 log log1p erf erfc sin cos tan asin acos atan tanh asinh"
_UNARY += " gelu relu relu6 sigmoid silu"
_BINARY = "add subtract multiply div pow atan2 maximum minimum"
ELEMENTWISE = {OPERATOR_NAMES.get(each, each): ttir.BY_NAME[each] for each in f"{_UNARY} {_BINARY}".split()}
ELEMENTWISE_NAMES = {op: name for name, op in ELEMENTWISE.items()}
_DEFINITIONS = {"reciprocal": "1 / x", "rsqrt": "1 / sqrt(x)", "sigmoid": "1 / (1 + exp(-x))"}
_DEFINITIONS |= {"silu": "x / (1 + exp(-x))", "gelu": "x * 0.5 * (1 + erf(x * sqrt(0.5)))"}
_DEFINITIONS |= {"relu": "max(x, 0)", "relu6": "min(max(x, 0), 6)"}
_DEFINED = {op: parse(text) for op, text in _DEFINITIONS.items()}


def in_c_functions(op: str, args: Sequence[Term]) -> Term:
    """A call, or else the definition of an elementwise operator that C's library lacks."""
    return substitute(_DEFINED[op], {terms.name("x"): args[0]}) if op in _DEFINED else call(op, *args)


class Cut(NamedTuple):
    dim: int
    first: int
    length: int
    step: int


class Window(NamedTuple):
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape
    groups: int


class Norm(NamedTuple):
    op: type[TableOp]
    shape: Shape
    epsilon: float


OPERATORS: dict[str, Callable[..., Any]] = {name: partial(apply, op) for name, op in ELEMENTWISE.items()}
ARITIES = {name: len(op.OPERANDS) for name, op in ELEMENTWISE.items()}


def operator(function: Callable[..., Any], name: str | None = None) -> Callable[..., Any]:
    OPERATORS[name := name or function.__name__] = function
    ARITIES[name] = len(signature(function).parameters)
    return function


@operator
def matmul(a: Tensor, b: Tensor) -> Tensor:
    require(min(a.rank, b.rank) >= 2, "takes matrices")
    return apply(ttir.Matmul, a, b)


def _vector(x: Tensor) -> Tensor:
    require(x.size == math.prod(x.shape[-1:]), "may vary only along the last dimension")
    return x.reshape(x.size)


@operator
def linear(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    require(min(a.rank, b.rank) >= 2 and bias.size == b.shape[-1], "takes matrices and a row")
    return apply(ttir.Linear, a, b, _vector(bias))


@operator
def transpose(a: Tensor) -> Tensor:
    return a.with_rank(max(a.rank, 2)).transpose() if a.rank else a


@operator
def is_flat(a: Tensor, dim: int) -> bool:
    """Whether it is the same all along the dimension."""
    return a.rank < -dim or a.shape[dim] == 1


@operator
def stretched(a: Tensor, like: Tensor, dim: int) -> Tensor:
    """Broadcast along one dimension."""
    require(not is_flat(like, dim), "needs a size to take")
    a = a.with_rank(max(a.rank, -dim))
    return a.expand(*shapes.with_size(a.shape, dim, like.shape[dim]))


@operator
def rows_for(a: Tensor, b: Tensor) -> Tensor:
    """Broadcast so that it can multiply ``b``."""
    a = a.with_rank(max(a.rank, 2))
    return a.expand(*a.shape[:-1], b.shape[-2])


def _eye(rows: int, columns: int, like: Tensor) -> Tensor:
    """Repeated downwards, if there are more rows."""
    return (arange(rows) % columns).reshape(rows, 1).eq(arange(columns)).to(like.dtype)


@operator
def eye_like(a: Tensor) -> Tensor:
    require(a.rank >= 2 and a.shape[-2] == a.shape[-1], "takes a square")
    return _eye(a.shape[-2], a.shape[-1], a)


def _regrouped(a: Tensor, shape: Shape) -> Tensor:
    require(a.size == math.prod(shape), "must keep the count of elements")
    return a.reshape(*shape)


operator(_regrouped, "reshape")
operator(lambda a, shape: _regrouped(a, (*shape[:-1], a.size // math.prod(shape[:-1]))), "rows_as")
operator(lambda a, shape: _regrouped(a, (*shape[:-2], *a.shape[-2:])), "batches_as")
operator(lambda a, dim: a if is_flat(a, dim) else a.sum(dim, keep=True), "sum")
operator(lambda a, dim: a if is_flat(a, dim) else a.mean(dim, keep=True), "mean")
operator(lambda a, cut: a if is_flat(a, cut.dim) else a.narrow(*cut), "slice")
operator(lambda a, b, dim: concat([a, b], dim), "concat")
operator(lambda a, norm: apply(norm.op, a, normalized_shape=norm.shape, epsilon=norm.epsilon), "normalize")
operator(lambda a: a.rank, "rank")
operator(lambda a: a.size, "size")
operator(lambda a: a.shape, "shape")
operator(lambda a: (1, 1, *a.shape)[-2], "rows")
operator(lambda a: (1, *a.shape)[-1], "columns")
operator(lambda how: how.dim if isinstance(how, Cut) else -len(how.shape) if isinstance(how, Norm) else how, "axis")


@operator
def affine_norm(x: Tensor, weight: Tensor, bias: Tensor, norm: Norm) -> Tensor:
    require(weight.shape == bias.shape == norm.shape, "takes factors of the norm's shape")
    return apply(norm.op, x, weight, bias, normalized_shape=norm.shape, epsilon=norm.epsilon)


# Images are channels-last, and weights are (outputs, inputs of a group, rows, columns).
def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    padding = tuple(pair[side] for side in (0, 1) for pair in window.padding)
    padding = padding[:2] if padding[:2] == padding[2:] else padding
    bias = bias and _vector(bias).with_rank(4)
    settings: dict[str, Any] = window._asdict() | {"padding": padding}
    return apply(ttir.Conv2d, x, weight, bias, **settings)


operator(_convolve, "biased_conv")
operator(lambda x, weight, window: _convolve(x, weight, None, window), "conv")
operator(lambda scale: _vector(scale).reshape(scale.size, 1, 1, 1), "per_filter")
operator(lambda weight: weight.sum((1, 2, 3)), "filter_sums")
operator(lambda weight, cut: weight.narrow(0, *cut[1:]), "filters")
operator(lambda a, b: concat([a, b], 0), "stacked")
operator(lambda window: window.groups, "groups")
operator(lambda window: not any(map(any, window.padding)), "is_unpadded")


@operator
def is_pointwise(weight: Tensor, window: Window) -> bool:
    return weight.shape[2:] == window.stride == (1, 1) and window.padding == ((0, 0), (0, 0)) and window.groups == 1


@operator
def per_channel(scale: Tensor, weight: Tensor, window: Window) -> Tensor:
    (outputs, inputs, *_), groups = weight.shape, window.groups
    by_group = _vector(scale).expand(groups * inputs).reshape(groups, 1, inputs)
    return by_group.expand(groups, outputs // groups, inputs).reshape(outputs, inputs, 1, 1)


@operator
def enlarged(small: Tensor, own: Window, large: Tensor, window: Window) -> Tensor:
    """The weight that does in the larger window what it does in its own."""
    require((own.stride, own.groups, small.shape[:2]) == (window.stride, window.groups, large.shape[:2]), "differs")
    widths = {}
    for dim, step in enumerate(window.dilation):
        gaps = [a - b for a, b in zip(window.padding[dim], own.padding[dim], strict=True)]
        taps, spare = small.shape[dim + 2], large.shape[dim + 2] - small.shape[dim + 2]
        are_aligned = (taps == 1 or own.dilation[dim] == step) and not any(each % step for each in gaps)
        require(are_aligned and min(gaps) >= 0 and sum(gaps) == spare * step, "does not lie within the window")
        widths[dim + 2] = gaps[0] // step, gaps[1] // step
    return small.pad(widths)


@operator
def identity_like(weight: Tensor, window: Window) -> Tensor:
    """The weight that leaves an image as it is."""
    outputs, inputs, *_ = weight.shape
    require(outputs == inputs * window.groups, "must keep the channels")
    own = Window((1, 1), ((0, 0), (0, 0)), (1, 1), window.groups)
    return enlarged(_eye(outputs, inputs, weight).reshape(outputs, inputs, 1, 1), own, weight, window)  # type: ignore[no-any-return]


@operator
def composed(second: Tensor, first: Tensor) -> Tensor:
    """The weight of two convolutions in a row, one of which is pointwise."""
    taps = first.shape[2:] if second.shape[2:] == (1, 1) else second.shape[2:]
    product = matmul(second.permute(2, 3, 0, 1), first.permute(2, 3, 0, 1))
    return product.permute(2, 3, 0, 1).reshape(second.shape[0], first.shape[1], *taps)  # type: ignore[no-any-return]
