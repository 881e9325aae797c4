"""Finds where a card loses accuracy: each op against full precision, alone and with what it inherits."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from tilewright.ir import ttnn
from tilewright.ir.functions import entries
from tilewright.runtime.arrays import Array, as_numpy, as_torch
from tilewright.runtime.comparing import correlation, relative_error
from tilewright.runtime.weights import Weight
from tilewright.targets.tenstorrent.card import OnCard
from tilewright.targets.tenstorrent.memory.read import name_of

_COPIES = (ttnn.Reshape, ttnn.Permute, ttnn.Repeat, ttnn.Concat, ttnn.Slice, ttnn.Pad, ttnn.ToLayout, *ttnn.UPLOADS)


class OpError(NamedTuple):
    """Errors are the norm of the difference from the f32 result, over the norm of that result."""

    op: str
    path: str
    #: From exact operands, rounded only as the card holds them.
    alone: float
    accumulated: float
    pcc: float


def computing_ops(module: ModuleOp) -> list[Operation]:
    ops = entries(module)[0].body.block.ops
    return [op for op in ops if op.results and ttnn.held_of(op.results[0]) and not isinstance(op, _COPIES)]


def compared(ops: Sequence[Operation], results: Sequence[Array]) -> list[OpError]:
    """``results`` has every op's result in full precision, then with accumulated errors, then from exact operands."""
    found = []
    for number, op in enumerate(ops):
        exact, accumulated, alone = results[number :: len(ops)]
        errors = relative_error(alone, exact), relative_error(accumulated, exact), correlation(accumulated, exact)
        found.append(OpError(op.name, name_of(op), *errors))
    return found


def through_ttnn(
    card: OnCard, exact: Sequence[Array], arguments: Mapping[int, Array], weights: Mapping[int, Weight]
) -> list[Array]:
    """Each op's result as it accumulates, then alone. The card's program must have been written with probes."""
    library, torch, seen = sys.modules["ttnn"], sys.modules["torch"], list[Array]()

    def record(number: int, tensor: Any) -> Any:
        first_chip = library.get_device_tensors(library.from_device(tensor))[0]
        seen.append(as_numpy(library.to_torch(first_chip).as_subclass(torch.Tensor)))
        return tensor

    def isolate(number: int, tensor: Any) -> Any:
        record(number, tensor)
        return card.module.upload(as_torch(exact[number].copy()), tensor.device(), tensor.dtype, tensor.layout)

    probe: Callable[[int, Any], Any]
    try:
        for probe in (record, isolate):
            card.module.probe = probe
            card(arguments, weights)
    finally:
        del card.module.probe  # the cycle would keep the card open
    return seen
