"""Recurrent layers while they are traced. Torch would go through every step, and so fix the length."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.library import custom_op

from tilewright.frontends.torch.table import aten

_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
RECURRENT = frozenset(getattr(aten, kind).input for kind in _KINDS)
RECURRENT_FUNCTIONS = frozenset(getattr(torch, kind) for kind in _KINDS)


@contextmanager
def without_onednn() -> Iterator[None]:
    """Otherwise an LSTM picks an opaque kernel of that library. Meanwhile other threads get torch's plain kernels."""
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)


def recurrent_results(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch runs the first step alone, which checks the arguments and gives the types."""
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    x, time = given.pop("input"), int(given["batch_first"])
    shape, length = list(x.shape), x.shape[time]
    shape[time] = 1 if isinstance(length, torch.SymInt) else min(length, 1)
    with without_onednn():
        y, *state = op.decompose(x.new_empty(shape), *(given[each.name] for each in op._schema.arguments[1:]))
    # As in eager, time is outermost in memory.
    outputs = y.new_empty(length, y.shape[1 - time], y.shape[2]).transpose(0, time)
    return outputs, *(each.new_empty(each.shape) for each in state)


def split_operands(kind: str, operands: Sequence[Any]) -> tuple[Any, list[Any], list[Any]]:
    """A layer's input, initial state and weights."""
    count = 2 if kind == "lstm" else 1
    return operands[0], list(operands[1 : 1 + count]), list(operands[1 + count :])


def _as_torch_call(operands: Sequence[torch.Tensor], kind: str, has_biases: bool, time: int) -> tuple[Any, ...]:
    x, state, weights = split_operands(kind, operands)
    settings = has_biases, 1, 0.0, True, bool(state[0].shape[0] == 2), bool(time)
    return getattr(aten, kind).input, x, state if kind == "lstm" else state[0], weights, *settings


def _eagerly(operands: Sequence[torch.Tensor], *settings: Any) -> tuple[torch.Tensor, ...]:
    op, *args = _as_torch_call(operands, *settings)
    with without_onednn():
        return op(*args)  # type: ignore[no-any-return]


@custom_op("tilewright::recurrent_layer", mutates_args=())
def recurrent_layer(operands: list[torch.Tensor], kind: str, has_biases: bool, time: int) -> list[torch.Tensor]:
    """One layer, which autograd keeps whole. It gives the outputs, then the last state."""
    return [each.clone() for each in _eagerly(operands, kind, has_biases, time)]


recurrent_layer.register_fake(lambda *args: list(recurrent_results(*_as_torch_call(*args))))
torch.library.define(
    "tilewright::recurrent_layer_backward",
    "(Tensor[] operands, Tensor outputs, Tensor[] grads, str kind, bool has_biases, int time) -> Tensor[]",
)
torch.library.register_fake("tilewright::recurrent_layer_backward")(
    lambda operands, *_: [each.new_empty(each.shape) for each in operands]
)


def _keep(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    operands, *ctx.settings = inputs
    ctx.save_for_backward(*operands, output[0])


def _backward(ctx: Any, grads: list[torch.Tensor]) -> tuple[Any, ...]:
    *operands, outputs = ctx.saved_tensors
    if torch.is_grad_enabled():  # a second derivative may follow, which takes every step written out
        _, pull_back, *_ = torch.func.vjp(lambda *each: _eagerly(each, *ctx.settings), *operands)
        return list(pull_back(tuple(grads))), None, None, None
    return torch.ops.tilewright.recurrent_layer_backward(operands, outputs, grads, *ctx.settings), None, None, None


recurrent_layer.register_autograd(_backward, setup_context=_keep)


def layer_by_layer(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls one of `RECURRENT_FUNCTIONS`, so that its loops stay whole under autograd and dropout."""
    is_packed = len(args) > 3 and not isinstance(args[3], bool)
    if kwargs or is_packed or torch.is_autocast_enabled("cpu"):
        with without_onednn():
            return function(*args, **kwargs)
    x, initial, weights, has_biases, layers, dropout, is_training, is_bidirectional, is_batch_first = args
    state, directions = [initial] if isinstance(initial, torch.Tensor) else list(initial), 1 + is_bidirectional
    needs_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *state, *weights))
    if not needs_gradients and not (dropout and is_training):
        with torch._C._AutoDispatchBelowAutograd():
            return function(*args)
    count, ends = len(weights) // layers, []
    for layer in range(layers):
        x = torch.dropout(x, dropout, True) if layer and dropout and is_training else x
        starts = (each.narrow(0, layer * directions, directions) for each in state)
        operands = [x, *starts, *weights[layer * count : (layer + 1) * count]]
        x, *end = recurrent_layer(operands, function.__name__, has_biases, int(is_batch_first))
        ends.append(end)
    return x, *map(torch.cat, zip(*ends, strict=True))
