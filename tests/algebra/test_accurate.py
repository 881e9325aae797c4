"""``accurate=True``, against MPFR."""

import math
import re

import gmpy2
import numpy as np
import pytest
import torch
from algebra.mpfr import bits_between
from torch import nn, randn

import tilewright as tw

#: Each takes a module of functions, so that torch and MPFR are given one formula.
FORMULAS = {
    "softplus": lambda m, x: m.log(1 + m.exp(x)),
    "roots": lambda m, x: m.sqrt(x + 1) - m.sqrt(x),
    "cosine": lambda m, x: (1 - m.cos(x)) / x**2,
    "exprel": lambda m, x: (m.exp(x) - 1) / x,
    "logs": lambda m, x: m.log(x + 1) - m.log(x),
}


def every_kind_of_float():
    random = np.random.default_rng(0)
    patterns = random.integers(0, 1 << 32, 1500, np.uint32).view(np.float32)
    found = np.concatenate([patterns, random.normal(0, 30, 500), random.normal(0, 1, 500)], dtype=np.float32)
    return found[np.isfinite(found)]


def errors(formula, x, found):
    with gmpy2.context(precision=2000), np.errstate(over="ignore"):
        true = np.array([float(formula(gmpy2, gmpy2.mpfr(float(each)))) for each in x]).astype(np.float32)
    return np.array([bits_between(a, b) for a, b in zip(found, true, strict=True) if np.isfinite(b)])


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_comes_out_right_and_still_vectorizes(name):
    formula, x = FORMULAS[name], every_kind_of_float()
    program = tw.compile(lambda x: formula(torch, x), (given := torch.tensor(x),), accurate=True)
    before, after = (errors(formula, x, each.numpy()) for each in (formula(torch, given), program(given)))
    assert before.mean() > 2 and after.mean() < 0.6 and after.max() < 5
    assert "vector.store" in program.ir("vector") and "memref.store" not in program.ir("vector")
    assert re.match(r".*test_accurate.py:\d+.*: .* is now .*bits of error", program.changes()[0])


@pytest.mark.parametrize("name", ["softplus", "roots", "cosine"])
def test_what_is_not_a_number_stays_so(name):
    x = torch.tensor([math.nan, -4, -0.5, math.inf, -math.inf, 1, 2])
    program, expected = tw.compile(lambda x: FORMULAS[name](torch, x), (x,), accurate=True), FORMULAS[name](torch, x)
    kept = ~(x.isinf() & expected.isnan())
    torch.testing.assert_close(program(x)[kept], expected[kept], equal_nan=True)


def test_the_range_that_the_graph_implies_gives_a_shorter_formula():
    def change(limit):
        return tw.compile(lambda x: torch.log(1 + limit(x).exp()), (randn(8),), accurate=True).changes()[0]

    assert "fmax" in change(lambda x: x) and " is now log1p(exp(x));" in change(lambda x: x.clamp(max=5))


def test_an_accurate_model_is_left_as_it_was():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.SiLU(), nn.Softmax(1)).eval(), randn(4, 8)
    program = tw.compile(model, (x,), accurate=True)
    assert torch.equal(program(x), tw.compile(model, (x,))(x)) and "as it was" in program.changes()[0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_a_formula_is_improved_in_its_own_type(dtype):
    x = torch.tensor([1e-3, 0.5, 3, 900, 6e4 if dtype is torch.float16 else 1e30], dtype=dtype)
    program = tw.compile(lambda x: FORMULAS["roots"](torch, x), (x,), accurate=True)
    torch.testing.assert_close(
        program(x),
        (1 / ((x.double() + 1).sqrt() + x.double().sqrt())).to(dtype),
        atol=0,
        rtol=4 * torch.finfo(dtype).eps,
    )


def test_inputs_broadcast_and_a_part_that_others_use_keeps_its_value():
    def function(a, b):
        total = (a + b).sqrt()
        return total - a.sqrt(), total

    a, b = torch.rand(5, 1) * 1e9, torch.rand(7)
    found = tw.compile(function, (a, b), accurate=True)(a, b)
    torch.testing.assert_close(found, [each.float() for each in function(a.double(), b.double())], atol=0, rtol=1e-3)


@pytest.mark.parametrize("options", [{"target": "cuda", "device": "sim"}, {"saturate": True}], ids=["gpu", "both"])
def test_it_goes_with_other_options(options):
    x = torch.tensor([-30.0, 0, 200])
    found = tw.compile(lambda x: FORMULAS["softplus"](torch, x), (x,), accurate=True, **options)(x)
    torch.testing.assert_close(found, nn.functional.softplus(x), atol=0, rtol=1e-5)


def two_sum(a, b):
    total = a + b
    part = total - a
    return total, part, (a - (total - part)) + (b - part)


def split(a, b):
    high = (scaled := a * 4097) - (scaled - a)
    return high, a - high


@pytest.mark.parametrize(
    "trick", [two_sum, split, lambda a, b: b - ((a + b) - a), lambda a, b: ((a + 12582912.0) - 12582912.0) * b]
)
def test_a_formula_that_is_written_for_its_rounding_is_left(trick):
    args = randn(99) * 100, randn(99) * 1e-3
    torch.testing.assert_close(
        tw.compile(trick, args, accurate=True)(*args), tw.compile(trick, args)(*args), atol=0, rtol=0
    )


def test_an_overflow_does_not_become_a_plausible_wrong_number():
    x = torch.logspace(-3, 6, 400)
    found = tw.compile(lambda x: x.erfc().log(), (x,), accurate=True)(x)
    true = (torch.special.erfcx(x.double()).log() - x.double() ** 2).float()
    torch.testing.assert_close(found[found.isfinite()], true[found.isfinite()], rtol=2e-2, atol=0)
