"""A GPU's pipeline, from TTIR to the work of each block."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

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
from tilewright.ir.functions import Types, entries, types_of
from tilewright.ir.host import WeightGradient, Within
from tilewright.ir.parameters.assumptions import assuming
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
from tilewright.targets.gpu.image import Image, Kernel
from tilewright.targets.gpu.plans import Planner
from tilewright.targets.gpu.spills import AvoidSpills


@dataclass(frozen=True, kw_only=True)
class GpuRecipe(ABC):
    """All that decides a module's kernels. Each method uses up the module that it is given."""

    tf32: bool = False
    weight_dtype: ByPath = "f32"
    chosen: Chosen = field(default_factory=dict)
    options: Options = field(default_factory=Options)

    @property
    @abstractmethod
    def model(self) -> GpuModel: ...

    @property
    @abstractmethod
    def policy(self) -> BlockPolicy: ...

    @abstractmethod
    def code(self, kernels: Sequence[func.FuncOp]) -> list[Kernel]:
        """For kernels of the block dialect."""

    @abstractmethod
    def misfits(self, kernels: Sequence[func.FuncOp]) -> Sequence[str | None]:
        """As `AvoidSpills` takes it."""

    def default_schedule(self, kernel: FusedKernel, strain: int = 0) -> Iterable[Operation]:
        return default_schedule(kernel, self.model, strain=strain)

    def _blocks(self, name: str, kernel: FusedKernel, plan: Plan | None = None) -> func.FuncOp:
        plan = plan or read_plan(sequence_of(name, kernel, self.default_schedule(kernel)), kernel)
        function = block_function(name, kernel, plan, self.policy.expand)
        function.attributes |= kernel_function(kernel, name).attributes
        return function

    def _costs(self) -> Roofline:
        """At 1.5 GHz, between the rates for halves and for f32, with memory that brings each multiprocessor 20 GB/s."""
        count, memory = self.model.multiprocessors, self.model.multiprocessors * 20e9
        return Roofline(count * self.model.half_flops / 4 * 1.5e9, memory, 2 * memory, 2e-6, columns=32)

    def pipeline(self) -> list[Stage]:
        narrow = NarrowWeights(self.weight_dtype, enabled=self.weight_dtype != "f32")
        decompose = Decompose((WeightGradient, Within), Attending(skips_causal=True, multiplies_halves=True))
        algebra = algebra_passes(self.options, self._costs())
        exact = MarkExactProducts(enabled=self.tf32)
        avoid = AvoidSpills(self.misfits, self._blocks, self.default_schedule, self.chosen)
        return [
            Stage("ttir"),
            Stage("optimized", [*algebra, UnrollMesh(), *graph_passes(), narrow, MergeProducts()]),
            Stage("linalg", [exact, SelectRanks(), ShareLayers(), decompose, ToNests(self.policy, tf32=self.tf32)]),
            Stage("fused", [Fuse(self.policy), HoistInvariants(), KernelConstEval()]),
            Stage("schedule", [ChooseSchedules(self.default_schedule, self.chosen), avoid]),
            Stage("blocks", [ToBlocks(self.policy.expand)]),
        ]

    def lower(self, module: ModuleOp, stage: str) -> ModuleOp:
        return Compilation(module, self.pipeline()).run_to(stage).module

    @contextmanager
    def planned(self, module: ModuleOp, after: str = "ttir") -> Iterator[Planner]:
        """The module is at the stage ``after``. Within, sizes may be compared, and that becomes an assumption."""
        Compilation(module, self.pipeline()).skip_to(after).run_to("blocks")
        with uncollected(), assuming(assumptions_of(module).make_formal()):
            yield Planner(module, self.policy, self._blocks)

    def compile(self, module: ModuleOp, after: str = "ttir", types: Types | None = None) -> Image:
        """``types`` are the program's, if passes have changed its arguments."""
        arguments, results = types or types_of(entries(module)[0])
        with self.planned(module, after) as planner:
            return planner.image(arguments, results, self.code(list(planner.kernels.values())))

    def text(self, module: ModuleOp, stage: str) -> str:
        return printed(self.lower(module, stage))
