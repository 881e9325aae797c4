"""Each kind of kernel, on Vulkan and in the AMDGPU simulator, against eager PyTorch."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from gpu.cases import CASES, Gated, attend
from threads.judges import assert_right
from torch import nn, randint, randn
from torch.export import Dim
from torch.testing import assert_close

import tilewright as tw


@pytest.mark.parametrize("name", CASES)
def test_kernel(name, options):
    model, *args = CASES[name][1]()
    tolerance = 2e-2 if args[0].element_size() == 2 else 1e-4
    assert_right(options, model, *args, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_attention_in_other_types(dtype, options):
    tolerance = 1e-2 if dtype is torch.float16 else 1e-5
    assert_right(
        options,
        lambda *x: attend(*x, is_causal=True),
        *randn(3, 1, 2, 150, 32).to(dtype),
        rtol=tolerance,
        atol=tolerance,
    )


def edges(dtype):
    """Random bits of every length, among the values at which carries and signs turn."""
    facts = torch.iinfo(dtype)
    drawn = randint(-(1 << 63), (1 << 63) - 1, (57,)) >> randint(64, (57,))
    return torch.cat([drawn, torch.tensor([facts.min + 1, facts.max, -1, 1, 2**31, 2**32 - 1, -(2**31)])]).to(dtype)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8], ids=str)
def test_integers(dtype, options):
    def function(a, b):
        by = (b & 63) % torch.iinfo(dtype).bits
        exact = (
            a + b,
            a - b,
            a * b,
            a // b,
            a % b,
            a // 7,
            a.div(-8, rounding_mode="trunc"),
            a << by,
            a >> by,
            a.maximum(b),
        )
        return (
            *exact,
            a < b,
            a == b,
            a.float(),
            (a * 0.25).long(),
            a.sum(),
            a.argmax(),
        )

    divisors = edges(dtype)
    assert_right(options, function, edges(dtype)[:, None], divisors.masked_fill(divisors == 0, 3), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_is_converted_exactly(dtype, options):
    every = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    ties = (every.float()[1:] / 2 + every.float()[:-1] / 2).nan_to_num(1e10)
    near = torch.stack([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    near = near.masked_fill(near.abs() < 2e-38, math.nan)  # a Vulkan device may take denormals as zero
    assert_right(options, lambda a, b: (a.float(), b.to(dtype)), every, near, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_functions_hold_over_the_whole_range(dtype, options):
    def function(x, y):
        return torch.stack(
            [x.sin(), x.cos(), x.exp(), x.log(), x.sqrt(), x / y, x.tanh(), x.maximum(y), y.abs() ** x.sin().round()]
        )

    most = math.log2(torch.finfo(dtype).max) / 2 - 2
    x, y = randn(2, 500, dtype=dtype) * 2 ** torch.empty(2, 500, dtype=dtype).uniform_(-most, most)
    x[:8] = torch.tensor([0, -0.0, math.inf, -math.inf, math.nan, 1, torch.finfo(dtype).max / 4, 88])
    y[:8] = 3
    assert_right(options, function, x, y, rtol=8 * torch.finfo(dtype).eps, atol=torch.finfo(dtype).tiny)


def test_quotients_roots_and_remainders_that_can_be_exact_are(options):
    a, b = randint(1, 4000, (2, 999)).float()
    huge = a * 2.0 ** randint(100, (999,))
    program = tw.compile(
        lambda ab, b, bb, huge: (ab / b, bb.sqrt(), huge.fmod(b / 7)), args := (a * b, b, b * b, huge), **options
    )
    rests = torch.tensor(list(map(math.fmod, huge.tolist(), (b / 7).tolist())))
    assert_close(program(*args), (a, b, rests), rtol=0, atol=0)


def test_a_write_in_place_waits_for_the_threads_that_read(options):
    assert_right(options, lambda x: x.sub_(x.mean(1, keepdim=True)).mul_(2), randn(5, 1500))


def test_one_compile_takes_any_batch_and_length(options):
    model = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True).eval()
    shapes = ({0: Dim("batch"), 1: Dim("length", max=600)},)
    program = tw.compile(model, (randn(2, 9, 32),), dynamic_shapes=shapes, **options)
    for shape in (2, 9), (1, 1), (3, 64), (2, 65), (2, 9):
        assert_close(program(x := randn(*shape, 32)), model(x).detach(), rtol=1e-4, atol=1e-4)


def test_a_small_cnn_needs_no_host(options):
    layers = nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2)
    model = nn.Sequential(
        *layers, nn.Conv2d(32, 32, 3, groups=32), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    )
    assert not hasattr(assert_right(options, model.eval(), randn(2, 3, 30, 34))._artifact, "phases")


def test_a_bad_index_raises_and_the_next_call_is_right(options):
    program = tw.compile(model := nn.Embedding(10, 24), (ids := randint(10, (5,)),), **options)
    for bad in 10, -1, 1 << 32:
        with pytest.raises(IndexError):
            program(torch.tensor([0, 1, bad, 2, 3]))
        assert_close(program(ids), model(ids).detach())


def test_a_changed_weight_is_followed_and_a_saved_program_keeps_its_target(options, tmp_path):
    program = tw.compile(model := Gated(), (x := randn(3, 40),), **options)
    for _ in range(3):
        model.gate.weight.data.mul_(2)
        assert_close(program(x), model(x).detach())
    program.save(tmp_path / "model.tw")
    assert_close((loaded := tw.load(tmp_path / "model.tw", device=options.get("device")))(x), model(x).detach())
    assert "thread.load" in loaded.ir("threads")


@pytest.mark.parametrize(("weight_dtype", "tolerance"), [("bf16", 2e-2), ("int8", 5e-2)])
def test_narrow_weights(weight_dtype, tolerance, options):
    model, x = nn.Linear(256, 128), randn(3, 256)
    assert 0 < (tw.compile(model, (x,), weight_dtype=weight_dtype, **options)(x) - model(x)).abs().max() < tolerance


def test_what_a_gpu_lacks_runs_on_the_host(options):
    def function(x, index):
        return torch.zeros(7, dtype=torch.int64).index_add(0, index, (x * 1e10).long()) + 1

    assert hasattr(assert_right(options, function, randn(30), randint(7, (30,)))._artifact, "phases")


@pytest.mark.sample("lavapipe", "gfx942")
def test_generation(options):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "vocab_size": 50,
    }
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, eos_token_id=None, initializer_range=0.5)
    ).eval()
    ids, count = randint(50, (2, 5)), 4 if "device" in options else 140
    assert_close(tw.generate(model, ids, max_new_tokens=count, **options), model.generate(ids, max_new_tokens=count))


@pytest.mark.sample("as-a-gpu", "gfx1100")
def test_a_step_of_training(options):
    model, x, labels = nn.Sequential(nn.Linear(20, 33), nn.Tanh(), nn.Linear(33, 5)), randn(17, 20), randint(5, (17,))
    twin = copy.deepcopy(model)
    step = tw.compile_step(model, F.cross_entropy, torch.optim.SGD(model.parameters(), 0.1), (x, labels), **options)
    for _ in range(3):
        step(x, labels)
        twin.zero_grad()
        F.cross_entropy(twin(x), labels).backward()
        torch.optim.SGD(twin.parameters(), 0.1).step()
    assert_close(model.state_dict(), twin.state_dict())


def test_a_denormal_is_itself_or_zero(options):
    found = tw.compile(torch.log, (x := torch.tensor([1e-40, 1e-38]),), **options)(x)
    assert found.isneginf().all() if "device" not in options and found.isinf().any() else torch.allclose(found, x.log())
