"""Each operator against NumPy, ml_dtypes or MPFR, bit for bit. With --whole, there are millions of operands."""

import operator
from fractions import Fraction

import gmpy2
import ml_dtypes
import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from hardware.eda import assert_accepted, needs_verilator
from torch import nn

import tilewright as tw

TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
TYPES |= {f"e{e}m{7 - e}": getattr(ml_dtypes, f"float8_e{e}m{7 - e}") for e in (3, 4, 5)}
DEVICES = ["sim", pytest.param("verilator", marks=needs_verilator)]
random = np.random.default_rng(0)


@np.errstate(all="ignore")
def values(codes, name):
    return codes.astype(f"u{np.dtype(TYPES[name]).itemsize}").view(TYPES[name]).astype(np.float64)


def operands(name, count, arity=2):
    """All of the edge cases together; and then random bits, with half of them close in size to the first operand."""
    info = ml_dtypes.finfo(TYPES[name])
    if info.bits == 8 and arity < 3:
        return [values(each.ravel(), name) for each in np.indices((256,) * arity)]
    top, one = (1 << info.nexp) - 1, 1 << info.nmant
    fields = {0, 1, 2, info.nmant % top, top // 2 - 1, top // 2, top // 2 + 1, top - 1, top}
    fractions = {0, 1, one // 2, one // 2 + 1, one - 1} if arity < 3 else {0, one - 1}
    edges = np.array([sign << info.bits - 1 | x * one | y for sign in (0, 1) for x in fields for y in fractions])
    codes = random.integers(1 << info.bits, size=(arity, count))
    near = codes[0] ^ (
        codes[-1] & (1 << random.integers(info.nmant + 5, size=count)) - 1 | codes[-1] & 1 << info.bits - 1
    )
    codes[-1] = np.where(random.integers(2, size=count) * (arity == 2), near, codes[-1])
    return [
        values(np.concatenate([edges[x.ravel()], y]), name)
        for x, y in zip(np.indices((len(edges),) * arity), codes, strict=True)
    ]


def run(function, arrays, name, **options):
    tensors = [torch.from_numpy(np.ascontiguousarray(each)) for each in arrays]
    program = tw.compile(function, tensors, target="verilog", activation_dtype=name, **options)
    results = program(*tensors)
    return [each.numpy() for each in (results if isinstance(results, tuple) else [results])]


def assert_same(actual, expected, *given):
    wrong = ~(
        ((actual == expected) & (np.signbit(actual) == np.signbit(expected))) | (np.isnan(actual) & np.isnan(expected))
    )
    assert not wrong.any(), (wrong.sum(), [each[wrong][:4] for each in (*given, actual, expected)])


@np.errstate(all="ignore")
def rounded(exact, name):
    """f64 has over twice the bits of any of these, so rounding a sum, quotient or root twice changes nothing."""
    return exact.astype(np.float32).astype(TYPES[name]).astype(np.float64)


def by_mpfr(function, exponent, mantissa, *arrays):
    bias = (1 << exponent - 1) - 1
    exact = [[gmpy2.mpfr(x, 53) for x in each.tolist()] for each in arrays]
    with gmpy2.context(precision=mantissa + 1, emax=bias + 1, emin=2 - bias - mantissa, subnormalize=True):
        return np.array([float(function(*each)) for each in zip(*exact, strict=True)])


@pytest.fixture
def many(request):
    return 1_000_000 if request.config.getoption("--whole") else 30_000


@pytest.mark.sample("sim", "bf16-verilator", "e4m3-verilator")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TYPES)
@np.errstate(all="ignore")
def test_add_and_multiply(name, device, many):
    a, b = operands(name, 10 * many)
    actual = run(lambda a, b: (a + b, a * b), (a, b), name, device=device, stalls=2)
    for ours, exact in zip(actual, (a + b, a * b), strict=True):
        assert_same(ours, rounded(exact, name), a, b)


@pytest.mark.sample("sim", "f16-verilator")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["f32", "f16", "bf16", "e4m3"])
@np.errstate(all="ignore")
def test_the_other_operators(name, device, many):
    (a, b), info = operands(name, many), ml_dtypes.finfo(TYPES[name])
    (x, y, z), count = operands(name, many, 3), len(a)
    z[::3] = rounded(-x * y * (1 + random.integers(-2, 3, len(x)) * float(info.eps)), name)[::3]  # much cancels
    x, y, z = (np.resize(each, max(count, len(x))) for each in (x, y, z))
    a, b = (np.resize(each, len(x)) for each in (a, b))

    def operators(a, b, x, y, z):
        return a / b, a.sqrt(), x * y + z, a.maximum(b), a < b, a <= b, a > b, a >= b, a == b, a != b

    quotient, root, fused, largest, *tests = run(
        operators, (a, b, x, y, z), name, device=device, stalls=2, structure="datapath"
    )
    assert_same(quotient, rounded(a / b, name), a, b)
    assert_same(root, rounded(np.sqrt(a), name), a)
    assert_same(fused, by_mpfr(gmpy2.fma, info.nexp, info.nmant, x, y, z), x, y, z)
    assert_same(largest + 0, np.maximum(a, b) + 0, a, b)
    for ours, test in zip(tests, ["lt", "le", "gt", "ge", "eq", "ne"], strict=True):
        assert (ours == getattr(operator, test)(a, b)).all()


