"""Each kind of kernel: right in the simulator, read back by NVIDIA's disassembler, and taken by its assembler."""

import copy

import pytest
import torch
import torch.nn.functional as F
from gpu.simulated import assert_matches, disassembled, kernels_of, launches, simulated
from torch import nn, randint, randn
from torch.export import Dim
from torch.testing import assert_close

import tilewright as tw
from tilewright.targets.cuda.assembler import spills

attend = F.scaled_dot_product_attention
ARCHS = "sm_80", "sm_90", "sm_100", "sm_120"


def halves(*shape):
    return randn(shape, dtype=torch.bfloat16)


def scatters(x, index, source):
    reduced = (x.index_reduce(0, index, source, how) for how in ("amin", "prod"))
    return x.index_add(0, index, source), x.index_copy(0, index[:1], source[:1]), *reduced


def functions(x):
    single = x.expm1(), x.abs().log1p(), x.atan(), x.sin(), x.erfc(), x.trunc(), x.asinh(), x % 3, x.abs() ** x
    return *single, x.double().erf()


def masked(q, k, v):
    return attend(q, k, v, attn_mask=(q[..., :1] > -1) & (k[..., :1] > 0).mT)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(40, 72), nn.Linear(40, 72)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


#: For each: the most launches, and then a function that gives the model and its arguments.
CASES = {
    "map": (1, lambda: (lambda x, y: (x + y).relu(), randn(5, 70), randn(70))),
    "epilogue": (1, lambda: (lambda x, y: F.gelu(x @ y), randn(100, 72), randn(72, 40))),
    "halves": (1, lambda: (nn.Linear(200, 300).half(), randn(130, 200).half())),
    "gated": (1, lambda: (Gated(), randn(70, 40))),
    "split sum": (2, lambda: (torch.matmul, randn(4, 9000) / 100, randn(9000, 20))),
    "residual norm": (1, lambda: (lambda x, y: F.layer_norm(x + y, (768,)), *randn(2, 9, 768))),
    "long softmax": (3, lambda: (lambda x: x.softmax(-1), randn(7, 9000))),
    "attention": (1, lambda: (attend, *halves(3, 2, 3, 70, 64))),
    "causal": (1, lambda: (lambda *x: attend(*x, is_causal=True), *halves(3, 1, 2, 600, 64))),
    "masked": (2, lambda: (masked, *halves(3, 1, 2, 50, 80))),
    "grouped": (1, lambda: (lambda *x: attend(*x, enable_gqa=True), halves(1, 6, 33, 32), *halves(2, 1, 2, 40, 32))),
    "convolution": (3, lambda: (nn.Conv2d(32, 40, 3, padding=1), randn(2, 32, 9, 9))),
    "stem": (4, lambda: (nn.Sequential(nn.Conv2d(3, 16, 7, 2, 3), nn.MaxPool2d(3, 2, 1)), randn(1, 3, 32, 32))),
    "embedding": (1, lambda: (nn.Embedding(10, 24), randint(10, (3, 5)))),
    "sort": (9, lambda: (lambda x: tuple(x.sort(stable=True)), randn(3, 300).round())),
    "scans": (12, lambda: (lambda x: (x.cumsum(1), x.cumprod(0)), randn(3, 1500))),
    "scatters": (12, lambda: (scatters, randn(7, 9), randint(7, (20,)), randn(20, 9))),
    "truth": (5, lambda: (lambda x: ((x > 0).any(1), (x > 0).all(), x.argmax(1), x.long().min()), randn(7, 90))),
    "functions": (12, lambda: (functions, randn(7, 90))),
    "loop": (20, lambda: (nn.LSTM(5, 7, bidirectional=True), randn(4, 3, 5))),
}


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
