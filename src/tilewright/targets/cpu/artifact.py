"""A program for a CPU: its machine code, from the cache or the compiler, and the calls of it."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from tilewright.errors import ExecutionError, UnmatchedScheduleError, UnsupportedError
from tilewright.options import ByPath
from tilewright.runtime import cache
from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Executable, Weights
from tilewright.runtime.memory import Workspace
from tilewright.runtime.places import folder_restorer, without_folders
from tilewright.targets.cpu.image import NEEDS_DIRECT_SUMS, Image
from tilewright.targets.cpu.machine import Machine, lacking
from tilewright.targets.cpu.team import Log

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from tilewright.ir.schedule import Chosen


@dataclass(frozen=True)
class Build:
    """All that decides a program's machine code. The compiler is imported only when the code cache cannot serve."""

    ttir: str
    machine: Machine
    #: The text of the user's schedules, and its name.
    given: tuple[str, str] | None = None
    #: The text of each schedule that tuning has found, by its kernel's fingerprint.
    tuned: Mapping[str, str] = field(default_factory=dict)
    weight_dtype: ByPath = None
    #: Whether layers that are alike are compiled once, as for the variants of a dynamic program.
    layered: bool = False

    def module(self) -> "ModuleOp":
        from tilewright.ir.text import parse_ttir

        return self._narrowed(parse_ttir(self.ttir))

    def _narrowed(self, module: "ModuleOp") -> "ModuleOp":
        from tilewright.graph.narrow import narrow_weights

        return module if self.weight_dtype is None else narrow_weights(module, self.weight_dtype)

    @cached_property
    def users(self) -> "Chosen":
        from tilewright.frontends.mlir.schedules import read_schedules

        return read_schedules(*self.given) if self.given else {}

    @property
    def users_text(self) -> str:
        """Without the kernels that may have been printed around them."""
        from tilewright.ir.text import to_text

        return "".join(map(to_text, self.users.values()))

    @property
    def chosen(self) -> "Chosen":
        from tilewright.targets.cpu.schedules.stored import StoredSchedules

        return ChainMap(self.users, StoredSchedules(self.tuned))  # type: ignore[arg-type]

    def image(self, module: "Callable[[], ModuleOp] | None" = None, *, winograd: bool = True) -> Image:
        """``module`` gives the TTIR more quickly than parsing does."""
        ttir = without_folders(self.ttir)  # as a saved file has it, so that loading one finds this code

        def key(tuned: Mapping[str, str]) -> str:
            choices = winograd, self.layered, self.weight_dtype, self.given and self.given[0], sorted(tuned.items())
            return cache.key(f"{choices}\n{ttir}", self.machine)

        def used(image: Image) -> Mapping[str, str]:
            """Tuning one model must not cost all the others their place in the cache."""
            return {} if self.tuned.keys().isdisjoint(image.fingerprints) else self.tuned

        if (image := cache.fetch(key({}))) is None or used(image):
            image = cache.fetch(key(self.tuned)) if self.tuned else None
        if image is None:
            from tilewright.targets.cpu.pipeline import compile_module

            graph = self._narrowed(module()) if module else self.module()
            image = compile_module(graph, self.machine, self.chosen, winograd=winograd, layered=self.layered)
            cache.store(key(used(image)), image.with_places(without_folders))
            return image
        return image.with_places(folder_restorer(self.ttir))

    def require_kernels(self, image: Image) -> None:
        """A schedule that applies to nothing is a mistake that would otherwise go unseen.

        But for a kernel that packs: it is another kernel once the width of its panels has been changed.
        """
        for key, sequence in self.users.items() if self.given else ():
            if key not in image.fingerprints and not sequence.kernel.string_value().startswith("pack_"):
                from tilewright.ir.diagnostics import diagnostic

                hint = "  hint: a schedule is for one model at one shape; print this one's with --emit schedule"
                message = f"schedule.sequence is for the kernel {key}, which this program does not have\n{hint}"
                raise diagnostic(UnmatchedScheduleError, sequence.location, message)

    def text(self, stage: str, *, winograd: bool = True) -> str:
        from tilewright.targets.cpu.pipeline import stage_text

        return stage_text(self.module(), stage, self.machine, self.chosen, winograd=winograd, layered=self.layered)


class CpuExecutable:
    #: The positions of the state that it keeps to itself. A CPU works on the caller's own memory.
    kept: Collection[int] = ()

    def __init__(self, build: Build, image: Image, threads: int, workspace: Workspace | None = None) -> None:
        self.build, self.image, self.threads = build, image, threads
        self._missing = lacking(build.machine)
        self._code = None if self._missing else Executable(image, threads, workspace)

    def unbound(self) -> "CpuExecutable":
        """The same code, for other weights."""
        return CpuExecutable(self.build, self.image, self.threads)

    def load(self) -> None:
        self.require_runnable()

    def sync(self) -> None:
        """There is nothing to bring back."""

    def require_runnable(self) -> Executable:
        if self._code is None:
            hint = "leave out cpu to run it here, or write it out with `tilewright compile --emit object`"
            raise UnsupportedError(
                f"the program is for a CPU with {self._missing}, which this one lacks\n  hint: {hint}"
            )
        return self._code

    def prepare(self, weights: Weights) -> None:
        try:
            if self._code:
                self._code.prepare(weights)
        except ExecutionError as error:
            if str(error) != NEEDS_DIRECT_SUMS:  # a call will turn to the direct sums
                raise

    @cached_property
    def _direct(self) -> Executable:
        return Executable(self.build.image(winograd=False), self.threads)

    def __call__(self, arguments: dict[int, Array], weights: Weights, log: Log | None = None) -> Sequence[Array]:
        try:
            return self.require_runnable()(arguments, weights, log)
        except ExecutionError as error:
            if str(error) != NEEDS_DIRECT_SUMS:
                raise
        return self._direct(arguments, weights)
