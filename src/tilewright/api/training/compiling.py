"""Checks what a user asks of a step."""

import math
import re
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch

from tilewright.api.training.batches import Batches
from tilewright.api.training.job import Job
from tilewright.api.training.optimizers import rule_for
from tilewright.api.training.state import OptimizerState
from tilewright.api.training.step import Step
from tilewright.errors import OptionError
from tilewright.options import Options

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{kind}b": base**power
    for power, prefix in enumerate("kmgt", 1)
    for kind, base in (("", 1000), ("i", 1024))
}


def _positive(name: str, given: Any, meaning: str = "a number above 0") -> float | None:
    if given is not None and (
        isinstance(given, bool) or not isinstance(given, Real) or not 0 < float(given) <= math.inf
    ):
        raise OptionError(f"{name} must be {meaning}, not {given!r}")
    return None if given is None or given == math.inf else float(given)


def _bytes(given: Any) -> int | None:
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", given.lower()) if isinstance(given, str) else None
    spelled = float(found[1]) * _UNITS.get(found[2], 0) if found else 0
    count = _positive("memory_budget", spelled or given, 'a number of bytes, or text such as "200MiB"')
    return None if count is None else min(math.ceil(count), 1 << 62)


def make_step(
    model: Any,
    loss_fn: Any,
    optimizer: Any,
    example: Sequence[Any],
    dynamic_shapes: Any,
    options: Options,
    norm: Any,
    value: Any,
    memory: Any,
) -> Step:
    """The last three are the limits on the gradients' norm, on their values, and on memory."""
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise OptionError(f"a step trains a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        hint = 'give it torch.compile(model, backend="tilewright"), and train that with loss.backward()'
        raise OptionError(f"a step is for one process, and DistributedDataParallel averages gradients\n  hint: {hint}")
    for name, parameter in model.named_parameters():
        if torch.nn.parameter.is_lazy(parameter):
            raise OptionError(f"{name} has no shape yet; call the model once before compiling a step")
    if not callable(loss_fn):
        raise OptionError(
            f"loss_fn must be a function of the model's result and the target, not a {type(loss_fn).__name__}"
        )
    if not isinstance(example, tuple | list) or len(example) < 2:
        raise OptionError("give the example as a tuple of the model's input and the target, (x, y)")
    options.check_traced()
    options.check_step(has_memory_budget=memory is not None)
    names = ["x", "y"] if len(example) == 2 else [*(f"x{number}" for number in range(len(example) - 1)), "y"]
    batches = Batches(dict(zip(names, example, strict=True)), dynamic_shapes)
    clipping = _positive("clip_grad_norm", norm), _positive("clip_grad_value", value)
    model = getattr(model, "_orig_mod", model)  # what torch.compile has wrapped
    job = Job(model, loss_fn, optimizer, rule_for(optimizer), OptimizerState(optimizer), *clipping, _bytes(memory))
    return Step(job, batches, options)
