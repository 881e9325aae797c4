"""Makes a formula's term ready for its loops: dense reductions folded in, and dense operands laid out for vectors."""

import math
from collections.abc import Sequence

from tilewright.dtypes import Size
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.loops.affine import VAR, Affine, variable
from tilewright.loops.expr import LOAD, Expr, loads, rewrite, substitute, walk
from tilewright.loops.lower.table import NestBuilder
from tilewright.loops.sizes import typical
from tilewright.loops.sparse.formula import FOLD, TRUE, Fold, Formula, folded
from tilewright.loops.sparse.walk import with_values

_MUCH_REUSE = 32


def _dense_loads(formula: Formula, term: Expr) -> list[Expr]:
    own = {each.array.values.storage for each in formula.operands}
    return [load for load in loads(term) if load.data.array.storage not in own]


def largest_operand(formula: Formula, term: Expr, loop: int) -> int:
    """The bytes of the largest dense one that the loop moves through."""
    moved = (load for load in _dense_loads(formula, term) if loop in load.data.offset.variables)
    return max((typical(load.data.array.size) * load.dtype.bytes for load in moved), default=0)


def laid_out(b: NestBuilder, formula: Formula, term: Expr, loop: int, extent: Size, width: int = 0) -> Expr:
    """Each dense operand that is read again and again is copied, if need be, so that the loop runs along its memory.

    With a ``width``, each tile of the loop has a panel of its own.
    """
    dense, entries = _dense_loads(formula, term), max((x.array.usual_entries for x in formula.operands), default=0)
    is_tiled = width and not is_symbolic(extent) and extent % width == 0 and extent > width

    def copied(load: Expr) -> Expr:
        if load.op != LOAD or load not in dense or loop not in (offset := load.data.offset).variables:
            return load
        sizes = {a.of: a.by for each in offset.sums() for a, _ in each.terms if a.kind == VAR and a.of != loop}
        reuse = entries / max(typical(math.prod(sizes.values())), 1)
        has_panels = is_tiled and reuse >= _MUCH_REUSE
        if not sizes or reuse < 1 or (offset.stride(loop) == 1 and not has_panels):
            return load
        step, at = width if has_panels else extent, variable(loop, extent)

        def element(i: Sequence[Affine]) -> Expr:
            return substitute(load, {loop: i[0] * step + i[-1], **dict(zip(sizes, i[1:], strict=False))})

        others = (variable(number, size) for number, size in sizes.items())
        return b.map((extent // step, *sizes.values(), step), element).at(at // step, *others, at % step)

    return rewrite(term, copied)


def _folds(term: Expr) -> list[Fold]:
    return [each.data for each in walk(term) if each.op == FOLD and each.data.loops]


def prepared_term(b: NestBuilder, formula: Formula, looped: set[int]) -> Expr:
    """Any reduction that is not ``looped`` over is folded within the term."""
    inner = tuple((loop, size) for loop, size in formula.extents.items() if loop not in looped | formula.kept)
    term = with_values(formula, formula.term)
    term = folded(term, Fold(formula.combiner, inner)) if formula.combiner else term
    for loop, extent in dict(fold.loops[-1] for fold in _folds(term)).items():
        term = laid_out(b, formula, term, loop, extent)
    return b.policy.with_math_spelled(term)


def cycles(formula: Formula, term: Expr, lanes: int) -> Size:
    """Roughly, for the whole kernel."""
    folded_points = sum(math.prod(size for _, size in fold.loops) for fold in _folds(term))
    points = sum(each.array.entries + each.array.parts[0].size for each in formula.operands)
    if formula.lattice is TRUE:
        points = math.prod(formula.extents[loop] for loop in formula.sparse_loops)
    return points * (2 + (formula.free_points + folded_points) // lanes)
