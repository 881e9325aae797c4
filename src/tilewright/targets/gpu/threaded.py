"""The recipe of a target that starts from threads."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from tilewright.errors import UnsupportedError
from tilewright.ir.digest import DIGEST
from tilewright.ir.parameters.assumptions import if_any, in_force
from tilewright.ir.spelling import printed
from tilewright.loops.threads.machine import DoesNotFitError, Machine
from tilewright.loops.threads.to_threads import thread_function
from tilewright.targets.gpu.image import Kernel
from tilewright.targets.gpu.pipeline import GpuRecipe
from tilewright.targets.gpu.plans import Planner


class ThreadedRecipe(GpuRecipe):
    @property
    @abstractmethod
    def machine(self) -> Machine: ...

    @abstractmethod
    def spell(self, kernel: func.FuncOp, sizes: Sequence[str]) -> Kernel:
        """For a kernel of the thread dialect, which takes those sizes at run time."""

    @cached_property
    def _made(self) -> dict[object, Kernel]:
        return {}

    def _kernel(self, blocks: func.FuncOp) -> Kernel:
        """One whose sizes come at run time is made again, since that notes what it assumes of them."""
        if (key := (blocks.sym_name, blocks.attributes[DIGEST])) not in self._made or if_any():
            self._made[key] = self.spell(thread_function(blocks, self.machine), list(in_force().ranges))
        return self._made[key]

    def _misfit(self, blocks: func.FuncOp) -> str | None:
        try:
            self._kernel(blocks)
        except DoesNotFitError as error:
            return f"does not fit ({str(error).splitlines()[0]})"
        return None

    def misfits(self, kernels: Sequence[func.FuncOp]) -> Sequence[str | None]:
        return list(map(self._misfit, kernels))

    def code(self, kernels: Sequence[func.FuncOp]) -> list[Kernel]:
        made = []
        for each in kernels:
            try:
                made.append(self._kernel(each))
            except DoesNotFitError as error:
                raise UnsupportedError(f"the kernel {each.sym_name.data} does not fit: {error}") from None
        return made

    def threads(self, planner: Planner) -> tuple[list[func.FuncOp], list[str]]:
        """Each kernel that is launched, and the sizes that they take."""
        return [thread_function(each, self.machine) for each in planner.kernels.values()], list(in_force().ranges)

    def text(self, module: ModuleOp, stage: str) -> str:
        if stage != "threads":
            return super().text(module, stage)
        with self.planned(module) as planner:
            return printed(ModuleOp(self.threads(planner)[0]))
