"""Producer fusion: a nest's formula replaces the loads of its result, wherever that repeats no work."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from tilewright.ir.locations import fused
from tilewright.loops.expr import CONSTANT, GUARD, LOAD, Expr, Storage, affines, loads, walk
from tilewright.loops.nest import Flow, Nest, Step, contraction, weight_only, with_producers, within_border
from tilewright.loops.placement import typical_bytes
from tilewright.loops.policy import LoopPolicy
from tilewright.loops.sizes import is_several, typical

# These limits bound a kernel's size, and with it the time to compile a long chain of ops.
_LARGEST_BODY = 96
_LARGEST_INDEX = 32
_LARGEST_FORMULA = 8  # a formula of the indices alone that is no larger than this is cheaper than a load
_LARGEST_REPEAT = 16
_CHEAP_OPS = tuple(
    f"arith.{name}" for name in ("addf", "subf", "mulf", "maximumf", "minimumf", "cmpf", "select", "ori")
)
_LONG_LIFE = 32  # in steps
_LARGE_BYTES = 1 << 18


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
    is_linear = all(expr.data.is_linear for expr in walk(body) if expr.op == GUARD)
    return (inner := within_border(body)) is not body and inner.op == LOAD and not inner.args and is_linear


def _slides(step: Step, image: Storage, *, may_contract: bool) -> bool:
    if not (isinstance(step, Nest) and step.combiner and step.body.op == "arith.mulf"):
        return False
    return not (found := contraction(step)) or (may_contract and found.right.data.array.storage is not image)


def _borders(flow: Flow, policy: LoopPolicy) -> set[Storage]:
    """Padded images that only sliding windows read, a vector of channels at a time. A test is cheaper than the copy."""
    padded = {nest.result.storage: nest for nest in flow.nests if _is_padding(nest.body) and len(nest.shape) > 2}
    found = {
        storage
        for storage, nest in padded.items()
        if not any(expr.op == GUARD and len(nest.shape) - 1 in expr.data.variables for expr in walk(nest.body))
    }
    for step in flow.steps:
        found -= {x for x in found & {*step.reads} if not _slides(step, x, may_contract=policy.reads_through_padding)}
    return found - {result.storage for result in flow.results}


def _inline(flow: Flow, wanted: Callable[[Nest], bool], keep_locations: bool) -> Flow:
    producers: dict[Storage, Nest] = {}
    steps: list[Step] = []

    for step in flow.steps:
        if isinstance(step, Nest):
            if merged := [producers[storage].location for storage in step.reads if storage in producers]:
                location = fused([*merged, step.location]) if keep_locations else step.location
                step = replace(step, body=with_producers(step.body, producers), location=location)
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
        points, loops = step.points, sum(map(is_several, step.extents))
        for load in loads(step.body):
            storage, offset = load.data.array.storage, load.data.offset
            # Under a guard, as in a concatenation, a load runs at only some of the points.
            distinct = not step.combiner and offset.is_linear and len(offset.terms) == loops
            reads[storage] += min(points, storage.size, key=typical) if distinct else points
            if load.args or (storage in static and step.result.storage not in static):
                kept.add(storage)
    # A lookup checks each index that it reads at. Inlined in a reader of only a part, it would pass over the others.
    lookups = {nest.result.storage for nest in flow.nests if any(load.args for load in loads(nest.body))}
    return kept | {x for x, count in reads.items() if typical(count - x.size) > 0 or (count != x.size and x in lookups)}


def _long_lived(flow: Flow, static: set[Storage]) -> set[Storage]:
    """The large storages that are read long after they are made, as a backward pass reads activations.

    Only maps and reductions read them, and those go through each element once.
    """
    made = {step.result.storage: n for n, step in enumerate(flow.steps) if isinstance(step, Nest)}
    far, barred = set[Storage](), static | {result.storage for result in flow.results}
    for number, step in enumerate(flow.steps):
        far.update(storage for storage in step.reads if number - made.get(storage, number) > _LONG_LIFE)
        if not isinstance(step, Nest) or contraction(step):
            barred.update(step.reads)
            continue
        reads = ((load, load.data.array.storage) for load in loads(step.body))
        barred.update(storage for load, storage in reads if load.args or typical(step.points - 2 * storage.size) > 0)
    return {storage for storage in far - barred if typical_bytes(storage) >= _LARGE_BYTES}


def _is_cheap(nest: Nest) -> bool:
    """Whether it is a little arithmetic on one large operand. Then each reader may as well read that, and repeat it."""
    size = typical(nest.result.size)
    large = [load for load in loads(nest.body) if load.args or 8 * typical(load.data.array.size) > size]
    is_plain = all(expr.op in (LOAD, CONSTANT, *_CHEAP_OPS) for expr in walk(nest.body))
    return (
        is_plain
        and len(large) == 1
        and typical(large[0].data.array.size) <= size
        and _size(nest.body) <= _LARGEST_REPEAT
    )


def _only_moves(step: Step) -> bool:
    is_map = isinstance(step, Nest) and not step.combiner and not step.pinned
    return is_map and all(x.op in (GUARD, CONSTANT) or (x.op == LOAD and not x.args) for x in walk(step.body))  # type: ignore[union-attr]


def _moved_twice(flow: Flow) -> set[Storage]:
    """What one nest only moves and another moves again, as when an image is padded along each side in turn."""
    readers = Counter(storage for step in flow.steps for storage in step.reads)
    movers = list(filter(_only_moves, flow.steps))
    again = {storage for step in movers for storage in step.reads if readers[storage] == 1}
    return {storage for step in movers for storage in step.writes} & again - {x.storage for x in flow.results}


def _joins(flow: Flow) -> set[Storage]:
    """Products that are joined, to be read in parts. While they stay joined, one kernel can make them all."""
    products = {nest.result.storage for nest in flow.nests if contraction(nest)}
    readers = Counter(storage for step in flow.steps for storage in step.reads)
    joined = (x for x in flow.nests if x.body.op == GUARD and not products.isdisjoint(x.reads))
    return {nest.result.storage for nest in joined if readers[nest.result.storage] > 1}


def inline(flow: Flow, weights: set[Storage], policy: LoopPolicy) -> Flow:
    flow = _inline(flow, _is_free, keep_locations=False)
    if borders := _borders(flow, policy):
        flow = _inline(flow, lambda nest: nest.result.storage in borders, keep_locations=False)
    static = weight_only(flow, weights)
    kept = _recomputed(flow, static) - (_moved_twice(flow) - static) | _joins(flow)
    long_lived = _long_lived(flow, static)

    def wanted(nest: Nest) -> bool:
        if nest.result.storage in kept:
            return nest.result.storage in long_lived and _is_cheap(nest)
        return _size(nest.body) <= _LARGEST_BODY

    flow = _inline(flow, wanted, keep_locations=True)
    # Several uses may have become one. A value with a single reader is left to join that one's kernel as a stage.
    readers = Counter(storage for step in flow.steps for storage in step.reads)
    shared = {storage for storage, count in readers.items() if count > 1} - _recomputed(flow, static) - _joins(flow)
    return _inline(flow, lambda x: x.result.storage in shared and _size(x.body) <= _LARGEST_BODY, keep_locations=True)
