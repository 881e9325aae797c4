"""An option that names a layer by its module path still counts once the layer is merged with its neighbours."""

import pytest
import torch
from tenstorrent.test_exactness import Module, assert_near, compiled, rows
from torch import nn
from torch.export import Dim

import tilewright as tw
from tilewright.runtime.comparing import relative_error

torch.manual_seed(0)
IMAGE, TOKENS = torch.randn(1, 32, 8, 8), torch.randn(1, 2, 32, 32)


def normed(kernel=3):
    return nn.Sequential(nn.Conv2d(32, 32, kernel, bias=False), nn.BatchNorm2d(32), nn.ReLU()).eval()


def offset():
    return Module(lambda self, x: self.layer(x) + self.bias, layer=nn.Linear(32, 32, bias=False), bias=torch.randn(32))


def attention():
    parts = {"scores": Module(lambda _, x: x @ x.mT / 32), "softmax": nn.Softmax(-1)}
    return Module(lambda self, x: self.softmax(self.scores(x)) @ x, **parts)


def error(model, x, **options):
    return relative_error(compiled(model, x, **options)(x).numpy(), model(x).detach().numpy())


@pytest.mark.parametrize(
    ("model", "x", "path", "option", "coarse", "fine"),
    [
        (normed(), IMAGE, "0", "weight_dtype", "bfp4", "bf16"),
        (normed(), IMAGE, "1", "weight_dtype", "bfp4", "bf16"),
        (normed(1), IMAGE, "0", "math_fidelity", "lofi", "hifi4"),
        (offset(), TOKENS, "layer", "weight_dtype", "bfp4", "bf16"),
        (attention(), TOKENS, "scores", "math_fidelity", "lofi", "hifi4"),
    ],
)
def test_a_precision_follows_its_layer(model, x, path, option, coarse, fine):
    assert error(model, x, **{option: {"*": coarse, path: fine}}) < 0.007 < error(model, x, **{option: {path: coarse}})


def test_the_layers_own_glob_beats_its_norms():
    assert error(normed(), IMAGE, weight_dtype={"0": "bf16", "1": "bfp4"}) < 0.007


@pytest.mark.parametrize(
    ("model", "x", "name", "op"),
    [
        (normed(), IMAGE, "0", "conv2d"),
        (normed(), IMAGE, "conv2d", "conv2d"),
        (offset(), TOKENS, "layer", "linear"),
        (attention(), TOKENS, "softmax", "scaled_dot_product_attention"),
    ],
)
def test_hoisting_follows_its_layer(model, x, name, op):
    program = compiled(model, x, hoist=name)
    assert rows(program, op=f"ttir.{op}", runs_on="host")
    assert_near(program(x), model(x))


@pytest.mark.parametrize("path", ["0", "1"])
def test_a_layout_follows_its_layer(path):
    assert rows(compiled(normed(), IMAGE, layouts={path: "dram"}), op="ttnn.conv2d", path="0", place="dram")


def test_a_merged_layer_survives_being_written_out(tmp_path):
    model = normed()
    tw.compile(model, (IMAGE.repeat(2, 1, 1, 1),), dynamic_shapes=({0: Dim("batch", max=8)},)).save(
        tmp_path / "model.tw"
    )
    assert_near(tw.load(tmp_path / "model.tw")(x := torch.randn(3, 32, 8, 8)), model(x), 1e-5)
