"""Recurrent layers. Each is one product for the inputs of all its steps, then a loop that its directions share.

Halves are computed in f32, and rounded once at the end.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.sequences import split_operands
from tilewright.frontends.torch.table import Call, aten, lowers, lowers_each
from tilewright.ir import ttir
from tilewright.ir.control import State
from tilewright.ir.formulas import sigmoid, tanh
from tilewright.ir.scan import scan
from tilewright.ir.tensor import Tensor, apply, concat, full, matmul, where


class _Gradients(NamedTuple):
    #: Of the input's projection and then, if it differs, of the hidden state's.
    projections: State
    #: What reaches the hidden state other than through its projection.
    hidden: Tensor | None
    others: State


class Cell(NamedTuple):
    #: Takes the projections of the input and of the hidden state, then the state. Gives the next state.
    forward: Callable[..., State]
    #: Takes the projections, the state, and the next state's gradients.
    backward: Callable[[Tensor, Tensor, State, State], _Gradients]
    #: How many of the projections' gradients differ.
    projections: int = 1


def _parts(joined: Tensor, like: State) -> State:
    return joined.split(-1, [each.shape[-1] for each in like])


def _by_direction(sequence: Tensor) -> Tensor:
    """As (directions, steps and batch, features)."""
    return sequence.reshape(sequence.shape[0] * sequence.shape[1], *sequence.shape[2:]).transpose(0, 1)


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


def _lstm_backward(from_input: Tensor, from_hidden: Tensor, before: State, grads: State) -> _Gradients:
    *gates, (_, c), (of_h, of_c) = *_gates(from_input + from_hidden, 4), before, grads
    admit, forget, candidate, emit = (f(x) for f, x in zip((sigmoid, sigmoid, tanh, sigmoid), gates, strict=True))
    squashed = tanh(forget * c + admit * candidate)
    of_c = of_c + of_h * emit * (1 - squashed * squashed)
    parts = (
        of_c * candidate * admit * (1 - admit),
        of_c * c * forget * (1 - forget),
        of_c * admit * (1 - candidate * candidate),
        of_h * squashed * emit * (1 - emit),
    )
    return _Gradients([concat(parts, -1)], None, [of_c * forget])


def _gru_backward(from_input: Tensor, from_hidden: Tensor, before: State, grads: State) -> _Gradients:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = _gates(from_input, 3), _gates(from_hidden, 3)
    reset, update = sigmoid(x_reset + h_reset), sigmoid(x_update + h_update)
    new = tanh(x_new + reset * h_new)
    of_new = grads[0] * (1 - update) * (1 - new * new)
    shared = of_new * h_new * reset * (1 - reset), grads[0] * (before[0] - new) * update * (1 - update)
    return _Gradients([concat([*shared, last], -1) for last in (of_new, of_new * reset)], grads[0] * update, [])


def _plain(activation: Callable[[Tensor], Tensor], pull_back: Callable[[Tensor, Tensor], Tensor]) -> Cell:
    """``pull_back`` takes the activation's result and its gradient."""
    return Cell(
        lambda from_input, from_hidden, h: [activation(from_input + from_hidden)],
        lambda x, y, _, grads: _Gradients([pull_back(activation(x + y), grads[0])], None, []),
    )


CELLS = {
    "lstm": Cell(_lstm, _lstm_backward),
    "gru": Cell(_gru, _gru_backward, projections=2),
    "rnn_tanh": _plain(tanh, lambda y, grad: grad * (1 - y * y)),
    "rnn_relu": _plain(partial(apply, ttir.Relu), lambda y, grad: where(y <= 0, 0, grad)),
}


def _project(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, backwards: bool = False) -> Tensor:
    """The weight keeps its type, since a step takes about as long as reading it does."""
    return apply(ttir.Linear, x, weight, bias and bias.to(x.dtype), transpose_b=not backwards)


