"""What can be seen in a reduction's formula: a product of matrices, a softmax, or an end to stop at."""

from collections.abc import Iterator
from typing import NamedTuple

from tilewright.dtypes import I8, DType
from tilewright.loops.blocks.formula import FOLD, FreeLoops
from tilewright.loops.expr import POSITION, WITHIN, Expr, constant, walk
from tilewright.loops.nest import WIDENINGS, identity

_CASTS = ("arith.extf", "arith.truncf")


class Product(NamedTuple):
    left: Expr
    right: Expr
    #: The loops along which only the left operand varies, and those for the right.
    rows: frozenset[int]
    columns: frozenset[int]

    @property
    def dtype(self) -> DType:
        return self.left.dtype


def product_in(fold: Expr, free: FreeLoops) -> Product | None:
    """For floats. Its operands have the narrowest type that holds them both."""
    (body,), own = fold.args, set(fold.data.loops)
    if (fold.data.combiner, body.op) != ("arith.addf", "arith.mulf") or not all(own <= free[x] for x in body.args):
        return None
    narrow = [x.args[0] if x.op in WIDENINGS else x for x in body.args]
    types = {x.dtype for x in narrow} - {I8}
    a, b = (x.to(*types) for x in narrow) if len(types) == 1 and next(iter(types)).is_float else body.args
    found = Product(a, b, free[a] - free[b], free[b] - free[a])
    if not (found.rows and found.columns):
        return None
    return found if max(found.rows) < max(found.columns) else Product(b, a, found.columns, found.rows)


def _scaled_terms(expr: Expr) -> Iterator[Expr]:
    """The expression, and each within it that it is a multiple of, rounding aside."""
    yield expr
    if expr.op in (*_CASTS, "arith.mulf"):
        for arg in expr.args:
            yield from _scaled_terms(arg)
    elif expr.op == WITHIN and expr.args[3] is constant(0, expr.dtype):
        yield from _scaled_terms(expr.args[2])


def _reaches(root: Expr, target: Expr, *, but_through: Expr | None = None) -> int:
    """By how many ways, up to 2."""
    counts: dict[Expr, int] = {target: 1} | ({but_through: 0} if but_through else {})

    def count(expr: Expr) -> int:
        if expr not in counts:
            counts[expr] = min(sum(map(count, expr.args)), 2)
        return counts[expr]

    return count(root)


def softmax_shift(total: Expr, largest: Expr, free: FreeLoops) -> Expr | None:
    """``h``, if the sum's terms are multiples of ``exp(x - h)``, where ``h`` comes of the largest ``x``.

    Such a sum can be made in the loop that finds the largest, and be rescaled whenever that grows.
    """
    if (total.data.combiner, largest.data.combiner) != ("arith.addf", "arith.maximumf"):
        return None
    (body,), (scores,) = total.args, largest.args
    for power in (x for x in _scaled_terms(body) if x.op == "math.exp" and x.args[0].op == "arith.subf"):
        x, shift = power.args[0].args
        limits = [each.args[:2] for each in _scaled_terms(body) if each.op == WITHIN]
        is_same = scores is x or (scores.op == WITHIN and scores.args[2] is x and scores.args[:2] in limits)
        is_linear = _reaches(body, shift) == 1 and not _reaches(body, largest, but_through=shift)
        if is_same and is_linear and _reaches(shift, largest) and free[shift].isdisjoint(total.data.loops):
            return shift if power.dtype is total.dtype else None
    return None


def end_of(fold: Expr, free: FreeLoops) -> Expr | None:
    """The place from which its terms change nothing."""
    (body,), (combiner, loops, _) = fold.args, fold.data
    nothing = constant(identity(combiner, fold.dtype), fold.dtype)
    for term in _scaled_terms(body) if combiner == "arith.addf" else [body]:
        if term.op == WITHIN and term.args[3].data == nothing.data and len(loops) == 1:
            place, end = term.args[:2]
            places = [x.data for x in walk(place) if x.op == POSITION]
            is_along = len(places) == 1 and (places[0].constant, places[0].stride(loops[0])) == (0, 1)
            if is_along and free[place] == {*loops} and free[end].isdisjoint(loops):
                return end if not any(x.op == FOLD for x in walk(end)) else None
    return None
