"""Calls from Python, through each compiler and width of register, against eager. Any warning is an error."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from random import Random

import pytest
import torch
import torch.nn.functional as F
from cpp.compilers import CLANG, GCC, STRICT, needs_raja, tool
from frontends.torch.opinfo_share import CLAIMED, KNOWN_FAILURES, dtypes_of, outcomes, telling_samples
from oracle import assert_matches_torch
from random_graphs import Graph
from torch import nn, randint, randn
from torch.export import Dim
from torch.testing import assert_close

import tilewright as tw

OPENMP = {"target": "openmp"}
SETUPS = {
    "g++": (GCC, "", OPENMP),
    "clang": (CLANG, "", OPENMP),
    "g++-sse2": (GCC, "-march=x86-64", OPENMP | {"omp_schedule": "static"}),
    "clang-avx2": (CLANG, "-march=x86-64-v3", OPENMP | {"cpu": "avx2", "omp_schedule": "dynamic,2"}),
    "scalars": (GCC, "-DTW_NO_VECTORS", OPENMP),
    "raja": (GCC, "", {"target": "raja"}),
    "raja-sim": (GCC, "", {"target": "raja", "device": "sim"}),
}


@pytest.fixture
def options(request, monkeypatch):
    compiler, flags, options = SETUPS[getattr(request, "param", "g++")]
    monkeypatch.setenv("CXX", tool(compiler))
    monkeypatch.setenv("CXXFLAGS", f"{STRICT} {flags}")
    return options


def dealt(names, setups=tuple(each for each in SETUPS if each != "raja")):
    return [pytest.param(name, Random(name).choice(setups), id=str(name)) for name in names]


def every(dtype):
    return torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype)


def edges(dtype):
    info = torch.iinfo(dtype)
    return torch.tensor([info.min, info.min + 1, 0, 1, 2, 7, info.max - 1, info.max] * 3, dtype=dtype)[:21]


def integers(a, b):
    some = torch.where(b == 0, 3, b).abs().clamp(1)
    shifts = a << (b & 3), a >> (b & 3)
    return a + b, a - b, a * b, a // some, a % some, *shifts, a.maximum(b), a < b, a.float(), a.amax(0), (a ^ b).sum(1)


def functions(x):
    some = x.exp(), x.expm1(), x.tanh(), x.abs().log(), x.erf(), x.erfc(), x.sin(), x.atan2(x + 1), x.abs() ** x.cos()
    return *some, x.floor(), x.ceil(), x.trunc(), x.abs().sqrt(), x % 0.7, x.maximum(-x), x.to(torch.int32)


def specials(dtype):
    return torch.cat([randn(31) * 3, torch.tensor([0, -0.0, 1e-30, torch.inf, -torch.inf, torch.nan])]).to(dtype)


CASES = {
    "int8": lambda: (integers, edges(torch.int8)[:, None], edges(torch.int8)),
    "uint8": lambda: (integers, edges(torch.uint8)[:, None], edges(torch.uint8)),
    "int64": lambda: (integers, edges(torch.int64)[:, None], edges(torch.int64)),
    "bools": lambda: (lambda a, b: (a & b, a ^ b, a < b, a.any(1), b.all(0), a.sum()), *(randn(2, 5, 37) > 0)),
    "f32": lambda: (functions, specials(torch.float32)),
    "f64": lambda: (functions, specials(torch.float64)),
    "halves": lambda: (
        lambda a, b: (a.float(), a * 1.5, b.float(), b * 1.5, b.half()),
        *map(every, (torch.half, torch.bfloat16)),
    ),
    "layouts": lambda: (
        lambda x: (x.T.contiguous(), x[:, ::2] + 1, x.flip(1), F.pad(x, (2, 3, 1, 0)), x[:, ::7] * 2),
        randn(160, 131),
    ),
    "procedures": lambda: (
        lambda x, i: (*x.sort(), x.cumsum(1), x.index_add(0, i, x), x[i], x.topk(3)[0]),
        randn(9, 300),
        randint(9, (9,)),
    ),
    "network": lambda: (
        nn.Sequential(
            nn.Conv2d(5, 20, 3, 2, 1),
            nn.MaxPool2d(3, 1, 1),
            nn.Conv2d(20, 20, 3, 1, 1, groups=20),
            nn.Linear(7, 53),
            nn.LayerNorm(53),
        ),
        randn(2, 5, 11, 13),
    ),
    "attention": lambda: (
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
        *randn(3, 1, 2, 300, 20).double(),
    ),
    "recurrent": lambda: (nn.LSTM(6, 20), randn(40, 2, 6)),
}
ALL = [pytest.param(x, y, id=f"{x}-{y}", marks=[needs_raja] * (y == "raja")) for x in CASES for y in SETUPS]


@pytest.mark.sample("raja", "raja-sim", *(f"{x}-{list(SETUPS)[n % 5]}" for n, x in enumerate(CASES)))
@pytest.mark.parametrize(("name", "options"), ALL, indirect=["options"])
def test_cases(name, options):
    assert_matches_torch(*CASES[name](), options=options, **{"rtol": 1e-4, "atol": 1e-4} if name != "halves" else {})


@pytest.mark.sample(*Random(2).sample(sorted(CLAIMED), 12))
@pytest.mark.parametrize(("name", "options"), dealt(CLAIMED), indirect=["options"])
def test_op(name, options):
    dtype = Random(name).choice([x for x in dtypes_of(name) if f"{name}:{x}" not in KNOWN_FAILURES] or dtypes_of(name))
    first = next(outcomes(name, islice(telling_samples(name, dtype), 1), **options), "no sample to compare")
    assert first is None or f"{name}:{dtype}" in KNOWN_FAILURES, first


@pytest.mark.sample(*map(str, range(8)))
@pytest.mark.parametrize(("seed", "options"), dealt(range(300)), indirect=["options"])
def test_random_graphs(seed, options):
    graph = Graph(Random(seed), 6 + seed % 7, exact=bool(seed % 2))
    graph.assert_matches(tw.compile(graph.model, graph.inputs, **options)(*graph.inputs))


@pytest.mark.parametrize("options", ["clang", "g++"], indirect=True)
def test_what_compilers_have_got_wrong_or_warned_of(options):
    x, n = torch.tensor([0.5, 1, -3, 100, 6e4]).bfloat16(), torch.tensor(3)
    assert_matches_torch(lambda x, n, b: (x.asinh(), n == n, n < n, b ^ b, b & b), x, n, n > 0, options=options)


def test_a_product_is_not_fused_into_the_difference_that_follows(options):
    assert_matches_torch(lambda x: (x * 0.1).softmax(-1), randn(3, 40) * 1e30, options=options)


@pytest.mark.parametrize("options", ["clang", "raja-sim", pytest.param("raja", marks=needs_raja)], indirect=True)
def test_sizes_come_at_run_time_and_indices_are_checked(options):
    model = nn.Sequential(nn.Embedding(50, 32), nn.TransformerEncoderLayer(32, 2, 40, batch_first=True)).eval()
    program = tw.compile(model, randint(50, (2, 20)), dynamic_shapes=({0: Dim("batch"), 1: Dim("length")},), **options)
    for shape in (2, 20), (1, 1), (3, 77):
        assert_close(program(x := randint(50, shape)), model(x).detach(), rtol=1e-4, atol=1e-4)
    with pytest.raises(IndexError, match="out of range"):
        program(torch.full((3, 77), 50))


def test_sparse_operands(options):
    a, x = randn(60, 70).relu().to_sparse_csr(), randn(70, 9)
    product, square = tw.compile(lambda a, x: (a @ x, a @ a.t()), (a, x), **options)(a, x)
    assert_close((product, square.to_dense()), (a @ x, a.to_dense() @ a.to_dense().T), rtol=1e-4, atol=1e-4)


def test_loops_and_branches_of_a_file(options):
    path = Path(__file__).parents[1] / "frontends/mlir/seeds/hlo_control.mlir"
    inputs = (native := tw.compile(path))._seeded()
    assert_close(tw.compile(path, **options)(*inputs), native(*inputs))


def test_it_follows_the_weights_and_serves_threads_and_a_forked_child(options):
    model, x = nn.Linear(300, 300), randn(64, 300)
    (program := tw.compile(model, x, **options))(x)
    model.weight.data.mul_(2)
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(program, [x] * 6):
            assert_close(result, model(x).detach(), rtol=1e-4, atol=1e-4)
    child = multiprocessing.get_context("fork").Process(target=program, args=(x.numpy(),))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("variables", "target", "words"),
    [
        ({"CXX": "no-such-c++"}, "openmp", "no-such-c.. was not found\n.*apt install g"),
        ({"CXXFLAGS": "-ffast-math"}, "openmp", "said:\n(.|\n)*without -ffast-math"),
        ({"RAJA_DIR": ""}, "raja", "RAJA_DIR is not set\n.*LLNL/RAJA"),
        ({"RAJA_DIR": str(Path(__file__).parent)}, "raja", "RAJA was not found"),
    ],
)
def test_what_is_missing_or_wrong_is_told(variables, target, words, monkeypatch):
    tool("cmake")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    program = tw.compile(torch.relu, x := randn(3), target=target)
    with pytest.raises(tw.Error, match=words):
        program(x)


def test_a_library_is_built_once(options, monkeypatch):
    tw.compile(torch.exp, x := randn(5), **options)(x)
    monkeypatch.setattr("tilewright.targets.cpp.build.Toolchain.build", pytest.fail)
    assert_close(tw.compile(torch.exp, x, **options)(x), x.exp())
