"""The outside tools that judge our hardware."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# `make eda` puts Verilator and Yosys there. They go last, so that the compilers which come with them hide no others.
os.environ["PATH"] += os.pathsep + str(ROOT / ".eda/bin")
CELLS = {
    name: next((ROOT.parent / "shared/corpus/cells").glob(f"{name}*.lib.gz"), None) for name in ("sky130", "gf180")
}


def needs(*tools):
    return pytest.mark.skipif(not all(map(shutil.which, tools)), reason=f"needs {' and '.join(tools)}")


needs_verilator, needs_synthesis = needs("verilator"), needs("yosys", "sta")
needs_cells = pytest.mark.skipif(not all(CELLS.values()), reason="needs the corpus's libraries of cells")


def assert_accepted(program, folder):
    """By Verilator's lint and by CIRCT's parser, which also verifies."""
    import circt

    (folder / "lint.sv").write_text(program.ir("verilog"))
    done = subprocess.run(["verilator", "--lint-only", "-Wall", "lint.sv"], cwd=folder, capture_output=True, text=True)
    assert not done.returncode and "%Warning" not in done.stderr, done.stderr[:3000]
    with circt.ir.Context() as context:
        circt.register_dialects(context)
        assert circt.ir.Module.parse(program.ir("hw")).operation.verify()
