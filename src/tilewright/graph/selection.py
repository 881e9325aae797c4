"""Finds the sorts of which only the first few places are used, or one place in each row."""

from typing import Any

from xdsl.dialects import func

from tilewright.dtypes import I64
from tilewright.graph.rewrite import Rules, made_by, rewrite
from tilewright.ir import host, shapes, ttir
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.passes import PARAMETRIC_GRAPH, Pass
from tilewright.ir.tensor import Tensor, apply_all, full
from tilewright.ir.types import spec_of

_RULES = Rules()
_MOST_RANKS = 64  # a single place that is further on is found by its rank


def _selects(use: Any, dim: int, shape: tuple[int, ...]) -> bool:
    """Whether an op takes only some places along the dimension, and all along the others."""
    if use.index or not isinstance(op := use.operation, ttir.SliceStatic | ttir.Gather):
        return False
    taken = spec_of(op.results[0]).shape
    if taken == shape or shapes.with_size(taken, dim, 0) != shapes.with_size(shape, dim, 0):
        return False
    if isinstance(op, ttir.Gather):
        return taken[dim] == 1 and shapes.axis(op.settings["dim"], len(shape)) == dim
    first = op.settings["begins"][dim]
    return {*op.settings["step"]} == {1} and (taken[dim] == 1 or (not is_symbolic(first) and first == 0))


@_RULES.on(ttir.SliceStatic, ttir.Gather)
def select(out: Tensor, ordered: Tensor, ranks: Tensor | None = None, **settings: Any) -> Tensor | None:
    if not (sort := made_by(ordered, ttir.Sort)) or not out.size:
        return None
    op: Any = ordered.value.owner
    dim = shapes.axis(sort.settings["dim"], ordered.rank)
    if not all(_selects(use, dim, ordered.shape) for result in op.results for use in result.uses):
        return None
    how = {"dim": dim, "descending": sort.settings["descending"]}
    dtypes, number = [spec_of(result).dtype for result in op.results], int(op.results.index(ordered.value))
    if ranks is None:
        first = settings["begins"][dim]
        first += ordered.shape[dim] * (first < 0)
        if not is_symbolic(first) and first < _MOST_RANKS:
            found = apply_all(host.FirstSorted, sort.operands, *dtypes, count=first + out.shape[dim], **how)
            return found[number].narrow(dim, first, out.shape[dim])
        ranks = full(out.shape, first, I64)
    return apply_all(host.AtRank, [*sort.operands, ranks], *dtypes, **how)[number]


class SelectRanks(Pass):
    """Replaces a sort by a selection, where only a few of its places are used."""

    name = "select-ranks"
    takes = PARAMETRIC_GRAPH

    def apply_to(self, function: func.FuncOp) -> None:
        if any(isinstance(op, ttir.Sort) for op in function.walk()):
            rewrite(function, _RULES)
