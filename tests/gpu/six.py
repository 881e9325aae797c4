"""The six reference models. With --whole they are the hub's; without, they have seeded weights and two layers."""

import torch
import transformers
from torch.utils._pytree import tree_leaves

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


def load(request, name, dtype):
    if request.config.getoption("--whole"):
        return called(transformers.AutoModel.from_pretrained(MODELS[name][0], dtype=TYPES[dtype]))
    return called(seeded(name).to(TYPES[dtype]))


@torch.no_grad()
def assert_matches_eager(program, model, keywords):
    for ours, eagers in zip(*map(tree_leaves, (program(**keywords), model(**keywords))), strict=True):
        pair = torch.stack([ours.flatten(), eagers.flatten()]).double()
        if model.dtype == torch.float32:
            assert (pair[0] - pair[1]).abs().max() <= 1e-3 * pair[1].abs().max()
        else:
            assert torch.corrcoef(pair)[0, 1] >= 0.999