class _Layer:
    """A tensor of its state is (directions, batch, width). A *sequence* is laid out as `scan` takes it."""

    def __init__(self, cell: Cell, weights: Sequence[Tensor], directions: int, has_biases: bool, time: int) -> None:
        """``weights`` has one direction's after the other's, each in torch's order."""
        self._cell, self._directions, self._time, count = cell, directions, time, len(weights) // directions
        self._w_input, w_hidden, *rest = (concat(weights[first::count], 0) for first in range(count))
        self._b_input, b_hidden = (rest.pop(0) if has_biases else None for _ in range(2))
        self._b_hidden = b_hidden and b_hidden.reshape(directions, 1, b_hidden.size // directions)
        self._w_hidden, *self._w_output = (
            w.reshape(directions, *weights[n].shape) for w, n in zip((w_hidden, *rest), (1, -1), strict=False)
        )

    def _sequence(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:2], self._directions, x.shape[2] // self._directions)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        def step(from_input: Tensor, now: State) -> State:
            h, *others = self._cell.forward(from_input, _project(now[0], self._w_hidden, self._b_hidden), *now)
            return [_project(h, *self._w_output) if self._w_output else h, *others]

        ys, state = scan(step, self._sequence(_project(x, self._w_input, self._b_input)), state, self._time)
        return ys.reshape(*x.shape[:2], self._directions * ys.shape[3]), state

    def _previous(self, sequence: Tensor, first: Tensor) -> Tensor:
        """The state before each step, from that after it."""
        time, edge = self._time, first.transpose(0, 1).unsqueeze(self._time)
        both_ends = concat([edge, sequence, edge], time)
        lanes = (both_ends.narrow(2, n, 1).narrow(time, 2 * n, sequence.shape[time]) for n in range(self._directions))
        return concat(list(lanes), 2)

    def _replay(self, x: Tensor, initial: State, y: Tensor) -> State:
        """The sequences of a cell's arguments. With the outputs known, no product needs a loop."""
        h, from_input = self._previous(self._sequence(y), initial[0]), _project(x, self._w_input, self._b_input)
        from_hidden = _project(_by_direction(h), self._w_hidden, self._b_hidden).transpose(0, 1)
        known = [self._sequence(from_input), from_hidden.reshape(*h.shape[:3], from_hidden.shape[2]), h]

        def step(given: Tensor, others: State) -> State:
            return self._cell.forward(*_parts(given, known), *others)[1:]

        if len(initial) == 1:
            return known
        return [*known, self._previous(scan(step, concat(known, 3), initial[1:], self._time)[0], initial[1])]

    def backward(self, x: Tensor, initial: State, y: Tensor, grads: State) -> State:
        """From the gradients of the outputs and of the last state, those of the input, first state and weights."""
        known, (of_y, *of_state) = self._replay(x, initial, y), grads
        given = [*known, self._sequence(of_y)]
        kept: State = []

        def step(values: Tensor, now: State) -> State:
            from_input, from_hidden, *before, of_output = _parts(values, given)
            of_h = now[1] + of_output
            of_cell = _project(of_h, *self._w_output, backwards=True) if self._w_output else of_h
            found = self._cell.backward(from_input, from_hidden, before, [of_cell, *now[2:]])
            earlier = _project(found.projections[-1], self._w_hidden, backwards=True)
            kept[:] = [*found.projections, *[of_h] * len(self._w_output)]
            return [concat(kept, -1), earlier + found.hidden if found.hidden else earlier, *found.others]

        gates, width = known[0].shape[3], known[2].shape[3]
        blank = full((*of_state[0].shape[:2], gates * self._cell.projections + width * len(self._w_output)), 0, x.dtype)
        found, (_, *of_initial) = scan(step, concat(given, 3).flip(self._time), [blank, *of_state], self._time)
        parts = _parts(found.flip(self._time), kept)
        of_input, of_hidden = parts[0], parts[self._cell.projections - 1]
        of_x = _project(of_input.reshape(*x.shape[:2], self._directions * gates), self._w_input, backwards=True)
        pairs = [(of_input, x.unsqueeze(2)), (of_hidden, known[2])]
        pairs += [(parts[-1], self._cell.forward(*known)[0])] if self._w_output else []
        of_weights = [matmul(_by_direction(a).transpose(), _by_direction(b)) for a, b in pairs]
        of_weights[2:2] = [each.sum((0, 1)) for each in (of_input, of_hidden)] if self._b_input else []
        lanes = (each.narrow(0, n, 1).reshape(*each.shape[1:]) for n in range(self._directions) for each in of_weights)
        return [of_x, *of_initial, *lanes]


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
    count, starts = len(weights) // layers, [initial] if isinstance(initial, Tensor) else initial
    ends: list[State] = []
    for n in range(layers):
        layer = _Layer(cell, weights[n * count : (n + 1) * count], directions, has_biases, int(is_batch_first))
        x, end = layer.forward(x, [each.narrow(0, n * directions, directions).to(x.dtype) for each in starts])
        ends.append(end)
    return [x, *(concat(each, 0) for each in zip(*ends, strict=True))]


lowers_each({getattr(aten, kind).input: cell for kind, cell in CELLS.items()}, recurrent)


def _read_layer(operands: State, kind: str, has_biases: bool, time: int) -> tuple[_Layer, Tensor, State]:
    x, state, weights = split_operands(kind, operands)
    layer = _Layer(CELLS[kind], weights, int(state[0].shape[0]), has_biases, time)
    return layer, x.widen(), [each.widen() for each in state]


@lowers(torch.ops.tilewright.recurrent_layer)
def recurrent_layer(call: Call, *arguments: Any) -> State:
    layer, x, state = _read_layer(*arguments)
    y, state = layer.forward(x, state)
    return [y, *state]


@lowers(torch.ops.tilewright.recurrent_layer_backward)
def recurrent_layer_backward(call: Call, operands: State, outputs: Tensor, grads: State, *settings: Any) -> State:
    layer, x, state = _read_layer(operands, *settings)
    return layer.backward(x, state, outputs.widen(), [each.widen() for each in grads])
