"""The pure form of an op that writes its first argument."""

from functools import cache

import torch
from torch._ops import OpOverload

# `torch.tensor(...)` in a model's code leaves this behind. It is marked as a write, but changes no value.
_ONLY_METADATA = (torch.ops.aten.detach_.default,)


@cache
def functional_form(op: OpOverload) -> OpOverload | None:
    """For an op such as ``add_``, the op that returns what it would write."""
    name = op.overloadpacket.__name__
    if op in _ONLY_METADATA:
        return torch.ops.aten.alias.default
    if not op._schema.is_mutable or not name.endswith("_") or torch.Tag.inplace_view in op.tags:
        return None
    pure = name.replace("__i", "__") if name.startswith("__i") else name[:-1]
    packet = getattr(getattr(torch.ops, op.namespace), pure, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((overload for overload in overloads if _parameters(overload) == _parameters(op)), None)


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(parameter.name * parameter.kwarg_only, str(parameter.type)) for parameter in op._schema.arguments]
