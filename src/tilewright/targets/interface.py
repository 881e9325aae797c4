"""What the rest of the compiler knows of a target. Importing this does not import the compiler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from tilewright.dtypes import Shape, Spec
from tilewright.errors import OptionError
from tilewright.options import Options
from tilewright.runtime.arrays import Array, difference
from tilewright.runtime.executable import Executable, Weights
from tilewright.runtime.saved import Saved
from tilewright.runtime.signature import Signature

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp
    from xdsl.ir import Attribute

    from tilewright.ir.passes import Pass, Stage
    from tilewright.targets.generation import GenerationLoop

TOLERANCE = 1e-3  # of a result's largest value


class Unit(NamedTuple):
    """One TTIR function to compile. Its shapes are fixed, unless the target `takes_sizes`."""

    ttir: str
    signature: Signature
    #: Gives the same TTIR as a module, which the caller may change. Call it at most once, and not on a cache hit.
    take_module: Callable[[], "ModuleOp"]
    #: By their positions. They may guide a choice, but the code must stay right whatever they become.
    weights: Weights


class Artifact(ABC):
    """A compiled unit. The methods that refuse by default are for a target to offer if it can."""

    #: The options, with any that the unit itself has settled.
    options: Options
    #: The types of the function that was compiled.
    arguments: Sequence[Spec]
    results: Sequence[Spec]

    @abstractmethod
    def text(self, stage: str) -> str:
        """For one of `Target.stages`."""

    @abstractmethod
    def summary(self, source: Saved) -> tuple[dict[str, Any], str]:
        """What ``tilewright compile`` says of it: for scripts, and in words."""

    def options_to_save(self) -> dict[str, Any]:
        return self.options.to_save()

    def refuse(self, what: str) -> OptionError:
        return OptionError(f"the target {self.options.target_name} has no {what}")

    def report(self, profile: Path | None) -> Any:
        """Where the ops run and the tensors lie, and how long that is estimated to take."""
        raise self.refuse("report")

    def check(self) -> Any:
        """Has the vendor's own library judge it. Gives a named tuple that says why it was rejected, or None."""
        raise self.refuse("outside check")

    def errors_by_op(self, arguments: dict[int, Array], weights: Weights) -> Sequence[Any]:
        """Compares each op's result with the same in f32."""
        raise self.refuse("errors by op")


class Device(ABC):
    """Hardware or a simulator. The programs for a model's different shapes share one."""

    @abstractmethod
    def load(self, artifact: Any) -> Executable:
        """Each executable has its own weights, so an artifact may be loaded many times."""


class StateLayout(Protocol):
    """How a device holds the parameters and moments of a step of training, if it keeps copies between calls."""

    #: Each shape of batch has its own copies, so fewer are kept.
    most_programs: int

    def held_shape(self, shape: Shape) -> Shape: ...

    def to_device(self, x: Any) -> Any:
        """This and `from_device` take a torch tensor, or a `Tensor` of TTIR."""

    def from_device(self, x: Any, shape: Shape) -> Any: ...

    def tags(self, spec: Spec) -> Mapping[str, "Attribute"]:
        """For an argument that is to stay on the device."""


class Target(ABC):
    """A kind of hardware: its options, its passes, and how a `Unit` becomes an `Artifact` that a `Device` loads."""

    #: As it reads in a message, such as "the CPU".
    title: ClassVar[str]
    options: ClassVar[type[Options]] = Options
    #: The texts that an artifact gives beyond its pipeline's stages, and the kinds of files that it emits.
    translations: ClassVar[Collection[str]] = ()
    emits: ClassVar[Collection[str]] = ()
    #: Whether its artifacts have `Artifact.report`.
    has_reports: ClassVar[bool] = False
    #: Whether a report needs the weights' values; and whether it runs the kernel language.
    reports_on_weights: ClassVar[bool] = False
    runs_tile_kernels: ClassVar[bool] = False
    #: Whether its executables are `timing.Timed`, as ``bench`` and ``tune`` need.
    is_timed: ClassVar[bool] = False
    #: Whether its device reads the caller's tensors where they lie.
    shares_memory: ClassVar[bool] = False
    #: Whether it can build parametric TTIR, as code that takes its sizes at run time. See `Executable.at`.
    takes_sizes: ClassVar[bool] = False
    #: Whether what it emits takes them at run time too.
    emits_any_sizes: ClassVar[bool] = False
    #: The type of torch device whose tensors it takes where they lie, if that is not the CPU.
    tensor_device: ClassVar[str] = "cpu"
    #: Whether compiling takes so long that one program had better serve a range of lengths, by padding.
    pads_lengths: ClassVar[bool] = False

    def is_described_by(self, given: Any) -> bool:
        """For an option ``target`` that is not a name."""
        return False

    @abstractmethod
    def pipeline(self, options: Any) -> "list[Stage]":
        """It starts with the stage ``ttir``, which has no passes."""

    @abstractmethod
    def build(self, unit: Unit, options: Any) -> Artifact: ...

    @abstractmethod
    def device(self, options: Any) -> Device: ...

    def emit(self, artifact: Any, source: Saved, path: Path, kind: str) -> None:
        """Writes files of a kind that it `emits`, which need no Tilewright."""
        raise NotImplementedError

    def stages(self, options: Options) -> list[str]:
        return [*(stage.name for stage in self.pipeline(options)), *self.translations]

    def passes(self, options: Any) -> "list[Pass]":
        """Those that ``tilewright opt`` offers."""
        return [each for stage in self.pipeline(options) for each in stage.passes]

    def passes_for_any_shape(self) -> "list[Pass]":
        """Those that run once on a model with dynamic shapes, before it is given any sizes."""
        return []

    def require_checker(self) -> None:  # noqa: B027
        """Raises if `Artifact.check` lacks a tool, so that this is told before the wait for a compile."""

    def state_layout(self) -> StateLayout | None:
        return None

    def generation_loop(self) -> "type[GenerationLoop]":
        from tilewright.targets.generation import GenerationLoop

        return GenerationLoop

    def agreement(self, results: Sequence[Array], expected: Sequence[Array]) -> dict[str, Any]:
        """Whether results are as near to eager's as this target's number formats allow, and by what measure."""
        return {"error": (error := difference(results, expected)), "agrees": error <= TOLERANCE}
