"""A compiled iteration of training, tied to a torch model and its optimizer."""

import os
import signal
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from tilewright.assembly import assembled, source_of
from tilewright.errors import CallError, Error, OptionError
from tilewright.frontends.torch.export import TRACING
from tilewright.options import Options
from tilewright.program import Program
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.signature import Input
from tilewright.training.iteration import Cohort, Job, iteration
from tilewright.training.optimizers import rule_for
from tilewright.training.state import Staged

if TYPE_CHECKING:
    from tilewright.report import Report

_MOST_VARIANTS = 4


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C takes effect afterwards. Only the main thread ever sees it."""
    handler, caught = signal.getsignal(signal.SIGINT), list[Any]()
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


class _Variant(NamedTuple):
    program: Program
    cohorts: dict[Cohort, dict[str, Any]]
    #: It keeps the tensors whose ids its key has.
    tensors: dict[str, torch.Tensor]
    idle: frozenset[int]

    def without_idle(self, cohorts: Sequence[Cohort]) -> set[Cohort]:
        """A parameter that gets no gradient takes no steps, and falls behind its cohort."""
        active = (
            each._replace(members=tuple(x for x in each.members if id(self.tensors[x]) not in self.idle))
            for each in cohorts
        )
        return {each for each in active if each.members}


class Step:
    """Made by `tilewright.compile_step`. Calls from several threads take turns."""

    def __init__(self, job: Job, options: Options) -> None:
        self._job, self._options, self._turn = job, options, ForkSafeLock()
        self._variants: list[tuple[Hashable, _Variant]] = []
        self._has_run = False
        self._current()

    def _current(self) -> _Variant:
        """Another is compiled for a change in what is trained or in the form of its update, or after ``eval()``."""
        job = self._job
        tensors = job.tensors()
        modes = tuple(module.training for module in job.model.modules())
        parameters = (
            (name, id(x), x.requires_grad) for name, x in tensors.items() if isinstance(x, torch.nn.Parameter)
        )
        key, cohorts = (modes, tuple(tensors), *parameters), job.cohorts(tensors)
        fits = (
            each for each in self._variants if each[0] == key and each[1].without_idle(cohorts) == set(each[1].cohorts)
        )
        if (found := next(fits, None)) is not None and found is self._variants[0]:
            return found[1]
        self.sync()
        if found is None:
            rule_for(job.optimizer)
            with TRACING:
                imported, active, idle = iteration(job, tensors, cohorts, on_card=self._options.chip is not None)
            program = assembled(source_of(imported), self._options, lambda: imported.module, from_torch=True)
            found = key, _Variant(program, active, tensors, idle)
        self._variants = [found, *(each for each in self._variants if each is not found)][:_MOST_VARIANTS]
        return found[1]

    def _ready(self) -> _Variant:
        variant = self._current()
        for cohort, arrays in variant.cohorts.items():
            for name, number in self._job.numbers(cohort, variant.tensors[cohort.members[0]]).items():
                arrays[name][()] = float(number)
        return variant

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Trains on one batch, and gives its loss."""
        with self._turn:
            try:
                self._job.signature.bind(args, kwargs)
            except CallError as error:
                hint = "for a last batch that is smaller, give the loader drop_last=True"
                raise CallError(
                    f"{error}\n  hint: {hint}" if "as it was compiled" in str(error) else str(error)
                ) from None
            variant = self._ready()
            variant.program._executable.load()
            with _uninterrupted():
                try:
                    loss = variant.program(*args, **kwargs)
                except BaseException as error:
                    if not isinstance(error, Error):  # it may have come just after the update
                        self._stepped(variant)
                    raise
                self._stepped(variant)
            return loss

    def _stepped(self, variant: _Variant) -> None:
        trained = {id(variant.tensors[name]) for cohort in variant.cohorts for name in cohort.members}
        self._job.state.hand_over(lambda parameter: id(parameter) in trained)
        self._job.optimizer._opt_called = self._has_run = True  # type: ignore[attr-defined]  # or a scheduler would warn

    def sync(self) -> None:
        """Brings the torch model and its optimizer up to date. Call it before saving them, or using the model."""
        with self._turn, _uninterrupted():
            if self._has_run:
                program = self._variants[0][1].program
                program._sync()
                for weight in program._source.weights:
                    if isinstance(weight, Staged):
                        weight.write_back()
                self._has_run = False

    @property
    def _program(self) -> Program:
        with self._turn:
            return self._ready().program

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self._job.signature.inputs

    def ir(self, stage: str = "ttir") -> str:
        """As for a `Program`, and so are `emit`, `report` and `save`."""
        return self._program.ir(stage)

    def emit(self, folder: str | os.PathLike[str], kind: str = "python") -> None:
        self._program.emit(folder, kind)

    def report(self, profile: str | os.PathLike[str] | None = None) -> "Report":
        return self._program.report(profile)

    def save(self, path: str | os.PathLike[str]) -> None:
        """`tilewright.load` gives a `Program` that goes on training its own copy, at the present learning rate."""
        self._program.save(path)

    def __repr__(self) -> str:
        return f"<tilewright.Step({', '.join(f'{each.name}: {each._spec}' for each in self.inputs)})>"

    def __reduce__(self) -> Any:
        raise OptionError("a step cannot be pickled or copied; call sync(), and save the model and the optimizer")
