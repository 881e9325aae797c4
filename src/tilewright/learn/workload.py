"""A program to compile, with all that episodes on it have worked out: its forms after each pass, and its timings."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import xxhash
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from tilewright.errors import OptionError
from tilewright.ir import schedule
from tilewright.ir.definition import decode
from tilewright.ir.functions import entries, functions
from tilewright.ir.parameters.dialect import assumptions_of
from tilewright.ir.passes import Compilation, Level
from tilewright.learn.moves import Move, moves_in
from tilewright.learn.timer import Measurement, Timer
from tilewright.loops.choose_schedules import ChooseSchedules
from tilewright.loops.kernel import BYTES, FLOPS, kernel_of
from tilewright.loops.knobs import Point, with_values
from tilewright.targets.timing import Trial
from tilewright.tune.learned.graphs import Graph, graph_of
from tilewright.tune.learned.knobs import Knobs

#: An episode sets the knobs of at most so many kernels, each with at least this share of the estimated work.
MOST_KERNELS, _LEAST_SHARE = 8, 0.04
_FLOPS_A_BYTE, _KEPT_FORMS = 4, 128


@dataclass(eq=False)
class Form:
    """The program after some passes."""

    module: ModuleOp
    threads: int
    move: Move | None = None
    before: "Form | None" = None
    _after: dict[str, "Form"] = field(default_factory=dict)
    _strays: dict[Level, str | None] = field(default_factory=dict)

    @property
    def path(self) -> list["Form"]:
        """Those that its passes have made, ending with itself."""
        return [*self.before.path, self] if self.before else []

    @property
    def count(self) -> int:
        """Of itself and all that have been made from it."""
        return 1 + sum(each.count for each in self._after.values())

    @property
    def is_scheduled(self) -> bool:
        return self.move is not None and isinstance(self.move.run, ChooseSchedules)

    @cached_property
    def graph(self) -> Graph:
        return graph_of(self.module)

    def stray(self, level: Level) -> str | None:
        """The name of an op that does not belong to the level, if it has one."""
        if level not in self._strays:
            self._strays[level] = next((op.name for op in level.strays(self.module)), None)
        return self._strays[level]

    def after(self, move: Move) -> "Form":
        if move.name not in self._after:
            self._after[move.name] = Form(
                Compilation(self.module.clone()).run(move.run).module, self.threads, move, self
            )
        return self._after[move.name]

    @cached_property
    def kernels(self) -> list[Knobs]:
        """Once it is scheduled, the costliest. One that packs is left out, since another's knob decides what it is."""
        named, work = {each.sym_name.data: each for each in functions(self.module)}, Counter[str]()
        sequences = {op.kernel.string_value(): op for op in self.module.ops if isinstance(op, schedule.Sequence)}
        pending, first = [entries(self.module)[0]], dict[str, Knobs]()
        while pending:
            for name in (op.callee.string_value() for op in pending.pop().walk() if isinstance(op, func.CallOp)):
                if (kernel := kernel_of(named[name])) is None:
                    pending.append(named[name])
                elif not kernel.stages[-1].pinned:
                    flops, moved = (decode(named[name].attributes[key]) for key in (FLOPS, BYTES))
                    work[key := sequences[name].fingerprint] += flops + moved * _FLOPS_A_BYTE
                    first[key] = first.get(key) or Knobs(named[name], sequences[name], self.threads)
        least = _LEAST_SHARE * work.total()
        return [first[key] for key, each in work.most_common(MOST_KERNELS) if each >= least and first[key].order]


class Workload:
    def __init__(self, name: str, trial: Trial, timer: Timer) -> None:
        self.name, self._trial, self._timer, self._artifact = name, trial, timer, trial.program.artifact
        self.start = Form(self._artifact.module(), trial.program.threads)
        if assumptions_of(self.start.module).ranges:
            raise OptionError(f"{name} has dynamic shapes, and a program to learn on needs fixed ones")
        self.moves = {each.name: each for each in moves_in(self._artifact.recipe.pipeline())}
        self.default_moves = [each for each in self.moves.values() if each.is_default]
        self._by_choices: dict[object, Measurement] = {}
        self._by_code = {xxhash.xxh3_128_digest(self._artifact.image.to_bytes()): Measurement(1.0)}
        #: How many candidates have been run.
        self.measurements = 0

    @property
    def default(self) -> Form:
        """After the target's own pipeline."""
        return reduce(Form.after, self.default_moves, self.start)

    def drop_spare_forms(self) -> None:
        """Each holds a module, and passes have countless orders. The timings are kept, by their code."""
        if self.start.count > _KEPT_FORMS:
            self.start, self._by_choices = Form(self.start.module, self.start.threads), {}

    def _scheduled(self, form: Form, chosen: schedule.Chosen) -> ModuleOp:
        """A schedule decides how its operands are laid out, so the passes that read schedules run again."""
        steps = [(each.before, each.move.run) for each in form.path if each.before and each.move]
        first = next(number for number, (_, run) in enumerate(steps) if hasattr(run, "chosen"))
        passes = (replace(run, chosen=chosen) if hasattr(run, "chosen") else run for _, run in steps[first:])  # type: ignore[call-arg]
        return Compilation(steps[first][0].module.clone()).run(*passes).module

    def _run(self, form: Form, points: Mapping[Knobs, Point], turns: int) -> Measurement:
        chosen = {each.sequence.fingerprint: with_values(each.sequence, point) for each, point in points.items()}
        try:
            artifact = self._artifact.with_scheduled(self._scheduled(form, chosen))
        except Exception as error:  # no fault of a candidate's may end the training
            return Measurement(0, f"it does not compile: {error}")
        if turns:
            return self._timer.measure(self._trial, artifact, turns)
        if (code := xxhash.xxh3_128_digest(artifact.image.to_bytes())) not in self._by_code:
            self._by_code[code], self.measurements = self._timer.measure(self._trial, artifact), self.measurements + 1
        return self._by_code[code]

    def measure(self, form: Form, points: Sequence[Point]) -> Measurement:
        """With a point for each of the form's kernels. The same code is timed only once."""
        if (key := (form, *(frozenset(each.items()) for each in points))) not in self._by_choices:
            self._by_choices[key] = self._run(form, dict(zip(form.kernels, points, strict=True)), 0)
        return self._by_choices[key]

    def race(self, form: Form, points: Sequence[Point], turns: int) -> Measurement:
        """Afresh and at length. The best of many short measurements owes some of its lead to luck."""
        return self._run(form, dict(zip(form.kernels, points, strict=True)), turns)
