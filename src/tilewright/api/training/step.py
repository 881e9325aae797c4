"""A compiled iteration of training, tied to a torch model and its optimizer."""

import os
import signal
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from operator import call
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.api.assembly import build_program, source_of
from tilewright.api.program import Program
from tilewright.api.specializations import MOST_KEPT
from tilewright.api.traces import Traces
from tilewright.api.training.batches import Batches
from tilewright.api.training.iteration import Iteration, IterationBuilder
from tilewright.api.training.job import Cohort, Job, members_of, without
from tilewright.api.training.optimizers import rule_for
from tilewright.api.training.state import Staged
from tilewright.api.variants import General, Variants
from tilewright.errors import CallError, Error, ExportError, OptionError, UnsupportedError
from tilewright.frontends.imported import Imported
from tilewright.frontends.torch.convert import convert
from tilewright.frontends.torch.examples import Example
from tilewright.frontends.torch.joint import trace_joint
from tilewright.frontends.torch.python.guards import Guards
from tilewright.frontends.torch.python.observer import unobserved
from tilewright.frontends.torch.trace import Traced
from tilewright.options import Options, is_scheduled, specializing
from tilewright.runtime import memory
from tilewright.runtime.arrays import Array
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.signature import Input
from tilewright.targets import target_for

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


def _roles(finders: Sequence[Callable[[], Any]], trained: Mapping[int, torch.Tensor]) -> Hashable:
    """Which trained parameter each of the model's tensors is, if any; and the hooks on their gradients."""
    hooks = [(*(x._backward_hooks or ()), *(x._post_accumulate_grad_hooks or ())) for x in trained.values()]
    return *(key if key in trained else None for key in map(id, map(call, finders))), *trained, *hooks


class _Variant(NamedTuple):
    program: Program
    #: The parameters that it was traced for, by their ids; what finds each of its tensors; and the roles of those.
    trained: dict[int, torch.Tensor]
    finders: list[Callable[[], Any]]
    roles: Hashable
    cohorts: dict[Cohort, dict[str, Array]]
    idle: frozenset[int]
    #: If its code takes its sizes at run time.
    general: General | None

    def takes(self, batch: Example) -> bool:
        return self.program._signature.layouts in ((), batch.layouts) and self.for_batch(batch) is not None

    def for_batch(self, batch: Example) -> Program | None:
        inputs = batch.signature.inputs
        if self.general is None:
            return self.program if inputs == self.program.inputs else None
        with suppress(CallError):
            return self.general.at(self.general.parametric.sizes_for([each.shape for each in inputs]))
        return None

    def is_for(self, trained: Mapping[int, torch.Tensor], cohorts: Sequence[Cohort]) -> bool:
        return _roles(self.finders, trained) == self.roles and self.cohorts.keys() == set(without(cohorts, self.idle))

    @property
    def staged(self) -> list[Staged]:
        return [weight for weight in self.program._source.weights if isinstance(weight, Staged)]


def _bring_back(ahead: list[_Variant]) -> None:
    """``ahead`` has the variant whose device has newer values than the model, if there is one."""
    # A model may run the collector in the middle of a trace, and that may call this.
    with _uninterrupted(), unobserved(), torch._C.DisableTorchFunction(), _disable_current_modes():
        for variant in ahead:
            variant.program._sync()
            for weight in variant.staged:
                weight.write_back()
        ahead.clear()


