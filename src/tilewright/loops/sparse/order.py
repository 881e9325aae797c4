"""Chooses the order of a formula's loops, by what they would visit and what would have to be converted."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import permutations

from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.loops.sizes import typical
from tilewright.loops.sparse.formula import TRUE, Formula, Operand, measured
from tilewright.loops.sparse.stored import SparseArray
from tilewright.runtime.encoding import DENSE

Order = tuple[int, ...]
#: What it costs to convert one entry, where visiting one costs 1.
CONVERSION = 30
_MOST_TRIED, _FEWEST_ROWS = 6, 1 << 16
_ROWS_PER_ENTRY, _LIKELY_ROW = 16, 4


def is_modest(size: int, entries: int) -> bool:
    """Whether an array of that size is in proportion to the entries."""
    return size <= max(_FEWEST_ROWS, _ROWS_PER_ENTRY * entries)


def follows(operand: Operand, order: Order) -> bool:
    """Whether each sparse level is entered after those above it."""
    turns = [-1 if loop is None else order.index(loop) for loop in operand.loops]
    pairs = enumerate(zip(turns, operand.array.encoding.levels, strict=False))
    return all(turn == max(turns[: n + 1]) for n, (turn, level) in pairs if level.kind != DENSE and turn >= 0)


def _likely_entries(x: SparseArray) -> int:
    """An example may be nearly empty, and the order must also suit the calls that follow it."""
    shape = list(map(typical, x.shape))
    return max(x.usual_entries, min(_LIKELY_ROW * max(shape), math.prod(shape)) * is_symbolic(x.entries))


def _visits(formula: Formula, order: Order) -> list[float]:
    """About how often each loop's body runs, if each operand's entries are spread evenly."""
    counts = [1.0]
    for loop in order:
        extent = typical(formula.extents[loop])

        def fan(number: int, loop: int = loop, extent: int = extent) -> float:
            array, own = formula.operands[number].array, [x for x in order if x in formula.operands[number].loops]
            if loop not in own:
                return extent
            first = typical(formula.extents[own[0]])
            is_kept = follows(formula.operands[number], order) and not array.is_weight
            has_rows = array.encoding.levels[0].kind == DENSE if is_kept else is_modest(first, array.usual_entries)
            first = first if has_rows and len(own) > 1 else min(first, _likely_entries(array))  # empty rows count too
            return first if loop == own[0] else float((_likely_entries(array) / first) ** (1 / (len(own) - 1)))

        counts.append(counts[-1] * measured(formula.lattice, fan, extent))
    return counts


def choose_order(formula: Formula, loops: Sequence[int], write: Callable[[Order], float]) -> Order:
    """``write`` gives what each term costs to put in the result, in that order."""

    def cost(order: Order) -> float:
        visits, arrays = _visits(formula, order), (x.array for x in formula.operands if not follows(x, order))
        conversions = sum(_likely_entries(each) * (0.1 if each.is_weight else CONVERSION) for each in arrays)
        return sum(visits) + (visits[-1] + 1) * write(order) + conversions

    firsts = ([x for x in each.loops if x is not None] for each in formula.operands)
    likely = (tuple(dict.fromkeys((*first, *loops))) for first in ([], *firsts))
    return min(permutations(loops) if len(loops) <= _MOST_TRIED else likely, key=cost)


def visits_all(formula: Formula, loops: Iterable[int]) -> bool:
    """Whether each of the loops takes every value, once."""
    listed = {loop for x in formula.operands for loop in x.sparse_loops}
    return listed.isdisjoint(loops) or formula.lattice is TRUE