def quantized(exact, name):
    """To nearest even, from fractions or from floats."""
    if name[0] == "e":
        return by_mpfr(lambda x: gmpy2.mpfr(x) * 1, *map(int, name[1:].split("m")), np.asarray(exact, float))
    integer, fraction = map(int, name[1:].split("."))
    top = 1 << integer + fraction - 1
    codes = (0 if x != x else round(min(max(x * 2**fraction, -top), top - 1)) for x in exact)
    return np.array([code / 2**fraction for code in codes])


def in_format(name, count):
    spread = (
        2.0 ** random.uniform(-12, 8, count)
        if name[0] == "q"
        else 2.0 ** random.normal(0, 2 ** (int(name[1:].split("m")[0]) - 2), count).clip(-1070, 1020)
    )
    return quantized(spread * random.choice([-1, 1, 1, 0], count), name)


@pytest.mark.parametrize("name", ["e2m1", "e2m5", "e6m1", "e7m12", "e11m30", "e11m52"])
def test_floats_of_any_width(name):
    a, b, c = (in_format(name, 3000) for _ in range(3))
    actual = run(lambda a, b, c: (a - b, a * b, a / b, a.sqrt(), c * b + a), (a, b, c), name)
    for ours, formula in zip(
        actual,
        (
            lambda a, b, _: a - b,
            lambda a, b, _: a * b,
            lambda a, b, _: a / b,
            lambda a, *_: gmpy2.sqrt(a),
            lambda a, b, c: gmpy2.fma(c, b, a),
        ),
        strict=True,
    ):
        assert_same(ours, by_mpfr(formula, *map(int, name[1:].split("m")), a, b, c), a, b, c)


@pytest.mark.sample("sim", "q4.4-verilator")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["q4.4", "q1.7", "q8.0", "q5.19"])
def test_fixed_point_rounds_and_saturates(name, device):
    fraction = int(name.partition(".")[2])
    a, b = (
        [(x.ravel() - 128) / 2**fraction for x in np.indices((256, 256))]
        if fraction < 9
        else [in_format(name, 9000) for _ in "ab"]
    )
    total, product, quotient, fused = run(lambda a, b: (a - b, a * b, a / b, b * b + a), (a, b), name, device=device)
    with np.errstate(all="ignore"):
        ratios = [Fraction(x) / Fraction(y) if y else float(x / y) for x, y in zip(a, b, strict=True)]
    for ours, exact in (total, a - b), (product, a * b), (quotient, ratios), (fused, b * b + a):
        assert_same(ours, quantized(exact, name), a, b)


class Negate(nn.Module):
    def forward(self, x):
        return -x


@pytest.mark.sample("sim", "e5m10-e8m23-verilator")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["e8m23", "e3m4", "q6.14"])
@pytest.mark.parametrize("other", ["e8m7", "e5m10", "q4.4", "q12.20"])
def test_conversions(name, other, device, many):
    model = nn.ModuleList([nn.ReLU(), Negate()])
    model.forward = lambda x: tuple(layer(x) for layer in model)
    x = in_format(name, many if device == "verilator" else 5000)
    _, converted = run(model, [x], {"0": name, "1": other}, device=device, stalls=2)
    assert_same(converted, quantized(0 - x if name[0] == "q" else -x, other), x)


FUNCTIONS = {
    "exp": (torch.exp, np.exp),
    "silu": (F.silu, lambda x: x * scipy.special.expit(x)),
    "rsqrt": (torch.rsqrt, lambda x: 1 / np.sqrt(x)),
    "tanh": (torch.tanh, np.tanh),
    "sigmoid": (torch.sigmoid, scipy.special.expit),
    "gelu": (F.gelu, lambda x: x * 0.5 * (1 + scipy.special.erf(x * float(np.float32(0.5**0.5))))),
    "log": (torch.log, np.log),
}


def ulps(actual, exact, name):
    if name[0] == "q":
        step, top = 2.0 ** -int(name.partition(".")[2]), 2.0 ** (int(name[1:].partition(".")[0]) - 1)
        return abs(actual - np.clip(np.nan_to_num(exact), -top, top - step)) / step
    info = ml_dtypes.finfo(TYPES[name])
    unit = np.maximum(np.ldexp(float(info.eps), np.frexp(exact)[1] - 1) * (exact != 0), float(info.smallest_subnormal))
    beyond = np.ldexp(1.0, info.maxexp)
    errors = abs(np.clip(actual, -beyond, beyond) - np.clip(exact, -beyond, beyond)) / unit
    return np.where(
        np.isnan(actual) | np.isnan(exact), np.where(np.isnan(actual) == np.isnan(exact), 0, np.inf), errors
    )


