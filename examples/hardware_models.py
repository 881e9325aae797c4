"""Three small models to build as hardware.

tilewright report examples/hardware_models.py:cnn --target verilog --activation-dtype bf16 --clock-period 10
"""

import torch
from torch import nn


class Filter(nn.Module):
    """A low-pass FIR filter of 16 taps."""

    def __init__(self):
        super().__init__()
        taps = torch.sinc((torch.arange(16) - 7.5) / 3) * torch.hamming_window(16, periodic=False)
        self.register_buffer("taps", (taps / taps.sum()).view(1, 1, -1))

    def forward(self, signal):
        return nn.functional.conv1d(signal, self.taps)


def fir():
    torch.manual_seed(0)
    return Filter(), (torch.randn(8, 1, 64),)


def cnn():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 10)),
    )
    return model.eval(), (torch.randn(8, 1, 8, 8),)


class DecoderLayer(nn.Module):
    """One layer of transformers' own LLaMA, with the positions that its model would give it."""

    def __init__(self, config):
        from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

        super().__init__()
        self.layer, self.rotary = LlamaDecoderLayer(config, 0), LlamaRotaryEmbedding(config)

    def forward(self, hidden):
        return self.layer(hidden, position_embeddings=self.rotary(hidden, torch.arange(hidden.shape[1])[None]))


def llama_layer():
    from transformers import LlamaConfig

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    return DecoderLayer(LlamaConfig(**sizes, attn_implementation="sdpa")).eval(), (torch.randn(4, 4, 16),)
