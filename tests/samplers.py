"""Small models that reach many lowerings at once."""

import torch
from torch import nn, randn


def numbers(x, n):
    halves = x.half().sin().float() + x.bfloat16().erfc() + x % 3
    return halves, (n // 3 << 2) ** n, n.to(torch.uint8).amax(), (x > 0).any(0), torch.cat([x[:, 3:], -x], 1).flip(1)


def vision():
    layers = nn.Conv2d(3, 20, 3, 2, 1), nn.BatchNorm2d(20), nn.ReLU(), nn.MaxPool2d(3, 2, 1, ceil_mode=True)
    more = nn.Conv2d(20, 20, 3, groups=20), nn.ConvTranspose2d(20, 4, 3, 2), nn.GroupNorm(2, 4), nn.AvgPool2d(3, 2, 1)
    return nn.Sequential(*layers, *more).eval(), (randn(2, 3, 33, 31),)
