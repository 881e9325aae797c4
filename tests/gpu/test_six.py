"""The six reference models. With --whole they are the hub's; without, they have seeded weights and two layers."""

import pytest
import torch
import transformers
from gpu.simulated import disassembled, kernels_of, launches, simulated
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright.targets.cuda.assembler import spills

TWO = {"num_hidden_layers": 2}
SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
#: Each model's name on the hub, its architecture, and its settings that are not the default.
MODELS = {
    "resnet": ("microsoft/resnet-50", "resnet", {"depths": [2, 2, 2, 2]}),
    "bert": ("google-bert/bert-base-uncased", "bert", TWO),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "bert", TWO | {"hidden_size": 384, "intermediate_size": 1536}),
    "gpt2": ("openai-community/gpt2", "gpt2", TWO),
    "vit": ("google/vit-base-patch16-224", "vit", TWO),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", TWO | SMOL),
}
TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def seeded(name, **changes):
    _, kind, settings = MODELS[name]
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings | changes))


def called(model):
    """The model, and the keywords of a call at batch 1."""
    if model.main_input_name == "pixel_values":
        return model.eval(), {"pixel_values": torch.randn(1, 3, 224, 224, dtype=model.dtype)}
    mask = (torch.arange(128) < 120).long()[None]
    return model.eval(), {"input_ids": torch.randint(1000, 9000, (1, 128)), "attention_mask": mask, "use_cache": False}


@pytest.fixture
def load(request):
    def make(name, dtype):
        if request.config.getoption("--whole"):
            return called(transformers.AutoModel.from_pretrained(MODELS[name][0], dtype=TYPES[dtype]))
        return called(seeded(name).to(TYPES[dtype]))

    return make


@pytest.mark.sample("resnet-f32", "bert-bf16", "minilm-f32", "gpt2-f32", "vit-bf16", "smollm2-bf16")
@pytest.mark.parametrize(("name", "dtype"), [(name, dtype) for name in MODELS for dtype in ("f32", "bf16")])
@torch.no_grad()
def test_simulated_results_match_eager(name, dtype, load):
    model, keywords = load(name, dtype)
    results = simulated(model, (), keywords)(**keywords), model(**keywords)
    for ours, eagers in zip(*map(tree_leaves, results), strict=True):
        pair = torch.stack([ours.flatten(), eagers.flatten()]).double()
        if dtype == "f32":
            assert (pair[0] - pair[1]).abs().max() <= 1e-3 * pair[1].abs().max()
        else:
            assert torch.corrcoef(pair)[0, 1] >= 0.999


@pytest.mark.sample(
    *("resnet-bf16-sm_90", "bert-bf16-sm_90", "minilm-f32-sm_120", "gpt2-f16-sm_80", "vit-f16-sm_100"),
    "smollm2-bf16-sm_120",
)
@pytest.mark.parametrize(
    ("name", "dtype", "arch"),
    [(name, dtype, arch) for name in MODELS for dtype in TYPES for arch in ("sm_80", "sm_90", "sm_100", "sm_120")],
)
def test_nvidias_tools_take_every_kernel(name, dtype, arch, load, tmp_path):
    model, keywords = load(name, dtype)
    kernels = kernels_of(tw.compile(model, (), keywords, target="cuda", arch=arch))
    assert kernels and not [each.symbol for each in kernels if spills(each)]
    for kernel in kernels:
        assert disassembled(kernel, tmp_path) == kernel.text


@pytest.mark.parametrize(("name", "most"), [("bert", 8), ("smollm2", 7)])
def test_kernels_in_a_layer(name, most):
    models = (called(seeded(name, num_hidden_layers=layers).bfloat16()) for layers in (2, 3))
    two, three = (launches(simulated(model, (), keywords)) for model, keywords in models)
    assert 0 < three - two <= most
