"""A compiled iteration of training, tied to a torch model and its optimizer."""

import os
import signal
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright.assembly import assembled, source_of
from tilewright.dynamic_program import MOST_VARIANTS
from tilewright.errors import Error, OptionError, UnsupportedError
from tilewright.frontends.imported import Imported
from tilewright.frontends.torch.export import TRACING
from tilewright.frontends.torch.holdings import Holding, modules_of
from tilewright.frontends.torch.joint import trace
from tilewright.options import Options, in_part
from tilewright.program import Program
from tilewright.runtime import memory
from tilewright.runtime.arrays import Array
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.signature import Input, Signature
from tilewright.training.batches import Batches
from tilewright.training.iteration import iteration
from tilewright.training.job import Cohort, Job, members_of, without
from tilewright.training.optimizers import rule_for
from tilewright.training.state import Staged

if TYPE_CHECKING:
    from tilewright.report import Report

_MOST_ON_A_CARD = 4  # variants, since there each has a copy of the state
_MANY_COMPILES = 8  # for one shape
_LARGE_BYTES = 1 << 24  # of a model for which memory matters more than a collection's tenth of a second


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
    #: Of the model that it was traced from. It has the ids of modules and tensors, so those are kept too.
    key: Hashable
    modules: object
    held: dict[str, Holding]
    program: Program
    cohorts: dict[Cohort, dict[str, Array]]
    idle: frozenset[str]

    def serves(self, batch: Signature, key: Hashable, cohorts: Sequence[Cohort]) -> bool:
        is_alike = batch.inputs == self.program.inputs and key == self.key
        return is_alike and self.cohorts.keys() == set(without(cohorts, self.idle))

    @property
    def trained(self) -> set[int]:
        return {id(self.held[name].tensor) for name in members_of(self.cohorts)}

    @property
    def staged(self) -> list[Staged]:
        return [weight for weight in self.program._source.weights if isinstance(weight, Staged)]


#: The steps whose cards have newer values than their models.
_ahead: "weakref.WeakSet[Step]" = weakref.WeakSet()
_listing = ForkSafeLock()


class Step:
    """Made by `tilewright.compile_step`. Calls from several threads take turns."""

    def __init__(self, job: Job, batches: Batches, options: Options) -> None:
        self._job, self._batches, self._options, self._turn = job, batches, options, ForkSafeLock()
        self._variants: list[_Variant] = []
        self._compiles, self._workspace = Counter[tuple[Input, ...]](), memory.Workspace()
        self._current(batches.example)

    def _compile(self, batch: Signature) -> _Variant:
        """A trace that meets tensors which it was not given is made again, with those as arguments too."""
        job = self._job
        rule_for(job.optimizer)
        for _ in range(2):
            held, key = job.now()
            if not (trained := members_of(cohorts := job.cohorts(held))):
                raise OptionError("the optimizer has no parameter that needs a gradient")
            with TRACING:
                traced = trace(job.model, job.loss_fn, batch, {n: x.tensor for n, x in held.items()}, trained)
                if not traced.strangers:
                    imported, active, idle = iteration(
                        job, batch, held, cohorts, traced, on_card=self._options.chip is not None
                    )
                    break
            job.others.extend(traced.strangers)
        else:
            hint = "pass it as an input, or keep it in a buffer"
            raise UnsupportedError(
                f"the model or the loss takes another tensor from outside at each call\n  hint: {hint}"
            )
        self._compiles[batch.inputs] += 1
        if self._compiles[batch.inputs] == _MANY_COMPILES:
            warnings.warn("this step is compiled again and again; keep a number that changes in a buffer", stacklevel=5)
        program = self._assembled(imported)
        if sum(weight.spec.bytes for weight in imported.weights) > _LARGE_BYTES:
            memory.release()
        return _Variant(key, modules_of(job.model, job.loss_fn), held, program, active, idle)

    def _assembled(self, imported: Imported) -> Program:
        """Only the first is tuned, and must be the one that the user's schedules are for."""
        options = replace(self._options, tune=None) if self._variants and self._options.tune else self._options
        with in_part() if self._variants else nullcontext():
            return assembled(
                source_of(imported), options, lambda: imported.module, from_torch=True, workspace=self._workspace
            )

    def _current(self, batch: Signature) -> _Variant:
        held, key = self._job.now()
        if self._variants and self._variants[0].serves(batch, key, self._job.cohorts(held)):
            return self._variants[0]
        self.sync()  # the cohorts go by counts that a card may have been keeping
        cohorts = self._job.cohorts(held)
        found = next((each for each in self._variants if each.serves(batch, key, cohorts)), None) or self._compile(
            batch
        )
        most = MOST_VARIANTS if self._options.chip is None else _MOST_ON_A_CARD
        self._variants = [found, *(each for each in self._variants if each is not found)][:most]
        return found

    def _ready(self, batch: Signature) -> _Variant:
        variant = self._current(batch)
        for cohort, arrays in variant.cohorts.items():
            for name, number in self._job.numbers(cohort, variant.held[cohort.members[0]].tensor).items():
                arrays[name][()] = float(number)
        return variant

    def _take_over(self) -> None:
        """Another step's card may have the newest values of the tensors that this one reads."""
        with _listing:
            others = [each for each in _ahead if each is not self]
        for other in others:
            if not other._variants[0].trained.isdisjoint(id(x.tensor) for x in self._variants[0].held.values()):
                other.sync()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Trains on one batch, and gives its loss."""
        batch = self._batches.signature_for(args, kwargs)
        self._take_over()
        with self._turn:
            variant = self._ready(batch)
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
        self._job.state.hand_over(lambda: variant.trained)
        self._job.optimizer._opt_called = True  # type: ignore[attr-defined]  # or a scheduler would warn
        if self._options.chip is not None:
            with _listing:
                _ahead.add(self)
            for weight in variant.staged:
                weight.is_ahead = True

    def sync(self) -> None:
        """Brings the torch model and its optimizer up to date. Call it before you save, use or change them."""
        with self._turn, _uninterrupted():
            if self in _ahead:
                self._variants[0].program._sync()
                for weight in self._variants[0].staged:
                    weight.write_back()
                with _listing:
                    _ahead.discard(self)

    def refresh(self) -> None:
        """Takes up a write that torch does not record, such as one through ``.data`` or NumPy."""
        with self._turn:
            for weight in (weight for each in self._variants for weight in each.program._source.weights):
                weight.refresh()

    @property
    def _program(self) -> Program:
        with self._turn:
            return self._ready(self._batches.example).program

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self._batches.inputs

    def ir(self, stage: str = "ttir") -> str:
        """As for a `Program`, and so are `emit`, `report` and `save`. All four are about the example's shapes."""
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
