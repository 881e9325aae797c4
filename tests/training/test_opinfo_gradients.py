"""A step gives autograd's gradients for PyTorch's own samples: one for a few ops, or three for each with --whole."""

from itertools import islice

import torch
from training import opinfo_gradients
from training.opinfo_gradients import differentiable, outcomes

#: For some of their samples, the gradient's shape depends on values.
LACKING = {"__getitem__", "index_fill", "index_put"}
SAMPLED = "cdist", "masked.sum", "masked_scatter", "nn.functional.pdist", "sgn"


def failures(name, count):
    return [each for each in list(islice(outcomes(name), count)) or ["no sample has a gradient to compare"] if each]


def test_ops(request):
    whole = request.config.getoption("--whole")
    names = [name for name in differentiable() if name not in LACKING] if whole else SAMPLED
    assert [(name, failure) for name in names for failure in failures(name, 3 if whole else 1)] == []


def test_an_op_with_no_gradient_to_compare_fails(monkeypatch):
    monkeypatch.setattr(opinfo_gradients.operators()["exp"], "op", torch.Tensor.detach)
    assert failures("exp", 1) == ["no sample has a gradient to compare"]


def test_a_slightly_wrong_gradient_fails(monkeypatch):
    compile_step = opinfo_gradients.tw.compile_step
    monkeypatch.setattr(opinfo_gradients.tw, "compile_step", lambda m, _, *rest: compile_step(m, larger, *rest))
    assert "not close" in next(filter(None, outcomes("exp")))


def larger(total, zero):
    return torch.add(total, zero) * 1.001
