"""The loops of one stage within a tile: its own tiles, then a block of points held in registers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

from xdsl.ir import SSAValue

from tilewright.dtypes import BOOL, F32, F64, INDEX
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.loops.affine import ZERO, Affine, variable
from tilewright.loops.expr import GUARD, Access, Array, Expr, rewrite, substitute, unguarded_loads, walk
from tilewright.loops.nest import Nest, contraction, identity
from tilewright.loops.plan import StagePlan
from tilewright.loops.prefetch import Prefetcher
from tilewright.loops.scopes import Values
from tilewright.loops.sizes import at_least
from tilewright.loops.spans import Body, Span, at_most, cut_at_guards, each_step, each_tile, fold_tiles
from tilewright.loops.vector_code import LANE, VectorCode

_MOST_TESTS = 2  # each may double the code
_LONGEST_SUM, _MOST_OUTER_STEPS = 128, 8
Spans = tuple[Span, ...]


class _Piece(NamedTuple):
    """One copy of an unrolled loop: an index, and how many lanes it has."""

    at: Affine
    lanes: int


Point = dict[int, _Piece]


def _indices(point: Point) -> dict[int, Affine]:
    return {dim: piece.at for dim, piece in point.items()}


def _lanes(point: Point) -> int:
    return max((piece.lanes for piece in point.values()), default=0)


def _taking(margin: Affine, arm: int, expr: Expr) -> Expr:
    return expr.args[arm] if expr.op == GUARD and expr.data == margin else expr


@dataclass(frozen=True)
class StageLoops:
    code: VectorCode
    nest: Nest
    plan: StagePlan
    #: The nest's body, reading buffers and with its math expanded.
    body: Expr
    #: Where the result goes, and the offset there in terms of the nest's variables.
    target: Array
    offset: Affine
    #: What the later stages read and write at the same point, outside scratch memory.
    later: Sequence[Access] = ()

    def build(self, spans: Spans, tiles: Sequence[tuple[int, int]]) -> None:
        if tiles:
            (dim, size), *inner = tiles
            each_tile(
                self.code, spans[dim], size, lambda tile: self.build((*spans[:dim], tile, *spans[dim + 1 :]), inner)
            )
        else:
            self._parallel(spans, self.plan.order[: len(self.nest.shape)], [{}])

    def _pieces(self, dim: int, start: Affine, size: int) -> list[_Piece]:
        width = self.plan.widths.get(dim, 1)
        sizes = {first: min(width, size - first) for first in range(0, size, width)}
        return [_Piece(start + first + variable(LANE, n), n if n > 1 else 0) for first, n in sizes.items()]

    def _rows(self, tile: Span) -> list[_Piece]:
        """A register tile with too few rows repeats its last. That wastes less than a pass for each row would."""
        last = Affine(tile.size - 1) if tile.length is None else tile.length - 1
        rows = [ZERO, *(at_most(self.code, Affine(row), last, tile.size) for row in range(1, tile.size))]
        return [_Piece(tile.start + row, 0) for row in rows]

    def _each_step(self, span: Span, dim: int, body: Body, carried: Values) -> Values:
        return each_step(self.code, span, self.plan.step(dim), body, carried, self.plan.widths.get(dim, 1))

    def _parallel(self, spans: Spans, dims: Sequence[int], points: list[Point]) -> None:
        def block(pieces: list[_Piece]) -> Values:
            self._parallel(spans, dims[1:], [point | {dims[0]: piece} for point, piece in product(points, pieces)])
            return []

        if dims:
            dim, span = dims[0], spans[dims[0]]
            if span.length is not None and dim not in self.plan.widths and contraction(self.nest):
                each_tile(self.code, span, self.plan.step(dim), lambda tile: block(self._rows(tile)))
                return
            for part in cut_at_guards(span, dim, self.body) if dim in self.plan.widths else [span]:
                self._each_step(part, dim, lambda start, size, _: block(self._pieces(dim, start, size)), [])
            return
        if self.nest.combiner:
            values = self._reduce(spans, points)
        else:
            self._load_squares(points)
            values = [self.code.emit(substitute(self.body, _indices(point))) for point in points]
        for point, value in zip(points, values, strict=True):
            self.code.store(self.target, self.offset.substitute(_indices(point)), value)

    def _load_squares(self, points: list[Point]) -> None:
        """Where the points' vectors are the columns of a square, its rows are loaded and turned in registers."""
        if len(points) != _lanes(points[0]) or len(points).bit_count() != 1:
            return
        for load in (each for each in unguarded_loads(self.body) if not each.args):
            columns = [substitute(load, _indices(point)) for point in points]
            corner = columns[0].data.offset
            is_square = all(column.data.offset == corner + n for n, column in enumerate(columns))
            if is_square and corner.stride(LANE) not in (None, 0, 1):
                self.code.load_columns(columns)

    def _combine(self, total: SSAValue, value: SSAValue) -> SSAValue:
        assert self.nest.combiner
        return self.code.apply(self.nest.combiner, self.target.dtype, total, value)

    def _accumulate(self, total: SSAValue, term: Expr) -> SSAValue:
        if (self.nest.combiner, term.op) == ("arith.addf", "arith.mulf"):
            return self.code.apply("math.fma", term.dtype, *map(self.code.emit, term.args), total)
        return self._combine(total, self.code.emit(term))

    def _add_terms(
        self, body: Expr, terms: list[tuple[int, dict[int, Affine]]], totals: Values, depth: int = 0
    ) -> Values:
        """Each term is a total's position and the indices. A test that is the same for them all is made once."""
        for test in (expr for expr in walk(body) if expr.op == GUARD and len(terms) > 1 and depth < _MOST_TESTS):
            margin, *others = {test.data.substitute(indices) for _, indices in terms}
            if (
                not others
                and LANE not in margin.variables
                and not (at_least(margin.bounds[0]) or at_least(-1, margin.bounds[1]))
            ):
                inside, outside = (
                    partial(self._add_terms, rewrite(body, partial(_taking, test.data, arm)), terms, totals, depth + 1)
                    for arm in (0, 1)
                )
                return self.code.branch(self.code.not_negative(self.code.index(margin)), inside, outside)
        totals = list(totals)
        for place, indices in terms:
            totals[place] = self._accumulate(totals[place], substitute(body, indices))
        return totals

    def _slots(self, spans: Spans) -> list[tuple[int, int]]:
        """For a vectorized reduction, the copy and the lanes of each partial result that one point needs."""
        for dim in self.plan.widths:
            if dim >= len(self.nest.shape):
                span, step = spans[dim], self.plan.step(dim)
                sizes = {step} if span.length else {step * (span.size >= step), span.size % step, span.last % step}
                return sorted({(n, p.lanes) for size in sizes for n, p in enumerate(self._pieces(dim, ZERO, size))})
        return []

    def _prefetcher(self, spans: Spans, points: list[Point]) -> Prefetcher | None:
        found = contraction(self.nest)
        is_fixed = not is_symbolic([span.size for span in spans]) and not any(
            x.length for x in spans[len(self.nest.shape) :]
        )
        if not (found and self.plan.prefetch and self.plan.order[-1] == len(spans) - 1 and is_fixed):
            return None
        corner = {dim: piece.at.substitute({LANE: ZERO}) for dim, piece in points[0].items()}
        rows = len({point[found.rows[-1]] for point in points}) if found.rows else 1
        return Prefetcher(found, self.plan, spans, corner, rows, self.later, self.nest.shape)

    def _part_size(self, dim: int) -> int:
        return _LONGEST_SUM * self.plan.step(dim) if dim == self.plan.order[-1] else _MOST_OUTER_STEPS

    def _in_parts(self, spans: Spans, points: list[Point], dims: Sequence[int], totals: Values) -> Values:
        """A sum whose length comes at run time is set aside in f64 every so often, which keeps it accurate."""
        if not dims:
            parts = (self.code.apply("arith.extf", F64, part) for part in self._fold(spans, points))
            return [self.code.apply("arith.addf", F64, *pair) for pair in zip(totals, parts, strict=True)]
        dim, *inner = dims

        def part(tile: Span, carried: Values) -> Values:
            return self._in_parts((*spans[:dim], tile, *spans[dim + 1 :]), points, inner, carried)

        return fold_tiles(self.code, spans[dim], self._part_size(dim), part, totals)

    def _reduce(self, spans: Spans, points: list[Point]) -> Values:
        code, rank = self.code, len(self.nest.shape)
        sizes = {dim: spans[dim].size for dim in self.plan.order[rank:]}
        if is_symbolic([*sizes.values()]) and self.nest.combiner == "arith.addf" and self.target.dtype is F32:
            dims = [dim for dim, size in sizes.items() if is_symbolic(size) or size > self._part_size(dim)]
            zeros = [code.spread(code.constant(0, F64), _lanes(point)) for point in points]
            totals = [code.apply("arith.truncf", F32, each) for each in self._in_parts(spans, points, dims, zeros)]
        else:
            totals = self._fold(spans, points)
        earlier = sum((span.start for span in spans[rank:]), ZERO)
        if earlier == ZERO:
            return totals
        # This is one tile of the reduction, so it adds to what the tiles before it stored.
        is_first = code.apply("arith.cmpi", BOOL, code.index(earlier), code.constant(0, INDEX), predicate="eq")
        offsets = [self.offset.substitute(_indices(point)) for point in points]
        return code.branch(
            is_first,
            lambda: totals,
            lambda: [self._combine(code.load(self.target, at), new) for at, new in zip(offsets, totals, strict=True)],
        )

    def _fold(self, spans: Spans, points: list[Point]) -> Values:
        code, dtype, rank, combiner = self.code, self.target.dtype, len(self.nest.shape), self.nest.combiner
        assert combiner
        start, slots = code.constant(identity(combiner, dtype), dtype), self._slots(spans)
        each, ahead = len(slots) or 1, None if slots else self._prefetcher(spans, points)

        def run(dims: Sequence[int], taps: list[tuple[Point, int]], totals: Values) -> Values:
            def step(first: Affine, size: int, carried: Values) -> Values:
                pieces = list(enumerate(self._pieces(dims[0], first, size)))
                vectorized = dims[0] in self.plan.widths
                more = [
                    (tap | {dims[0]: piece}, slots.index((n, piece.lanes)) if vectorized else slot)
                    for (tap, slot), (n, piece) in product(taps, pieces)
                ]
                return run(dims[1:], more, carried)

            def piece(first: Affine, size: int, carried: Values) -> Values:
                assert ahead
                for fetch in ahead.fetches(_indices(taps[0][0]) | {dims[0]: first}):
                    code.prefetch(*fetch)
                return each_step(code, Span(first, size), self.plan.step(dims[0]), step, carried)

            if ahead and len(dims) == 1:
                return each_step(code, spans[dims[0]], ahead.piece(), piece, totals)
            if dims:
                return self._each_step(spans[dims[0]], dims[0], step, totals)
            pairs = product(taps, enumerate(points))
            return self._add_terms(
                self.body, [(n * each + slot, _indices(point | tap)) for (tap, slot), (n, point) in pairs], totals
            )

        starts = [code.spread(start, lanes) for point in points for _, lanes in slots or [(0, _lanes(point))]]
        totals = run(self.plan.order[rank:], [({}, 0)], starts)
        if slots:
            totals = [self._merge(totals[first : first + each], slots) for first in range(0, len(totals), each)]
        return totals

    def _merge(self, partials: Values, slots: list[tuple[int, int]]) -> SSAValue:
        assert self.nest.combiner
        by_lanes: dict[int, SSAValue] = {}
        for value, (_, lanes) in zip(partials, slots, strict=True):
            by_lanes[lanes] = self._combine(by_lanes[lanes], value) if lanes in by_lanes else value
        total, *others = (self.code.across_lanes(self.nest.combiner, value) for value in by_lanes.values())
        for other in others:
            total = self._combine(total, other)
        return total
