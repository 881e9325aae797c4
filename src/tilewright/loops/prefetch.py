"""What a contraction fetches ahead while it sums one tile of registers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.dtypes import Shape
from tilewright.ir.parameters.sizes import is_symbolic, smaller
from tilewright.loops.affine import ZERO, Affine, flatten
from tilewright.loops.expr import Access, Array
from tilewright.loops.nest import Contraction
from tilewright.loops.plan import StagePlan
from tilewright.loops.sizes import ceildiv
from tilewright.loops.spans import Span

_FEW_PASSES = 3  # where the rows come at run time, so few can still fetch every line
#: An offset in an array, and how many elements to fetch from there.
Fetch = tuple[Array, Affine, int]


@dataclass(frozen=True)
class Prefetcher:
    """A burst of fetches would stall the core, so the sum's innermost loop is cut into a piece for each row."""

    found: Contraction
    plan: StagePlan
    spans: Sequence[Span]
    #: The first point of the register tile, and how many rows that has.
    corner: Mapping[int, Affine]
    rows: int
    #: What the later stages read and write at a point, outside the kernel's scratch memory.
    later: Sequence[Access]
    #: That of the result.
    shape: Shape

    @property
    def _rank(self) -> int:
        return self.found.rows.stop + 1

    def piece(self) -> int:
        """The terms between one set of fetches and the next."""
        size, step = self.spans[-1].size, self.plan.step(len(self.spans) - 1)
        if not self.later:
            return step
        return max((each for each in range(step, size // self.rows + 1, step) if size % each == 0), default=step)

    def fetches(self, at: Mapping[int, Affine]) -> Iterator[Fetch]:
        """For the piece that starts at these reduced indices."""
        if "right" in self.plan.prefetch:
            yield self._right(at)
        if not self.found.rows or not self.later:
            return
        dim, inner, last = self.found.rows[-1], len(self.spans) - 1, self._rank - 1
        pieces = self.spans[inner].count(self.piece())
        number = (at[inner] - self.spans[inner].start) // self.piece()
        each = -(-self.rows // pieces)
        for row in (self.corner[dim] + number % self.rows * each + extra for extra in range(each)):
            for access in self.later:
                if (offset := access.offset).stride(last) == 1 and dim in offset.variables:
                    width = min(self.plan.step(last), self.spans[last].size)
                    yield access.array, offset.substitute({**self.corner, dim: row}), width

    def _right(self, at: Mapping[int, Affine]) -> Fetch:
        """The next stretch of the right operand, spread evenly over all the rows' passes through this one."""
        spans, rank, right = self.spans, self._rank, self.found.right.data
        reduced = tuple(span.size for span in spans[rank:])
        depth, width = math.prod(reduced), self.plan.panel or min(spans[rank - 1].size, self.plan.step(rank - 1))
        passes, done = 1, ZERO
        if self.found.rows:
            rows, step = spans[dim := self.found.rows[-1]], self.plan.step(dim)
            passes = ceildiv(smaller(self.shape[dim], rows.size), step)
            done = (self.corner[dim] - rows.start) // step
        within = flatten(tuple(at[dim] - spans[dim].start for dim in range(rank, len(spans))), reduced)
        pace = ceildiv(width, passes)
        here = right.offset.substitute({dim: span.start for dim, span in enumerate(spans)} | dict(self.corner))
        return (
            right.array,
            here + (self.plan.ahead or depth) * width + (done * depth + within) * pace,
            (ceildiv(width, _FEW_PASSES) if is_symbolic(pace) else pace) * self.piece(),
        )
