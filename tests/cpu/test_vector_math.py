"""The stated error of the vector functions, on a sample of what benchmarks/math_error.py tries."""

import math
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.targets.cpu.machine import host

MEASURE = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "math_error.py"))
EDGES = [0.0, 1e-45, 1e-38, 0.625, 1.0, 4.0, 10.0, 87.4, 88.72, 88.73, 103.9, 104.0, 3e38, math.inf, math.nan]
BOUNDS = {
    "fmod": 0,
    **dict.fromkeys(["log", "log1p", "sin", "cos", "pow", "cbrt"], 1.0),
    **dict.fromkeys(["exp", "exp2", "erf"], 1.1),
    **dict.fromkeys(["expm1", "tanh", "tan", "asin", "acos", "atan"], 1.5),
    **dict.fromkeys(["asinh", "atan2", "erfc"], 2.0),
    **dict.fromkeys(["log2", "log10"], 2.6),
    "erfinv": 4.0,
}
each_type = pytest.mark.parametrize("dtype", [np.float32, np.float64])
needs_long_double = pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="the oracle needs more bits than f64")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@needs_long_double
@each_type
@pytest.mark.parametrize("name", BOUNDS)
def test_error_in_ulp(name, dtype):
    error, where = MEASURE["largest_error"](name, dtype, 3000)
    assert error <= BOUNDS[name], where


@needs_long_double
@pytest.mark.skipif(host().architecture != "x86_64", reason="runs x86 code")
@each_type
@pytest.mark.parametrize("name", BOUNDS)
def test_error_without_fused_multiply_add(name, dtype):
    error, where = MEASURE["largest_error"](name, dtype, 1000, "x86-64")
    assert error <= (4 if name == "erfc" else BOUNDS[name] * 1.5), where  # that erfc is the C library's


@pytest.mark.parametrize(("actual", "exact"), [(0.0, -0.0), (math.nan, 1), (1, math.nan), (3e38, math.inf), (1.001, 1)])
def test_the_measure_finds_wrong_results(actual, exact):
    assert MEASURE["errors"](np.float32([actual]), np.float64([exact])) > 1000


@pytest.mark.skipif("fma" not in host().enabled and host().architecture != "aarch64", reason="needs fused multiply-add")
@each_type
def test_no_function_calls_the_c_library(dtype):
    functions = [MEASURE["FUNCTIONS"][name][0] for name in BOUNDS if name not in ("sin", "cos", "tan", "fmod")]
    binary, x = (torch.pow, torch.atan2), torch.from_numpy(np.ones(8, dtype))
    program = tw.compile(lambda x, y: [f(x, y) if f in binary else f(x) for f in functions], (x, x + 1))
    called = set(re.findall(r"\bmath\.(\w+)", program.ir("vector")))
    assert called <= {"fma", "absf", "copysign", "sqrt", "floor", "trunc"}


@needs_long_double
@each_type
def test_constant_exponents(dtype):
    exponents, (x,) = [0, 0.5, -1, 1, 2, 3, -3, 6, -64, 65, 1.5, math.inf], MEASURE["arguments"]("exp", dtype, 300)
    tensor = torch.from_numpy(x)
    program = tw.compile(lambda x: [x ** torch.full_like(x, each) for each in exponents], (tensor,))
    for exponent, actual in zip(exponents, program(tensor), strict=True):
        exact = np.power(x.astype(np.longdouble), np.full(len(x), exponent, np.longdouble))
        assert MEASURE["errors"](actual.numpy(), exact).max() <= 1, exponent


@each_type
def test_powers_and_roots_that_the_type_can_hold_are_exact(dtype):
    cases = [(x, y, x**y) for x in range(-99, 100) for y in range(53) if abs(x**y) <= 2 ** np.finfo(dtype).nmant]
    x, y, powers = torch.from_numpy(np.array(cases, dtype).T.copy())
    actual, roots = tw.compile(lambda x, y: (x**y, torch.ops.prims.cbrt(x * x * x)), (x, y))(x, y)
    assert torch.equal(actual, powers)
    assert torch.equal(roots, x)


def test_lgamma_on_both_sides_of_zero():
    sizes = torch.cat([torch.logspace(-320, 300, 2000, dtype=torch.float64), torch.linspace(0.01, 30, 1001).double()])
    x = torch.cat([sizes, -sizes])
    torch.testing.assert_close(tw.compile(torch.lgamma, (x,))(x), x.lgamma(), rtol=1e-13, atol=1e-13)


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
