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
from tilewright.runtime.arrays import Array
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.signature import Input
from tilewright.training.iteration import iteration
from tilewright.training.job import Cohort, Job, without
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
    #: Of the model that it was traced from. It has the ids of the tensors, so those are kept too.
    key: Hashable
    tensors: dict[str, torch.Tensor]
    program: Program
    cohorts: dict[Cohort, dict[str, Array]]
    idle: frozenset[str]

    def serves(self, key: Hashable, cohorts: Sequence[Cohort]) -> bool:
        return key == self.key and self.cohorts.keys() == set(without(cohorts, self.idle))


class Step:
    """Made by `tilewright.compile_step`. Calls from several threads take turns."""

    def __init__(self, job: Job, options: Options) -> None:
        self._job, self._options, self._turn = job, options, ForkSafeLock()
        self._variants: list[_Variant] = []
        self._has_run = False
        self._current()

    def _current(self) -> _Variant:
        """Another is compiled for a change in what is trained or in the form of its update, or after ``eval()``."""
        job, tensors = self._job, self._job.tensors()
        modes = [module.training for module in job.model.modules()]
        key = (
            *modes,
            *((name, x.requires_grad, isinstance(x, torch.nn.Parameter) and id(x)) for name, x in tensors.items()),
        )
        if self._variants and self._variants[0].serves(key, job.cohorts(tensors)):
            return self._variants[0]
        self.sync()  # the cohorts go by counts that a card may have been keeping
        cohorts = job.cohorts(tensors)
        if (found := next((each for each in self._variants if each.serves(key, cohorts)), None)) is None:
            rule_for(job.optimizer)
            with TRACING:
                imported, active, idle = iteration(job, tensors, cohorts, on_card=self._options.chip is not None)
            program = assembled(source_of(imported), self._options, lambda: imported.module, from_torch=True)
            found = _Variant(key, tensors, program, active, idle)
        self._variants = [found, *(each for each in self._variants if each is not found)][:_MOST_VARIANTS]
        return found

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
                program = self._variants[0].program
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
