"""Models for the command line, as in ``tilewright bench examples/models.py:mlp``."""

from itertools import pairwise

import torch
from torch import nn


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256), nn.LayerNorm(256)), (
        torch.randn(64, 256),
    )


def matmul():
    """Both operands are inputs, so nothing is packed ahead of the call."""
    torch.manual_seed(0)
    return torch.mm, (torch.randn(1024, 1024), torch.randn(1024, 1024))


def mobilenet():
    """MobileNetV2, a depthwise CNN, with seeded weights. A pass in training mode sets its batch norms' statistics."""
    import transformers

    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000)
    return _calibrated(transformers.MobileNetV2ForImageClassification(config)), (torch.randn(1, 3, 224, 224),)


def convnext():
    """ConvNeXt-T, with seeded weights."""
    import transformers

    torch.manual_seed(0)
    config = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5)
    return transformers.ConvNextForImageClassification(config).eval(), (torch.randn(1, 3, 224, 224),)


class RepVggBlock(nn.Module):
    """As it is trained (Ding et al., 2021): a 3×3 and a 1×1 convolution and the input itself, each with a norm."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))
            for size in (3, 1)
        )
        if inputs == outputs and stride == 1:
            self.branches.append(nn.BatchNorm2d(inputs))

    def forward(self, x):
        return sum(branch(x) for branch in self.branches).relu()


def repvgg():
    """RepVGG-A0, with seeded weights."""
    torch.manual_seed(0)
    widths = [3, 48, *[48] * 2, *[96] * 4, *[192] * 14, 1280]
    blocks = [RepVggBlock(a, b, 2 if a != b or n == 1 else 1) for n, (a, b) in enumerate(pairwise(widths))]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000))
    return _calibrated(model), (torch.randn(1, 3, 224, 224),)


def lora(rank=64, name="google-bert/bert-base-uncased"):
    """A pretrained model with seeded LoRA adapters on every linear layer, which are not merged."""
    import peft
    import transformers

    torch.manual_seed(0)
    config = peft.LoraConfig(r=rank, lora_alpha=rank // 4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModel.from_pretrained(name, dtype=torch.float32), config)
    model.config.use_cache = False
    return model.eval(), (torch.randint(1000, 20000, (1, 128)),)


class LinearAttentionLayer(nn.Module):
    """Attention with the features elu + 1 in place of a softmax (Katharopoulos et al., 2020), as it is defined."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (nn.functional.elu(q) + 1) @ (nn.functional.elu(k) + 1).mT
        x = x + self.out((scores / scores.sum(-1, keepdim=True) @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def linear_attention():
    """Four such layers on 1,024 tokens, with seeded weights."""
    torch.manual_seed(0)
    return nn.Sequential(*(LinearAttentionLayer(256, 8) for _ in range(4))).eval(), (torch.randn(1, 1024, 256),)


def _calibrated(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(2, 3, 224, 224))
    return model.eval()
