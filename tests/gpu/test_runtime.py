"""The runtime on a mock driver, on a machine with no driver, and with no extra."""

import ctypes.util
from pathlib import Path

import pytest
import torch
from processes import run_python

import tilewright as tw


def test_on_the_mock_driver():
    """cuda-bindings loads a driver once in a process."""
    script = "import sys, pytest; sys.stdout = sys.stderr; sys.exit(pytest.main(['-q', sys.argv[1]]))"
    assert run_python(script, Path(__file__).with_name("driver_cases.py")) == ""


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="there is a driver")
def test_with_no_driver_a_call_says_what_to_do():
    program = tw.compile(torch.neg, (x := torch.randn(4),), target="cuda")
    with pytest.raises(tw.Error, match=r'no NVIDIA driver\n.*driver 580.*device="sim"'):
        program(x)


WITHOUT_THE_EXTRA = """
import sys, importlib.metadata as metadata, numpy as np

def lacking(name, found=metadata.distribution):
    return found("absent" if name.startswith("nvidia") else name)

metadata.distribution, sys.modules["cuda"], sys.modules["elftools"] = lacking, None, None
import tilewright as tw

source = '''func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = stablehlo.multiply %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}'''
for options in {}, {"target": "cuda", "device": "sim"}, {"target": "cuda"}:
    try:
        print(tw.compile(source, **options)(np.arange(4, dtype=np.float32)))
    except tw.Error as error:
        print(error)
"""


def test_without_the_extra():
    cpu, simulator, refusal = run_python(WITHOUT_THE_EXTRA).split("\n", 2)
    assert cpu == simulator == "[0. 1. 4. 9.]" and "[cuda]" in refusal
