"""A program that follows its PyTorch model: once the model's Python state has changed, it is traced again."""

import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from tilewright.api.program import Program
from tilewright.api.traces import Traces
from tilewright.dtypes import Shape
from tilewright.errors import CallError, SmallSizeError, UnsupportedError
from tilewright.frontends.imported import Imported
from tilewright.frontends.torch.convert import convert
from tilewright.frontends.torch.examples import Example
from tilewright.frontends.torch.python.guards import Guards
from tilewright.frontends.torch.python.observer import is_observed
from tilewright.frontends.torch.trace import trace
from tilewright.options import Options, specializing
from tilewright.runtime import structure
from tilewright.runtime.arrays import is_tensor
from tilewright.runtime.signature import Input
from tilewright.runtime.sparse import is_scipy

_MOST_TRACES = 8


class _Trace(NamedTuple):
    example: Example
    program: Program

    def takes(self, args: Any, kwargs: Any) -> bool:
        """The model may treat other containers or strides otherwise."""
        signature = self.program._signature
        tensors, arguments = signature.tensors(args, kwargs), signature.named(args, kwargs)
        is_exact = all(structure.is_exactly(form, arguments[name]) for name, form in signature.parameters.items())
        return is_exact and signature.takes_layouts(tensors)

    def shapes(self, args: Any, kwargs: Any) -> list[Shape]:
        return [tuple(x.shape) for x in self.program._signature.tensors(args, kwargs)]


def _has_empty(usual: _Trace, args: Any, kwargs: Any) -> bool:
    if not kwargs and {*map(type, args)} == {torch.Tensor}:
        return not all(map(torch.Tensor.numel, args))
    if not kwargs and all(is_tensor(x) or is_scipy(x) for x in args):
        return any(0 in x.shape for x in args)
    return any(0 in shape for shape in usual.shapes(args, kwargs))


class GuardedProgram(Program):
    """It holds no code of its own. Private attributes are those of the latest program for the user's example."""

    def __init__(
        self,
        model: Callable[..., Any],
        example: Example,
        options: Options,
        build: Callable[[Imported, Options], Program],
    ) -> None:
        self._model, self._example, self._options, self._build = model, example, options, build
        self._programs = Traces[_Trace](_MOST_TRACES, freeze=options.freeze)
        self._has_containers = any(len(x) == 4 and x[0] != "sparse" for x in example.signature.parameters.values())
        self._is_dynamic = any(example.dims)
        #: The paths of the modules that it was compiled to train with.
        self._training: set[str] = set()
        self._current()

    def _gone_training(self) -> str | None:
        """The path of a module that was compiled in eval mode, and is now training."""
        paths = (path for guards, _ in self._programs.kept[:1] for path in guards.training())
        return next((path for path in paths if path not in self._training), None)

    def _compile(self, example: Example) -> tuple[Guards, _Trace]:
        if is_observed():
            raise UnsupportedError(
                "the model calls a program, which cannot be traced\n  hint: compile a copy of the model"
            )
        if (path := self._gone_training()) is not None:
            raise CallError(
                f"the program was compiled in eval mode, and {f'the module {path}' if path else 'the model'} is now "
                "training\n  hint: call model.eval() first; or, to run in training mode, compile the model again"
            )
        traced, is_first = trace(self._model, example), not self._programs.kept
        with specializing(self._options, is_first=is_first) as options:
            program = self._build(self._programs.frozen(convert(traced)), options)
        assert traced.guards is not None
        self._training.update(traced.guards.training() if is_first else ())
        traced.guards.ignored = weakref.ref(self)
        return traced.guards, _Trace(example, program)

    def _current(self) -> _Trace:
        found = self._programs.current(partial(self._compile, self._example), lambda x: x.example is self._example)
        self._latest = found.program
        return found

    def _particular(self, args: Any, kwargs: Any, *, is_fixed: bool) -> Program:
        """One that is traced for a call such as this."""

        def serves(each: _Trace) -> bool:
            is_alike = not (is_fixed and any(each.example.dims)) and each.takes(args, kwargs)
            return is_alike and each.program._serves(each.shapes(args, kwargs))

        def make() -> tuple[Guards, _Trace]:
            return self._compile(self._example.for_call(args, kwargs, is_fixed=is_fixed))

        return self._programs.current(make, serves).program

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        guards, usual = self._programs.kept[0]
        if usual.example is not self._example or not (self._options.freeze or guards.change() is None):
            usual = self._current()
        program = usual.program
        # Torch takes a dynamic size never to be 0, and leaves no sign of where that has mattered.
        is_empty = self._is_dynamic and _has_empty(usual, args, kwargs)
        if is_empty or ((self._has_containers or program._signature.layouts) and not usual.takes(args, kwargs)):
            is_right = program._serves(usual.shapes(args, kwargs))  # or else it is left to its own error
            program = self._particular(args, kwargs, is_fixed=is_empty) if is_right else program
        try:
            return program(*args, **kwargs)
        except SmallSizeError:
            return self._particular(args, kwargs, is_fixed=True)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_latest"], name)

    def _tune(self, *arguments: Any) -> Any:
        return self._latest._tune(*arguments)

    def _described(self) -> Program:
        """A model that has gone on to train is still described as it was compiled."""
        return self._current().program if self._gone_training() is None else self._latest

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self._latest.inputs

    def ir(self, stage: str = "ttir") -> str:
        return self._described().ir(stage)

    def changes(self) -> list[str]:
        return self._described().changes()

    def emit(self, folder: str | os.PathLike[str], kind: str | None = None) -> None:
        self._described().emit(folder, kind)

    def report(self, profile: str | os.PathLike[str] | None = None) -> Any:
        return self._described().report(profile)

    def save(self, path: str | os.PathLike[str]) -> None:
        self._described().save(path)

    def refresh(self) -> None:
        self._programs.refresh(partial(self._compile, self._example))
        self._current()
