"""Hands programs to the worker, and maps what ttnn rejects back to an op."""

import json
import re
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple, Self

from xdsl.dialects.builtin import ModuleOp

from tilewright.ir import ttkernel
from tilewright.ir.functions import entries, functions, is_entry, returned
from tilewright.ir.locations import describe
from tilewright.ir.types import spec_of
from tilewright.options import ONE_CHIP, Mesh
from tilewright.targets.tenstorrent.card import gist
from tilewright.targets.tenstorrent.emit.source import ModelFile
from tilewright.targets.tenstorrent.mock.capture import Measured, read_captures
from tilewright.targets.tenstorrent.mock.environment import interpreter, mock_environment

_PATIENCE = 20  # seconds for the worker to close its device


class Rejection(NamedTuple):
    #: Empty if no op is at fault, as when the device does not open.
    op: str
    place: str
    #: The line of the emitted Python.
    call: str
    message: str

    def __str__(self) -> str:
        what = f"{self.op}{f' at {self.place}' * bool(self.place)}" if self.op else "the program"
        return f"ttnn rejects {what}: {self.message}" + f"\n  {self.call}" * bool(self.call)


def _spec(value: Any) -> tuple[Any, str]:
    return spec_of(value).shape, spec_of(value).dtype.numpy.name


def _job(module: ModuleOp, source: ModelFile) -> dict[str, Any]:
    on_host = {each.sym_name.data: list(map(_spec, returned(each))) for each in functions(module) if not is_entry(each)}
    arguments = dict(zip(source.arguments, map(_spec, entries(module)[0].args), strict=False))
    return {"text": source.text, "host": on_host, "arguments": arguments}


class Judge:
    """One mock device, in a subprocess that is replaced if it crashes."""

    def __init__(self, architecture: str, mesh: Mesh = ONE_CHIP) -> None:
        self._board, self._resources = (architecture, mesh), ExitStack()
        self._worker: subprocess.Popen[str] | None = None

    def __enter__(self) -> Self:
        self._environment = self._resources.enter_context(mock_environment(*self._board))
        self._log: IO[str] = self._resources.enter_context(TemporaryFile("a+", errors="replace"))
        self._resources.callback(self._stop)
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def _stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            with suppress(subprocess.TimeoutExpired, OSError):
                worker.communicate(timeout=_PATIENCE)
            worker.kill()
            worker.wait()

    def _ask(self, job: dict[str, Any]) -> Any:
        self._log.truncate(0)
        if self._worker is None:
            command, pipe = [interpreter(), "-I", str(Path(__file__).with_name("worker.py"))], subprocess.PIPE
            folder = Path(self._environment["TT_METAL_RUNTIME_ROOT"]).parent
            self._worker = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=self._log, text=True, env=self._environment, cwd=folder
            )
        assert self._worker.stdin and self._worker.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(job), file=self._worker.stdin, flush=True)
        if answer := self._worker.stdout.readline():
            return json.loads(answer)
        status = self._worker.wait()
        self._stop()
        self._log.seek(0)
        log = self._log.read()
        lines = [int(line) for line in re.findall(r'File "model\.py", line (\d+)', log)]
        said = re.sub(r"Fatal Python error.*", "", log, flags=re.DOTALL).strip()[-500:]
        return {"lines": lines[::-1], "message": f"its process ended with status {status}. {said}"}

    def __call__(self, module: ModuleOp, source: ModelFile) -> Rejection | None:
        """None if ttnn accepts every call."""
        verdict = self._run(module, source, measure=False)
        return verdict if isinstance(verdict, Rejection) else None

    def measure(self, module: ModuleOp, source: ModelFile) -> Rejection | Measured:
        """What ttnn allocates and launches in one call."""
        verdict = self._run(module, source, measure=True)
        return verdict if isinstance(verdict, Rejection) else read_captures(verdict["captures"], source)

    def kernel(self, program: ttkernel.Op) -> str | None:
        """Why ttnn will not launch it, if it will not. The mock compiles no C++."""
        from tilewright.kernels.metalium import launch

        declared = ttkernel.declared(program, ttkernel.Tensor)
        tensors = [(op["shape"], op["dtype"]) for op in declared if not op["is_result"]]
        failure = self._ask({"text": launch.module(program, embedded=True)["kernel.py"], "tensors": tensors})
        return failure and gist(failure["message"])

    def loop(self, text: str, programs: Mapping[str, tuple[ModuleOp, ModelFile]]) -> Rejection | None:
        """Runs a generation loop for a few steps, around its programs."""
        failure = self._ask({"loop": text, "programs": {name: _job(*each) for name, each in programs.items()}})
        return failure and Rejection("", "", "", gist(failure["message"]))

    def _run(self, module: ModuleOp, source: ModelFile, *, measure: bool) -> Any:
        failure = self._ask(_job(module, source) | {"measure": measure})
        if failure is None or "message" not in failure:
            return failure
        op, lines = source.op_at(failure["lines"]), source.text.split("\n")
        call = " ".join(lines[number - 1].strip() for number, each in source.ops.items() if each is op)
        return Rejection(op.name if op else "", describe(op.location) if op else "", call, gist(failure["message"]))
