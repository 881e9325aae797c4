"""Producer fusion: a nest's formula replaces the loads of its result, wherever that repeats no work."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from tilewright.ir.locations import fused
from tilewright.loops.affine import reindex
from tilewright.loops.expr import CONSTANT, GUARD, LOAD, Expr, Storage, affines, loads, rewrite, substitute, walk
from tilewright.loops.nest import Flow, Nest, Step, contraction, weight_only

# These limits bound a kernel's size, and with it the time to compile a long chain of ops.
_LARGEST_BODY = 96
_LARGEST_INDEX = 32
_LARGEST_FORMULA = 8  # a formula of the indices alone that is no larger than this is cheaper than a load


def _size(body: Expr) -> int:
    """The ops that it becomes. Each arm of a guard is built apart, so what two arms share counts twice."""
    seen, pending, arms = {body}, [body], 0
    while pending:
        if (expr := pending.pop()).op == GUARD:
            arms += sum(map(_size, expr.args))
        else:
            pending += (fresh := set(expr.args) - seen)
            seen |= fresh
    return arms + sum(expr.op != CONSTANT for expr in seen)


def _has_simple_indices(body: Expr) -> bool:
    return all(sum(len(each.terms) for each in index.sums()) <= _LARGEST_INDEX for index in affines(body))


def _is_free(nest: Nest) -> bool:
    """Whether it is a view, or a short formula that reads nothing."""
    body = nest.body
    return (body.op == LOAD and not body.args) or (not loads(body) and _size(body) <= _LARGEST_FORMULA)


def _is_padding(body: Expr) -> bool:
    """Whether it is a view within a border of one constant."""
    inner = body
    while inner.op == GUARD and inner.args[1].op == CONSTANT and inner.data.is_linear:
        inner = inner.args[0]
    return inner is not body and inner.op == LOAD and not inner.args


def _borders(flow: Flow) -> set[Storage]:
    """Padded images that only sliding windows read, a vector of channels at a time. A test is cheaper than the copy."""
    padded = {nest.result.storage: nest for nest in flow.nests if _is_padding(nest.body) and len(nest.shape) > 2}
    found = {
        storage
        for storage, nest in padded.items()
        if not any(expr.op == GUARD and len(nest.shape) - 1 in expr.data.variables for expr in walk(nest.body))
    }
    for step in flow.steps:
        if not (isinstance(step, Nest) and step.combiner and step.body.op == "arith.mulf" and not contraction(step)):
            found -= set(step.reads)
    return found - {result.storage for result in flow.results}


def _inline(flow: Flow, wanted: Callable[[Nest], bool], keep_locations: bool) -> Flow:
    producers: dict[Storage, Nest] = {}
    steps: list[Step] = []

    def expand(expr: Expr) -> Expr:
        producer = producers.get(expr.data.array.storage) if expr.op == LOAD and not expr.args else None
        if producer is None:
            return expr
        return substitute(
            producer.body, dict(enumerate(reindex(expr.data.indices, expr.data.array.shape, producer.shape)))
        )

    for step in flow.steps:
        if isinstance(step, Nest):
            if merged := [producers[storage].location for storage in step.reads if storage in producers]:
                location = fused([*merged, step.location]) if keep_locations else step.location
                step = replace(step, body=rewrite(step.body, expand), location=location)
            if not (step.combiner or step.pinned) and wanted(step) and _has_simple_indices(step.body):
                producers[step.result.storage] = step
        steps.append(step)
    return flow.with_steps(steps)


def _recomputed(flow: Flow, static: set[Storage]) -> set[Storage]:
    """The storages whose elements would be computed more than once, or at each call when once would do."""
    reads: Counter[Storage] = Counter()
    kept = {result.storage for result in flow.results}
    for step in flow.steps:
        if not isinstance(step, Nest) or contraction(step):
            kept.update(step.reads)
            continue
        points, loops = math.prod(step.extents), sum(extent > 1 for extent in step.extents)
        for load in loads(step.body):
            storage, offset = load.data.array.storage, load.data.offset
            # Under a guard, as in a concatenation, a load runs at only some of the points.
            distinct = not step.combiner and offset.is_linear and len(offset.terms) == loops
            reads[storage] += min(points, storage.size) if distinct else points
            if load.args or (storage in static and step.result.storage not in static):
                kept.add(storage)
    return kept | {storage for storage, count in reads.items() if count > storage.size}


def inline(flow: Flow, weights: set[Storage]) -> Flow:
    flow = _inline(flow, _is_free, keep_locations=False)
    if borders := _borders(flow):
        flow = _inline(flow, lambda nest: nest.result.storage in borders, keep_locations=False)
    kept = _recomputed(flow, weight_only(flow, weights))
    return _inline(flow, lambda nest: nest.result.storage not in kept and _size(nest.body) <= _LARGEST_BODY, True)
