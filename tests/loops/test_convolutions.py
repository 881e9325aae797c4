"""Winograd's method, and depthwise convolutions that test for their padding."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches_torch
from torch import nn, randn

import tilewright as tw


def direct_flops(conv, y):
    return 2 * y.numel() * conv.weight[0].numel()


@pytest.mark.parametrize(
    ("shape", "outputs", "padding", "saving"),
    [
        ((1, 64, 56, 56), 64, 1, 4),
        ((2, 70, 29, 31), 50, 1, 3.4),
        ((1, 48, 35, 18), 90, (0, 2), 3.6),
        ((3, 130, 13, 12), 140, 1, 2),
    ],
)
def test_winograd_saves_products_and_stays_accurate(shape, outputs, padding, saving):
    conv, x = nn.Conv2d(shape[1], outputs, 3, padding=padding), randn(shape)
    program = tw.compile(conv, x)
    actual, exact = program(x), F.conv2d(x.double(), conv.weight.double(), conv.bias.double(), padding=padding)
    assert program._artifact.image.flops * saving <= direct_flops(conv, actual)
    assert (actual - exact).abs().max() < 1e-5 * exact.abs().max()


@pytest.mark.parametrize("settings", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"dtype": torch.float64}])
def test_other_convolutions_are_summed_directly(settings):
    conv = nn.Conv2d(64, 64, 3, **settings)
    x = randn(1, 64, 40, 40, dtype=conv.weight.dtype)
    assert assert_matches_torch(conv, x)._artifact.image.flops == direct_flops(conv, conv(x))


def test_infinities_and_nans_come_out_as_in_eager():
    model, x = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()), randn(1, 64, 28, 28)
    program = tw.compile(model, x)
    assert program._artifact.image.flops < direct_flops(model[0], x)
    for value in (torch.nan, torch.inf, -torch.inf, 3e38, 1.0):
        x[0, 5, 13, 9] = value
        torch.testing.assert_close(program(x), model(x).detach(), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    ("size", "stride", "padding", "width"), [(3, 1, 1, 33), (3, 2, (0, 1), 30), (7, 1, 3, 5), (5, 3, 4, 17)]
)
def test_a_depthwise_convolution_copies_no_padded_image(size, stride, padding, width):
    conv = nn.Conv2d(20, 20, size, stride, padding, groups=20)
    program = assert_matches_torch(lambda x: conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), randn(2, 9, width, 20))
    assert program._artifact.image.main.arena_bytes == 0


def test_convolutions_in_one_dimension_stay_channels_last():
    layers = nn.Conv1d(6, 8, 3), nn.GroupNorm(8, 8), nn.GELU(), nn.Conv1d(8, 8, 3, 2), nn.GELU(), nn.Conv1d(8, 4, 2)
    program = assert_matches_torch(nn.Sequential(*layers), randn(1, 6, 50))
    assert program.ir("optimized").count("ttir.permute") == 2


def test_an_infinity_in_work_on_the_weights_alone():
    conv, image = nn.Conv2d(64, 64, 3, padding=1), nn.Parameter(randn(1, 64, 28, 28))
    image.data[0, 3, 4, 5] = torch.inf
    assert_matches_torch(lambda x: conv(image) + x, randn(28))


def pixel(value, channels=slice(None)):
    return lambda x, weight: x[0, channels, 12, 12].fill_(value)


def spot_among_zeros(x, weight):
    x.zero_()[0, :, 12, 12] = 1e-12


def under_a_causal_mask(x, weight):
    """No result of the tile that the value spoils is large."""
    weight[:, :, 2], weight[:, :, 1, 1:] = 0, 0
    x[0, :, 11, 11] = 1e8


def huge_weight(x, weight):
    x.relu_()
    weight[3, 5, 1, 1] = 1e8


OUTLIERS = {
    "pixel": pixel(1e8),
    "one channel": pixel(-9999, 5),
    "region": lambda x, weight: x[0, :, :9].fill_(-9999),
    "zeros": spot_among_zeros,
    "mask": under_a_causal_mask,
    "weight": huge_weight,
}


@pytest.mark.parametrize(("channels", "side"), [(64, 30), (64, 56), (256, 14)])
def test_a_huge_value_harms_only_the_windows_that_hold_it(channels, side):
    conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False).requires_grad_(False)
    program, weight = tw.compile(conv, image := randn(1, channels, side, side)), conv.weight.clone()
    program(image), program(image * 1e20), program(image * 1e-20), program(image * 0)
    assert (
        program._artifact.image.flops < direct_flops(conv, image)
        and not program._executable._direct.cache_info().misses
    )
    for name, spoil in OUTLIERS.items():
        spoil(x := image.clone(), conv.weight.copy_(weight))
        exact, scale = (F.conv2d(f(x.double()), f(conv.weight.double()), padding=1) for f in (torch.clone, torch.abs))
        assert ((program(x) - exact).abs() <= 2e-6 * scale).all(), name
