"""Checks against eager PyTorch, in the simulator, and by NVIDIA's own tools."""

import subprocess
from functools import partial

from oracle import assert_matches_torch

import tilewright as tw
from tilewright.targets.cuda.assembler import tool
from tilewright.targets.cuda.tile_ir.text import parse_entry, print_entry

SIM = {"target": "cuda", "device": "sim"}
simulated = partial(tw.compile, **SIM)
assert_matches = partial(assert_matches_torch, options=SIM)


def kernels_of(program):
    return program._artifact.image.code


def launches(program):
    return len(program._artifact.image.plan["routines"]["main"]["steps"])


def disassembled(kernel, folder):
    """NVIDIA's text of our bytecode, as our printer spells it."""
    (path := folder / "kernel.tileirbc").write_bytes(kernel.bytecode)
    text = subprocess.run([tool("tileirdisasm"), path], check=True, capture_output=True, text=True).stdout
    return print_entry(parse_entry(text))
