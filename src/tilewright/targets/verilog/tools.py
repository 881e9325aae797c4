"""Runs the outside tools."""

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tilewright.errors import DeviceError

_SOURCES = {
    "verilator": "Verilator 5, as with `conda install -c conda-forge verilator`",
    "yosys": "Yosys, as with `conda install -c conda-forge yosys`",
    "sta": "OpenSTA, as with `apt install opensta`",
}
_MOST_LINES = 30


def find(tool: str, purpose: str) -> str:
    if not (found := shutil.which(tool)):
        raise DeviceError(f"{purpose} needs {tool}, which is not on PATH\n  hint: install {_SOURCES[tool]}")
    return found


def run(command: Sequence[str], folder: Path | None = None) -> str:
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    except OSError as error:
        raise DeviceError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise DeviceError("\n".join([f"{Path(command[0]).name} failed:", *done.stdout.splitlines()[-_MOST_LINES:]]))
    return done.stdout
