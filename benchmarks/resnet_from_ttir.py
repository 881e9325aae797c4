"""Races a TTIR file of ResNet-50, with its floats made f32, against the same model imported from PyTorch."""

import re
import statistics
import sys
import time
from pathlib import Path

from six import MODELS

import tilewright as tw
from tilewright.api.hub import load_pretrained
from tilewright.cli.tensors import seeded

ROUNDS = 11


def seconds(program, *args):
    start = time.perf_counter()
    program(*args)
    return time.perf_counter() - start


def main(path):
    from_file = tw.compile(re.sub(r"bf16\b", "f32", Path(path).read_text()))
    arguments = seeded(from_file)
    (shape,) = (each.shape for each in from_file.inputs if each.shape[1:] == (3, 224, 224))
    model, inputs = load_pretrained(MODELS["ResNet-50"], shape)
    from_torch = tw.compile(model, tuple(inputs.values()))
    pairs = [(seconds(from_file, *arguments), seconds(from_torch, *inputs.values())) for _ in range(ROUNDS + 1)][1:]
    ratio = statistics.median(ours / theirs for ours, theirs in pairs)
    print(f"batch {shape[0]}: the file takes {ratio:.2f}× the time of the PyTorch model")


if __name__ == "__main__":
    main(*sys.argv[1:])
