"""Runs a design's own SystemVerilog, in its test bench."""

import os
import re
import tempfile
from pathlib import Path

from tilewright.loops.expr import Storage
from tilewright.runtime import cache
from tilewright.runtime.arrays import Array
from tilewright.runtime.limits import usable_cores
from tilewright.targets.cpu.host import host
from tilewright.targets.verilog import tools
from tilewright.targets.verilog.hardware.bench import Codes, bench, codes_in, vectors
from tilewright.targets.verilog.hardware.design import Design
from tilewright.targets.verilog.logic.systemverilog import systemverilog


def _built(design: Design) -> bytes:
    verilator, name = tools.find("verilator", 'device="verilator"'), design.top.name
    files = {f"{name}.sv": systemverilog(design.top), f"{name}_tb.sv": bench(design, 0)}
    key = "\n".join([str(host()), verilator, str(os.stat(verilator).st_mtime), *files.values()])
    if not (program := cache.PROGRAMS.fetch(key)):
        with tempfile.TemporaryDirectory() as folder:
            for file, text in files.items():
                Path(folder, file).write_text(text)
            flags = ["--binary", "-j", str(usable_cores()), "--top-module", f"{name}_tb", "-o", "bench"]
            # Registers start at random, as they would on a chip.
            flags += ["--x-initial", "unique", "-MAKEFLAGS", "OPT_FAST=-O1 OPT_GLOBAL=-O1"]
            tools.run([verilator, *flags, *files], Path(folder))
            cache.PROGRAMS.store({key: (program := Path(folder, "obj_dir", "bench").read_bytes())})
    return program


class Verilated:
    def __init__(self, design: Design, stalls: int) -> None:
        self._design, self._stalls, self._program = design, stalls, _built(design)

    def __call__(self, inputs: Codes) -> tuple[dict[Storage, Array], int]:
        """The outputs, and the cycles that they took."""
        items, outputs = len(next(iter(inputs.values()))), dict[Storage, Array]()
        with tempfile.TemporaryDirectory() as folder:
            for file, text in vectors(self._design, inputs).items():
                Path(folder, file).write_text(text)
            (program := Path(folder, "bench")).write_bytes(self._program)
            program.chmod(0o700)
            flags = [f"+items={items}", f"+stalls={self._stalls}", "+record", "+verilator+rand+reset+2"]
            said = tools.run([str(program), *flags], Path(folder))
            for channel in self._design.outputs:
                outputs |= codes_in(channel, Path(folder, f"{channel.name}.hex").read_text())
        return outputs, int(re.findall(r"PASS: \d+ items in (\d+) cycles", said)[0])
