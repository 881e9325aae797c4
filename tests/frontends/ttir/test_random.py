"""The ops that draw random numbers: their statistics, and that a seed decides them."""

import pytest
import torch
from frontends.ttir.programs import both_ways, case, program_of

import tilewright as tw

N = 20_000


def draws(*cases):
    """The results, which two calls and the torch form must all agree on."""
    text, inputs, _ = program_of(cases)
    program = tw.compile(text)
    first, *others = (results for _ in range(2) for results, _ in both_ways(program, inputs))
    torch.testing.assert_close(others, [first] * 3)
    return first


def _rand(dtype=torch.float32, **attributes):
    return case("rand", lambda: torch.empty(N, dtype=dtype), size=[N], **attributes)


def test_rand_is_uniform_and_follows_its_seed():
    a, same, other = draws(_rand(seed=1), _rand(seed=1), _rand(seed=2))
    assert torch.equal(a, same)
    assert (a.sort().values - torch.linspace(0, 1, N)).abs().max() < 2 / N**0.5  # Kolmogorov and Smirnov
    assert torch.stack([a[1:], a[:-1], other[1:]]).corrcoef().triu(1).abs().max() < 4 / N**0.5


def test_rand_stays_in_its_range():
    halves, integers = draws(_rand(torch.bfloat16, low=-2.0, high=3.0), _rand(torch.int32, low=-2.0, high=3.0))
    assert halves.min() >= -2 and halves.max() < 3 and halves.float().mean() == pytest.approx(0.5, abs=0.05)
    assert ((integers + 2).bincount() / N).tolist() == pytest.approx([0.2] * 5, abs=0.015)


def test_dropout_zeroes_its_share():
    x = torch.rand(200, 100) + 1
    cases = [case("dropout", torch.clone, x, prob=p, scale=4.0, seed=s) for p, s in ((0.25, 1), (0.25, 2), (1.0, 1))]
    a, other, none = draws(*cases)
    assert (a == 0).float().mean() == pytest.approx(0.25, abs=0.015)
    assert torch.equal(a[a != 0], 4 * x[a != 0]) and not torch.equal(a, other) and not none.any()


def test_sampling_follows_the_shares_that_are_left():
    logits, names = torch.tensor([0.1, 0.4, 0.2, 0.3]).log(), torch.tensor([7, 5, 6, 4], dtype=torch.int32)
    settings = {
        (4, 1.0, 1.0): logits.softmax(0),
        (4, 1.0, 2.0): torch.tensor([1, 16, 4, 9]) / 30,  # temp is one over the temperature
        (3, 1.0, 1.0): torch.tensor([0, 4, 2, 3]) / 9,
        (4, 0.6, 1.0): torch.tensor([0, 4, 0, 3]) / 7,
        (2, 1.0, 0.0): torch.tensor([0, 1, 0, 1]) / 2,
        (4, 0.0, 1.0): torch.tensor([0.0, 1, 0, 0]),
        (0, 1.0, 1.0): torch.tensor([0.0, 1, 0, 0]),
    }
    k, p, temp = torch.tensor(list(settings)).repeat_interleave(N, 0).T
    rows = logits.expand(len(k), 4), names.expand(len(k), 4)
    (chosen,) = draws(case("sampling", lambda *_: k.int(), *rows, k.int(), p, temp, seed=3))
    shares = (chosen.reshape(-1, N, 1) == names).float().mean(1)
    torch.testing.assert_close(shares, torch.stack(list(settings.values())), atol=0.015, rtol=0)
