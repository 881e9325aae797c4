"""A program for a CPU: its machine code, from the cache or else from the compiler, which is imported only then."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from tilewright.errors import OptionError
from tilewright.runtime import cache
from tilewright.runtime.limits import threads_for
from tilewright.runtime.places import folder_restorer, without_folders
from tilewright.runtime.saved import Saved
from tilewright.targets.cpu.image import Image
from tilewright.targets.cpu.machine import Machine, machine_for
from tilewright.targets.interface import Artifact, Unit
from tilewright.targets.schedules import Schedules

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from tilewright.targets.cpu.pipeline import Recipe


@dataclass
class CpuArtifact(Artifact):
    """`dataclasses.replace` gives another, whose code is made when it is first needed."""

    ttir: str
    options: Any
    machine: Machine
    schedules: Schedules
    winograd: bool = True

    @classmethod
    def of(cls, unit: Unit, options: Any) -> Self:
        machine = machine_for(options.cpu)
        schedules = Schedules.of(options, machine.key(threads_for(options.threads)))
        made = cls(unit.ttir, options, machine, schedules)
        made.image = made._fetch_or_compile(unit.take_module)
        return made

    arguments = property(lambda self: self.image.arguments)
    results = property(lambda self: self.image.results)

    @property
    def recipe(self) -> "Recipe":
        from tilewright.targets.cpu.pipeline import Recipe

        return Recipe(self.machine, self.schedules, self.options.weight_dtype, self.winograd)

    def module(self) -> "ModuleOp":
        from tilewright.ir.text import parse_ttir

        return parse_ttir(self.ttir)

    @cached_property
    def image(self) -> Image:
        return self._fetch_or_compile(self.module)

    def _fetch_or_compile(self, module: Callable[[], "ModuleOp"]) -> Image:
        given, tuned = self.schedules.given and self.schedules.given[0], self.schedules.tuned
        ttir = without_folders(self.ttir)  # as a saved file has it, so that loading one finds this code

        def key(tuned: Mapping[str, str]) -> str:
            choices = self.winograd, self.options.weight_dtype, given, sorted(tuned.items())
            return f"{self.machine}\n{choices}\n{ttir}"

        def fetch(tuned: Mapping[str, str]) -> Image | None:
            return Image.from_bytes(data) if (data := cache.PROGRAMS.fetch(key(tuned))) else None

        def used(image: Image) -> Mapping[str, str]:
            """Tuning one model must not cost all the others their place in the cache."""
            return {} if tuned.keys().isdisjoint(image.fingerprints) else tuned

        if (image := fetch({})) is None or used(image):
            image = fetch(tuned) if tuned else None
        if image is not None:
            return image.with_places(folder_restorer(self.ttir))
        image = self.recipe.compile(module())
        cache.PROGRAMS.store({key(used(image)): image.with_places(without_folders).to_bytes()})
        return image

    def without_winograd(self) -> Self:
        return replace(self, winograd=False)

    def text(self, stage: str) -> str:
        return self.recipe.text(self.module(), stage)

    def summary(self, source: Saved) -> tuple[dict[str, Any], str]:
        weights, arena = sum(weight.spec.bytes for weight in source.weights), self.image.main.arena_bytes
        words = f"{weights / 2**20:,.1f} MiB of weights, an arena of {arena / 2**20:,.1f} MiB"
        return {"weight_bytes": weights, "arena_bytes": arena, "flops": self.image.flops}, words

    def options_to_save(self) -> dict[str, Any]:
        return super().options_to_save() | ({"schedule": self.schedules.users_text()} if self.schedules.given else {})

    def refuse(self, what: str) -> OptionError:
        hint = 'for the CPU, ir("torch") gives Python, emit(folder, "object") C, and `tilewright bench` times'
        return OptionError(f'this is for a card: compile with a target such as "n150"\n  hint: {hint}')
