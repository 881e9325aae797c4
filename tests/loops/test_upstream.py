"""Upstream MLIR parses and verifies our linalg and vector stages."""

import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F
from samplers import numbers, vision
from torch import nn, randn

import tilewright as tw

pytestmark = pytest.mark.skipif(not shutil.which("mlir-opt-22"), reason="needs Debian's mlir-22-tools")


def mlir_opt(text):
    return subprocess.run(["mlir-opt-22", "-"], input=text, capture_output=True, text=True)


def indexing(x, i):
    picked = x.gather(1, i) + F.embedding(i[:, 0], x) * torch.tensor([1.0, 2.0, 3.0]).repeat(7)
    return picked.cumsum(0), picked.sort(1, descending=True), x.scatter_add(1, i, x), x.argmax(1), x


MODELS = {
    "vision": vision,
    "transformer": lambda: (nn.TransformerEncoderLayer(64, 4, 3000, activation="gelu").eval(), (randn(37, 2, 64),)),
    "indexing": lambda: (indexing, (randn(21, 21), torch.randint(21, (21, 21)))),
    "numbers": lambda: (numbers, (randn(5, 19), torch.randint(9, (5, 19)))),
}


@pytest.mark.parametrize("name", MODELS)
def test_stages_verify(name):
    program = tw.compile(*MODELS[name]())
    for stage in ("linalg", "fused", "vector"):
        result = mlir_opt(program.ir(stage))
        assert result.returncode == 0, f"{stage}: {result.stderr[:2000]}"


def test_the_oracle_notices_a_wrong_module():
    text = tw.compile(torch.add, (randn(4), randn(4))).ir("linalg")
    assert mlir_opt(text).returncode == 0
    assert mlir_opt(text.replace("(d0) -> (d0)", "(d0) -> (d0 + 1)", 1)).returncode != 0
