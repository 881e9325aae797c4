"""Each kind of kernel: right in the simulator, read back by NVIDIA's disassembler, and taken by its assembler."""

import copy

import pytest
import torch
import torch.nn.functional as F
from gpu.cases import CASES, Gated
from gpu.simulated import assert_matches, disassembled, kernels_of, launches, simulated
from torch import nn, randint, randn
from torch.export import Dim
from torch.testing import assert_close

import tilewright as tw
from tilewright.targets.cuda.assembler import spills

ARCHS = "sm_80", "sm_90", "sm_100", "sm_120"


@pytest.mark.parametrize("name", CASES)
def test_kernel(name, tmp_path, request):
    most, make = CASES[name]
    model, *args = make()
    tolerance = 2e-2 if args[0].element_size() == 2 else 1e-4
    program = assert_matches(model, *args, rtol=tolerance, atol=tolerance)
    assert launches(program) <= most
    for kernel in kernels_of(program):
        assert disassembled(kernel, tmp_path) == kernel.text
    for arch in ARCHS if request.config.getoption("--whole") else [ARCHS[list(CASES).index(name) % len(ARCHS)]]:
        assert not any(map(spills, kernels_of(tw.compile(model, args, target="cuda", arch=arch))))


def test_a_reduction_inside_a_products_operand():
    def function(x):
        v = x.mean(0, keepdim=True).expand_as(x)
        return ((v @ v.T).softmax(1) @ v).amax(1)

    assert_matches(function, randn(130, 260))


def test_one_compile_takes_any_batch_and_length():
    model = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True).eval()
    program = simulated(model, (randn(2, 9, 32),), dynamic_shapes=({0: Dim("batch"), 1: Dim("length", max=600)},))
    for shape in (2, 9), (1, 1), (3, 64), (5, 65), (1, 333):
        assert_close(program(x := randn(*shape, 32)), model(x).detach(), rtol=1e-4, atol=1e-4)


@pytest.fixture
def precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


def test_products_follow_torchs_precision_at_each_call(precision):
    x, y = randn(2, 64, 64)
    program, exact = simulated(torch.matmul, (x, y)), x.double() @ y.double()
    precision("high")
    assert 1e-3 < (program(x, y) - exact).abs().max() < 5e-2
    precision("highest")
    assert (program(x, y) - exact).abs().max() < 1e-4


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.view_as_real(torch.fft.rfft(x)),
        lambda x: (x[:, :, None] * x.T).sum(1),
        lambda x: F.cosine_similarity(x[:, None], x[None], dim=-1) * 100,
    ],
)
def test_only_what_eager_rounds_is_rounded(function, precision):
    precision("high")
    assert_matches(function, randn(40, 100), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("weight_dtype", "tolerance"), [("bf16", 2e-2), ("int8", 5e-2)])
def test_narrow_weights(weight_dtype, tolerance):
    model, x = nn.Linear(256, 128), randn(3, 256)
    assert 0 < (simulated(model, (x,), weight_dtype=weight_dtype)(x) - model(x)).abs().max() < tolerance


def test_a_bad_index_raises_and_the_next_call_is_right():
    program = simulated(model := nn.Embedding(10, 24), (ids := randint(10, (5,)),))
    for bad in 10, -1, 1 << 32:
        with pytest.raises(IndexError):
            program(torch.tensor([0, 1, bad, 2, 3]))
        assert_close(program(ids), model(ids).detach())


def test_a_saved_program_keeps_its_target(tmp_path):
    simulated(model := Gated(), (x := randn(3, 40),)).save(tmp_path / "model.tw")
    loaded = tw.load(tmp_path / "model.tw", device="sim")
    assert_close(loaded(x), model(x).detach())
    assert "mmaf" in loaded.ir("cuda_tile")


def test_both_passes_under_torch_compile():
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(2), Gated()), randn(2, 3, 7, 10)
    twin = copy.deepcopy(model)
    torch.compile(model, backend="tilewright", options={"target": "cuda", "device": "sim"})(
        x
    ).square().mean().backward()
    twin(x).square().mean().backward()
    torch.compiler.reset()
    assert_close(*([each.grad for each in either.parameters()] for either in (model, twin)))
