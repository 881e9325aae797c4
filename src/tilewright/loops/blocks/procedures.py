"""The kernels that a nest cannot say, written directly as blocks: scatters and assertions."""

import math
from collections.abc import Callable
from typing import Any

from xdsl.dialects.builtin import StringAttr

from tilewright.dtypes import BOOL, I32, INDEX, DType, Shape
from tilewright.ir import shapes
from tilewright.ir.definition import FLAG, TEXT
from tilewright.ir.digest import DIGEST, digest
from tilewright.ir.functions import in_place_tags
from tilewright.ir.locations import at
from tilewright.ir.text import to_text
from tilewright.loops.affine import ZERO, flatten, unflatten, variables
from tilewright.loops.blocks.formula import Loop, with_reads
from tilewright.loops.blocks.tiles import TileCode
from tilewright.loops.expr import (
    CHECK,
    Array,
    Expr,
    affines,
    arithmetic_op,
    check,
    constant,
    guard,
    loads,
    position,
    select,
    substitute,
    walk,
)
from tilewright.loops.kernel import CHECKS
from tilewright.loops.lower.indexing import checked
from tilewright.loops.lower.scatters import COMBINES
from tilewright.loops.lower.sorts import sort_key
from tilewright.loops.lower.table import Indices, NestBuilder
from tilewright.loops.nest import new_array
from tilewright.loops.sizes import at_least, typical_extent

_TILE = 512
_FEW_UPDATES = 512  # up to which each is compared with all the later ones


def _call(b: NestBuilder, label: str, code: TileCode, operands: list[Array], *results: Array) -> None:
    """A result starts as the first operand."""
    function = code.function(label, tags=in_place_tags(len(results), len(operands) + len(results)))
    function.attributes[DIGEST] = TEXT.encode(key := digest(to_text(function)))
    function.attributes |= {} if results else {CHECKS: FLAG.encode(True)}
    function.sym_name = StringAttr(name := f"{label}_{key[:12]}")
    b.call(name, lambda: function, operands, *results)


def assertion(b: NestBuilder, condition: Array, *, message: str) -> Array:
    code, holds = TileCode([condition.storage], [], []), condition.at()
    code.value(with_reads(check(holds, holds, message + at(b.op.location))))
    _call(b, "assert", code, [condition])
    return condition


def _write(
    b: NestBuilder, start: Array, shape: Shape, update: Callable[[Indices], tuple[Expr, Expr]], how: str | None
) -> Array:
    """``update`` gives an offset, which is negative where there is nothing to write, and a value."""
    policy: Any = b.policy
    offset, value = map(policy.expand, update(variables(shape)))
    reads = list(dict.fromkeys(x.data.array.storage for each in (offset, value) for x in loads(each)))
    loops, result, room = list[Loop](), new_array(start.shape, start.dtype), _TILE
    for extent in reversed(shape):
        loops.insert(0, Loop(extent, min(room, 1 << (typical_extent(extent) - 1).bit_length())))
        room //= loops[0].size
    code = TileCode([new_array(start.shape, start.dtype).storage, *reads, result.storage], loops, range(len(shape)))
    offsets, values = (code.value(with_reads(each)) for each in (offset, value))
    mask = code.mask(range(len(shape)), code.compare("sge", offsets, 0))
    offsets = code.spread(offsets, code.axes(range(len(shape))))
    code.scatter(result.storage, offsets, values, mask, how and arithmetic_op(how, start.dtype))
    _call(b, f"scatter_{how or 'last'}", code, [start, *(each.flat for each in reads)], result)
    return result


def _atomic_type(dtype: DType) -> DType:
    return dtype.widened if dtype.is_float or dtype.bits >= I32.bits else I32


def _ordered(x: Expr, how: str) -> Expr:
    """An integer in the same order, for a float. NaN wins."""
    return select(x.ne(x), (key := sort_key(x)).dtype.lowest + 1, key) if how == "min" else sort_key(x)


def _unordered(key: Expr, dtype: DType) -> Expr:
    return select(key < 0, -abs(key).bitcast(dtype), key.bitcast(dtype))


