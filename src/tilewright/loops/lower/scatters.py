"""Writes at indices that are data. Updates apply in order, so repeated indices combine, or the last one wins."""

import math

from tilewright.dtypes import BOOL, I32, INDEX, U64, DType, Size
from tilewright.ir import shapes, ttir
from tilewright.loops.affine import ZERO, Affine, flatten, unflatten, variables
from tilewright.loops.expr import (
    CHECK,
    LOAD,
    Array,
    Expr,
    affines,
    arithmetic_op,
    call,
    loads,
    position,
    substitute,
    walk,
)
from tilewright.loops.lower.indexing import checked
from tilewright.loops.lower.procedure import procedure, working_type
from tilewright.loops.lower.table import Indices, NestBuilder, lowers
from tilewright.loops.nest import new_array
from tilewright.loops.scopes import Values
from tilewright.loops.sizes import ceildiv, modest, typical_extent
from tilewright.loops.spans import Span, each_step

COMBINES = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_TASK_BYTES = 1 << 16
_BYTES_PER_TEST = 128  # of a slice, that pay for one more task to look at its index
_FEWEST_COLUMNS = 16


def _values(b: NestBuilder, source: Array, dtype: DType, may_fail: bool) -> Expr:
    """The source's formula, so that a lookup or a broadcast is never stored."""
    formula = b.formula(source).to(dtype)
    # Only a nest's math is spelled out in vectors.
    is_unfit = any(x.op.startswith("math.") or (x.op == LOAD and x.dtype is BOOL) for x in walk(formula))
    if is_unfit or (not may_fail and any(expr.op == CHECK for expr in walk(formula))):
        return b.cast(source, dtype).at(*variables(source.shape))
    return formula


def _parts(b: NestBuilder, outer: Size, count: Size, slice_bytes: Size) -> int:
    """Into how many tasks the work for one outer index is worth cutting."""
    wanted = ceildiv(b.policy.fewest_tasks, modest(outer))
    return max(min(wanted, typical_extent(count * slice_bytes) // _TASK_BYTES), 1)


@lowers(ttir.Scatter)
def scatter(b: NestBuilder, x: Array, indices: Array, source: Array, *, dim: int, scatter_reduce_type: str) -> Array:
    """Where an index is the same along a whole slice, vectors update it, and each task has a range of the slices.

    Otherwise each task has some of the columns. The indices are checked first, so that a failure writes nothing.
    """
    if not indices.size:
        return x
    dim, how = shapes.axis(dim, len(x.shape)), COMBINES.get(scatter_reduce_type)
    dtype = working_type(x.dtype) if how or x.dtype is BOOL else x.dtype
    combiner = how and arithmetic_op("max" if x.dtype is BOOL and how == "add" else how, dtype)
    before, count, after, size = indices.shape[:dim], indices.shape[dim], indices.shape[dim + 1 :], x.shape[dim]
    outer, inner = math.prod(before), math.prod(after)
    varying = {number for index in affines(b.formula(indices)) for number in index.variables}
    by_slices = after == x.shape[dim + 1 :] and inner != 1 and all(number <= dim for number in varying)

    def at(row: Affine, along: Affine, column: Affine) -> Indices:
        return *unflatten(row, before), along, *unflatten(column, after)

    def target(i: Indices) -> Expr:
        return checked(b, index := indices.at(*at(*i)), size, index.to(I32))

    targets = b.map((outer, count, 1 if by_slices else inner), target)
    values, result = _values(b, source, dtype, may_fail=not loads(b.formula(x))), new_array(x.shape, dtype)
    parts = _parts(b, outer, count, inner * dtype.bytes)
    if by_slices:
        parts = min(parts, typical_extent(inner) * dtype.bytes // _BYTES_PER_TEST + 1)
    else:
        width = ceildiv(typical_extent(inner), parts * _FEWEST_COLUMNS) * _FEWEST_COLUMNS
        parts = ceildiv(inner, width)
    label, reads = f"scatter_{scatter_reduce_type}", [targets.storage, *(x.data.array.storage for x in loads(values))]
    with procedure(b, label, [outer, parts], reads, result, b.cast(x, dtype)) as (code, (row, part)):

        def update(number: Affine, place: Expr, column: Affine) -> None:
            offset = flatten(at(row, code.place(place, size), column), x.shape)
            value = substitute(values, dict(enumerate(at(row, number, column))))
            code.write(result, offset, call(combiner, code.read(result, offset), value) if combiner else value)

        def one_slice(number: Affine) -> None:
            place, share = targets.at(row, number, ZERO), ceildiv(size, parts)
            past = place.to(INDEX) - position(part * share)

            def whole() -> None:
                code.vectors(Span.whole(inner), dtype, lambda column: update(number, place, column))

            whole() if parts == 1 else code.choose(past.to(U64) < share, whole)

        def elements(number: Affine) -> None:
            def one(column: Affine, _: int, carried: Values) -> Values:
                update(number, targets.at(row, number, column), column)
                return carried

            each_step(code, Span.whole(inner).tile(code, width, part), 1, one, [])

        code.repeat(count, one_slice if by_slices else elements)
    return b.cast(result, b.dtype)
