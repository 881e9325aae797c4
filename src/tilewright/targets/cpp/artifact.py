"""A program in C++. It is a CPU's program too, whose machine code prepares the weights."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from tilewright.errors import OptionError
from tilewright.runtime.signature import Signature
from tilewright.targets.cpu.artifact import CpuArtifact
from tilewright.targets.cpu.machine import Machine, host
from tilewright.targets.interface import Artifact, Unit

if TYPE_CHECKING:
    from tilewright.targets.cpp.pipeline import CppRecipe
    from tilewright.targets.cpp.source import Source


@dataclass
class CppArtifact(CpuArtifact):
    signature: Signature = None  # type: ignore[assignment]

    @classmethod
    def planned(cls, unit: Unit, options: Any) -> Self:
        """Only its schedules are for the processor that was named. The C++ builds for any."""
        made = super().planned(unit, options)
        machine: Machine = made.machine.with_instructions_of(host())
        return replace(made, machine=machine, signature=unit.signature)

    @property
    def identity(self) -> str:
        return f"{self.options.target}\n{super().identity}"

    @property
    def recipe(self) -> "CppRecipe":
        from tilewright.targets.cpp.pipeline import CppRecipe

        return CppRecipe(**vars(super().recipe))

    def source(self, name: str, *others: Self) -> "Source":
        from tilewright.targets.cpp.flavour import Flavour
        from tilewright.targets.cpp.source import Source, Variant

        stage = self.recipe.last_stage.name
        variants = [Variant(each.recipe.lower(each.module(), stage), each.image) for each in (self, *others)]
        return Source(name, Flavour(self.options.target, self.options.omp_schedule), self.signature, variants)

    def text(self, stage: str) -> str:
        if stage != "cpp":
            return super().text(stage)
        from tilewright.targets.cpp.emit import source_text

        return source_text(self)

    def refuse(self, what: str) -> OptionError:
        return Artifact.refuse(self, what)
