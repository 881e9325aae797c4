"""Running sums, products and maxima. Floats are summed and multiplied in f64."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tilewright.dtypes import F64, I64, DType
from tilewright.ir import host, shapes, ttir
from tilewright.loops.affine import Affine
from tilewright.loops.expr import Array, Expr, arithmetic_op, call, constant, guard, position, select
from tilewright.loops.lower.procedure import State, procedure, working_type
from tilewright.loops.lower.table import NestBuilder, lowers
from tilewright.loops.nest import identity, new_array
from tilewright.loops.sizes import at_least, ceildiv, typical_extent
from tilewright.loops.spans import Span, at_most

_ROWS = 4  # that a task takes at once, since each step waits for the last one's result
_FEWEST_COLUMNS, _MOST_COLUMNS = 16, 1024  # in a task
_PIECES, _LONG_ROW = 16, 1 << 14


class Recurrence(NamedTuple):
    label: str
    start: State
    #: From an element, its place and the state, to the next state. The first of that is the result.
    step: Callable[..., State]
    dtype: DType


def _by_columns(b: NestBuilder, x: Array, how: Recurrence) -> Array:
    """A vector of neighbours at a time, whose state waits in the thread's own memory."""
    (outer, size, inner), result = x.shape, new_array(x.shape, how.dtype)
    wanted = ceildiv(typical_extent(inner), ceildiv(2, typical_extent(outer)) * _FEWEST_COLUMNS) * _FEWEST_COLUMNS
    width = min(wanted, _MOST_COLUMNS)
    with procedure(b, how.label, [outer, ceildiv(inner, width)], [x.storage], result) as (code, (row, block)):
        span, held = Span.whole(inner).tile(code, width, block), [code.local(width, each.dtype) for each in how.start]

        def keep(column: Affine, state: State) -> None:
            for array, value in zip(held, state, strict=True):
                code.write(array, column - span.start, value)

        def advance(place: Affine, column: Affine) -> None:
            before = [code.read(array, column - span.start) for array in held]
            keep(column, state := how.step(x.at(row, place, column), place, *before))
            code.write(result, (row * size + place) * inner + column, state[0].to(how.dtype))

        code.vectors(span, x.dtype, lambda column: keep(column, how.start))
        code.repeat(size, lambda place: code.vectors(span, x.dtype, lambda column: advance(place, column)))
    return result


def _by_rows(b: NestBuilder, x: Array, how: Recurrence) -> Array:
    """A task with too few rows repeats its last."""
    (outer, size, inner), result, count = x.shape, new_array(x.shape, how.dtype), len(how.start)
    rows = outer * inner
    together = 1 if at_least(_ROWS, rows) else _ROWS
    with procedure(b, how.label, [ceildiv(rows, together)], [x.storage], result) as (code, (task,)):
        own = [at_most(code, task * together + number, Affine(rows - 1), rows) for number in range(together)]

        def advance(place: Affine, *state: Expr) -> State:
            following: list[Expr] = []
            for number, row in enumerate(own):
                offset = (row // inner * size + place) * inner + row % inner
                following += how.step(x.at_offset(offset), place, *state[number * count : (number + 1) * count])
                code.write(result, offset, following[-count].to(how.dtype))
            return following

        code.repeat(size, advance, *[*how.start] * together)
    return result


def _sums_in_pieces(b: NestBuilder, x: Array, how: Recurrence) -> Array:
    """A long row is cut up for the threads. Each piece starts from the sum of those before it."""
    (rows, size, _), result, zero = x.shape, new_array(x.shape, how.dtype), how.start[0]
    run, x = ceildiv(size, _PIECES * _FEWEST_COLUMNS) * _FEWEST_COLUMNS, x.reshape(rows, size)

    def term(row: Affine, place: Affine) -> Expr:
        return guard(size - 1 - place, x.at(row, place).to(zero.dtype), zero)

    sums = b.reduce((rows, _PIECES), (run,), "add", lambda i, r: term(i[0], i[1] * run + r[0]))
    with procedure(b, how.label, [rows, _PIECES], [x.storage, sums.storage], result) as (code, (row, piece)):

        def advance(step: Affine, total: Expr) -> State:
            (total,) = how.step(x.at(row, place := piece * run + step), place, total)
            code.write(result, row * size + place, total.to(how.dtype))
            return [total]

        before = code.repeat(position(piece), lambda other, total: [total + sums.at(row, other)], zero, most=_PIECES)
        code.repeat(position(size - piece * run).minimum(run), advance, *before, most=run)
    return result


def around(x: Array, dim: int) -> Array:
    dim = shapes.axis(dim, len(x.shape))
    return x.reshape(math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :]))


def _scan(b: NestBuilder, x: Array, how: Recurrence) -> Array:
    return (_by_columns if typical_extent(x.shape[2]) >= _ROWS else _by_rows)(b, x, how)


@lowers(ttir.Cumsum, ttir.Cumprod)
def running_total(b: NestBuilder, x: Array, *, dim: int) -> Array:
    name, x = "add" if isinstance(b.op, ttir.Cumsum) else "mul", around(x, dim)
    x = b.cast(x, working_type(x.dtype)) if x.dtype.kind == "bool" else x
    running = F64 if x.dtype.is_float else x.dtype
    combiner = arithmetic_op(name, running)
    start = constant(identity(combiner, running), running)
    how = Recurrence(
        f"scan_{name}", [start], lambda element, _, total: [call(combiner, total, element.to(running))], x.dtype
    )
    rows, size, inner = x.shape
    is_long = name == "add" and inner == 1 and at_least(_ROWS - 1, rows) and not at_least(_LONG_ROW, size)
    return b.cast((_sums_in_pieces if is_long else _scan)(b, x, how), b.dtype).reshape(*b.shape)


@lowers(host.RunningArgmax)
def running_argmax(b: NestBuilder, x: Array, *, dim: int) -> Array:
    x = around(b.cast(x, working_type(x.dtype)), dim)

    def step(element: Expr, place: Affine, where: Expr, best: Expr) -> State:
        wins = (element >= best) | element.ne(element) if x.dtype.is_float else element >= best
        return [select(wins, position(place).to(I64), where), select(wins, element, best)]

    start = [constant(0, I64), constant(x.dtype.lowest, x.dtype)]
    return _scan(b, x, Recurrence("scan_argmax", start, step, I64)).reshape(*b.shape)
