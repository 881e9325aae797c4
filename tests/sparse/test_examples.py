"""The sparse examples run, and each agrees with SciPy or eager."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("conjugate_gradients", r"residual: +\d\.\de-11"),
        ("pagerank", r"links: page \d+"),
        ("graph_convolution", r"accuracy: +(9\d|100)\."),
    ],
)
def test_an_example_passes_its_own_check(name, words, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name])
    assert runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]() == 0
    assert re.search(words, capsys.readouterr().out)
