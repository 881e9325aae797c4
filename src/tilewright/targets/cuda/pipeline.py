"""From blocks to cubins."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from xdsl.dialects import func

from tilewright.ir.definition import TEXT
from tilewright.ir.digest import digest
from tilewright.ir.parameters.assumptions import in_force
from tilewright.loops.blocks.policy import BlockPolicy
from tilewright.loops.blocks.schedules import GpuModel
from tilewright.targets.cuda.assembler import Assembler, spills
from tilewright.targets.cuda.functions import expand
from tilewright.targets.cuda.gpus import GPUS
from tilewright.targets.cuda.lower import entry_of
from tilewright.targets.cuda.tile_ir.bytecode import bytecode
from tilewright.targets.cuda.tile_ir.text import print_entry
from tilewright.targets.gpu.image import Kernel
from tilewright.targets.gpu.pipeline import GpuRecipe


@dataclass(frozen=True)
class Recipe(GpuRecipe):
    arch: str
    #: With no cubins, no spill is seen either.
    assembles: bool = True
    policy = BlockPolicy(expand)

    @property
    def model(self) -> GpuModel:
        return GpuModel(**GPUS[self.arch]._asdict())

    @cached_property
    def _assembler(self) -> Assembler:
        return Assembler(self.arch)

    def _tile_ir(self, function: func.FuncOp) -> Kernel:
        """Its symbol is the same in every program that has it, so that they share its cubin."""
        entry = entry_of(function, kind := function.sym_name.data.partition("_")[0], list(in_force().ranges), self.arch)
        entry.properties["symbol"] = TEXT.encode(symbol := f"{kind}_{digest(print_entry(entry))[:10]}")
        return Kernel(symbol, print_entry(entry), bytecode(entry))

    def code(self, kernels: Sequence[func.FuncOp]) -> list[Kernel]:
        code = list(map(self._tile_ir, kernels))
        return self._assembler(code) if self.assembles else code

    def misfits(self, kernels: Sequence[func.FuncOp]) -> Sequence[str | None]:
        if not self.assembles:
            return [None] * len(kernels)
        return ["spills registers" if spills(each) else None for each in self.code(kernels)]
