"""Convolutions and pools that are large for L1: ttnn allocates what is said to fit, and the values are torch's."""

import random
import re

import pytest
import torch
from tenstorrent.calibration import compare
from tenstorrent.real_ttnn import needs_ttnn
from tenstorrent.sliding_windows import FAMILIES, drawn
from torch import nn

import tilewright as tw
from tilewright.ir.chips import BOARDS
from tilewright.targets.tenstorrent import splitting
from tilewright.targets.tenstorrent.mock.judge import Judge

SEEDS = 8


@pytest.fixture(scope="module")
def judge(board):
    with Judge(BOARDS[board].architecture) as judge:
        yield judge


def meta(*shape):
    return torch.empty(shape, device="meta")


def calls(program):
    return len(
        re.findall(r"= ttnn\.(conv2d|\w+_pool2d|linear|matmul)\(", program.ir("python").partition("def forward")[2])
    )


def assert_allocates(model, x, board, judge, **options):
    program = tw.compile(model, (x,), target=board, **options)
    assert program.report().to_json()["fits"], (model, x.shape)
    assert compare(program._artifact, judge).faults == [], (model, x.shape)
    return program


@needs_ttnn
@pytest.mark.sample("long_kernel-n150", "depthwise_line-n150", "wide_pool-p150", "grouped-p150")
@pytest.mark.parametrize("name", FAMILIES)
def test_what_is_said_to_fit_is_allocated(name, board, judge, request):
    for seed in range(SEEDS) if request.config.getoption("--whole") else [1]:
        model, x, options = drawn(name, seed)
        assert_allocates(model, x, board, judge, **options)


@needs_ttnn
def test_the_position_embedding_of_wav2vec2(board, judge):
    model = nn.Conv1d(768, 768, 128, padding=64, groups=16, device="meta")
    assert calls(assert_allocates(model, meta(5, 768, 99), board, judge)) > 1


@needs_ttnn
@pytest.mark.parametrize("weight_dtype", ["bf16", "bfp8"])
@pytest.mark.parametrize(("inputs", "outputs", "side"), [(256, 290, 8), (512, 1180, 5), (8, 40, 64)])
def test_a_bias_is_padded_as_ttnn_pads_the_weights(inputs, outputs, side, weight_dtype, board, on_ttnn):
    model, x = nn.Conv2d(inputs, outputs, 3), torch.randn(1, inputs, side, side)
    nn.init.normal_(model.bias)
    (result,) = on_ttnn(tw.compile(model, (x,), target=board, weight_dtype=weight_dtype), x)
    torch.testing.assert_close(result, model(x).detach(), rtol=0.03, atol=0.06)


def small_layer(chance):
    kernel, stride = ([chance.randint(1, most) for _ in "hw"] for most in (5, 3))
    dilation, channels = chance.choice((1, 1, 2)), 3 * chance.randint(1, 4)
    if (kind := chance.choice(("conv", "conv", "max", "avg"))) == "conv":
        groups, padding = chance.choice((1, 1, 3, channels)), [chance.randint(0, 6) for _ in "hw"]
        outputs, bias = groups * chance.randint(1, 3), chance.random() < 0.7
        return nn.Conv2d(channels, outputs, kernel, stride, padding, dilation, groups, bias), channels
    padding, ceil_mode = [chance.randint(0, each // 2) for each in kernel], chance.random() < 0.5
    if kind == "max":
        return nn.MaxPool2d(kernel, stride, padding, dilation, ceil_mode=ceil_mode), channels
    return nn.AvgPool2d(kernel, stride, padding, ceil_mode, chance.random() < 0.5), channels


@pytest.fixture
def small_parts(monkeypatch):
    """Real ops are split only when they are large, so this stands in a part of any size along some axes."""

    def limit(**most):
        def largest_part(sliding, *_):
            whole = sliding.extent
            apart = {axis for axis in most if axis not in ("inputs", "outputs") or whole.groups == 1}
            apart &= set(whole._fields if "groups" in dict(sliding.settings) else whole._fields[:4])
            return whole._replace(**{axis: min(getattr(whole, axis), most[axis]) for axis in apart})

        monkeypatch.setattr(splitting, "largest_part", largest_part)

    return limit


def split_layers(axis, seeds, small_parts):
    for seed in seeds:
        chance = random.Random(f"{axis} {seed}")
        (model, channels), other = small_layer(chance), chance.choice(splitting.Extent._fields)
        for each in model.parameters():  # bf16 holds these, and nearly all their sums
            each.data = torch.randint(-1, 2, each.shape).float()
        small_parts(**{each: 4 if each in ("rows", "columns") else 2 for each in (axis, other)})
        yield model, torch.randint(-2, 3, (3, channels, chance.randint(9, 12), chance.randint(9, 12))).float()


@pytest.mark.parametrize("axis", splitting.Extent._fields)
def test_the_parts_give_the_whole(axis, small_parts, request):
    for model, x in split_layers(axis, range(12 if request.config.getoption("--whole") else 2), small_parts):
        program = tw.compile(model, (x,), target="n150", device="sim")
        torch.testing.assert_close(
            program(x), model(x).detach(), rtol=2**-8, atol=0, msg=lambda text, m=model: f"{m} {text}"
        )


@needs_ttnn
@pytest.mark.sample("columns-n150", "tap_rows-p150")
@pytest.mark.parametrize("axis", splitting.Extent._fields)
def test_ttnn_gives_the_whole_too(axis, board, on_ttnn, small_parts):
    for model, x in split_layers(axis, range(3), small_parts):
        (result,) = on_ttnn(tw.compile(model, (x,), target=board), x)
        torch.testing.assert_close(result, model(x).detach(), rtol=2**-6, atol=2**-6)


def test_a_long_kernel_is_split_and_stays_on_the_card():
    model, x = nn.Conv1d(192, 64, 256, 8), torch.randn(1, 192, 512)
    program = tw.compile(model, (x,), target="n150", device="sim")
    assert calls(program) > 1 and program.report().to_json()["host_ops"] == 0
    torch.testing.assert_close(program(x), model(x).detach(), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("model", [nn.Conv1d(12, 18, 1, groups=3), nn.Conv1d(12, 12, 4, groups=12, bias=False)])
def test_no_convolution_is_left_for_ttnn_to_plan(model):
    program = tw.compile(model, (x := torch.randn(2, 12, 40),), target="n150", device="sim")
    assert program.report().to_json()["l1_peak_bytes"] < 100_000
    torch.testing.assert_close(program(x), model(x).detach(), rtol=0.02, atol=0.02)


def test_a_window_that_l1_cannot_hold_goes_to_the_host():
    program = tw.compile(nn.MaxPool2d(400, 100), (meta(1, 8, 600, 600),), target="n150")
    assert "L1 cannot hold it" in program.ir("hoisted") and program.report().to_json()["fits"]


def test_the_zeros_between_groups_count_as_weights():
    def weight_bytes(groups):
        model = nn.Conv2d(256, 256, 3, groups=groups, bias=False, device="meta")
        return tw.compile(model, (meta(1, 256, 8, 8),), target="n150").report().to_json()["weight_bytes"]

    assert weight_bytes(256) == weight_bytes(1) == 256 * 256 * 9 * 2
