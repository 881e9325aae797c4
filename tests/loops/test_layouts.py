"""Borders, strides, transposes and long sums, at sizes that leave remainders."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches_torch
from torch import randn


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int8, torch.bool], ids=str)
def test_moves(dtype):
    def moves(x):
        strided = x[..., ::2], x[..., 1::3], x[..., 2::4], x.flip(2)
        joined = torch.stack([x, x.flip(0)], -1), torch.cat([x[..., :3], x, x[..., -1:]], 2), F.pad(x, (3, 2, 1, 0))
        return [each.contiguous() for each in (*strided, *joined, x.mT, x.permute(2, 0, 1))]

    assert_matches_torch(moves, (randn(3, 83, 77) * 9).to(dtype), rtol=0, atol=0)


def test_windows_over_channels_first_images():
    def windows(x, weight):
        pools = F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.max_pool1d(x[0], 2), F.avg_pool2d(x, 5, 1, 2)
        return *pools, F.conv2d(x, weight, padding=1, groups=20).relu(), F.conv2d(x, weight, stride=2, groups=20)

    assert_matches_torch(windows, randn(2, 20, 19, 45), randn(20, 1, 3, 3))


def test_long_sums_for_few_results():
    def sums(x, wide):
        return x.T @ x, x[:, 0] @ x[:, 1], x.sum(), (x * x).sum(0), x.amax(), x[:3, :1].expand(3, 300) @ wide

    assert_matches_torch(sums, randn(40_003, 7, dtype=torch.float64), randn(300, 1301, dtype=torch.float64))


def test_only_the_wanted_part_of_a_product_is_made():
    def parts(x, weight, bias):
        return F.linear(x, weight, bias)[:, -1, 3:30:2], (x * 2 @ weight.T)[:, 1::4], (x.mT @ x)[1:]

    program = assert_matches_torch(parts, randn(2, 50, 8), randn(40, 8), randn(40))
    assert "50x40" not in program.ir("optimized")
