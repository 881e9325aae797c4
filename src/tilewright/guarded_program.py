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
        self._programs = Specializations[Program](_MOST_TRACES)
        self._first_guards: Guards | None = None
        self._current()

    def _compile(self, example: Example) -> tuple[Guards, Program]:
        """Only the first is tuned, and must be the one that the user's schedules are for."""
        if self._first_guards and (path := self._first_guards.training()) is not None:
            raise CallError(
                f"the program was compiled in eval mode, and {f'the module {path}' if path else 'the model'} is now "
                "training\n  hint: call model.eval() first; or, to run in training mode, compile the model again"
            )
        traced, is_first = trace(self._model, example), self._first_guards is None
        options = self._options if is_first or not self._options.tune else replace(self._options, tune=None)
        with nullcontext() if is_first else in_part():
            program = self._build(convert(traced), options)
        assert traced.guards is not None
        self._first_guards = self._first_guards or traced.guards
        return traced.guards, program

    def _current(self) -> Program:
        if self._options.freeze and self._programs.kept:
            return self._programs.latest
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

    def _tune(self, *arguments: Any) -> Any:  # type: ignore[override]
        return self._programs.latest._tune(*arguments)

    def _described(self) -> Program:
        """A model that has gone on to train is still described as it was compiled."""
        is_training = self._first_guards is not None and self._first_guards.training() is not None
        return self._programs.latest if is_training else self._current()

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
        self._programs.current(partial(self._compile, self._example))
        for guards, program in self._programs.kept:
            if self._options.freeze and guards.change() is None:
                program.refresh()
