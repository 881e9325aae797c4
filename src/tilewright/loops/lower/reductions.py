"""The one template for reductions."""

import math
from collections.abc import Sequence

from tilewright.dtypes import BOOL
from tilewright.ir import shapes, ttir
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.loops.affine import ZERO
from tilewright.loops.expr import WITHIN, Array, Expr, arithmetic_op, constant, guard
from tilewright.loops.lower.table import Indices, NestBuilder, lowers
from tilewright.loops.nest import identity
from tilewright.loops.sizes import at_least, ceildiv, typical

OPERATIONS = {
    ttir.Sum: "add",
    ttir.Prod: "mul",
    ttir.Max: "max",
    ttir.Min: "min",
    ttir.ReduceAnd: "and",
    ttir.ReduceOr: "or",
}
# A longer run is reduced as a tree, which keeps a sum accurate and gives the threads separate pieces. A run that is
# contiguous is spread over vector lanes, so it can be longer for the same error.
_LONGEST_RUN = 256
_LONGEST_CONTIGUOUS_RUN = 4096
_PIECES, _STEP = 64, 32  # of a run whose length comes at run time


def _at_once(b: NestBuilder, x: Array, dims: Sequence[int], how: str) -> Array:
    kept = [dim for dim in range(len(x.shape)) if dim not in dims]
    order = [*kept, *dims]

    def term(i: Indices, r: Indices) -> Expr:
        return x.at(*((*i, *r)[order.index(dim)] for dim in range(len(order))))

    result = b.reduce(tuple(x.shape[dim] for dim in kept), tuple(x.shape[dim] for dim in dims), how, term)
    return result.reshape(*shapes.reduction(x.shape, keep_dim=True, dim_arg=dims))


def _run_length(size: int, longest: int) -> int:
    even = (n for n in range(min(longest, size), longest // 4, -1) if size % n == 0 and n % 16 == 0)
    return next(even, min(longest, size))


def _in_pieces(b: NestBuilder, x: Array, dim: int, count: int, run: int, how: str) -> Array:
    """Shortens one dimension to so many elements, by reducing each run of it."""
    size = x.shape[dim]
    rest = constant(identity(arithmetic_op(how, x.dtype), x.dtype), x.dtype)

    def term(i: Indices, r: Indices) -> Expr:
        index = i[dim] * run + r[0]
        return guard(size - 1 - index, x.at(*i[:dim], index, *i[dim + 1 :]), rest)

    return b.reduce(shapes.with_size(x.shape, dim, count), (run,), how, term)


def _in_runs(b: NestBuilder, x: Array, dim: int, run: int, how: str) -> Array:
    """For a fixed size. What is left after the whole runs is reduced apart, so that no element needs a test."""
    count, left = divmod(x.shape[dim], run)
    whole = _in_pieces(b, x, dim, count, run, how)
    if not left:
        return whole
    shape = shapes.with_size(x.shape, dim, 1)
    rest = b.reduce(shape, (left,), how, lambda i, r: x.at(*i[:dim], r[0] + count * run, *i[dim + 1 :]))
    return b.map(
        shapes.with_size(x.shape, dim, count + 1),
        lambda i: guard(count - 1 - i[dim], whole.at(*i), rest.at(*i[:dim], ZERO, *i[dim + 1 :])),
    )


def _merge_neighbours(x: Array, dims: Sequence[int]) -> tuple[Array, list[int]]:
    """The array with each run of reduced dimensions, and of kept ones, as one."""
    runs: list[tuple[bool, int]] = []
    for dim, size in enumerate(x.shape):
        if size != 1:
            runs.append((dim in dims, size * (runs.pop()[1] if runs and runs[-1][0] == (dim in dims) else 1)))
    return x.reshape(*(size for _, size in runs)), [dim for dim, (reduced, _) in enumerate(runs) if reduced]


def reduce_along(b: NestBuilder, x: Array, dims: Sequence[int], how: str) -> Array:
    if is_symbolic(count := math.prod(x.shape[dim] for dim in dims)):
        # Its loops keep the sum accurate, so it is cut only to give the threads work.
        if typical(x.size // count) < b.policy.fewest_tasks and not at_least(_LONGEST_CONTIGUOUS_RUN, count):
            x, dims = _merge_neighbours(x, dims)
            dim = max(dims, key=lambda dim: typical(x.shape[dim]))
            x = _in_pieces(b, x, dim, _PIECES, ceildiv(x.shape[dim], _PIECES * _STEP) * _STEP, how)
        return _at_once(b, x, dims, how)
    if x.size and b.formula(x).op == WITHIN:  # in one piece, it can stop where its row ends
        return _at_once(b, x, dims, how)
    while x.size and math.prod(x.shape[dim] for dim in dims) > _LONGEST_RUN:
        merged, merged_dims = _merge_neighbours(x, dims)
        longest = _LONGEST_CONTIGUOUS_RUN if merged_dims[-1] == len(merged.shape) - 1 else _LONGEST_RUN
        if math.prod(merged.shape[dim] for dim in merged_dims) <= longest:
            break
        run = _run_length(merged.shape[merged_dims[-1]], longest)
        x, dims = _in_runs(b, merged, merged_dims[-1], run, how), merged_dims
    return _at_once(b, x, dims, how)


@lowers(*OPERATIONS)
def reduction(b: NestBuilder, x: Array, *, keep_dim: bool, dim_arg: Sequence[int] | None) -> Array:
    how = OPERATIONS[type(b.op)]  # type: ignore[index]
    dims = list(shapes.axes(dim_arg, len(x.shape)))
    x = b.cast(x, BOOL if how in ("and", "or") else x.dtype.widened)
    return b.cast(reduce_along(b, x, dims, how), b.dtype).reshape(*b.shape)
