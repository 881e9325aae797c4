"""Reductions, scans and sorts."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from tilewright.dtypes import BOOL, I64, Number
from tilewright.frontends.torch.table import Call, aten, lowers, lowers_each, prims
from tilewright.ir import host, shapes, ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.formulas import doubling_steps, exp, isinf, isnan, log, log1p, power, sqrt
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.tensor import Tensor, apply, apply_all, full, maximum, minimum, where

Dims: TypeAlias = int | Sequence[int] | None
Reduction: TypeAlias = Callable[[Tensor, Sequence[int], bool], Tensor]


def axes_of(x: Tensor, dims: Dims) -> tuple[int, ...]:
    """In ATen an empty list means every dimension, and a 0-dimensional tensor accepts dimension 0."""
    listed = [dims] if isinstance(dims, int) else dims
    return shapes.axes(listed if listed and x.rank else None, x.rank)


def _by(op: type[TableOp]) -> Reduction:
    return lambda x, dims, keep: x.reduce(op, dims, keep)


def _reversed(x: Tensor) -> Tensor:
    """In the opposite order. For integers that is the complement, since negation would overflow."""
    return -x if x.dtype.is_float else ~x


def _argmin(x: Tensor, dims: Sequence[int], keep: bool) -> Tensor:
    return _reversed(x).reduce(ttir.Argmax, dims, keep)


def logsumexp(x: Tensor, dims: Sequence[int], keep: bool) -> Tensor:
    peak = x.max(dims, keep=True).widen()
    peak = where(isinf(peak), 0, peak)
    total = log(exp(x.widen() - peak).sum(dims, keep))
    return total + peak.reshape(*total.shape)


# These reduce in the type of their result.
ACCUMULATIONS: dict[Any, Reduction] = {
    (aten.sum.default, aten.sum.dim_IntList): _by(ttir.Sum),
    (aten.mean.default, aten.mean.dim): _by(ttir.Mean),
    (aten.prod.default, aten.prod.dim_int): _by(ttir.Prod),
    (aten.amax, aten.max.default): _by(ttir.Max),
    (aten.amin, aten.min.default): _by(ttir.Min),
    aten.logsumexp.default: logsumexp,
}
PRIMITIVES = {prims.sum: ttir.Sum, prims.prod: ttir.Prod, prims.amax: ttir.Max, prims.amin: ttir.Min}


def accumulate(reduction: Reduction, call: Call, x: Tensor, dims: Dims = None, keep: bool = False, **_: Any) -> Tensor:
    return reduction(x.to(call.dtype), axes_of(x, dims), keep)


def quantify(op: type[TableOp], call: Call, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    return x.to(BOOL).reduce(op, () if dims == [] else axes_of(x, dims), keep)


def extreme(op: type[TableOp], search: Reduction, call: Call, x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    return [x.reduce(op, axes_of(x, dim), keep), search(x, axes_of(x, dim), keep)]


lowers_each(ACCUMULATIONS, accumulate)
lowers_each(PRIMITIVES, lambda op, call, x, dims, **_: x.to(call.dtype).reduce(op, dims))
lowers(aten.any.default, aten.any.dim, aten.any.dims, aten._is_any_true)(partial(quantify, ttir.ReduceOr))
lowers(aten.all.default, aten.all.dim, aten.all.dims, aten._is_all_true)(partial(quantify, ttir.ReduceAnd))
lowers(aten.argmax)(lambda call, x, dim, keep: x.reduce(ttir.Argmax, axes_of(x, dim), keep))
lowers(aten.argmin)(lambda call, x, dim, keep: _argmin(x, axes_of(x, dim), keep))
lowers(aten.max.dim)(partial(extreme, ttir.Max, _by(ttir.Argmax)))
lowers(aten.min.dim)(partial(extreme, ttir.Min, _argmin))


def moments(x: Tensor, dims: Sequence[int], correction: Number = 0) -> tuple[Tensor, Tensor]:
    """The variance and the mean, with their dimensions kept. Two passes, so that nothing cancels."""
    x = x.widen()
    mean = x.mean(dims, keep=True)
    centred = x - mean
    count = math.prod(x.shape[dim] for dim in dims)
    freedom = maximum(full((), count, x.dtype) - correction, 0) if is_symbolic(count) else max(count - correction, 0)
    return (centred * centred).sum(dims, keep=True) / freedom, mean


def dispersion(root: bool, call: Call, x: Tensor, dims: Dims, correction: Number | None, keepdim: bool = False) -> Any:
    variance, mean = moments(x, axes_of(x, dims), 1 if correction is None else correction)
    results = [each.reshape(*call.shape) for each in (sqrt(variance) if root else variance, mean)]
    return results if len(call.results) == 2 else results[0]


lowers(aten.var.correction, aten.var.dim, aten.var_mean.correction, aten.var_mean.dim)(partial(dispersion, False))
lowers(aten.std.correction, aten.std.dim, aten.std_mean.correction, aten.std_mean.dim)(partial(dispersion, True))
lowers(prims.var)(lambda call, x, dims, correction, **_: moments(x, dims, correction)[0].reshape(*call.shape))


def norm(x: Tensor, order: Number, dims: Sequence[int], keep: bool = False) -> Tensor:
    x = x.widen()
    if order == 0:
        return x.ne(0).to(x.dtype).sum(dims, keep)
    if math.isinf(order):
        return abs(x).reduce(ttir.Max if order > 0 else ttir.Min, dims, keep)
    if order == 1:
        return abs(x).sum(dims, keep)
    return sqrt((x * x).sum(dims, keep)) if order == 2 else power(power(abs(x), order).sum(dims, keep), 1 / order)


@lowers(aten.linalg_vector_norm)
def vector_norm(call: Call, x: Tensor, order: Number, dims: Dims, keep: bool, **_: Any) -> Tensor:
    return norm(x.to(call.dtype), order, axes_of(x, dims), keep)


def as_vector(x: Tensor) -> Tensor:
    """ATen takes a 0-dimensional tensor for a vector wherever it asks for a dimension."""
    return x if x.rank else x.reshape(1)


def scan(op: type[TableOp], call: Call, x: Tensor, dim: int, **_: Any) -> Tensor:
    return apply(op, x.to(call.dtype), dim=dim % x.rank) if x.rank else x


lowers(aten.cumsum.default)(partial(scan, ttir.Cumsum))
lowers(aten.cumprod.default)(partial(scan, ttir.Cumprod))


@lowers(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(call: Call, x: Tensor, dim: int) -> Tensor:
    total = as_vector(x).widen()
    for step in doubling_steps(total.shape[dim]):
        earlier = total.pad({dim: (step, -step)}, -math.inf)
        high, low = maximum(total, earlier), minimum(total, earlier)
        total = where(isinf(high), high, high + log1p(exp(low - high)))
    return total.reshape(*x.shape)


def running_extreme(is_least: bool, call: Call, x: Tensor, dim: int) -> list[Tensor]:
    if not (values := as_vector(x)).size:
        return [x, x.to(I64)]
    dim %= values.rank
    places = apply(host.RunningArgmax, _reversed(values) if is_least else values, dtype=I64, dim=dim)
    return [each.reshape(*x.shape) for each in (apply(ttir.Gather, values, places, dim=dim), places)]


lowers(aten.cummax.default)(partial(running_extreme, False))
lowers(aten.cummin.default)(partial(running_extreme, True))


def sort_along(x: Tensor, dim: int, descending: bool = False) -> list[Tensor]:
    """The values in order and where they came from."""
    x = as_vector(x)
    return apply_all(ttir.Sort, [x], x.dtype, I64, dim=dim % x.rank, descending=descending, stable=True)


def ranked(call: Call, x: Tensor, dim: int, descending: bool, *span: int) -> list[Tensor]:
    """The sorted values and their indices. ``span`` is the first place and the count, to take only some."""
    return [(each.narrow(dim, *span) if span else each).reshape(*call.shape) for each in sort_along(x, dim, descending)]


lowers(aten.sort.default, aten.sort.stable)(lambda call, x, dim, descending, **_: ranked(call, x, dim, descending))
lowers(aten.topk)(lambda call, x, k, dim, largest, _sorted: ranked(call, x, dim, largest, 0, k))
lowers(aten.kthvalue.default)(lambda call, x, k, dim, _keep: ranked(call, x, dim, False, k - 1, 1))


def median(skips_nan: bool, call: Call, x: Tensor, dim: int | None = None, _keep: bool = False) -> Any:
    """The lower of two middle values."""
    x, along = (x.reshape(x.size), 0) if dim is None else (as_vector(x), dim)
    if not x.size:
        return x.mean()
    numbers = (~isnan(x)).to(I64).sum(along, keep=True)
    middle = (numbers - 1) / 2
    place = middle if skips_nan else where(numbers < x.shape[along], numbers, middle)  # NaN is sorted last
    ordered = sort_along(x, along)
    found = [apply(ttir.Gather, each, place, dim=along % x.rank).reshape(*call.shape) for each in ordered]
    return found[0] if dim is None else found


lowers(aten.median.default, aten.median.dim)(partial(median, False))
lowers(aten.nanmedian.default, aten.nanmedian.dim)(partial(median, True))
