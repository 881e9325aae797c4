"""Seeded convolutions and pools, each family large in a way of its own."""

import math
import random

import torch
from torch import nn

#: Larger ones only take longer: the mock prepares each weight for real, as a dense one.
_MOST_ELEMENTS, _MOST_WEIGHTS = 1 << 26, 1 << 26
FAMILIES = {}


def family(function):
    FAMILIES[function.__name__] = function
    return function


def size(chance, least, most):
    """On a log scale that leans to the large, and half the time a power of two or three times one."""
    drawn = least * (most / least) ** chance.random() ** 0.6
    if chance.random() < 0.5:
        drawn = chance.choice((1, 1.5)) * 2 ** int(math.log2(drawn))
    return max(least, min(round(drawn), most))


def _convolution(chance, rank, *, batch=4, channels=256, side=64, kernel=5, stride=2, dilation=1, **kinds):
    """Each of those is the most that is drawn, or a range."""

    def draw(bounds):
        return size(chance, *(bounds if isinstance(bounds, tuple) else (1, bounds)))

    def each(bounds):
        return [draw(bounds)] * rank if chance.random() < 0.6 else [draw(bounds) for _ in range(rank)]

    before, after, groups = draw(channels), draw(channels), 1
    if kinds.get("depthwise"):
        after, groups = before * chance.choice((1, 1, 1, 2)), before
    elif kinds.get("grouped"):
        groups = size(chance, 2, 32)
        before, after = (max(count // groups, 1) * groups for count in (before, after))
    kernels, strides, dilations = each(kernel), each(stride), each(dilation)
    padding = [chance.choice((0, apart * (taps // 2))) for taps, apart in zip(kernels, dilations, strict=True)]
    kind = getattr(nn, f"Conv{'Transpose' * kinds.get('transposed', False)}{rank}d")
    settings = {"dilation": dilations, "groups": groups, "bias": chance.random() < 0.7, "device": "meta"}
    return kind(before, after, kernels, strides, padding, **settings), (draw(batch), before, *each(side))


@family
def line(chance):
    return _convolution(chance, 1, batch=16, channels=1024, side=(16, 200_000), kernel=16, stride=8)


@family
def long_kernel(chance):
    kinds = {chance.choice(("grouped", "plain")): True}
    return _convolution(chance, 1, batch=8, channels=1024, side=(50, 50_000), kernel=(16, 1024), stride=256, **kinds)


@family
def depthwise_line(chance):
    settings = {"channels": 8192, "side": (1, 50_000), "kernel": 128, "dilation": chance.choice((1, 1, 64))}
    return _convolution(chance, 1, batch=32, depthwise=True, **settings)


@family
def grouped(chance):
    return _convolution(chance, chance.choice((1, 2)), channels=(4, 2048), side=256, kernel=9, grouped=True)


@family
def depthwise(chance):
    return _convolution(chance, 2, channels=4096, side=256, kernel=31, depthwise=True)


@family
def dilated(chance):
    rank = chance.choice((1, 2))
    most = {"side": (64, 50_000), "dilation": (2, 2048)} if rank == 1 else {"side": (8, 256), "dilation": (2, 36)}
    return _convolution(chance, rank, channels=2048, kernel=(2, 7), **most)


@family
def strided(chance):
    return _convolution(chance, 2, channels=1024, side=(16, 1024), kernel=32, stride=(2, 32))


@family
def transposed(chance):
    rank, kinds = chance.choice((1, 2)), {chance.choice(("grouped", "depthwise", "plain", "plain")): True}
    most = {"side": 8000, "kernel": 64, "stride": 16} if rank == 1 else {"side": 128, "kernel": 8, "stride": 4}
    return _convolution(chance, rank, channels=1024, dilation=2, transposed=True, **most, **kinds)


@family
def wide_channels(chance):
    return _convolution(chance, 2, channels=(256, 16384), side=32, kernel=3)


@family
def large_image(chance):
    return _convolution(chance, 2, batch=2, channels=128, side=(256, 4096), kernel=7)


@family
def large_batch(chance):
    return _convolution(chance, chance.choice((1, 2)), batch=(32, 4096), channels=512, side=128, kernel=7)


def _pool(chance, rank, *, batch=8, channels=2048, side=512, kernel=9):
    sides = [size(chance, 2, side) for _ in range(rank)]
    kernels = [size(chance, 1, min(kernel, each)) for each in sides]
    strides = chance.choice((kernels, [1] * rank, [2] * rank))
    padding = [chance.choice((0, each // 2)) for each in kernels]
    settings = {"ceil_mode": chance.random() < 0.3}
    if (kind := chance.choice(("Max", "Avg"))) == "Max":
        settings["dilation"] = chance.choice((1, 1, 1, 2))
    else:
        settings["count_include_pad"] = chance.random() < 0.5
    model = getattr(nn, f"{kind}Pool{rank}d")(kernels, strides, padding, **settings)
    return model, (size(chance, 1, batch), size(chance, 1, channels), *sides)


@family
def pool(chance):
    return _pool(chance, 2, batch=256, channels=8192, side=2048)


@family
def wide_pool(chance):
    return _pool(chance, 2, kernel=128)


@family
def line_pool(chance):
    return _pool(chance, 1, batch=64, side=200_000, kernel=512)


def _is_usable(model, x):
    try:
        out = model(x)
    except RuntimeError:  # the window does not fit the image
        return False
    weights = sum(each.numel() for each in model.parameters()) * getattr(model, "groups", 1)
    return 0 < out.numel() <= _MOST_ELEMENTS and x.numel() <= _MOST_ELEMENTS and weights <= _MOST_WEIGHTS


def drawn(name, seed):
    """A layer, its input and the options, with no values."""
    chance = random.Random(f"{name} {seed}")
    options = chance.choice(({}, {}, {}, {"weight_dtype": "bfp8"}, {"activation_dtype": "f32", "weight_dtype": "f32"}))
    while True:
        model, shape = FAMILIES[name](chance)
        if _is_usable(model, x := torch.empty(shape, device="meta")):
            return model, x, options
