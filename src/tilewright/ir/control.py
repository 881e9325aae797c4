"""Control flow, which TTIR lacks. It is `scf` on tensors, in the same function as the TTIR ops."""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.dialects import arith, scf, tensor
from xdsl.dialects.builtin import IndexType
from xdsl.ir import Block, Operation, Region, SSAValue

from tilewright.dtypes import BOOL, I32, I64
from tilewright.ir.definition import INT64, INT64_ARRAY, decode
from tilewright.ir.locations import at
from tilewright.ir.parameters.sizes import same
from tilewright.ir.tensor import Tensor, building, cursor, full
from tilewright.ir.types import element_type

#: On a loop that a user wrote: how many iterations it may run before the program fails.
MAX_ITERATIONS = "tilewright.max_iterations"
State = list[Tensor]


def _insert(op: Operation) -> Sequence[SSAValue]:
    before, op.location = cursor()
    assert before.parent is not None
    before.parent.insert_op_before(op, before)
    return op.results


def _element(x: Tensor) -> SSAValue:
    return _insert(tensor.ExtractOp.create(operands=[x.value], result_types=[element_type(x.dtype)]))[0]


def _region(state: State, end: Operation, operands: Callable[[State], Sequence[SSAValue]]) -> Region:
    block = Block([end], arg_types=[each.value.type for each in state])
    with building(end, cursor()[1]):
        end.operands = operands([Tensor(argument) for argument in block.args])
    return Region(block)


def _require_same(given: State, wanted: State, what: str) -> list[SSAValue]:
    pairs = list(zip(given, wanted, strict=False))
    if len(given) != len(wanted) or not all(x.dtype is y.dtype and same(x.shape, y.shape) for x, y in pairs):
        raise ValueError(f"needs {what} to have the same types")
    return [x.reshape(*y.shape).value for x, y in pairs]


def while_loop(
    condition: Callable[[State], Tensor], body: Callable[[State], State], state: State, limit: int | None = None
) -> State:
    def test(current: State) -> list[SSAValue]:
        holds = condition(current)
        if (holds.shape, holds.dtype) != ((), BOOL):
            raise ValueError("needs a condition that is one bool")
        return [_element(holds), *(x.value for x in current)]

    before = _region(state, scf.ConditionOp.create(), test)
    after = _region(state, scf.YieldOp(), lambda current: _require_same(body(current), state, "its body and its state"))
    loop = scf.WhileOp([x.value for x in state], [x.value.type for x in state], before, after)
    if limit is not None:
        loop.attributes[MAX_ITERATIONS] = INT64.encode(limit)
    results = _insert(loop)
    # What the body hands on unchanged is read from outside, where it is not copied and may be a constant.
    passed: Any = after.block.last_op
    unchanged = [yielded is argument for yielded, argument in zip(passed.operands, after.block.args, strict=True)]
    if not any(unchanged):
        return [Tensor(result) for result in results]
    return _drop_unchanged(loop, unchanged)


def _drop_unchanged(loop: scf.WhileOp, unchanged: list[bool]) -> State:
    initial, kept = list(loop.operands), [n for n, stays in enumerate(unchanged) if not stays]
    for region in loop.regions:
        block = region.block
        end: Any = block.last_op
        skipped = len(end.operands) - len(initial)
        end.operands = [*end.operands[:skipped], *(end.operands[skipped + n] for n in kept)]
        for argument, stays, outside in reversed(list(zip(block.args, unchanged, initial, strict=True))):
            if stays:
                argument.replace_all_uses_with(outside)
                block.erase_arg(argument)
    regions = [loop.detach_region(0), loop.detach_region(0)]
    smaller = scf.WhileOp([initial[n] for n in kept], [initial[n].type for n in kept], *regions)
    smaller.attributes.update(loop.attributes)
    results = dict(zip(kept, _insert(smaller), strict=True))
    assert loop.parent is not None
    loop.parent.erase_op(loop)
    return [Tensor(results.get(n, outside)) for n, outside in enumerate(initial)]


def repeat(count: int, body: Callable[[Tensor, State], State], state: State) -> State:
    """Runs ``body(counter, state)`` so many times. The counter is an int64 scalar."""
    if count < 1:
        return state
    start = [full((), 0, I64), *state]
    return while_loop(lambda now: now[0] < count, lambda now: [now[0] + 1, *body(now[0], now[1:])], start)[1:]


def switch(index: Tensor, branches: Sequence[Callable[[], State]]) -> State:
    """Runs one branch: the last, if the index is out of range."""
    if index.shape or index.dtype.is_float or not branches:
        raise ValueError("needs an index that is one integer, and a branch")
    outcomes: list[State] = []

    def run(branch: Callable[[], State]) -> list[SSAValue]:
        outcomes.append(branch())
        return _require_same(outcomes[-1], outcomes[0], "its branches")

    *cases, default = (_region([], scf.YieldOp(), lambda _, branch=branch: run(branch)) for branch in branches)  # type: ignore[misc]
    position = _insert(arith.IndexCastOp(_element(index.to(I32)), IndexType()))[0]
    numbers: Any = INT64_ARRAY.encode(list(range(len(cases))))
    types = [x.value.type for x in outcomes[0]]
    return [Tensor(result) for result in _insert(scf.IndexSwitchOp(position, numbers, default, cases, types))]


def scalar_source(value: SSAValue) -> SSAValue:
    """The tensor that a condition or an index was taken from."""
    while isinstance(value.owner, tensor.ExtractOp | arith.IndexCastOp):
        value = value.owner.operands[0]
    return value


def endless_loop_message(loop: Operation) -> str:
    limit = decode(loop.attributes[MAX_ITERATIONS])
    return f"the loop{at(loop.location)} has not ended after {limit:,} iterations; max_iterations raises the limit"


def is_plumbing(op: Operation) -> bool:
    """Whether the op only hands a value to a control op."""
    return isinstance(op, tensor.ExtractOp | arith.IndexCastOp | scf.YieldOp | scf.ConditionOp)


def outside_values(op: Operation) -> list[SSAValue]:
    """The values that the op's regions use and do not define."""
    inner = list(op.walk())[1:]
    defined: set[SSAValue] = {value for each in inner for value in each.results}
    defined |= {argument for each in op.walk() for region in each.regions for argument in region.block.args}
    return list(dict.fromkeys(value for each in inner for value in each.operands if value not in defined))


def read_by(op: Operation) -> list[SSAValue]:
    """The tensors that the op or its regions read."""
    return [*map(scalar_source, op.operands), *(outside_values(op) if op.regions else ())]