@pytest.mark.sample("sim", "bf16-verilator")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["bf16", "f16", "q4.12", "e4m3"])
@np.errstate(all="ignore")
def test_each_function_is_within_its_error_on_every_input(name, device):
    x = (np.arange(1 << 16) - 32768) / 4096 if name[0] == "q" else values(np.arange(1 << 16), name)
    actual = run(lambda x: tuple(ours(x) for ours, _ in FUNCTIONS.values()), [x], name, device=device)
    for (function, (_, exact)), ours in zip(FUNCTIONS.items(), actual, strict=True):
        errors = ulps(ours, exact(x), name)
        assert errors.max() <= 1, (function, x[errors.argmax()], ours[errors.argmax()])


@pytest.mark.parametrize("error", [0.55, 8])
@np.errstate(all="ignore")
def test_the_error_can_be_chosen(error):
    x = values(np.arange(1 << 16), "f16")
    assert error / 4 < ulps(run(torch.exp, [x], "f16", function_error=error)[0], np.exp(x), "f16").max() <= error


@pytest.mark.parametrize("function", [name for name in FUNCTIONS if name != "gelu"])
@np.errstate(all="ignore")
def test_a_function_of_f32_is_as_good_as_its_rounded_input(function):
    (ours, exact), x = (
        FUNCTIONS[function],
        rounded(random.normal(0, 1, 50_000) * 2 ** random.uniform(-30, 3, 50_000), "f32"),
    )
    allowed = 1 + np.nan_to_num(ulps(exact(x * (1 + 2.0**-24)), exact(x), "f32"), posinf=0)
    assert (ulps(run(ours, [x], "f32")[0], exact(x), "f32") <= allowed).all()


def test_a_periodic_function_needs_a_range():
    x = torch.linspace(-6, 6, 999)
    with pytest.raises(tw.Error, match=r"sin needs too large a table.*\n.*give calibration"):
        tw.compile(torch.sin, x, target="verilog", activation_dtype="bf16")
    program = tw.compile(torch.sin, x, target="verilog", activation_dtype="bf16", calibration=[x])
    assert (program(x) - x.bfloat16().double().sin()).abs().max() < 2**-8 and program(x * 100).isnan().any()


def test_a_functions_range_stays_clear_of_its_pole():
    x = torch.linspace(0, 1, 999)
    program = tw.compile(torch.log1p, x, target="verilog", calibration=[x])
    assert (program(x) - x.double().log1p()).abs().max() < 2**-23


@pytest.mark.parametrize("scale", [1, 1e-15, 1e15])
def test_a_fused_dot_product_errs_less_than_its_parts(scale):
    a, b = (
        rounded(random.normal(size=(20_000, 8)) * 2 ** random.uniform(-4, 4, (20_000, 8)) * scale, "bf16") for _ in "ab"
    )
    a[::5, :3] = 0
    parts, exact, largest = rounded(a * b, "bf16"), (a * b).sum(1), abs(a * b).max(1)
    while parts.shape[1] > 1:
        parts = rounded(parts[:, ::2] + parts[:, 1::2], "bf16")
    ours, theirs = (
        abs(x.ravel() - exact) / largest for x in (run(lambda a, b: (a * b).sum(1), (a, b), "bf16")[0], parts)
    )
    assert ours.mean() < theirs.mean() * 0.8 and ours.max() < theirs.max()
    assert (ours <= abs(exact) / largest * 2.0**-8 + 2.0**-9).all()


@np.errstate(all="ignore")
def test_a_sum_keeps_infinity_and_nan():
    a, b = (
        random.choice([0, 1, -2, np.inf, -np.inf, np.nan], (3000, 6), p=[0.3, 0.3, 0.3, 0.04, 0.04, 0.02]) for _ in "ab"
    )
    for options in {}, {"units": 4}:
        assert_same(run(lambda a, b: (a * b).sum(1), (a, b), "f16", **options)[0] + 0, (a * b).sum(1) + 0)


@needs_verilator
@pytest.mark.parametrize("name", ["f32", "e2m1", "q4.12"])
def test_the_operators_pass_lint_and_circt(name, tmp_path):
    def every(a, b):
        return (a * b + a) / b.sqrt(), torch.where(a < b, a.exp(), a.maximum(b) - 1)

    program = tw.compile(every, tuple(torch.rand(2, 5)), target="verilog", activation_dtype=name, clock_period=6)
    assert_accepted(program, tmp_path)
