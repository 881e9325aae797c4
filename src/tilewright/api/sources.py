"""Turns the SOURCE of a command into a model with example arguments, or into a program."""

import runpy
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.api import compiling as api
from tilewright.api.loading import load_with
from tilewright.api.program import Program
from tilewright.dtypes import Shape
from tilewright.errors import FileError, OptionError, needing
from tilewright.runtime import structure
from tilewright.runtime.arrays import is_torch

if TYPE_CHECKING:
    from tilewright.api.generation.generator import Generator

_KINDS = "a .mlir, .pt2 or .tw file, file.py:function, or hf:NAME"
_MLIR = (".mlir", ".mlirbc")  # the reader says what to do with bytecode


@dataclass(frozen=True)
class Source:
    #: A torch model, or the path of a file that needs no torch.
    model: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    device: str = "cpu"

    @property
    def is_mlir(self) -> bool:
        return isinstance(self.model, Path) and self.model.suffix.lower() in _MLIR

    def eager(self) -> Any:
        """The model as something that torch can call."""
        if isinstance(self.model, Path):
            raise OptionError(f"{self.model} is not a PyTorch model, so there is nothing to compare it with")
        return self.model.module() if hasattr(self.model, "graph_signature") else self.model

    def moved_to(self, device: str) -> "Source":
        """A torch model and its example, on that device if torch has it."""
        if device == "cpu" or isinstance(self.model, Path) or not sys.modules["torch"].cuda.is_available():
            return self
        form, leaves = structure.flatten((self.args, self.kwargs), splits=False)
        args, kwargs = structure.rebuild(form, (x.to(device) if is_torch(x) else x for _, x in leaves))
        model = self.eager()
        return Source(model.to(device) if hasattr(model, "to") else model, args, kwargs, device)

    def compile_any(self, **keywords: Any) -> "Program | Generator":
        if not isinstance(self.model, Path) or self.model.suffix.lower() != ".tw":
            return api.compile(self.model, self.args, self.kwargs, **keywords)
        return load_with(self.model, keywords)

    def compile(self, **keywords: Any) -> Program:
        if not isinstance(program := self.compile_any(**keywords), Program):
            raise OptionError(f"{self.model} holds a generator, which is for the commands generate, check and report")
        return program


def existing(name: str) -> Path:
    if not Path(name).is_file():
        raise FileError(f"there is no file {name}; a source is {_KINDS}")
    return Path(name)


def _from_function(file: Path, name: str) -> Source:
    sys.path.insert(0, str(file.resolve().parent))  # as when Python runs the file
    try:
        function = runpy.run_path(str(file), run_name=file.stem).get(name)
        given = function() if callable(function) else None
    except Exception as error:  # the user's code
        raise FileError(f"{file}:{name} failed: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise FileError(f"{file} has no function {name}")
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise FileError(f"{file}:{name} must return (model, args) or (model, args, kwargs)")
    model, args, kwargs = given[0], given[1], given[2] if len(given) == 3 else None
    if isinstance(args, Mapping) and not kwargs:
        args, kwargs = (), args
    return Source(model, tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {}))


def _from_export(file: Path) -> Source:
    import torch

    try:
        with file.open("rb") as stream:
            program = torch.export.load(stream)
    except Exception as error:  # torch raises many kinds
        raise FileError(f"{file} is not a program that torch.export saved, or is damaged: {error}") from error
    args, kwargs = program.example_inputs or ((), {})
    return Source(program, tuple(args), dict(kwargs))


def open_source(name: str, shape: Shape | None = None, *, weights: bool = True) -> Source:
    """Without ``weights``, a model from the hub is built on the meta device."""
    file, _, function = name.rpartition(":")
    try:
        if name.startswith("hf:"):
            from tilewright.api.hub import load_pretrained

            model, kwargs = load_pretrained(name.removeprefix("hf:"), shape, weights=weights)
            return Source(model, (), kwargs)
        if shape is not None:
            raise OptionError("--shape is for hf: sources; the others carry their own shapes")
        if file.endswith(".py"):
            return _from_function(existing(file), function)
        path = existing(name)
        if path.suffix.lower() == ".pt2":
            return _from_export(path)
    except ModuleNotFoundError as error:
        extra = "hf" if name.startswith("hf:") else "torch"
        raise OptionError(f"{name} needs {error.name}: install the extra [{extra}]") from error
    if path.suffix.lower() not in (*_MLIR, ".tw"):
        raise FileError(f"cannot tell what {name} is; a source is {_KINDS}")
    return Source(path)


def open_generator(name: str, max_length: int | None, keywords: Mapping[str, Any]) -> "Generator":
    if name.startswith("hf:"):
        with needing("hf", name):
            from tilewright.api.hub import load_causal

        return api.compile_generator(load_causal(name.removeprefix("hf:")), max_length, **keywords)
    if max_length is not None:
        raise OptionError("--max-length is for hf: sources; a saved generator has its own")
    if not name.lower().endswith(".tw") or isinstance(found := open_source(name).compile_any(**keywords), Program):
        raise FileError(f"{name} is not a generator; give hf:NAME, or a .tw file that one was saved to")
    return found
