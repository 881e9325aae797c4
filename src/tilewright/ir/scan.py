"""A loop over the steps of a sequence, forwards and perhaps backwards too; and the same loop written out."""

from collections.abc import Callable
from typing import Any

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from tilewright.dtypes import I64
from tilewright.ir import ttir
from tilewright.ir.control import State, while_loop
from tilewright.ir.definition import INT64, decode
from tilewright.ir.shapes import with_size
from tilewright.ir.tensor import Tensor, apply, arange, concat, cursor, full, where

#: On a loop that `scan` built: the dimension of time. Its state is a counter, the outputs, and then the step's own.
SCAN = "tilewright.scan"


def scan(step: Callable[[Tensor, State], State], xs: Tensor, state: State, time: int) -> tuple[Tensor, State]:
    """Gives every step's output, laid out as ``xs`` is, and the last state.

    ``xs`` is (steps, batch, directions, features); or with a ``time`` of 1, (batch, steps, directions, features). A
    second direction runs from the last step to the first. ``step`` takes one input of (directions, batch, features)
    and the state. It gives the next state, whose first tensor is the output, of (directions, batch, width).
    """
    length, batch, (directions, features) = xs.shape[time], xs.shape[1 - time], xs.shape[2:]
    outputs = full((*xs.shape[:3], state[0].shape[2]), 0, state[0].dtype)

    def body(now: State) -> State:
        counter, ys, *current = now
        backwards = full((), length - 1, I64) - counter
        at = counter if directions == 1 else where(arange(directions).along(2, 4).eq(0), counter, backwards)
        read, written = (at.expand(*with_size(each.shape, time, 1)) for each in (xs, ys))
        x = apply(ttir.Gather, xs, read, dim=time).reshape(batch, directions, features).transpose(0, 1)
        following = step(x, current)
        y = following[0].transpose(0, 1).reshape(*written.shape)
        return [counter + 1, apply(ttir.Scatter, ys, written, y, dim=time, scatter_reduce_type="invalid"), *following]

    _, ys, *last = while_loop(lambda now: now[0] < full((), length, I64), body, [full((), 0, I64), outputs, *state])
    loop: Any = ys.value.owner
    loop.attributes[SCAN] = INT64.encode(time)
    return ys, last


def unroll_scan(loop: scf.WhileOp) -> State:
    """Builds a copy of the step for each position, on slices. Gives what replaces the loop's results.

    The copies still compute their indices, which nothing reads.
    """
    time, block, before = decode(loop.attributes[SCAN]), loop.after_region.block, cursor()[0]
    *ops, end = block.ops
    read = next(op for op in ops if isinstance(op, ttir.Gather))
    xs, (counter, outputs, *state) = Tensor(read.operands[0]), loop.operands
    length, batch, (directions, features) = xs.shape[time], xs.shape[1 - time], xs.shape[2:]
    orders = [range(length), range(length)[::-1]][:directions]
    inputs = xs.reshape(*xs.shape[:2], directions * features)
    lanes = [inputs.narrow(2, number * features, features) for number in range(directions)]
    ys: list[Tensor] = []
    for positions in zip(*orders, strict=True):
        rows = [lane.narrow(time, at, 1).reshape(1, batch, features) for lane, at in zip(lanes, positions, strict=True)]
        copies = dict[SSAValue, SSAValue](zip(block.args, (counter, outputs, *state), strict=True))
        copies[read.results[0]] = concat(rows, 0).transpose(0, 1).reshape(*with_size(xs.shape, time, 1)).value
        assert before.parent is not None
        before.parent.insert_ops_before([op.clone(copies) for op in ops if op is not read], before)
        state = [copies[value] for value in end.operands[2:]]
        ys.append(Tensor(state[0]))
    one = with_size((batch, batch, ys[0].shape[2]), time, 1)
    joined = [concat([ys[at].narrow(0, n, 1).reshape(*one) for at in order], time) for n, order in enumerate(orders)]
    return [full((), length, I64), concat(joined, 2).reshape(*Tensor(outputs).shape), *map(Tensor, state)]
