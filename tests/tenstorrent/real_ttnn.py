"""Real ttnn as the judge of emitted programs. TTNN_PYTHON names a Python that has it; `make ttnn` makes one."""

import json
import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from tilewright.ir.chips import BOARDS
from tilewright.targets.tenstorrent.mock.environment import interpreter, mock_environment

needs_ttnn = pytest.mark.skipif("TTNN_PYTHON" not in os.environ, reason="TTNN_PYTHON is not set")
#: The board that Tenstorrent's simulator stands for, if there is one: its SoC descriptor says.
SIMULATED = None
if library := os.environ.get("TT_METAL_SIMULATOR"):
    SIMULATED = "p150" if "BLACKHOLE" in Path(library).with_name("soc_descriptor.yaml").read_text() else "n150"


class Runner(ExitStack):
    """Runs programs on Tenstorrent's simulator where it stands for the board, and else on the mock with goldens."""

    def __init__(self, board):
        super().__init__()
        self._scratch, self._worker = Path(self.enter_context(TemporaryDirectory())), None
        self._environment = dict(os.environ, PYTHONPATH="")
        if board != SIMULATED:
            self._environment = self.enter_context(mock_environment(BOARDS[board].architecture))
        self.callback(lambda: self._worker and self._worker.communicate())

    def calls(self, program, calls):
        """For each pair of inputs and of weights to write first: the results, and the inputs afterwards."""
        return self._run(program, "model.py", calls)

    def kernel(self, compiled, *tensors):
        return self._run(compiled, "kernel.py", tensors)

    def _run(self, program, file, inputs):
        program.emit(folder := self._scratch / "program")
        torch.save(inputs, folder / "inputs.pt")
        with (self._scratch / "log").open("a+") as log:
            log.truncate(0)
            if self._worker is None:
                command, pipe = [interpreter(), "-B", Path(__file__).with_name("run_folders.py")], subprocess.PIPE
                self._worker = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=log, text=True, env=self._environment, cwd=self._scratch
                )
            print(folder / file, file=self._worker.stdin, flush=True)
            if not (answer := self._worker.stdout.readline()):
                self._worker, status = None, self._worker.wait()
                log.seek(0)
                said = log.read()[-300:]
                if re.search("UnsupportedFunctionality: tensix_sfp(gt|le): lreg_dest=9", said):
                    pytest.skip("Tenstorrent's simulator lacks Blackhole's comparison with a constant register")
                raise AssertionError(f"ttnn's process ended with {status}: {said}")
        assert json.loads(answer) is None, json.loads(answer)
        return torch.load(folder / "outputs.pt")

    @property
    def trace_counts(self):
        """Of the last program on the mock."""
        return json.loads((self._scratch / "program/traces.json").read_text())

    def __call__(self, program, *inputs):
        return self.calls(program, [(inputs, {})])[0][0]