def scatter(b: NestBuilder, x: Array, indices: Array, source: Array, *, dim: int, scatter_reduce_type: str) -> Array:
    """Updates are atomic, or else all but the last for each place are dropped. The indices are checked first."""
    if not indices.size:
        return x
    dim, how = shapes.axis(dim, len(x.shape)), COMBINES.get(scatter_reduce_type)
    before, count, after, size = indices.shape[:dim], indices.shape[dim], indices.shape[dim + 1 :], x.shape[dim]
    is_by_slices = all(n <= dim for index in affines(b.formula(indices)) for n in index.variables)
    outer, inner = math.prod(before), math.prod(after)

    def whole(i: Indices) -> Indices:
        return *unflatten(i[0], before), i[1], *unflatten(i[2], after)

    def own(i: Indices) -> Expr:
        return targets.at(i[0], i[1], ZERO if is_by_slices else i[2])

    def offset(i: Indices) -> Expr:
        first, step = position(flatten(whole((i[0], ZERO, i[2])), x.shape)), math.prod(x.shape[dim + 1 :])
        return select(own(i) < 0, -1, first + own(i).to(INDEX) * step)

    def target(i: Indices) -> Expr:
        return checked(b, index := indices.at(*whole(i)), size, index.to(I32))

    targets = b.map((outer, count, 1 if is_by_slices else inner), target)
    formula = b.formula(source)
    formula = source.at(*variables(source.shape)) if any(each.op == CHECK for each in walk(formula)) else formula
    dtype, shape = _atomic_type(x.dtype) if how or x.dtype is BOOL else x.dtype, (outer, count, inner)

    def value(i: Indices) -> Expr:
        return substitute(formula, dict(enumerate(whole(i)))).to(dtype)

    if how == "mul":
        return b.cast(_multiplied(b, b.cast(x, dtype), indices.shape, dim, own, value), b.dtype)
    if how in ("max", "min") and dtype.is_float:
        keys = b.map(x.shape, lambda i: _ordered(x.at(*i).to(dtype), how))
        keys = _write(b, keys, shape, lambda i: (offset(i), _ordered(value(i), how)), how)
        return b.map(x.shape, lambda i: _unordered(keys.at(*i), dtype).to(b.dtype))
    targets = targets if how else _last_only(b, targets, size)
    return b.cast(_write(b, b.cast(x, dtype), shape, lambda i: (offset(i), value(i)), how), b.dtype)


def _last_only(b: NestBuilder, targets: Array, size: int) -> Array:
    """With -1 for each update that a later one overwrites."""
    outer, count, inner = targets.shape
    if count == 1:
        return targets
    if at_least(_FEW_UPDATES, count):

        def rival(i: Indices, r: Indices) -> Expr:
            return select(targets.at(i[0], r[0], i[2]).eq(targets.at(*i)), position(r[0]).to(I32), 0)

        last = b.reduce(targets.shape, (count,), "max", rival)
    else:

        def place(i: Indices) -> Expr:
            return position(i[0] * size * inner + i[2]) + targets.at(*i).to(INDEX) * inner

        blank = b.map((outer, size, inner), lambda _: constant(0, I32))
        winners = _write(b, blank, targets.shape, lambda i: (place(i), position(i[1]).to(I32)), "max")
        last = b.map(targets.shape, lambda i: winners.at_offset(ZERO, place(i)))
    return b.map(targets.shape, lambda i: select(last.at(*i).eq(position(i[1]).to(I32)), targets.at(*i), -1))


def _multiplied(
    b: NestBuilder,
    x: Array,
    shape: Shape,
    dim: int,
    target: Callable[[Indices], Expr],
    value: Callable[[Indices], Expr],
) -> Array:
    """No atomic op multiplies, so each element looks at every update along its dimension."""

    def factor(i: Indices, r: Indices) -> Expr:
        update = flatten(i[:dim], shape[:dim]), r[0], flatten(i[dim + 1 :], shape[dim + 1 :])
        found = select(target(update).eq(position(i[dim]).to(I32)), value(update), 1)
        for other in (each for each in range(len(shape)) if each != dim):
            found = guard(shape[other] - 1 - i[other], found, constant(1, x.dtype))
        return found

    factors = b.reduce(x.shape, (shape[dim],), "mul", factor)
    return b.map(x.shape, lambda i: x.at(*i) * factors.at(*i))
