"""Weights in bf16 and int8, against eager on weights that were rounded alike."""

import copy

import pytest
import torch
from torch import nn

import tilewright as tw


def in_bytes(weight):
    scale = weight.abs().amax(1, keepdim=True) / 127
    return (weight / scale).nan_to_num().round() * scale


ROUNDINGS = {"bf16": lambda weight: weight.bfloat16().float(), "int8": in_bytes, "f32": lambda weight: weight}


@pytest.fixture
def model():
    model = nn.Sequential(nn.Linear(70, 100), nn.ReLU(), nn.Linear(100, 19, bias=False))
    model[0].weight.data[3] = 0
    return model


def rounded(model, *kinds):
    twin = copy.deepcopy(model)
    for layer, kind in zip(twin[::2], kinds, strict=True):
        layer.weight.data = ROUNDINGS[kind](layer.weight.data)
    return twin


@pytest.mark.parametrize(("kind", "rows"), [("bf16", 1), ("int8", 1), ("int8", 21)])
def test_each_type(model, kind, rows, tmp_path):
    program = tw.compile(model, (x := torch.randn(rows, 70),), weight_dtype=kind)
    torch.testing.assert_close(program(x), rounded(model, kind, kind)(x))
    assert not torch.allclose(program(x), model(x), atol=1e-5)
    assert f"x{kind.replace('int', 'i')}>" in program.ir("vector").partition("@contract")[2]
    program.save(tmp_path / "model.tw")
    assert torch.equal(tw.load(tmp_path / "model.tw")(x), program(x))


def test_by_module_path(model):
    program = tw.compile(model, (x := torch.randn(2, 70),), weight_dtype={"2": "int8"})
    torch.testing.assert_close(program(x), rounded(model, "f32", "int8")(x))


@pytest.mark.parametrize(("given", "words"), [("bfp8", "one of f32, bf16, int8"), ({"7": "int8"}, "matches no op")])
def test_what_is_refused(model, given, words):
    with pytest.raises(tw.Error, match=words):
        tw.compile(model, (torch.randn(2, 70),), weight_dtype=given)
