"""Models for the command line, as in ``tilewright bench examples/models.py:mlp``."""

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


def _calibrated(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(2, 3, 224, 224))
    return model.eval()
