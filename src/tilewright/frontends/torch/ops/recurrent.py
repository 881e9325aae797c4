"""Recurrent layers. Each is one product for the inputs of all its steps, then a loop that its directions share.

Halves are computed in f32, and rounded once at the end.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.table import Call, aten, lowers_each
from tilewright.ir import ttir
from tilewright.ir.control import State
from tilewright.ir.formulas import sigmoid, tanh
from tilewright.ir.scan import scan
from tilewright.ir.tensor import Tensor, apply, concat

#: Takes the projections of the input and of the hidden state, then the state. Gives the next state.
Cell = Callable[..., State]


def _gates(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [x.narrow(x.rank - 1, number * width, width) for number in range(count)]


def _lstm(from_input: Tensor, from_hidden: Tensor, h: Tensor, c: Tensor) -> State:
    admit, forget, candidate, emit = _gates(from_input + from_hidden, 4)
    c = sigmoid(forget) * c + sigmoid(admit) * tanh(candidate)
    return [sigmoid(emit) * tanh(c), c]


def _gru(from_input: Tensor, from_hidden: Tensor, h: Tensor) -> State:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = _gates(from_input, 3), _gates(from_hidden, 3)
    new = tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
    return [new + sigmoid(x_update + h_update) * (h - new)]


CELLS: dict[Any, Cell] = {
    aten.lstm.input: _lstm,
    aten.gru.input: _gru,
    aten.rnn_tanh.input: lambda from_input, from_hidden, h: [tanh(from_input + from_hidden)],
    aten.rnn_relu.input: lambda from_input, from_hidden, h: [apply(ttir.Relu, from_input + from_hidden)],
}


def _project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The weight keeps its type, since a step takes about as long as reading it does."""
    return apply(ttir.Linear, x, weight, bias and bias.to(x.dtype), transpose_b=True)


def _layer(
    cell: Cell, x: Tensor, state: State, weights: Sequence[Sequence[Tensor]], has_biases: bool, time: int
) -> tuple[Tensor, State]:
    """``weights`` has each direction's, in torch's order. Each tensor of the state is (directions, batch, width)."""
    directions = len(weights)
    w_input, w_hidden, *rest = (concat(each, 0) for each in zip(*weights, strict=True))
    b_input, b_hidden = (rest.pop(0) if has_biases else None for _ in range(2))
    gates = w_input.shape[0] // directions
    b_hidden = b_hidden and b_hidden.reshape(directions, 1, gates)
    w_hidden, *w_output = (w.reshape(directions, w.shape[0] // directions, w.shape[1]) for w in (w_hidden, *rest))

    def step(from_input: Tensor, now: State) -> State:
        h, *others = cell(from_input, _project(now[0], w_hidden, b_hidden), *now)
        return [_project(h, *w_output) if w_output else h, *others]

    ys, state = scan(step, _project(x, w_input, b_input).reshape(*x.shape[:2], directions, gates), state, time)
    return ys.reshape(*x.shape[:2], directions * ys.shape[3]), state


def recurrent(
    cell: Cell,
    call: Call,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> list[Tensor]:
    if dropout and is_training and layers > 1:
        raise UnsupportedError("dropout between the layers has no form as a loop")
    directions, x = 1 + is_bidirectional, x.widen()
    count, starts = len(weights) // (layers * directions), [initial] if isinstance(initial, Tensor) else initial
    by_direction = [weights[first : first + count] for first in range(0, len(weights), count)]
    ends: list[State] = []
    for first in range(0, layers * directions, directions):
        start = [each.narrow(0, first, directions).to(x.dtype) for each in starts]
        x, end = _layer(cell, x, start, by_direction[first : first + directions], has_biases, int(is_batch_first))
        ends.append(end)
    return [x, *(concat(each, 0) for each in zip(*ends, strict=True))]


lowers_each(CELLS, recurrent)
