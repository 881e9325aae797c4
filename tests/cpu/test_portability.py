"""LLVM accepts our code for systems that the tests cannot run on."""

import llvmlite.binding as llvm
import pytest
import torch

import tilewright as tw
from tilewright.ir.text import parse_ttir
from tilewright.targets.cpu.machine import Machine
from tilewright.targets.cpu.pipeline import Recipe


@pytest.mark.parametrize(
    ("triple", "name", "features", "instruction"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", "fmla"),
        ("arm64-apple-darwin", "apple-m1", "+neon", "fmla"),
        ("x86_64-pc-windows-msvc-elf", "haswell", "+avx2,+fma", "vfmadd"),
    ],
)
def test_other_systems_get_vector_code(triple, name, features, instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    program = tw.compile(torch.nn.TransformerEncoderLayer(32, 2, 64).eval(), (torch.randn(20, 1, 32),))
    machine = Machine(triple, name, features, *((32, 16) if "x86" in triple else (16, 32)), 1 << 16, 1 << 20)
    assert instruction in Recipe(machine).text(parse_ttir(program.ir("ttir")), "asm")
