"""Tilewright, a tensor compiler. The names in ``__all__`` are public, here and in `kernels` and `amdgcn`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright.api.compiling import compile, compile_generator, compile_step, generate
    from tilewright.api.generation.generator import Generator
    from tilewright.api.loading import load
    from tilewright.api.program import Program
    from tilewright.api.training.step import Step
    from tilewright.errors import Error
    from tilewright.targets.tenstorrent.memory.interface import Plan

__all__ = [
    "Error",
    "Generator",
    "Plan",
    "Program",
    "Step",
    "compile",
    "compile_generator",
    "compile_step",
    "generate",
    "load",
]

_HOMES = {"Error": "errors", "Generator": "api.generation.generator", "Plan": "targets.tenstorrent.memory.interface"}
_HOMES |= {"Program": "api.program", "Step": "api.training.step", "load": "api.loading"}
_HOMES |= dict.fromkeys(("compile", "compile_generator", "compile_step", "generate"), "api.compiling")


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("tilewright")
    if name not in _HOMES:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    return getattr(import_module(f"tilewright.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
