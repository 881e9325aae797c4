"""Works out a formula's terms as its loops are entered: each part as soon as it can be, and so only once."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce

from xdsl.dialects import builtin, vector

from tilewright.dtypes import Size
from tilewright.ir.definition import INT64_ARRAY
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.loops.affine import Affine, variable
from tilewright.loops.code import lanes_of
from tilewright.loops.expr import (
    CONSTANT,
    LOAD,
    POSITION,
    RARELY,
    VALUE,
    Expr,
    call,
    constant,
    loads,
    make,
    rewrite,
    substitute,
    walk,
)
from tilewright.loops.lower.procedure import Procedure, State, known
from tilewright.loops.nest import identity
from tilewright.loops.scopes import Values
from tilewright.loops.spans import Span, each_step
from tilewright.loops.sparse.formula import FOLD, STORED, TOTAL, Fold, variables_in
from tilewright.loops.sparse.stored import index
from tilewright.loops.vector_code import LANE

_LANES = "lanes"  # a kind of expression: the vector of its arguments
_MOST_UNROLLED, _MOST_HELD, _SUMS = 16, 8, 2


def accumulated(combiner: str, total: Expr, term: Expr) -> Expr:
    if (combiner, term.op) == ("arith.addf", "arith.mulf") and term.dtype is total.dtype:
        return call("math.fma", *term.args, total)
    return call(combiner, total, term.to(total.dtype))


def spread(code: Procedure, value: Expr, lanes: int) -> Expr:
    return known(code.spread(code.emit(value), lanes), value.dtype)


def across_lanes(code: Procedure, combiner: str, totals: Sequence[Expr]) -> Expr:
    total = reduce(lambda a, b: call(combiner, a, b), totals)
    return known(code.across_lanes(combiner, code.emit(total)), total.dtype)


def gathered(term: Expr, points: Sequence[Mapping[int, Affine]]) -> Expr:
    """With one of the points in each lane."""

    def by_lanes(expr: Expr) -> Expr:
        is_alike = expr.op not in (LOAD, POSITION) or variables_in(expr).isdisjoint(points[0])
        return expr if is_alike else make(_LANES, tuple(substitute(expr, each) for each in points), expr.dtype)

    return rewrite(term, by_lanes)


def _in_lanes(code: Procedure, elements: Sequence[Expr]) -> Expr:
    value, where = code.spread(code.emit(elements[0]), len(elements)), INT64_ARRAY.encode([builtin.DYNAMIC_INDEX])
    for lane, each in enumerate(elements[1:], 1):
        value = code.pure(
            vector.InsertOp, [code.emit(each), value, code.constant(lane)], value.type, static_position=where
        )
    return known(value, elements[0].dtype)


def has_lanes(expr: Expr) -> bool:
    return LANE in variables_in(expr) or any(each.op == VALUE and lanes_of(each.data) for each in walk(expr))


def _needs_building(expr: Expr) -> bool:
    return any(each.op in (FOLD, _LANES) for each in walk(expr))


def has_fold(expr: Expr) -> bool:
    return any(each.op == FOLD for each in walk(expr))


def fold_range(
    code: Procedure, first: Expr, end: Expr, lanes: int, how: str, term: Callable[[Expr, int], Expr], total: Expr
) -> Expr:
    """Joins ``term(at, lanes)`` to the total for each whole vector of the range, and then for each one that is left."""
    if lanes > 1:
        first, count = code.known(first), code.known((end - first) >> (lanes.bit_length() - 1))

        def vectors(total: Expr) -> State:
            start = spread(code, constant(identity(how, total.dtype), total.dtype), lanes)
            sums = code.between(
                index(0), count, lambda n, x: [accumulated(how, x, term(first + n * lanes, lanes))], start
            )
            return [call(how, total, across_lanes(code, how, sums))]

        (total,), first = code.when(count > 0, vectors, total), first + count * lanes
    return code.between(first, end, lambda at, total: [accumulated(how, total, term(at, 1))], total)[0]


def in_vectors(term: Expr, lanes: int) -> Expr:
    """Each short dense reduction is written out, so that the operand which stays the same is kept in registers."""

    def unrolled(expr: Expr) -> Expr:
        if expr.op != FOLD or len(expr.data.loops) != 1 or has_fold(body := expr.args[0]):
            return expr
        combiner, ((loop, extent),) = expr.data
        if is_symbolic(extent) or extent % lanes or extent > _MOST_HELD * lanes or not _is_contiguous(body, loop):
            return expr
        parts = [substitute(body, {loop: variable(LANE, lanes) + first}) for first in range(0, extent, lanes)]
        sums = (reduce(partial(accumulated, combiner), parts[n::_SUMS]) for n in range(min(_SUMS, len(parts))))
        return make(FOLD, (reduce(partial(call, combiner), sums),), expr.dtype, Fold(combiner, ()))

    return rewrite(term, unrolled) if lanes > 1 else term


def _is_contiguous(term: Expr, loop: int) -> bool:
    return loop in variables_in(term) and all(load.data.offset.stride(loop) in (0, 1) for load in loads(term))


class Terms:
    def __init__(self, code: Procedure, lanes: int) -> None:
        """A dense reduction takes so many of its terms at a time."""
        self._code, self._lanes = code, lanes

    def settled(self, terms: Sequence[Expr], *, keeps_top: bool = False) -> list[Expr]:
        """With each part whose loops have all been entered worked out. A product that is to be summed may be kept."""

        @cache
        def waits_for(expr: Expr) -> frozenset[object]:
            own: set[object] = {expr.op} if expr.op in (STORED, TOTAL) else set()
            if expr.op in (LOAD, POSITION):
                own = {n for n in (expr.data.offset if expr.op == LOAD else expr.data).variables if n < LANE}
            found = frozenset(own).union(*map(waits_for, expr.args))
            return found - {number for number, _ in expr.data.loops} if expr.op == FOLD else found

        @cache
        def settle(expr: Expr, is_kept: bool = False) -> Expr:
            if expr.op in (CONSTANT, VALUE) or (expr.op == RARELY and waits_for(expr)):
                return expr
            args = expr.args if expr.op == RARELY and not _needs_building(expr) else tuple(map(settle, expr.args))
            rebuilt = make(expr.op, args, expr.dtype, expr.data)
            if waits_for(expr) or (is_kept and expr.op == "arith.mulf"):
                return rebuilt
            if expr.op == _LANES:
                return _in_lanes(self._code, args)
            return self._fold(rebuilt) if expr.op == FOLD else self._code.known(rebuilt)

        return [settle(each, keeps_top) for each in terms]

    def _fold(self, expr: Expr) -> Expr:
        code, (term,), (combiner, loops) = self._code, expr.args, expr.data
        start = constant(identity(combiner, expr.dtype), expr.dtype)

        def add(term: Expr, loop: int, at: Affine, total: Expr) -> Expr:
            return code.known(
                accumulated(combiner, total, *self.settled([substitute(term, {loop: at})], keeps_top=True))
            )

        if not loops:
            return across_lanes(code, combiner, [term])
        (loop, extent), *inner = loops
        term = make(FOLD, (term,), expr.dtype, expr.data._replace(loops=tuple(inner))) if inner else term
        width = self._width(extent) if _is_contiguous(term, loop) and not inner and not has_lanes(term) else 1
        if width == 1:
            first = add(term, loop, Affine(), start)
            if not is_symbolic(extent) and extent <= _MOST_UNROLLED:
                return reduce(lambda total, at: add(term, loop, Affine(at), total), range(1, extent), first)
            return code.repeat(extent - 1, lambda at, total: [add(term, loop, at + 1, total)], first)[0]

        def step(at: Affine, size: int, carried: Values) -> Values:
            totals = [known(each, expr.dtype) for each in carried]
            for first in range(0, size, width):
                lanes = min(width, size - first)
                place, slot = at + first + variable(LANE, lanes), first // width % _SUMS if lanes == width else _SUMS
                more = add(
                    term, loop, place, totals[slot] if lanes == width else spread(code, start, lanes * (lanes > 1))
                )
                totals[slot] = (
                    more if lanes == width else call(combiner, totals[slot], across_lanes(code, combiner, [more]))
                )
            return list(map(code.emit, totals))

        starts = [code.emit(each) for each in (*[spread(code, start, width)] * _SUMS, start)]
        *sums, rest = (
            known(each, expr.dtype)
            for each in each_step(code, Span.whole(extent), width * _MOST_UNROLLED, step, starts, width)
        )
        total = across_lanes(code, combiner, sums)
        return total if is_symbolic(extent) or extent % width == 0 else code.known(call(combiner, total, rest))

    def _width(self, extent: Size) -> int:
        return (
            self._lanes if is_symbolic(extent) or extent >= self._lanes else 4 if min(extent, self._lanes) >= 4 else 1
        )
