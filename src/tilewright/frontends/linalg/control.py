"""``scf`` and ``cf.assert``. Among lanes, a branch is a mask, and a loop runs until its last lane is done."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Region, SSAValue

from tilewright.dtypes import BOOL, I32, Size, strides_of
from tilewright.errors import require
from tilewright.frontends.linalg.arith import SIGNLESS, as_unsigned
from tilewright.frontends.linalg.body import asserts
from tilewright.frontends.linalg.lanes import current_lanes, on_lanes
from tilewright.frontends.linalg.sizes import as_tensor, known, known_or_value, mixed
from tilewright.frontends.linalg.slices import insert_slice
from tilewright.frontends.mlir.attributes import require_kind
from tilewright.frontends.mlir.structure import only_tensors
from tilewright.frontends.mlir.table import Source, op_name, reads
from tilewright.graph.rewrite import made_by
from tilewright.ir import ttir
from tilewright.ir.control import State, switch, while_loop
from tilewright.ir.diagnostics import blaming
from tilewright.ir.formulas import assert_all
from tilewright.ir.parameters.sizes import larger
from tilewright.ir.tensor import Tensor, full, where

_MOST_UNROLLED = 1024  # copies of a body, counting those that the loops around it make
_copies: ContextVar[int] = ContextVar("copies", default=1)


def _check(holds: Tensor, message: str) -> None:
    active = current_lanes().active
    assert_all(holds if active is None else holds | ~active, message)


@reads("cf.assert")
def assertion(source: Source, holds: Tensor) -> None:
    require(holds.dtype is BOOL, "needs an i1")
    _check(holds, str(source.settings["msg"]))


def _witness(checked: bool) -> State:
    """Control flow whose results are unused is dropped. So one with a check within gives a flag, which is asserted."""
    return [full((), True, BOOL)] if checked else []


def _witnessed(results: State, checked: bool) -> State:
    if checked:
        assert_all(results[-1], "the checks within have run")
    return results[: len(results) - checked]


def _loop(
    test: Callable[[State], Tensor],
    step: Callable[[State], State],
    state: State,
    checked: bool,
    limit: int | None = None,
) -> State:
    count = len(state)
    results = while_loop(
        lambda now: test(now[:count]),
        lambda now: step(now[:count]) + _witness(checked),
        state + _witness(checked),
        limit,
    )
    return _witnessed(results, checked)


def counted_loop(count: Size, step: Callable[[Tensor, State], State], state: State, *, checked: bool) -> State:
    """``checked`` says whether the step asserts anything."""
    start = [as_tensor(0), *state]
    return _loop(lambda now: now[0] < count, lambda now: [now[0] + 1, *step(now[0], now[1:])], start, checked)[1:]


def _while(
    source: Source, test: Callable[[State], Tensor], step: Callable[[State], State], state: State, limit: int | None
) -> State:
    lanes, checked = current_lanes(), asserts(source.op, source.walker)
    if (shape := lanes.shape) is None:
        return _loop(test, step, state, checked, limit)

    def going(now: State) -> Tensor:
        return (test(now) if lanes.active is None else test(now) & lanes.active).expand(*shape)

    def masked_step(now: State) -> State:
        with on_lanes(lanes.where(active := going(now))):
            new = step(now)
        require([x.dtype for x in new] == [x.dtype for x in now], "needs its body and its state to have the same types")
        return [where(active, a, b) for a, b in zip(new, now, strict=True)]

    def any_going(now: State) -> Tensor:
        return going(now).reduce(ttir.ReduceOr) if shape else going(now)

    return _loop(any_going, masked_step, [x.expand(*shape) for x in state], checked, limit)


def _regions(source: Source, count: int) -> Sequence[Region]:
    require(len(source.op.regions) == count, f"needs {count} region{'s' * (count > 1)}")
    return source.op.regions


def _run(source: Source, region: Region, *arguments: Tensor) -> State:
    return only_tensors(source.walker.region(region, arguments)) if region.blocks else []


@reads("scf.execute_region")
def execute_region(source: Source) -> State:
    return _run(source, _regions(source, 1)[0])


@reads("scf.while")
def while_do(source: Source, *initial: Tensor) -> State:
    before, after = _regions(source, 2)
    end: Any = before.block.last_op
    require(op_name(end) == "scf.condition" and end.operands, "needs its first region to end in scf.condition")
    limit = source.walker.max_iterations
    if tuple(end.operands[1:]) == before.block.args:
        return _while(
            source, lambda now: _run(source, before, *now)[0], lambda now: _run(source, after, *now), [*initial], limit
        )

    def step(now: State) -> State:
        return _run(source, before, *_run(source, after, *now[1:]))

    return _while(source, lambda now: now[0], step, _run(source, before, *initial), limit)[1:]


def _unrolls(source: Source, count: Any) -> bool:
    """A size may depend on the counter, as that of the last tile does. It is known only in a copy of the body."""
    region = source.op.regions[0]
    counted: set[SSAValue] = {each for each in region.block.args if not isinstance(each.type, TensorType)}
    varies = False
    for op in (each for each in region.walk() if not counted.isdisjoint(each.operands)):
        counted.update(each for each in op.results if not isinstance(each.type, TensorType))
        varies |= any(isinstance(type, TensorType) and min(type.get_shape(), default=0) < 0 for type in op.result_types)
    return varies and isinstance(count, int) and count * _copies.get() <= _MOST_UNROLLED


@contextmanager
def _unrolling(count: int) -> Iterator[None]:
    token = _copies.set(_copies.get() * max(count, 1))
    try:
        yield
    finally:
        _copies.reset(token)


def _trips(low: Size, high: Size, step: Size) -> Size:
    require(step > 0, f"needs a positive step, not {step}")
    return larger((high - low + step - 1) // step, 0)  # type: ignore[no-any-return]


@reads("scf.for")
def for_loop(source: Source, low: Tensor, high: Tensor, step: Tensor, *initial: Tensor) -> State:
    (region,), state = _regions(source, 1), list(initial)
    require_kind(SIGNLESS[:1], low, high, step)
    view = as_unsigned if source.settings.get("unsignedCmp") else lambda x: x
    bounds = [known_or_value(view(x)) for x in (low, high, step)]
    if any(isinstance(each, Tensor) for each in bounds):
        _check(view(step) > 0, "scf.for needs a positive step")
    elif _unrolls(source, count := _trips(*bounds)) or (isinstance(count, int) and not count):
        with _unrolling(count):
            for counter in range(*bounds):
                state = _run(source, region, full((), counter, low.dtype), *state)
        return state

    def advance(now: State) -> State:
        is_last = as_unsigned(high - now[0]) <= as_unsigned(step)  # one more step might wrap around
        return [where(is_last, high, now[0] + step), *_run(source, region, *now)]

    return _while(source, lambda now: view(now[0]) < view(high), advance, [low, *state], None)[1:]


@reads("scf.forall")
def forall(source: Source, *operands: Tensor) -> State:
    """Its iterations run one after another."""
    block, walker, values = _regions(source, 1)[0].block, source.walker, iter(operands)
    lows, highs, steps = (known(mixed(source, f"static{key}", values)) for key in ("LowerBound", "UpperBound", "Step"))
    counts, state = tuple(map(_trips, lows, highs, steps)), list(values)
    *ops, end = block.ops
    inserts = [op for region in end.regions for op in region.walk()]
    shared = block.args[len(counts) :]
    require(len(block.args) == len(counts) + len(state), "needs an argument for each counter and each shared out")
    for op in inserts:
        is_insert = op_name(op) == "tensor.parallel_insert_slice" and op.operands[1] in shared
        require(is_insert, "needs to end in slices that are inserted into its shared outs")

    def one(number: Any, now: State) -> State:
        quotients = (
            number / stride if isinstance(number, Tensor) else number // stride for stride in strides_of(counts)
        )
        counters = [
            as_tensor(n % count * by + low) for n, count, by, low in zip(quotients, counts, steps, lows, strict=True)
        ]
        given = dict(zip(block.args, [*counters, *now], strict=True))
        found, now = iter(walker.values(ops, given, [each for op in inserts for each in op.operands])), list(now)
        for op in inserts:
            piece, _, *indices = (next(found) for _ in op.operands)
            position = shared.index(op.operands[1])
            with blaming(op_name(op), op.location):
                now[position] = insert_slice(Source(op, walker), piece, now[position], *indices)
        return now

    if (count := math.prod(counts)) and not _unrolls(source, count):
        return counted_loop(count, one, state, checked=asserts(source.op, walker))
    with _unrolling(count):
        for number in range(count):
            state = one(number, state)
    return state


def _choose(source: Source, number: Tensor, regions: Sequence[Region]) -> State:
    """Runs the region with that number, or else the last."""
    lanes, checked = current_lanes(), asserts(source.op, source.walker)
    if lanes.shape is None:
        branches = [partial(lambda each: _run(source, each) + _witness(checked), region) for region in regions]
        return _witnessed(switch(number, branches), checked)
    results: State | None = None
    for position, region in reversed(list(enumerate(regions))):
        taken = number.eq(position) if results is not None else (number < 0) | (number >= position)
        with on_lanes(lanes.where(taken)):
            values = _run(source, region)
        same = results is None or [x.dtype for x in values] == [x.dtype for x in results]
        require(same, "needs its branches to have the same types")
        results = values if results is None else [where(taken, a, b) for a, b in zip(values, results, strict=True)]
    return results or []


@reads("scf.if")
def if_else(source: Source, condition: Tensor) -> State:
    require(condition.dtype is BOOL, "needs an i1 for its condition")
    then, otherwise = _regions(source, 2)
    if isinstance(holds := known_or_value(condition), int):
        return _run(source, then if holds else otherwise)
    return _choose(source, condition.to(I32), [otherwise, then])


@reads("scf.index_switch")
def index_switch(source: Source, index: Tensor) -> State:
    cases = source.integers("cases")
    default, *regions = _regions(source, len(cases) + 1)
    require(len(set(cases)) == len(cases) and not index.dtype.is_float, "needs an index, and cases that differ")
    cast = made_by(index, ttir.Typecast)
    if cast and cast.operands[0].dtype is I32 and cases == tuple(range(len(cases))):  # as we print a switch
        return _choose(source, cast.operands[0], [*regions, default])
    number = full((), len(cases), I32)
    for position, case in enumerate(cases):
        number = where(index.eq(case), position, number)
    return _choose(source, number, [*regions, default])
