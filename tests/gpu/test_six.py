"""The six reference models, in the simulator and through NVIDIA's tools."""

import pytest
from gpu.simulated import disassembled, kernels_of, launches, simulated
from gpu.six import MODELS, TYPES, assert_matches_eager, called, load, seeded

import tilewright as tw
from tilewright.targets.cuda.assembler import spills


@pytest.mark.sample("resnet-f32", "bert-bf16", "minilm-f32", "gpt2-f32", "vit-bf16", "smollm2-bf16")
@pytest.mark.parametrize(("name", "dtype"), [(name, dtype) for name in MODELS for dtype in ("f32", "bf16")])
def test_simulated_results_match_eager(name, dtype, request):
    model, keywords = load(request, name, dtype)
    assert_matches_eager(simulated(model, (), keywords), model, keywords)


@pytest.mark.sample(
    *("resnet-bf16-sm_90", "bert-bf16-sm_90", "minilm-f32-sm_120", "gpt2-f16-sm_80", "vit-f16-sm_100"),
    "smollm2-bf16-sm_120",
)
@pytest.mark.parametrize(
    ("name", "dtype", "arch"),
    [(name, dtype, arch) for name in MODELS for dtype in TYPES for arch in ("sm_80", "sm_90", "sm_100", "sm_120")],
)
def test_nvidias_tools_take_every_kernel(name, dtype, arch, request, tmp_path):
    model, keywords = load(request, name, dtype)
    kernels = kernels_of(tw.compile(model, (), keywords, target="cuda", arch=arch))
    assert kernels and not [each.symbol for each in kernels if spills(each)]
    for kernel in kernels:
        assert disassembled(kernel, tmp_path) == kernel.text


@pytest.mark.parametrize(("name", "most"), [("bert", 8), ("smollm2", 7)])
def test_kernels_in_a_layer(name, most):
    models = (called(seeded(name, num_hidden_layers=layers).bfloat16()) for layers in (2, 3))
    two, three = (launches(simulated(model, (), keywords)) for model, keywords in models)
    assert 0 < three - two <= most
