"""A program that follows its PyTorch model: once the model's Python state has changed, it is traced again."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tilewright.errors import CallError
from tilewright.frontends.imported import Imported
from tilewright.frontends.torch.convert import convert
from tilewright.frontends.torch.examples import Example
from tilewright.frontends.torch.python.guards import Guards
from tilewright.frontends.torch.trace import trace
from tilewright.options import Options, in_part
from tilewright.program import Program
from tilewright.runtime.signature import Input
from tilewright.specializations import Specializations

if TYPE_CHECKING:
    from tilewright.report import Report

_MOST_TRACES = 8


class GuardedProgram(Program):
    """It holds no code of its own. Private attributes are those of the program that was used last."""

    def __init__(
        self,
        model: Callable[..., Any],
        example: Example,
        options: Options,
        build: Callable[[Imported, Options], Program],
    ) -> None:
        self._model, self._example, self._options, self._build = model, example, options, build
        self._programs = Specializations[Program](_MOST_TRACES, freeze=options.freeze)
        #: The paths of the modules that it was compiled to train with.
        self._training: set[str] = set()
        self._current()

    def _gone_training(self) -> str | None:
        """The path of a module that was compiled in eval mode, and is now training."""
        paths = (path for guards, _ in self._programs.kept[:1] for path in guards.training())
        return next((path for path in paths if path not in self._training), None)

    def _compile(self, example: Example) -> tuple[Guards, Program]:
        """Only the first is tuned, and must be the one that the user's schedules are for."""
        if (path := self._gone_training()) is not None:
            raise CallError(
                f"the program was compiled in eval mode, and {f'the module {path}' if path else 'the model'} is now "
                "training\n  hint: call model.eval() first; or, to run in training mode, compile the model again"
            )
        traced, is_first = trace(self._model, example), not self._programs.kept
        options = self._options if is_first or not self._options.tune else replace(self._options, tune=None)
        with nullcontext() if is_first else in_part():
            program = self._build(self._programs.frozen(convert(traced)), options)
        assert traced.guards is not None
        self._training.update(traced.guards.training() if is_first else ())
        return traced.guards, program

    def _current(self) -> Program:
        return self._programs.current(partial(self._compile, self._example))

    def _for_layouts(self, program: Program, tensors: Sequence[Any]) -> Program:
        """It may be for other strides than the call's. A call that is wrong anyway is left to its own error."""
        if program._signature.takes_layouts(tensors) or not program._serves([tuple(x.shape) for x in tensors]):
            return program
        example = self._example.like(tensors)
        return self._programs.current(
            partial(self._compile, example), lambda each: each._signature.takes_layouts(tensors)
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        program = self._current()
        if program._signature.layouts:
            program = self._for_layouts(program, program._signature.tensors(args, kwargs))
        return program(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_programs"].latest, name)

    def _tune(self, *arguments: Any) -> Any:
        return self._programs.latest._tune(*arguments)

    def _described(self) -> Program:
        """A model that has gone on to train is still described as it was compiled."""
        return self._current() if self._gone_training() is None else self._programs.latest

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self._programs.latest.inputs

    def ir(self, stage: str = "ttir") -> str:
        return self._described().ir(stage)

    def emit(self, folder: str | os.PathLike[str], kind: str = "python") -> None:
        self._described().emit(folder, kind)

    def report(self, profile: str | os.PathLike[str] | None = None) -> "Report":
        return self._described().report(profile)

    def save(self, path: str | os.PathLike[str]) -> None:
        self._described().save(path)

    def refresh(self) -> None:
        self._programs.refresh(partial(self._compile, self._example))
