"""The stated error of the vector functions, against float64. benchmarks/math_error.py checks every f32."""

import math

import pytest
import torch

import tilewright as tw

EDGES = [0.0, 1e-45, 1e-38, 0.625, 1.0, 4.0, 10.0, 87.4, 88.72, 88.73, 103.9, 104.0, 3e38, math.inf, math.nan]


@pytest.mark.parametrize(
    ("function", "bound"), [(torch.exp, 1.1), (torch.log, 1.0), (torch.tanh, 1.5), (torch.erf, 1.1)]
)
def test_error_in_ulp(function, bound):
    everywhere = torch.arange(0, 1 << 32, 9973).to(torch.int32).view(torch.float32)
    x = torch.cat([everywhere, torch.linspace(-5, 5, 100_001), torch.tensor(EDGES), -torch.tensor(EDGES)])
    actual, exact = tw.compile(function, (x,))(x), function(x.double())
    special = ~exact.float().isfinite() | (exact == 0)
    torch.testing.assert_close(actual[special], exact.float()[special], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual[exact == 0].signbit(), exact[exact == 0].signbit())
    ulp = 2.0 ** (torch.frexp(exact).exponent.clamp(min=-125) - 24).double()
    assert ((actual - exact).abs() / ulp)[~special].max() <= bound


@pytest.mark.parametrize(
    ("function", "rtol", "atol"),
    [(torch.exp, 1.4e-7, 2e-38), (lambda x: 1 + x.erf(), 0, 3e-7), (lambda x: 1 + x.tanh(), 0, 3e-7)],
    ids=["exp", "erf", "tanh"],
)
def test_the_shorter_forms_that_follow_a_product(function, rtol, atol):
    everywhere = torch.arange(0, 1 << 32, 99_991).to(torch.int32).view(torch.float32)
    x = torch.cat([everywhere, torch.linspace(-9, 9, 20_001), torch.tensor(EDGES), -torch.tensor(EDGES)])[:, None]
    args = torch.cat([x, torch.zeros_like(x)], 1), torch.ones(2, 2)
    program = tw.compile(lambda x, ones: function(x @ ones), args)
    assert "flush_denormals" in program.ir("schedule")
    actual, exact = program(*args)[:, :1].double(), function(x.double())
    exact[exact.float().isinf()] = math.inf
    torch.testing.assert_close(actual, exact, rtol=rtol, atol=atol, equal_nan=True)
    assert not actual[x < -200].any()
