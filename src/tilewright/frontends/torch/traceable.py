"""What eager runs and torch cannot trace as it is written, in forms that it can."""

import builtins
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch._export.non_strict_utils import _tensor_min_max
from torch.nn import functional
from torch.nn.modules import transformer
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import checkpoint

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.one_thread import answering_true, patch_for_this_thread

_LABELLED = (functional.cross_entropy, functional.nll_loss)


def arguments_for(function: Any, args: Any, kwargs: Any) -> Any:
    """Eager takes labels as bytes, and the losses' fake forms do not."""

    def widened(x: torch.Tensor) -> torch.Tensor:
        return x.long() if x.dtype is torch.uint8 else x

    given = args, kwargs
    return torch.utils._pytree.tree_map_only(torch.Tensor, widened, given) if function in _LABELLED else given


def _batch_norm(forward: Callable[[Any, torch.Tensor], torch.Tensor], norm: Any, x: torch.Tensor) -> torch.Tensor:
    """With no momentum, torch's own reads the count of batches as a Python number."""
    if norm.momentum is not None or not (norm.training and norm.track_running_stats):
        return forward(norm, x)
    norm._check_input_dim(x)
    running = norm.running_mean, norm.running_var
    mean, variance = map(torch.zeros_like, running)
    y = functional.batch_norm(x, mean, variance, norm.weight, norm.bias, True, 1.0, norm.eps)
    norm.num_batches_tracked.add_(1)
    for average, seen in zip(running, (mean, variance), strict=True):
        average.add_((seen - average) / norm.num_batches_tracked)
    return y


def _nothing_around(*_: Any, **__: Any) -> Iterator[None]:
    yield


def _extreme(real: Callable[..., Any], of_tensors: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Python's own would branch on a tensor's value, or on a size."""
    is_pair = len(args) == 2 and any(isinstance(x, torch.Tensor | torch.SymInt) for x in args)
    if not kwargs and (is_pair or (len(args) == 1 and isinstance(args[0], list | tuple) and args[0])):
        return _tensor_min_max(*args, real_callable=real, tensor_callable=of_tensors)
    return real(*args, **kwargs)


def _power(real: Callable[[Any, Any], float], x: Any, y: Any) -> Any:
    return (operator.pow if isinstance(x, torch.SymInt | torch.SymFloat) else real)(x, y)


def _suppress_guards(function: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    """Which library would run a convolution depends on the batch, and is no condition on a program's sizes."""
    environment = getattr(getattr(x, "fake_mode", None), "shape_env", None)
    with environment.suppress_guards() if environment else nullcontext():
        return function(x, *args, **kwargs)


def _assert_valid(valid: torch.Tensor) -> bool:
    """A distribution branches on its arguments only to raise, which an assertion does as well."""
    torch._assert_async(valid.all(), "a distribution's parameter or value does not satisfy its constraint")
    return True


def _refuse_control(name: str, *_: Any, **__: Any) -> None:
    raise UnsupportedError(f"torch.{name} cannot be compiled\n  hint: use torch.where, or torch.compile")


@contextmanager
def traceable() -> Iterator[None]:
    """A transformer reads its mask's values only to choose a kernel; applying the mask gives the same result.

    A checkpoint becomes a plain call. Run twice, it would draw two masks for one dropout.
    """
    replacements: list[tuple[Any, str, Callable[..., Any]]] = [
        (transformer, "_detect_is_causal_mask", lambda _, is_causal=None, size=None: is_causal is True),
        (checkpoint, "_checkpoint_without_reentrant_generator", _nothing_around),
        (checkpoint.CheckpointFunction, "apply", lambda function, _, *args: function(*args)),
        (_BatchNorm, "forward", partial(_batch_norm, _BatchNorm.forward)),
        (torch._C, "_select_conv_backend", partial(_suppress_guards, torch._C._select_conv_backend)),
        (torch, "_is_all_true", _assert_valid),
        *((torch, name, partial(_refuse_control, name)) for name in ("cond", "while_loop")),
        (builtins, "max", partial(_extreme, max, lambda a, b: torch.where(b > a, b, a))),
        (builtins, "min", partial(_extreme, min, lambda a, b: torch.where(b < a, b, a))),
        (math, "pow", partial(_power, math.pow)),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch_for_this_thread(*replacement))
        for name in ("is_compiling", "is_exporting"):
            stack.enter_context(answering_true(getattr(torch.compiler, name), f"_{name}_flag"))
        yield
