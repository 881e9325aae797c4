"""Checks a program for dynamic shapes against eager PyTorch, at sizes other than its example's."""

import warnings

import torch
from torch.utils import _pytree as pytree

import tilewright as tw


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def reloaded(program, folder):
    """It cannot import its model again, so it serves only the sizes that its TTIR is right for."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        program.save(folder / "program.tw")
    return tw.load(folder / "program.tw")


def assert_agrees(program, model, *args, tolerance=1e-4, **kwargs):
    with torch.no_grad():
        expected = pytree.tree_leaves(model(*args, **kwargs))
    actual = pytree.tree_leaves(program(*args, **kwargs))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
