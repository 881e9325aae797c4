"""A condition that a trace put on a size holds at each call, or the call is refused."""

import math

import pytest
import torch
from torch.testing import assert_close

import tilewright as tw

CONDITIONS = {
    "a ratio": lambda n: n / 8 > 1.0,
    "a product": lambda n: n * 0.25 <= 2,
    "a factor that binary cannot hold": lambda n: n * 0.1 < 0.85,
    "a root": lambda n: n**0.5 < 2.9,
    "a reciprocal": lambda n: 1 / n > 0.12,
    "a rounding": lambda n: math.ceil(n / 3) == 3,
    "a float": lambda n: float(n) != 9.0,
}


@pytest.mark.parametrize("way", ["program", "saved", "backend"])
@pytest.mark.parametrize("name", CONDITIONS)
def test_a_branch_on_a_float(name, way, tmp_path, recwarn):
    def model(x):
        return x * 2 if CONDITIONS[name](x.shape[0]) else x - 5

    torch.compiler.reset()
    program, served = tw.compile(model, torch.ones(7), dynamic_shapes=[{0: torch.export.Dim.AUTO}]), []
    if way == "saved":
        program.save(tmp_path / "model.tw")
    program = {"program": lambda: program, "saved": lambda: tw.load(tmp_path / "model.tw")}.get(
        way, lambda: torch.compile(model, backend="tilewright", dynamic=True)
    )()
    for size in (7, 8, 9, 16, 3):
        try:
            assert_close(program(torch.ones(size)), model(torch.ones(size)))
            served.append(size)
        except tw.Error:
            assert way != "backend"
    assert 7 in served
    assert 8 in served or way == "saved" or name == "a float"


def test_the_float_of_a_comparison():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x * float(x.shape[0] > 8), backend="tilewright", dynamic=True)
    assert [compiled(torch.ones(size))[0].item() for size in (7, 9, 8, 12)] == [0, 1, 0, 1]


@pytest.mark.parametrize("example", [1, 3])
@pytest.mark.parametrize("keywords", [{}, {"target": "n150", "device": "sim"}])
def test_a_branch_on_a_size_of_0_or_1(example, keywords, tmp_path):
    def forward(x):
        return x.new_ones(2) if x.shape[0] == 0 else x * 2 if x.shape[0] > 1 else x - 1

    rows = [{0: torch.export.Dim("rows", max=8)}]
    program = tw.compile(forward, torch.ones(example, 2), dynamic_shapes=rows, **keywords)
    for size in (1, 4, 0, 1, 2):
        torch.testing.assert_close(program(x := torch.ones(size, 2)), forward(x))
    program.save(tmp_path / "model.tw")
    saved = tw.load(tmp_path / "model.tw", device=keywords.get("device"))
    assert saved(torch.ones(5, 2)).eq(2).all()
    with pytest.raises(tw.Error, match="rows"):
        saved(torch.ones(1, 2))