class Step:
    """Made by `tilewright.compile_step`. Calls from several threads take turns."""

    def __init__(self, job: Job, batches: Batches, options: Options) -> None:
        self._job, self._batches, self._options, self._turn = job, batches, options, ForkSafeLock()
        self._layout, self._device = (target := target_for(options.target)).state_layout(), target.device(options)
        self._variants = Traces[_Variant](
            self._layout.most_programs if self._layout else MOST_KEPT, freeze=options.freeze
        )
        self._ahead = list[_Variant]()
        weakref.finalize(self, _bring_back, self._ahead).atexit = False
        is_plain = target.takes_sizes and job.memory_budget is None and not is_scheduled(options)
        #: Whether to try for one code that serves all the shapes.
        self._is_general = is_plain and any(batches.example.dims)
        self._current(batches.example)

    def _build(self, batch: Example) -> tuple[Guards, _Variant] | None:
        """None if the batch has sizes that vary, and no one code can be made for those."""
        job, built = self._job, list[Iteration]()
        if not (trained := job.trained()):
            raise OptionError("the optimizer has no parameter that needs a gradient")

        def build(traced: Traced) -> Imported:
            builder = IterationBuilder(job, traced, trained, self._layout, self._variants.freezer)
            built.append(builder.build(job.cohorts()))
            return built[-1].imported

        traced, general = trace_joint(job.model, job.loss_fn, batch, list(trained.values())), None
        imported, guards = replace(convert(traced, build), again=None), traced.guards
        finders, source = [each.find for each in traced.held], source_of(imported)
        del traced
        if not imported.signature.shapes:
            with specializing(self._options, is_first=not self._variants.kept) as options:
                program = build_program(source, options, lambda: imported.module, from_torch=True, device=self._device)
        elif general := Variants(source, self._options, imported.module, None, from_torch=True).general():
            program = general.program
        else:
            return None
        if sum(weight.spec.bytes for weight in imported.weights) > _LARGE_BYTES:
            memory.release()
        assert guards is not None
        return guards, _Variant(program, trained, finders, _roles(finders, trained), *built[-1][1:], general)

    def _compile(self, batch: Example, *, is_fixed: bool) -> tuple[Guards, _Variant]:
        """A batch that the general code cannot serve is traced with its own shapes."""
        has_one = any(
            each.general and guards.change() is None and self._is_current(each) for guards, each in self._variants.kept
        )
        if self._is_general and not is_fixed and not has_one:
            with suppress(ExportError, UnsupportedError):
                if (made := self._build(batch)) and made[1].takes(batch):
                    return made
            self._is_general = False
        made = self._build(replace(batch, dims=[{}] * len(batch.dims)))
        assert made
        return made

    def _is_current(self, variant: _Variant) -> bool:
        return variant.is_for(self._job.trained(), self._job.cohorts())

    def _current(self, batch: Example, *, is_fixed: bool = False) -> _Variant:
        if self._options.freeze and self._variants.kept and self._variants.latest.takes(batch) and not is_fixed:
            return self._variants.latest
        return self._as_it_is_now(batch, is_fixed=is_fixed)

    def _as_it_is_now(self, batch: Example, *, is_fixed: bool = False) -> _Variant:
        self.sync()  # the cohorts go by counts that a device may have been keeping
        rule_for(self._job.optimizer)
        trained, cohorts = self._job.trained(), self._job.cohorts()
        found = self._variants.current(
            partial(self._compile, batch, is_fixed=is_fixed),
            lambda x: not (is_fixed and x.general) and x.takes(batch) and x.is_for(trained, cohorts),
        )
        for weight in found.staged if self._options.freeze else ():
            weight.refresh()
        return found

    def _ready(self, batch: Example, *, is_fixed: bool = False) -> _Variant:
        variant = self._current(batch, is_fixed=is_fixed)
        for cohort, arrays in variant.cohorts.items():
            for name, number in self._job.numbers(cohort, variant.trained[cohort.members[0]]).items():
                arrays[name][()] = float(number)
        return variant

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Trains on one batch, and gives its loss."""
        batch = self._batches.example_for(args, kwargs)
        with self._turn:
            variant = self._ready(batch)
            program = variant.for_batch(batch)
            assert program
            program._executable.warm_up()
            with _uninterrupted():
                try:
                    loss = program(*args, **kwargs)
                except BaseException as error:
                    if not isinstance(error, Error):  # it may have come just after the update
                        self._stepped(variant)
                    raise
                self._stepped(variant)
            return loss

    def _stepped(self, variant: _Variant) -> None:
        self._job.state.hand_over(lambda: set(members_of(variant.cohorts)))
        self._job.optimizer._opt_called = True  # type: ignore[attr-defined]  # or a scheduler would warn
        self._ahead[:] = [variant] * (self._layout is not None)
        if not self._options.freeze:
            self.sync()

    def sync(self) -> None:
        """For a card with ``freeze=True``: brings the torch model and its optimizer up to date."""
        with self._turn:
            if self._ahead:
                _bring_back(self._ahead)

    def refresh(self) -> None:
        """For ``freeze=True``: takes the model and the optimizer as they are now."""
        with self._turn:
            if self._options.freeze:
                self.sync()
                self._variants.refresh(partial(self._compile, self._batches.example, is_fixed=False))
            self._as_it_is_now(self._batches.example)

    @property
    def _program(self) -> Program:
        with self._turn:
            return self._ready(self._batches.example, is_fixed=self._is_general).program

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self._batches.inputs

    def ir(self, stage: str = "ttir") -> str:
        """As for a `Program`, and so are `emit`, `report` and `save`. All four are about the example's shapes."""
        return self._program.ir(stage)

    def emit(self, folder: str | os.PathLike[str], kind: str | None = None) -> None:
        self._program.emit(folder, kind)

    def report(self, profile: str | os.PathLike[str] | None = None) -> Any:
        return self._program.report(profile)

    def save(self, path: str | os.PathLike[str]) -> None:
        """`tilewright.load` gives a `Program` that goes on training its own copy, at the present learning rate."""
        self._program.save(path)

    def __repr__(self) -> str:
        return f"<tilewright.Step({', '.join(f'{each.name}: {each._spec}' for each in self.inputs)})>"

    def __reduce__(self) -> Any:
        raise OptionError("a step cannot be pickled or copied; save the model and the optimizer")
