"""Lets ``torch.distributions`` be traced with its validation on."""

import threading
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch.distributions import distribution


class _AssertingTorch:
    """Torch as distributions see it. They branch on their arguments only to raise, which an assertion does as well."""

    def __init__(self) -> None:
        self._tracing_thread = threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def _is_all_true(self, valid: torch.Tensor) -> Any:
        if threading.get_ident() != self._tracing_thread:
            return torch._is_all_true(valid)
        torch._assert_async(valid.all(), "a distribution's parameter or value does not satisfy its constraint")
        return True


def asserting_distributions() -> AbstractContextManager[Any]:
    return patch.object(distribution, "torch", _AssertingTorch())
