"""Python numbers in emitted calls keep to the ranges that ttnn gives for them, and the values stay torch's."""

import ast
import math

import pytest
import torch
import torch.nn.functional as F
from tenstorrent.real_ttnn import needs_ttnn

import tilewright as tw

NUMBERS = [0.0, -1.0, 3.0, -2.5, 1e-30, 2.0**24, 2.0**25, -1e9, 40_001.0, 1e30, -3e38, math.inf, -math.inf, math.nan]
X = torch.tensor([0.0, 1.0, -1.0, 0.5, -2.0, 2.0**30, -(2.0**30), 2.0**110]).repeat(4, 1)
Q = torch.randn(1, 2, 32, 32, generator=torch.Generator().manual_seed(0))
USES = {
    "floor": lambda x, n: x.clamp(min=n),
    "ceiling": lambda x, n: x.clamp(max=n),
    "power": lambda x, n: x[:, :5] ** n,
    "sum": lambda x, n: x[:, :5] + n,
    "product": lambda x, n: x[:, 1:4] * n,
    "quotient": lambda x, n: x[:, 1:3] / n,
    "comparison": lambda x, n: (x < n).float(),
    "fill": lambda x, n: x.masked_fill(x > 0, n),
    "pad": lambda x, n: F.pad(x, (1, 2), value=n),
    "slope": lambda x, n: F.leaky_relu(x[:, 1:3], n if math.isfinite(n) else 0),
}
#: From ttnn's docstring of maximum, and the notes in its kernel for a power.
ALLOWED = {
    "maximum": lambda n: abs(n) <= 2**24,
    "minimum": lambda n: abs(n) <= 2**24,
    "pow": lambda n: 0 <= n < 2**15,
    "scaled_dot_product_attention": lambda n: n > 0 and 2.0**101 / n < torch.finfo(torch.bfloat16).max,
}


def assert_within_ranges(program):
    for call in (node for node in ast.walk(ast.parse(program.ir("python"))) if isinstance(node, ast.Call)):
        if (name := ast.unparse(call.func)).startswith("ttnn.") and (allows := ALLOWED.get(name.rpartition(".")[2])):
            for argument in (*call.args, *(each.value for each in call.keywords if each.arg == "scale")):
                if not (text := ast.unparse(argument)).isidentifier() and not text.startswith("prepared"):
                    assert allows(float(text.replace("torch.", ""))), ast.unparse(call)


def with_each_number(name):
    return lambda x: [USES[name](x, number) for number in NUMBERS]


def assert_near(results, expected):
    for number, ours, theirs in zip(NUMBERS, results, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0.02, atol=1e-37, equal_nan=True, msg=f"{number}: {ours[0]}")


@pytest.mark.parametrize("name", USES)
def test_extreme_numbers(name):
    program = tw.compile(model := with_each_number(name), (X,), target="n150", device="sim")
    assert_within_ranges(program)
    assert_near(program(X), model(X))


@needs_ttnn
@pytest.mark.sample("floor-n150", "power-p150")
@pytest.mark.parametrize("name", USES)
def test_ttnn_takes_them(name, board, on_ttnn):
    model = with_each_number(name)
    assert_near(on_ttnn(tw.compile(model, (X,), target=board), X), model(X))


@pytest.mark.parametrize("scale", [0.125, 0.0, -0.25, 1e-12])
def test_the_scale_and_the_floor_of_masked_attention(scale):
    def model(q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask, scale=scale)

    mask = torch.ones(32, 32).tril().log()
    program = tw.compile(model, (Q, mask), target="n150", device="sim")
    assert "scaled_dot_product_attention(" in program.ir("python")
    assert_within_ranges(program)
    torch.testing.assert_close(program(Q, mask), model(Q, mask), rtol=0.03, atol=0.03)
