"""Loops over the part of a dimension that a tile covers.

Whole steps run the same code for any size. What is left of a fixed size gets code of its own, and what is left of one
that comes at run time is masked.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from xdsl.ir import SSAValue

from tilewright.dtypes import INDEX, Size
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.types import dtype_of
from tilewright.loops.affine import ZERO, Affine
from tilewright.loops.code import lanes_of
from tilewright.loops.expr import GUARD, Expr, walk
from tilewright.loops.scopes import Values
from tilewright.loops.sizes import at_least, ceildiv
from tilewright.loops.vector_code import VectorCode

_WIDEST_BORDER, _MOST_PARTS = 6, 5
#: Is given a step's start, its size and the values that are carried, and gives those to carry on.
Body = Callable[[Affine, int, Values], Values]


class Span(NamedTuple):
    """``size`` points from ``start``. If there is an ``end``, the tile that reaches it has only ``last`` points."""

    start: Affine
    size: Size
    end: Affine | None = None
    last: int = 0
    #: The number of points, if that comes at run time. It is then at least 1, and at most ``size``.
    length: Affine | None = None

    @classmethod
    def whole(cls, extent: Size) -> "Span":
        return cls(ZERO, extent, length=Affine(extent) if is_symbolic(extent) else None)

    def count(self, step: int) -> Size:
        return ceildiv(self.size, step)

    def tile(self, code: VectorCode, step: int, number: Affine) -> "Span":
        start = self.start + number * step
        if self.length is not None and step > 1:
            size = self.size if isinstance(self.size, int) and self.size < step else step
            return Span(start, size, length=at_most(code, self.length - number * step, Affine(step), size + 1))
        if at_least(step, self.size) and self.length is None:
            return self
        end, last = (self.start + self.size, self.size) if self.end is None else (self.end, self.last)
        return Span(start, step, end if last % step else None, last % step)


def at_most(code: VectorCode, index: Affine, limit: Affine, extent: Size) -> Affine:
    """The smaller of the two, which lies from 0 to below the extent."""
    return code.counter(code.apply("arith.minsi", INDEX, code.index(index), code.index(limit)), extent)


def cut_at_guards(span: Span, dim: int, body: Expr) -> list[Span]:
    """The parts of a fixed span between which a guard changes its answer, as at the border of an image."""
    if span.start.terms or span.end is not None or span.length is not None:
        return [span]
    first, cuts = span.start.constant, set[int]()
    for margin in (expr.data for expr in walk(body) if expr.op == GUARD):
        low, high = margin.substitute({dim: ZERO}).bounds
        if (k := margin.stride(dim)) and not is_symbolic((k, low, high)) and high - low <= _WIDEST_BORDER:
            cuts.add(ceildiv(-low, k) if k > 0 else low // -k + 1)
    ends = [first, *sorted(cut for cut in cuts if first < cut < first + span.size), first + span.size]
    return [Span(Affine(a), b - a) for a, b in pairwise(ends)] if len(ends) <= _MOST_PARTS + 1 else [span]


def _run_time_loop(
    code: VectorCode, trips: Affine, most: Size, body: Callable[[Affine, Values], Values], carried: Values
) -> Values:
    if at_least(0, most):
        return carried
    return code.loop(code.index(trips), lambda counter, values: body(code.counter(counter, most), values), carried)


def _run_time_steps(code: VectorCode, span: Span, step: int, lanes: int, body: Body, carried: Values) -> Values:
    """After the whole steps, one vector or one point at a time."""
    start, size, _, _, length = span
    assert length is not None
    whole = code.counter(code.index(length // step), size // step + 1)
    carried = _run_time_loop(code, whole, size // step, lambda n, values: body(start + n * step, step, values), carried)

    def rest(number: Affine, values: Values) -> Values:
        first = whole * step + number * lanes
        if lanes == 1:
            return body(start + first, 1, values)
        with code.masked(code.index(at_most(code, length - first, Affine(lanes), lanes + 1))):
            pairs = zip(body(start + first, lanes, values), values, strict=True)
            return [
                code.apply("arith.select", dtype_of(new.type.element_type), code.mask(lanes), new, old)  # type: ignore[attr-defined]
                if new is not old and lanes_of(new)
                else new
                for new, old in pairs
            ]

    left = code.counter(code.index(length - whole * step), step)
    return _run_time_loop(code, (left + lanes - 1) // lanes, ceildiv(step - 1, lanes), rest, carried)


def _is_whole(code: VectorCode, span: Span) -> SSAValue:
    assert span.end is not None
    return code.not_negative(code.index(span.end - span.start - span.size))


def _repeat(
    code: VectorCode, span: Span, count: int, if_short: int, body: Callable[[Affine, Values], Values], carried: Values
) -> Values:
    trips: int | SSAValue = count
    if span.end is not None and if_short != count:
        trips = code.apply("arith.select", INDEX, _is_whole(code, span), code.constant(count), code.constant(if_short))
    elif count < 2:
        return body(ZERO, carried) if count else carried
    return code.loop(trips, lambda counter, values: body(code.counter(counter, count), values), carried)


def fold_tiles(
    code: VectorCode, span: Span, step: int, body: Callable[[Span, Values], Values], carried: Values
) -> Values:
    """Within a fixed span that may be short, ``step`` must divide its size."""

    def run(number: Affine, values: Values) -> Values:
        return body(span.tile(code, step, number), values)

    if span.length is None:
        return _repeat(code, span, span.count(step), ceildiv(span.last, step), run, carried)
    return _run_time_loop(code, (span.length + step - 1) // step, span.count(step), run, carried)


def each_tile(code: VectorCode, span: Span, step: int, body: Callable[[Span], object]) -> None:
    def run(tile: Span, carried: Values) -> Values:
        body(tile)
        return carried

    fold_tiles(code, span, step, run, [])


def each_step(code: VectorCode, span: Span, step: int, body: Body, carried: Values, lanes: int = 1) -> Values:
    """Runs the body for each ``step`` points, and for those left over. It takes them in vectors of so many lanes."""
    if span.length is not None:
        return _run_time_steps(code, span, step, lanes, body, carried)

    def rest(size: int, values: Values) -> Values:
        return body(span.start + size // step * step, size % step, values) if size % step else values

    def whole(number: Affine, values: Values) -> Values:
        return body(span.start + number * step, step, values)

    carried = _repeat(code, span, span.size // step, span.last // step, whole, carried)
    if span.end is None or span.size % step == span.last % step == 0:
        return rest(span.size, carried)
    return code.branch(_is_whole(code, span), lambda: rest(span.size, carried), lambda: rest(span.last, carried))
