"""A card's pipeline, from TTIR to calls of ttnn whose memory is planned."""

from collections.abc import Sequence
from functools import partial

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from tilewright.errors import Error
from tilewright.graph.algebra import algebra_passes
from tilewright.graph.algebra.costs import alone
from tilewright.graph.const_eval import ConstEval
from tilewright.graph.hoist import Hoist
from tilewright.graph.mesh.partition import Partition
from tilewright.graph.simplify import Simplify
from tilewright.graph.unroll_scans import UnrollScans
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import entries
from tilewright.ir.passes import Compilation, Pass, Stage
from tilewright.ir.ttnn import TTNN_CALLS
from tilewright.targets.cpu.host import graph_passes
from tilewright.targets.tenstorrent.choices import MarkNamed
from tilewright.targets.tenstorrent.cost import host_seconds, op_seconds, total_seconds
from tilewright.targets.tenstorrent.demands import Refusal, site_of
from tilewright.targets.tenstorrent.demands.table import DEMANDS
from tilewright.targets.tenstorrent.exact import KeepExact, UnfuseBiasedAttention
from tilewright.targets.tenstorrent.legalize import Legalize
from tilewright.targets.tenstorrent.limits import refusals
from tilewright.targets.tenstorrent.lower import ToTTNN
from tilewright.targets.tenstorrent.memory.apply import PlanMemory
from tilewright.targets.tenstorrent.memory.budget import Recompute
from tilewright.targets.tenstorrent.memory.checker import CheckPlan
from tilewright.targets.tenstorrent.memory.lifetimes import Deallocate, is_upload
from tilewright.targets.tenstorrent.memory.pins import PinLayouts
from tilewright.targets.tenstorrent.options import CardOptions
from tilewright.targets.tenstorrent.simulate import Simulate
from tilewright.targets.tenstorrent.splitting import SplitWindows


class CardConstEval(ConstEval):
    """Moves the work on the weights alone, and their uploads, to functions of their own, which run once."""

    name = "ttnn-const-eval"
    takes = TTNN_CALLS
    only_uploads: bool

    def may_move(self, op: Operation) -> bool:
        return not self.only_uploads or is_upload(op)


class FuseKernels(Pass):
    """Generates a kernel for each chain of elementwise ops."""

    name = "fuse-kernels"
    takes = TTNN_CALLS
    options: CardOptions

    def apply(self, module: ModuleOp) -> None:
        from tilewright.targets.tenstorrent.fusion import fuse_chains  # the kernel language is slow to import

        fuse_chains(entries(module)[0].body.block, self.options.chip)


def _op_seconds(options: CardOptions, op: TableOp, is_fixed: Sequence[bool]) -> float:
    """Of the launches that it becomes, with its tensors in DRAM, or else of its turn on the host."""
    try:
        module = Compilation(alone(op, is_fixed), pipeline(options)).skip_to("optimized").run_to("unplanned").module
        ops = list(entries(module)[0].body.block.ops)
        on_card = (site_of(each, options.chip) for each in ops if type(each) in DEMANDS)  # type: ignore[arg-type]
        launches = [each for site in on_card for each in site.kernels()]
    except (Error, Refusal):
        return op_seconds(op)
    on_host = sum(host_seconds(each) for each in ops if isinstance(each, func.CallOp))
    counted = [each for each in launches if on_host or not each.is_transfer]
    return total_seconds(counted, options.chip, traced=options.trace) + on_host


def pipeline(options: CardOptions, written: int = 0) -> list[Stage]:
    """The last ``written`` results are new values of arguments."""
    chip, is_shared = options.chip, bool(options.shard)
    sharing = Partition(options.mesh_shape, options.shard, enabled=is_shared), Simplify(enabled=is_shared)
    legal = UnfuseBiasedAttention(), Legalize(), KeepExact(chip, written), SplitWindows(options)
    once, fusion = CardConstEval(options.const_eval == "off"), FuseKernels(options, enabled=options.fuse_kernels)
    return [
        Stage("ttir"),
        Stage(
            "optimized",
            [
                *algebra_passes(options, partial(_op_seconds, options)),
                UnrollScans(),
                MarkNamed(options),
                *graph_passes(),
                *sharing,
            ],
        ),
        Stage("hoisted", [*legal, Hoist(partial(refusals, chip), options.const_eval)]),
        Stage("unplanned", [ToTTNN(options), once, fusion, Recompute(chip)]),
        Stage("ttnn", [PinLayouts(options), PlanMemory(options), Deallocate(), CheckPlan(options)]),
        Stage("simulated", [Simulate()]),
    ]


def plan_memory(unplanned: ModuleOp, options: CardOptions) -> ModuleOp:
    """Gives a copy of the module at the stage ``ttnn``."""
    return Compilation(unplanned.clone(), pipeline(options)).skip_to("unplanned").run_to("ttnn").module
