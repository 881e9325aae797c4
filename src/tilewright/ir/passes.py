"""Passes: the levels of IR that they take and give, the registry that holds them, and the runner."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from tilewright.errors import InvalidIRError, UnsupportedError
from tilewright.ir.definition import OpaqueBody
from tilewright.ir.diagnostics import diagnostic
from tilewright.ir.functions import entries
from tilewright.ir.parameters.assumptions import assuming
from tilewright.ir.parameters.dialect import assumptions_of, declared
from tilewright.runtime.memory import uncollected


class Level(NamedTuple):
    """What a module may hold between two passes."""

    name: str
    dialects: str
    #: Whether an op of those dialects is out of place all the same.
    excludes: Callable[[Operation], bool] = lambda _: False
    #: Whether importing its text again would lose something, so that the text must be read as it stands.
    is_verbatim: bool = False
    #: Whether any sizes that are not fixed come at run time. See `Assumptions.make_formal`.
    is_formal: bool = False

    def strays(self, module: ModuleOp) -> Iterator[Operation]:
        """The ops that do not belong. Those that do, and that hold a body in a form of their own, verify it."""
        dialects = {"builtin", "func", *self.dialects.split()}
        for op in module.walk():
            if op.name.partition(".")[0] not in dialects or self.excludes(op):
                yield op
            elif isinstance(op, OpaqueBody):
                op.verify_()


GRAPH = Level("TTIR", "ttir host sparse scf tensor arith")
PARAMETRIC_GRAPH = Level("TTIR of any shapes", f"param {GRAPH.dialects}")
DEVICE_GRAPH = Level("TTIR for a device", GRAPH.dialects, is_verbatim=True)

#: Every pass that has been defined, by name.
PASSES: dict[str, type["Pass"]] = {}
_CHOICES = "choices"
_T = TypeVar("_T")


def knob(default: _T, *others: _T) -> _T:
    """Declares a parameter of a pass that a search may set to any of these, since they all give the same values."""
    return field(default=default, metadata={_CHOICES: (default, *others)})


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class _Parameters:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)


class Pass(_Parameters):
    """A subclass is a frozen dataclass, whose fields are its parameters. Its docstring says what it does."""

    name: ClassVar[str]
    takes: ClassVar[Level] = GRAPH
    #: By default, what it takes.
    gives: ClassVar[Level]
    #: A pipeline lists every pass that it might run, and switches off those that the options do not ask for.
    enabled: bool = field(default=True, kw_only=True)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            cls.gives = vars(cls).get("gives", cls.takes)
            if PASSES.get(cls.name, cls).__module__ != cls.__module__:
                raise TypeError(f"{PASSES[cls.name].__module__} already has a pass named {cls.name}")
            PASSES[cls.name] = cls

    @classmethod
    def summary(cls) -> str:
        return str(cls.__doc__).partition("\n")[0]

    @classmethod
    def knobs(cls) -> dict[str, Sequence[Any]]:
        return {each.name: each.metadata[_CHOICES] for each in fields(cls) if _CHOICES in each.metadata}

    @classmethod
    def keywords(cls, given: Mapping[str, str]) -> dict[str, Any]:
        """From the settings that follow its flag to the names of its parameters, or of the target's options."""
        return {name.replace("-", "_"): value for name, value in given.items()}

    def apply(self, module: ModuleOp) -> None:
        for function in entries(module):
            self.apply_to(function)

    def apply_to(self, function: func.FuncOp) -> None:
        """A pass that works on one entry function at a time defines this, and any other defines `apply`."""
        raise NotImplementedError


class Stage(NamedTuple):
    """A point in a pipeline that can be printed, and the passes that lead to it from the one before."""

    name: str
    passes: Sequence[Pass] = ()


@dataclass
class Compilation:
    """A module on its way through a pipeline. Two of these share nothing that changes, so they may run at once."""

    module: ModuleOp
    #: The stages that it has yet to reach.
    stages: Sequence[Stage] = ()
    #: Called after each pass, as to print the module.
    observer: Callable[[Pass, "Compilation"], None] = lambda *_: None
    #: What the module was last verified to be.
    level: Level | None = None
    seconds: Counter[str] = field(default_factory=Counter)

    def clone(self) -> "Compilation":
        return replace(self, module=self.module.clone(), seconds=self.seconds.copy())

    def run(self, *passes: Pass) -> Self:
        with uncollected():
            for each in (each for each in passes if each.enabled):
                start = time.perf_counter()
                assumed = assumptions_of(self.module)
                with assuming(assumed.make_formal() if each.gives.is_formal else assumed):
                    self._require(each.takes, f"the pass {each.name} does not take")
                    self.level = None
                    each.apply(self.module)
                    self._require(each.gives, f"the pass {each.name} has left")
                if assumed.ranges:
                    declared(self.module, assumed)
                self.seconds[each.name] += time.perf_counter() - start  # type: ignore[assignment]
                self.observer(each, self)
        return self

    def _take(self, stage: str) -> list[Pass]:
        count = [each.name for each in self.stages].index(stage) + 1
        taken, self.stages = self.stages[:count], self.stages[count:]
        return [each for stage in taken for each in stage.passes]

    def run_to(self, stage: str) -> Self:
        return self.run(*self._take(stage))

    def skip_to(self, stage: str) -> Self:
        """For a module that is already at that stage."""
        self._take(stage)
        return self

    def _require(self, level: Level, problem: str) -> None:
        for op in () if level is self.level else level.strays(self.module):
            if op.name.startswith("param.") and isinstance(op.parent_op(), ModuleOp):
                raise UnsupportedError(f"its shapes are dynamic, and {problem} those")
            name = op.PRINTED_AS if isinstance(op, OpaqueBody) else op.name
            hint = f"it needs {level.name}; `tilewright opt --help` lists the passes in order"
            raise diagnostic(InvalidIRError, op.location, f"{problem} {name}\n  hint: {hint}")
        self.level = level
