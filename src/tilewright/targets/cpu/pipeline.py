"""The CPU's pipeline, from TTIR to machine code."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from tilewright.dtypes import F32
from tilewright.graph.algebra import algebra_passes
from tilewright.graph.algebra.costs import Roofline
from tilewright.graph.decompose import Decompose
from tilewright.graph.decompose.attention import Attending
from tilewright.graph.fold import FoldConstants
from tilewright.graph.layers import ShareLayers
from tilewright.graph.mesh.unroll import UnrollMesh
from tilewright.graph.narrow import NarrowWeights
from tilewright.graph.recognise import Recognise
from tilewright.graph.selection import SelectRanks
from tilewright.graph.simplify import Simplify
from tilewright.graph.sparse.pruned import SparsifyWeights
from tilewright.ir.functions import Types, entries, types_of
from tilewright.ir.host import RunningArgmax, WeightGradient
from tilewright.ir.parameters.assumptions import assuming
from tilewright.ir.parameters.dialect import assumptions_of
from tilewright.ir.passes import Compilation, Pass, Stage
from tilewright.ir.schedule import Chosen
from tilewright.ir.spelling import printed
from tilewright.loops.apply_schedule import ApplySchedule, Sink
from tilewright.loops.bufferize import Bufferize
from tilewright.loops.choose_schedules import ChooseSchedules
from tilewright.loops.fuse import Fuse, KernelConstEval
from tilewright.loops.invariants import HoistInvariants
from tilewright.loops.kernel import FusedKernel
from tilewright.loops.to_nests import ToNests
from tilewright.options import ByPath, Options
from tilewright.runtime.arrays import Array
from tilewright.runtime.memory import uncollected
from tilewright.targets.cpu.codegen import assembly, switching_often
from tilewright.targets.cpu.image import Image
from tilewright.targets.cpu.link import Linker
from tilewright.targets.cpu.machine import Machine, host
from tilewright.targets.cpu.policy import CpuPolicy
from tilewright.targets.cpu.runner import LoadedImage
from tilewright.targets.cpu.schedules import default_schedule
from tilewright.targets.cpu.to_llvm import Writer
from tilewright.targets.cpu.vector_math import expand_for


def _evaluate(module: ModuleOp) -> Sequence[Array]:
    """Constants are folded by the code that would have computed them, so the two cannot differ."""
    return LoadedImage(Recipe(host()).compile(module, after="optimized"), threads=1)({}, {})


def graph_passes() -> list[Pass]:
    return [Simplify(), FoldConstants(_evaluate), Recognise()]


def costs_of(machine: Machine) -> Roofline:
    """For one core of 3 GHz, whose two multipliers are busy four cycles in five."""
    lanes = machine.lanes(F32)
    return Roofline(4 * lanes * 2.4e9, weight_bytes=20e9, cached_bytes=50e9, launch_seconds=1e-7, columns=lanes)


@dataclass(frozen=True)
class Recipe:
    """All that decides a module's machine code. Each method uses up the module that it is given."""

    machine: Machine
    chosen: Chosen = field(default_factory=dict)
    weight_dtype: ByPath = "f32"
    winograd: bool = False
    pruned: tuple[int, ...] = ()
    options: Options = field(default_factory=Options)

    def default_schedule(self, kernel: FusedKernel) -> Iterable[Operation]:
        return default_schedule(kernel, self.machine)

    def pipeline(self, sink: Sink | None = None) -> list[Stage]:
        policy, narrow = CpuPolicy(self.machine), NarrowWeights(self.weight_dtype, enabled=self.weight_dtype != "f32")
        sparsify = SparsifyWeights(self.pruned, enabled=bool(self.pruned))
        algebra = algebra_passes(self.options, costs_of(self.machine))
        lower = (
            SelectRanks(),
            ShareLayers(),
            Decompose((WeightGradient, RunningArgmax), Attending(skips_masked=True, skips_causal=True)),
            ToNests(policy, self.winograd, chosen=self.chosen),
        )
        return [
            Stage("ttir"),
            Stage("optimized", [sparsify, *algebra, narrow, UnrollMesh(), *graph_passes()]),
            Stage("linalg", lower),
            Stage("fused", [Fuse(policy, self.chosen), HoistInvariants(), KernelConstEval()]),
            Stage("schedule", [ChooseSchedules(self.default_schedule, self.chosen)]),
            Stage("vector", [ApplySchedule(policy, expand_for(self.machine), sink or Sink()), Bufferize(policy)]),
        ]

    def lower(self, module: ModuleOp, stage: str) -> ModuleOp:
        return Compilation(module, self.pipeline()).run_to(stage).module

    @uncollected()
    @switching_often()
    def compile(self, module: ModuleOp, after: str = "ttir", types: Types | None = None) -> Image:
        """The module is at the stage ``after``. ``types`` are the program's, if passes have changed its arguments."""
        linker, (arguments, results) = Linker(self.machine), types or types_of(entries(module)[0])
        Compilation(module, self.pipeline(linker)).skip_to(after).run_to("vector")
        with assuming(assumptions_of(module).make_formal()):
            return linker.link(module, arguments, results)

    def text(self, module: ModuleOp, stage: str) -> str:
        if stage not in ("llvm", "asm"):
            return printed(self.lower(module, stage))
        with assuming(assumptions_of(self.lower(module, "vector")).make_formal()):
            text = Writer(self.machine).rest(module)
        return text if stage == "llvm" else assembly(text, self.machine)
