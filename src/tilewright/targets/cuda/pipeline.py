"""The GPU's pipeline, from TTIR to cubins."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from tilewright.graph.algebra import algebra_passes
from tilewright.graph.algebra.costs import Roofline
from tilewright.graph.decompose import Decompose
from tilewright.graph.decompose.attention import Attending
from tilewright.graph.exact_products import MarkExactProducts
from tilewright.graph.layers import ShareLayers
from tilewright.graph.merge_products import MergeProducts
from tilewright.graph.mesh.unroll import UnrollMesh
from tilewright.graph.narrow import NarrowWeights
from tilewright.graph.selection import SelectRanks
from tilewright.ir.definition import TEXT
from tilewright.ir.digest import digest
from tilewright.ir.functions import Types, entries, types_of
from tilewright.ir.host import WeightGradient, Within
from tilewright.ir.parameters.assumptions import assuming, in_force
from tilewright.ir.parameters.dialect import assumptions_of
from tilewright.ir.passes import Compilation, Stage
from tilewright.ir.schedule import Chosen
from tilewright.ir.spelling import printed
from tilewright.loops.blocks.policy import BlockPolicy
from tilewright.loops.blocks.schedules import GpuModel, default_schedule
from tilewright.loops.blocks.to_blocks import ToBlocks, block_function
from tilewright.loops.choose_schedules import ChooseSchedules, sequence_of
from tilewright.loops.fuse import Fuse, KernelConstEval
from tilewright.loops.invariants import HoistInvariants
from tilewright.loops.kernel import FusedKernel, kernel_function
from tilewright.loops.plan import Plan, read_plan
from tilewright.loops.to_nests import ToNests
from tilewright.options import ByPath, Options
from tilewright.runtime.memory import uncollected
from tilewright.targets.cpu.host import graph_passes
from tilewright.targets.cuda.assembler import Assembler
from tilewright.targets.cuda.functions import expand
from tilewright.targets.cuda.gpus import GPUS
from tilewright.targets.cuda.image import Image, Kernel
from tilewright.targets.cuda.lower import entry_of
from tilewright.targets.cuda.plans import Planner
from tilewright.targets.cuda.spills import AvoidSpills
from tilewright.targets.cuda.tile_ir.bytecode import bytecode
from tilewright.targets.cuda.tile_ir.text import print_entry

_POLICY = BlockPolicy(expand)


@dataclass(frozen=True)
class Recipe:
    """All that decides a module's kernels. Each method uses up the module that it is given."""

    arch: str
    #: With no cubins, no spill is seen either.
    assembles: bool = True
    tf32: bool = False
    weight_dtype: ByPath = "f32"
    chosen: Chosen = field(default_factory=dict)
    options: Options = field(default_factory=Options)

    @cached_property
    def _assembler(self) -> Assembler:
        return Assembler(self.arch)

    def default_schedule(self, kernel: FusedKernel, strain: int = 0) -> Iterable[Operation]:
        return default_schedule(kernel, GpuModel(**GPUS[self.arch]._asdict()), strain=strain)

    def _blocks(self, name: str, kernel: FusedKernel, plan: Plan | None = None) -> func.FuncOp:
        plan = plan or read_plan(sequence_of(name, kernel, self.default_schedule(kernel)), kernel)
        function = block_function(name, kernel, plan, expand)
        function.attributes |= kernel_function(kernel, name).attributes
        return function

    def _code(self, function: func.FuncOp) -> Kernel:
        """Its symbol is the same in every program that has it, so that they share its cubin."""
        entry = entry_of(function, kind := function.sym_name.data.partition("_")[0], list(in_force().ranges), self.arch)
        entry.properties["symbol"] = TEXT.encode(symbol := f"{kind}_{digest(print_entry(entry))[:10]}")
        return Kernel(symbol, print_entry(entry), bytecode(entry))

    def _costs(self) -> Roofline:
        """At 1.5 GHz, between the rates for halves and for f32, with memory that brings each multiprocessor 20 GB/s."""
        gpu = GPUS[self.arch]
        memory = gpu.multiprocessors * 20e9
        return Roofline(gpu.multiprocessors * gpu.half_flops / 4 * 1.5e9, memory, 2 * memory, 2e-6, columns=32)

    def pipeline(self) -> list[Stage]:
        narrow = NarrowWeights(self.weight_dtype, enabled=self.weight_dtype != "f32")
        decompose = Decompose((WeightGradient, Within), Attending(skips_causal=True, multiplies_halves=True))
        algebra = algebra_passes(self.options, self._costs())
        exact = MarkExactProducts(enabled=self.tf32)
        avoid = AvoidSpills(
            self._assembler,
            lambda *kernel: self._code(self._blocks(*kernel)),
            self.default_schedule,
            self.chosen,
            enabled=self.assembles,
        )
        return [
            Stage("ttir"),
            Stage("optimized", [*algebra, UnrollMesh(), *graph_passes(), narrow, MergeProducts()]),
            Stage("linalg", [exact, SelectRanks(), ShareLayers(), decompose, ToNests(_POLICY, tf32=self.tf32)]),
            Stage("fused", [Fuse(_POLICY), HoistInvariants(), KernelConstEval()]),
            Stage("schedule", [ChooseSchedules(self.default_schedule, self.chosen), avoid]),
            Stage("blocks", [ToBlocks(expand)]),
        ]

    def lower(self, module: ModuleOp, stage: str) -> ModuleOp:
        return Compilation(module, self.pipeline()).run_to(stage).module

    @uncollected()
    def compile(self, module: ModuleOp, after: str = "ttir", types: Types | None = None) -> Image:
        """The module is at the stage ``after``. ``types`` are the program's, if passes have changed its arguments."""
        arguments, results = types or types_of(entries(module)[0])
        Compilation(module, self.pipeline()).skip_to(after).run_to("blocks")
        with assuming(assumptions_of(module).make_formal()):
            planner = Planner(module, _POLICY, self._blocks)
            code = list(map(self._code, planner.kernels.values()))
            return planner.image(arguments, results, self._assembler(code) if self.assembles else code)

    def text(self, module: ModuleOp, stage: str) -> str:
        return printed(self.lower(module, stage))
