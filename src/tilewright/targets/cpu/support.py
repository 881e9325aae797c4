"""The code that every program calls on: the team of threads, and what differs by architecture."""

from functools import cache
from importlib import resources

from tilewright.targets.cpu.codegen import object_code
from tilewright.targets.cpu.machine import Machine, host
from tilewright.targets.cpu.native import SUPPORT

DECLARATIONS = "\n".join(f"declare {result} @{name}({arguments})" for name, (result, arguments) in SUPPORT.items())


def support_text(machine: Machine) -> str:
    files = resources.files("tilewright.targets.cpu")
    specific = files / f"{machine.architecture}.ll"
    return "\n".join(
        file.read_text() for file in (files / "team.ll", specific if specific.is_file() else files / "portable.ll")
    )


@cache
def support_code() -> bytes:
    """It takes as long to compile as a small program does, so in a process they all share one copy."""
    return object_code(support_text(host()), host())
