"""What shares a kernel, what needs no buffer, and what runs only once."""

import re

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches_torch
from torch import nn, randn


def main_calls(program):
    main = re.search(r"func\.func @main.*?func\.return", program.ir("fused"), re.DOTALL)[0]
    return re.findall(r"func\.call @(\w+)", main)


def arena_bytes(program):
    return program._artifact.image.main.arena_bytes


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(40, 100), nn.Linear(40, 100)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (lambda x: (x.sigmoid() * x + 1).tanh(), (9, 33)),
        (lambda x: x.permute(2, 0, 1).reshape(-1, 4)[::2].flip(0) + 1, (3, 4, 6)),
        (lambda x: (x * 2).softmax(-1), (20, 50)),
        (nn.LayerNorm(50), (20, 50)),
        (nn.Sequential(nn.Linear(40, 100), nn.GELU()), (2, 10, 40)),
        (Gated(), (10, 40)),
    ],
)
def test_one_kernel_and_no_buffer(model, shape):
    program = assert_matches_torch(model, randn(shape))
    assert (len(main_calls(program)), arena_bytes(program)) == (1, 0)


def test_a_value_that_is_broadcast_is_not_recomputed():
    program = assert_matches_torch(lambda x, y: x.exp() + y, randn(50), randn(20, 50))
    assert len(main_calls(program)) == 2


def test_attention_never_holds_the_scores():
    q, k, v = randn(3, 1, 2, 600, 8)
    image = assert_matches_torch(F.scaled_dot_product_attention, q, k, v)._artifact.image
    assert image.main.arena_bytes + image.scratch_bytes["main"] < 600 * 600 * 4 / 4


def test_convolution_has_no_im2col_buffer():
    x = randn(1, 16, 30, 30)
    program = assert_matches_torch(nn.Conv2d(16, 16, 5, padding=2), x)
    assert arena_bytes(program) < 3 * x.nbytes


def test_equal_layers_share_a_kernel():
    program = assert_matches_torch(nn.Sequential(*(nn.Linear(20, 20) for _ in range(5))), randn(9, 20))
    assert (len(main_calls(program)), len(set(main_calls(program)))) == (5, 1)


def test_work_on_weights_runs_once():
    weight = nn.Parameter(randn(30, 20))
    program = assert_matches_torch(lambda x: x @ (weight / weight.square().sum(0).sqrt()).tanh(), randn(9, 30))
    assert len(main_calls(program)) == len(program._artifact.image.preparations) == 1


def test_a_long_chain_is_cut_into_kernels():
    def chain(x):
        for step in range(300):
            x = x * 0.99 + step
        return x

    assert 1 <= len(main_calls(assert_matches_torch(chain, randn(40)))) < 10


@pytest.mark.parametrize(("shape", "dim"), [((10_000_019,), 0), ((1_000_003, 3), 0), ((3, 1_000_003), 1)])
def test_long_sums_are_accurate(shape, dim):
    x = torch.full(shape, 0.1)
    program = assert_matches_torch(lambda x: x.sum(dim), x, rtol=1e-4, atol=0)
    torch.testing.assert_close(program(x).double(), x.double().sum(dim), rtol=4e-6, atol=0)
