"""The results of a recurrent layer while it is traced. Torch would go through every step, and so fix the length."""

from typing import Any

import torch

from tilewright.frontends.torch.table import aten

RECURRENT = frozenset((aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input))


def recurrent_results(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch runs the first step alone, which checks the arguments and gives the types."""
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    x, time = given.pop("input"), int(given["batch_first"])
    shape, length = list(x.shape), x.shape[time]
    shape[time] = 1 if isinstance(length, torch.SymInt) else min(length, 1)
    y, *state = op.decompose(x.new_empty(shape), *(given[each.name] for each in op._schema.arguments[1:]))
    # As in eager, time is outermost in memory.
    outputs = y.new_empty(length, y.shape[1 - time], y.shape[2]).transpose(0, time)
    return outputs, *(each.new_empty(each.shape) for each in state)
