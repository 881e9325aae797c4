"""A kernel as one expression of its loops' variables.

A tile in registers cannot be read at any index, as scratch memory can. So a stage is never stored: each load of it
becomes its formula at those indices, and a reduction becomes a `FOLD`. Equal expressions are one object, and reductions
of one extent share a variable. So a row that fits one tile is loaded once, however many stages read it.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import NamedTuple

from tilewright.dtypes import BOOL, Size
from tilewright.loops.affine import ZERO, Affine, reindex, variable, variables
from tilewright.loops.expr import (
    CHECK,
    GUARD,
    LOAD,
    POSITION,
    Access,
    Expr,
    Storage,
    constant,
    guard,
    make,
    position,
    rewrite,
    select,
    substitute,
)
from tilewright.loops.kernel import FusedKernel
from tilewright.loops.sizes import at_least, ceildiv

# Two more kinds of expression, and what each holds in `Expr.data`. A `CHECK` here gives its second argument as it is.
READ = "read"  # a Read; an argument, if any, is added to its offset
FOLD = "fold"  # a Fold, of its argument


class Read(NamedTuple):
    storage: Storage
    offset: Affine
    #: Where any of these is negative, it reads nothing and gives 0.
    margins: tuple[Affine, ...] = ()


class Fold(NamedTuple):
    combiner: str
    loops: tuple[int, ...]
    #: As for a `Nest`.
    tf32: bool = False


class Loop(NamedTuple):
    extent: Size
    #: Of its tile.
    size: int = 1

    @property
    def is_whole(self) -> bool:
        return at_least(self.size, self.extent)

    @property
    def steps(self) -> Size:
        return 1 if self.is_whole else ceildiv(self.extent, self.size)


class Formula(NamedTuple):
    body: Expr
    #: By their variables' numbers. The result's come first.
    loops: Sequence[Loop]
    #: For a stage's position and one of its dimensions, the loop that this has become.
    origins: dict[tuple[int, int], int]


class FreeLoops(dict[Expr, frozenset[int]]):
    """For each expression, the loops that its value varies with."""

    def __missing__(self, expr: Expr) -> frozenset[int]:
        indices = (
            (expr.data.offset, *expr.data.margins) if expr.op == READ else [expr.data] * (expr.op in (POSITION, GUARD))
        )
        found = frozenset().union(*map(self.__getitem__, expr.args), *(index.variables for index in indices))
        self[expr] = found = found.difference(expr.data.loops if expr.op == FOLD else ())
        return found


def _margins(access: Access) -> tuple[Affine, ...]:
    """The tests that keep a load inside its buffer. Those of single dimensions are the same for a whole vector."""
    ranges = list(zip(access.indices, access.array.shape, strict=True))
    if access.start or access.array.size != math.prod(access.array.shape):
        ranges.append((access.offset, access.array.size))
    sides = (side for index, size in ranges for side in (index, size - 1 - index))
    return tuple(dict.fromkeys(side for side in sides if not at_least(side.bounds[0])))


def with_reads(body: Expr) -> Expr:
    """A tile computes both sides of a guard. So what is under one is made safe by itself, for any indices."""

    @cache
    def visit(expr: Expr, margins: tuple[Affine, ...]) -> Expr:
        if expr.op == GUARD:
            inside, outside = (
                visit(expr.args[0], (*margins, expr.data)),
                visit(expr.args[1], (*margins, -1 - expr.data)),
            )
            is_implied = inside.op == READ and expr.data in inside.data.margins and outside is constant(0, expr.dtype)
            return inside if is_implied else guard(expr.data, inside, outside)
        args = tuple(visit(arg, margins) for arg in expr.args)
        if expr.op == CHECK:
            is_fine = reduce(lambda holds, margin: guard(margin, holds, constant(True, BOOL)), margins, args[0])
            return make(CHECK, (is_fine, select(args[0], args[1], 0)), expr.dtype, expr.data)
        if expr.op != LOAD:
            return make(expr.op, args, expr.dtype, expr.data)
        storage, offset = expr.data.array.storage, expr.data.offset
        if args and margins:
            args, offset = ((position(offset) + args[0]).maximum(0).minimum(storage.size - 1),), ZERO
        return make(READ, args, expr.dtype, Read(storage, offset, _margins(expr.data) if margins and not args else ()))

    return visit(body, ())


def formula_of(kernel: FusedKernel, tile: Callable[[int, int], int] = lambda stage, dim: 1) -> Formula:
    """``tile`` gives the size of a stage's tile along a dimension."""
    last, made = len(kernel.stages) - 1, {stage.result.storage: n for n, stage in enumerate(kernel.stages)}
    shape = kernel.result.shape
    loops = [Loop(extent, tile(last, dim)) for dim, extent in enumerate(shape)]
    origins = {(last, dim): dim for dim in range(len(shape))}
    # A reduction that has results within a row cannot take one of the result's loops, so then none does.
    has_inner = any(stage.combiner and len(stage.shape) > kernel.shared for stage in kernel.stages)
    first_shared = len(shape) if has_inner else kernel.shared

    def loop_for(stage: int, dim: int, taken: set[int]) -> int:
        wanted = Loop(kernel.stages[stage].extents[dim], tile(stage, dim))
        number = next((n for n in range(first_shared, len(loops)) if loops[n] == wanted and n not in taken), len(loops))
        loops[number : number + 1] = [wanted]
        origins.setdefault((stage, dim), number)
        taken.add(number)
        return number

    @cache
    def element(stage: int, indices: tuple[Affine, ...]) -> Expr:
        nest, taken = kernel.stages[stage], {number for index in indices for number in index.variables}
        own = tuple(loop_for(stage, dim, taken) for dim in range(len(nest.shape), len(nest.extents)))
        values = (*indices, *(variable(number, loops[number].extent) for number in own))
        body = rewrite(substitute(nest.body, dict(enumerate(values))), expand)
        return make(FOLD, (body,), body.dtype, Fold(nest.combiner, own, nest.tf32)) if nest.combiner else body

    def expand(expr: Expr) -> Expr:
        if expr.op != LOAD or (stage := made.get(expr.data.array.storage)) is None:
            return expr
        return element(stage, reindex(expr.data.indices, expr.data.array.shape, kernel.stages[stage].shape))

    return Formula(with_reads(element(last, variables(shape))), loops, origins)
