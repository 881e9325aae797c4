"""A program for a CPU: its machine code, from the cache or else from the compiler, which is imported only then."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from tilewright.errors import OptionError
from tilewright.options import Group
from tilewright.runtime.limits import threads_for
from tilewright.runtime.saved import Saved
from tilewright.targets.cpu.image import Image
from tilewright.targets.cpu.machine import Machine, machine_for
from tilewright.targets.interface import Unit
from tilewright.targets.scheduled import ScheduledArtifact
from tilewright.targets.schedules import Schedules

if TYPE_CHECKING:
    from tilewright.targets.cpu.pipeline import Recipe


@dataclass
class CpuArtifact(ScheduledArtifact[Image]):
    machine: Machine
    winograd: bool = True
    #: The products whose weights are held sparsely.
    pruned: tuple[int, ...] = ()
    image_type = Image

    @classmethod
    def planned(cls, unit: Unit, options: Any) -> Self:
        """It has no code until that is asked for."""
        machine = machine_for(options.cpu)
        schedules = Schedules.of(options, machine.key(threads_for(options.threads)))
        made = cls(unit.ttir, options, schedules, machine)
        if options.sparsify and not unit.signature.fixed:
            from tilewright.targets.cpu.pruning import worth_sparsifying

            made.pruned = worth_sparsifying(made.module(), unit.weights, machine)
        return made

    @property
    def identity(self) -> str:
        return f"{self.machine}\n{self.winograd, self.pruned, self.options.given(Group.PRECISION)}"

    @property
    def recipe(self) -> "Recipe":
        from tilewright.targets.cpu.pipeline import Recipe

        return Recipe(self.machine, self.schedules, self.options.weight_dtype, self.winograd, self.pruned, self.options)

    def without_winograd(self) -> Self:
        return replace(self, winograd=False)

    def summary(self, source: Saved) -> tuple[dict[str, Any], str]:
        facts, words = self.sizes(source)
        return facts | {"flops": self.image.flops}, words

    def refuse(self, what: str) -> OptionError:
        hint = 'for the CPU, ir("torch") gives Python, emit(folder, "object") C, and `tilewright bench` times'
        return OptionError(f'this is for a card: compile with a target such as "n150"\n  hint: {hint}')
