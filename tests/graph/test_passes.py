"""The ops that are left after the graph passes. Each pattern has a look-alike that must be left alone."""

import math
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches_torch
from torch import nn, randn

from tilewright.ir.text import to_text


def optimized(model, *args):
    return re.findall(r'"ttir\.(\w+)"', assert_matches_torch(model, *args).ir("optimized"))


def test_common_and_dead_ops_go():
    assert optimized(lambda x: (x.cos(), x.exp() * x.exp())[1], randn(5)) == ["exp", "multiply"]


def test_zeros_of_either_sign_stay_apart():
    assert_matches_torch(
        lambda x: (1 / (x + 0.0), 1 / (x + -0.0), 1 / (x * 0.0), 1 / (x * -0.0)), torch.tensor([-0.0, 1])
    )


def test_transposes_and_reshapes_cancel():
    assert optimized(lambda x: x.t().exp().t().reshape(-1).reshape(3, 5), randn(3, 5)) == ["exp"]


def test_a_filled_operand_does_not_hold_a_permute_back():
    assert "permute" not in optimized(lambda x: (x.T * torch.full((3, 2), 2.0)).T, randn(2, 3))


def test_constants_fold():
    assert optimized(lambda x: x * (torch.arange(4.0) + 1).sum(), randn(5)) == ["full", "multiply"]


def test_a_network_keeps_one_permute_at_each_end_and_no_batch_norm():
    norm = nn.BatchNorm2d(8).eval()
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), norm, nn.ReLU(), nn.ZeroPad2d(1), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1))
    ops = optimized(model, randn(2, 3, 9, 9))
    assert ops.count("permute") == 2 and "batch_norm_inference" not in ops


@pytest.mark.parametrize(
    ("op", "spelled", "look_alike"),
    [
        ("gelu", lambda x: x * 0.5 * (1 + (x / math.sqrt(2)).erf()), lambda x: x * 0.5 * (1 + (x / 1.4).erf())),
        ("gelu", lambda x: ((x * 0.5**0.5).erf() + 1) * x / 2, lambda x: ((x * 0.5**0.5).erf() + 1) * x.t() / 2),
        (
            "rms_norm",
            lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(),
            lambda x: x * (x.pow(2).mean(0, keepdim=True) + 1e-6).rsqrt(),
        ),
        (
            "layer_norm",
            lambda x: (y := x - x.mean(-1, keepdim=True)) / ((y * y).mean(-1, keepdim=True) + 1e-5).sqrt(),
            lambda x: (y := x - x.mean(-1)) / ((y * y).mean(-1) + 1e-5).sqrt(),
        ),
        (
            "softmax",
            lambda x: (y := (x - x.amax(1, keepdim=True)).exp()) / y.sum(1, keepdim=True),
            lambda x: (y := (x - x.amax(1, keepdim=True)).exp()) / y.sum(0, keepdim=True),
        ),
        (
            "scaled_dot_product_attention",
            lambda x: (x @ x.t() / 3).softmax(-1) @ x,
            lambda x: (x @ x.t() / 3).softmax(0) @ x,
        ),
    ],
)
def test_patterns(op, spelled, look_alike):
    assert optimized(spelled, randn(9, 9)).count(op) == 1
    assert op not in optimized(look_alike, randn(9, 9))


def test_a_norm_takes_its_weight_and_bias():
    def spelled(x, weight, bias):
        return weight * (x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()) + bias

    assert optimized(spelled, randn(4, 9), randn(9), randn(9)) == ["rms_norm"]


def test_spelled_attention_keeps_the_nan_of_a_masked_row():
    def spelled(q, k, v, hidden):
        return (q @ k.mT * 0.3).masked_fill(hidden, -math.inf).softmax(-1) @ v

    hidden = torch.ones(10, 10).triu().bool()
    assert "scaled_dot_product_attention" in optimized(spelled, *randn(3, 2, 4, 10, 8), hidden)


def attention_line(model, *args):
    """The op as the passes leave it. For tt-mlir, a boolean mask is printed as one that is added."""
    program = assert_matches_torch(model, *args)
    with mock.patch("tilewright.targets.cpu.pipeline.printed", to_text):
        return next(line for line in program.ir("optimized").splitlines() if "attention" in line)


def test_masks_stay_boolean():
    def model(q, seen):
        return F.scaled_dot_product_attention(q, q, q, torch.zeros(10, 10).masked_fill(~seen, -math.inf))

    assert "xi1>" in attention_line(model, randn(1, 2, 10, 8), torch.rand(10, 10) > 0.3)


@pytest.mark.parametrize(("shift", "causal", "masked"), [(0, True, False), (10, False, False), (1, False, True)])
def test_a_constant_mask_that_hides_nothing_or_is_causal_goes(shift, causal, masked):
    def model(q):
        return F.scaled_dot_product_attention(q, q, q, torch.arange(10) <= torch.arange(10)[:, None] + shift)

    line = attention_line(model, randn(1, 2, 10, 8))
    assert ("is_causal = true" in line, "xi1>" in line) == (causal, masked)


def test_repeated_heads_are_shared():
    def model(q, k):
        k = k[:, :, None].expand(-1, -1, 3, -1, -1).reshape(1, 6, 10, 8)
        return F.scaled_dot_product_attention(q, k, k)

    assert optimized(model, randn(1, 6, 10, 8), randn(1, 2, 10, 8)) == ["scaled_dot_product_attention"]
