"""Checks a compiled function against eager PyTorch."""

import copy

import torch

import tilewright as tw
from tilewright.runtime.arrays import as_numpy, as_torch


def assert_matches_torch(model, *args, rtol=None, atol=None, options=None, **kwargs):
    """Compares the results, and the arguments after the call. Returns the program."""
    program = tw.compile(model, args, kwargs, **options or {})
    ours, theirs = copy.deepcopy((args, kwargs)), copy.deepcopy((args, kwargs))
    actual = program(*ours[0], **ours[1])
    with torch.no_grad():
        expected = model(*theirs[0], **theirs[1])
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
    return program


def run_emitted(source, arrays):
    """The results of a program's torch form, as a list of arrays. It writes the arrays that the program does."""
    namespace = {}
    exec(compile(source, "<emitted>", "exec"), namespace)
    with torch.no_grad():
        results = namespace["Model"]()(*map(as_torch, arrays))
    return [as_numpy(result) for result in (results if isinstance(results, tuple) else [results])]
