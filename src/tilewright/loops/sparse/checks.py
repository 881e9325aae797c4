"""Looks over a caller's indices: whether they can be trusted, and whether they are in order."""

import math
from functools import partial

from tilewright.dtypes import I32, I64, INDEX, U32, U64, Size
from tilewright.ir.locations import at
from tilewright.loops.affine import ZERO, Affine, variable
from tilewright.loops.expr import Array, Expr, check, constant, select
from tilewright.loops.lower.procedure import Procedure
from tilewright.loops.lower.table import NestBuilder
from tilewright.loops.nest import new_array
from tilewright.loops.sparse.stored import MOST_TASKS, SparseArray, index, index_at, sparse_procedure, tasks_for
from tilewright.loops.sparse.terms import fold_range
from tilewright.loops.vector_code import LANE
from tilewright.runtime.encoding import COMPRESSED, DENSE, POSITIONS, SINGLETON
from tilewright.runtime.status import Status

_LANES = 32


def require_that(code: Procedure, holds: Expr, failure: str | Status) -> None:
    """The kernel runs on all the same, and the call stops after it."""
    code.emit_here(check(holds, index(0), failure))


def part_of(count: Expr, task: Affine, tasks: Size) -> tuple[Expr, Expr]:
    return count * index(task) / tasks, count * index(task + 1) / tasks


def vector_at(code: Procedure, array: Array, first: Expr, lanes: int) -> Expr:
    return array.at_offset(code.place(first) + variable(LANE, lanes))


def _unsigned(x: Expr) -> Expr:
    """A negative index becomes too large."""
    return x.bitcast(U64) if x.dtype.bits == 64 else x.to(I32).bitcast(U32)


def _room_below(x: SparseArray, number: int) -> Size:
    """For how many of a level's entries the next part has room."""
    role, level = next(each for each in x.encoding.roles if each[1] > number)
    size = x.parts[x.encoding.roles.index((role, level))].size - (role == POSITIONS)
    return size // max(math.prod(each.size(x.shape) for each in x.encoding.levels[number + 1 : level]), 1)


def validate(b: NestBuilder, x: SparseArray) -> Array:
    """Fails the call unless all of its indices stay within its arrays and its shape."""
    tasks, done = tasks_for(sum(each.size for each in x.parts[:-1]) // 4), new_array((MOST_TASKS,), I32)
    what, count = f"a sparse tensor of shape {list(x.shape)}{at(b.op.location)}", index(1)
    with sparse_procedure(b, "check", [tasks], [x], [], [done]) as (code, (task,)):

        def falls(positions: Array, first: Expr, lanes: int) -> Expr:
            return (vector_at(code, positions, first, lanes) > vector_at(code, positions, first + 1, lanes)).to(I32)

        def coordinate(coordinates: Array, first: Expr, lanes: int) -> Expr:
            return _unsigned(vector_at(code, coordinates, first, lanes))

        for number, level in enumerate(x.encoding.levels):
            if level.kind == DENSE:
                count *= level.size(x.shape)
                continue
            if level.kind == COMPRESSED:
                positions, mine = x.positions(number), part_of(count, task, tasks)
                fall = fold_range(code, *mine, _LANES, "arith.ori", partial(falls, positions), constant(0, I32))
                require_that(code, fall.eq(0), f"{what} has positions that decrease")
                require_that(code, positions.at(ZERO).eq(0), f"{what} has positions that do not start at 0")
                count = index_at(positions, count)
            coordinates = x.coordinates(number)
            room = index(coordinates.size).minimum(_room_below(x, number))
            require_that(code, count.to(U64) <= room.to(U64), f"{what} has positions past the end of its entries")
            count, own = code.known(count.to(U64).minimum(room.to(U64)).to(INDEX)), partial(coordinate, coordinates)
            if coordinates.size:
                start = _unsigned(constant(0, coordinates.dtype))
                most = fold_range(code, *part_of(count, task, tasks), _LANES, "arith.maxui", own, start)
                is_within = (most.to(U64) < level.size(x.shape)) | count.eq(0)
                require_that(code, is_within, f"{what} has an index that is out of range along dimension {level.dim}")
        code.write(done, task, constant(0, I32))
    return done


def disorder(b: NestBuilder, x: SparseArray) -> Array:
    """How many entries fail to come after the one before, apart from those that start their parent's run."""
    tasks, found = tasks_for(sum(each.size for each in x.parts[:-1])), new_array((MOST_TASKS,), I64)
    levels, counts, total = x.encoding.levels, x.counts(), constant(0, I64)
    with sparse_procedure(b, "look", [tasks], [x], [], [found]) as (code, (task,)):

        def is_late(first: int, place: Expr, lanes: int) -> Expr:
            """The coordinates of a compressed level, and of the singleton levels below it, count together."""
            own, before = (vector_at(code, x.coordinates(first), place - back, lanes) for back in (0, 1))
            is_last = levels[first + 1 : first + 2] == () or levels[first + 1].kind != SINGLETON
            return own <= before if is_last else (own < before) | (own.eq(before) & is_late(first + 1, place, lanes))

        def late(number: int, place: Expr, lanes: int) -> Expr:
            return is_late(number, place, lanes).to(I32)

        def excused(number: int, parent: Expr, _: int) -> Expr:
            first, end = (index_at(x.positions(number), parent + step) for step in (0, 1))
            starts = (first > 0) & (first < end)
            return (starts & is_late(number, select(starts, first, 1), 1)).to(I32)

        def add(number: int, total: Expr) -> list[Expr]:
            (first, end), none = part_of(counts[number + 1] - 1, task, tasks), constant(0, I32)
            all_late = fold_range(code, first + 1, end + 1, _LANES, "arith.addi", partial(late, number), none)
            parents = part_of(counts[number], task, tasks)
            return [
                total + (all_late - fold_range(code, *parents, 1, "arith.addi", partial(excused, number), none)).to(I64)
            ]

        for number in (number for number, level in enumerate(levels) if level.kind == COMPRESSED):
            (total,) = code.when(counts[number + 1] > 1, partial(add, number), total)
        code.write(found, task, total)
    result = new_array((1,), I64)
    with sparse_procedure(b, "total", [1], [], [found.at(ZERO)], [result]) as (code, _):
        (total,) = code.repeat(tasks, lambda task, total: [total + found.at_offset(task)], constant(0, I64))
        code.write(result, ZERO, total)
    return result
