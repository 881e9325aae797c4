"""What eager runs and torch cannot trace as it is written, in forms that it can."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.nn.modules import transformer
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import checkpoint

from tilewright.frontends.torch.distributions import asserting_distributions

_LABELLED = (functional.cross_entropy, functional.nll_loss)


def arguments_for(function: Any, args: Any, kwargs: Any) -> Any:
    """Eager takes labels as bytes, and the losses' fake forms do not."""

    def widened(x: torch.Tensor) -> torch.Tensor:
        return x.long() if x.dtype is torch.uint8 else x

    given = args, kwargs
    return torch.utils._pytree.tree_map_only(torch.Tensor, widened, given) if function in _LABELLED else given


def _averaging(forward: Callable[[Any, torch.Tensor], torch.Tensor]) -> Callable[[Any, torch.Tensor], torch.Tensor]:
    """With no momentum, torch's own reads the count of batches as a Python number."""

    def averaging(norm: Any, x: torch.Tensor) -> torch.Tensor:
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

    return averaging


def _nothing_around(*_: Any, **__: Any) -> Iterator[None]:
    yield


@contextmanager
def traceable() -> Iterator[None]:
    """A transformer reads its mask's values only to choose a kernel; applying the mask gives the same result."""
    with (
        patch.object(transformer, "_detect_is_causal_mask", lambda _, is_causal=None, size=None: is_causal is True),
        asserting_distributions(),
    ):
        yield


@contextmanager
def traceable_in_training() -> Iterator[None]:
    """A checkpoint becomes a plain call. Run twice, it would draw two masks for one dropout."""
    with (
        traceable(),
        patch.object(checkpoint, "_checkpoint_without_reentrant_generator", _nothing_around),
        patch.object(checkpoint.CheckpointFunction, "apply", lambda function, _, *args: function(*args)),
        patch.object(_BatchNorm, "forward", _averaging(_BatchNorm.forward)),
    ):
        yield
