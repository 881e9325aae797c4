"""Finds the work that a mask makes needless, such as the half of causal attention that lies above the diagonal.

A `WITHIN` expression fills the end of each row. A reduction can stop there if it would only take in its identity, or
products with 0. So can a stage whose every reader stops. Within a tile, all of them stop at the furthest row's end.
"""

from typing import NamedTuple

from tilewright.loops.affine import variables
from tilewright.loops.expr import LOAD, POSITION, WITHIN, Expr, Storage, affines, loads, walk
from tilewright.loops.group import within_row
from tilewright.loops.kernel import FusedKernel
from tilewright.loops.nest import Nest, contraction, identity


class Ends(NamedTuple):
    #: In the variables of the kernel's rows. It reads only the kernel's arguments, and stages before those that stop.
    end: Expr
    #: For the position of each stage that may stop there, the dimension along which it does.
    dims: dict[int, int]


def _end_of(nest: Nest, shared: int, fill: float) -> Expr | None:
    """Where its body is filled with that value along its last loop."""
    if nest.body.op != WITHIN or len(nest.extents) <= shared:
        return None
    place, end, _, outside = nest.body.args
    is_along = [expr.data for expr in walk(place) if expr.op == POSITION] == [variables(nest.extents)[-1]]
    is_of_rows = all(number < shared for index in affines(end) for number in index.variables)
    return end if is_along and is_of_rows and outside.data == fill else None


def _follows(load: Expr, reader: Nest, dim: int, kernel: FusedKernel, producer: Nest) -> bool:
    """Whether the load goes along the producer's one loop within a row, as the reader goes along that dimension."""
    is_alike = producer.shape[kernel.shared :] == (reader.extents[dim],) and not load.args
    return (
        is_alike and within_row(load.data.offset, kernel.rows, producer.result.size) == variables(reader.extents)[dim]
    )


def _stop_of(nest: Nest, kernel: FusedKernel, made: dict[Storage, Nest]) -> Expr | None:
    """For a reduction."""
    if not nest.combiner or len(nest.reduction) != 1:
        return None
    term = found.left if (found := contraction(nest)) else nest.body
    fill = identity(nest.combiner, nest.result.dtype)
    producer = made.get(term.data.array.storage) if term.op == LOAD else None
    if producer and not producer.combiner and _follows(term, nest, -1, kernel, producer):
        return _end_of(producer, kernel.shared, fill)
    return _end_of(nest, kernel.shared, fill)


def ends_in(kernel: FusedKernel) -> Ends | None:
    made = {stage.result.storage: stage for stage in kernel.stages}
    stops = {stage: end for stage in kernel.stages if (end := _stop_of(stage, kernel, made))}
    if not stops:
        return None
    leader, end = next(iter(stops.items()))
    along = {x: len(x.extents) - 1 for x in stops if stops[x] is end and x.extents[-1] == leader.extents[-1]}
    for stage in reversed(kernel.stages[:-1]):
        uses = [
            (x, each)
            for each in kernel.stages
            for x in loads(each.body)
            if x.data.array.storage is stage.result.storage
        ]
        if stage not in along and all(x in along and _follows(load, x, along[x], kernel, stage) for load, x in uses):
            along[stage] = kernel.shared
    first = min(map(kernel.stages.index, along))
    is_known = all(made.get(load.data.array.storage) not in kernel.stages[first:] for load in loads(end))
    return Ends(end, {kernel.stages.index(stage): dim for stage, dim in along.items()}) if is_known else None
