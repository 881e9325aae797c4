"""The compiler, top to bottom: each stage, the passes that lead to it, and the dialects that are legal there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from types import MappingProxyType
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument
from xdsl.passes import ModulePass

from tilewright.errors import InvalidIRError, OptionError, UnsupportedError
from tilewright.graph.const_eval import ConstEval
from tilewright.graph.decompose import DECOMPOSITIONS, Decompose
from tilewright.graph.fold import FoldConstants
from tilewright.graph.hoist import Hoist
from tilewright.graph.layers import ShareLayers
from tilewright.graph.mesh.partition import Partition
from tilewright.graph.mesh.unroll import UnrollMesh
from tilewright.graph.recognise import Recognise
from tilewright.graph.simplify import Simplify
from tilewright.ir.diagnostics import blaming, diagnostic
from tilewright.ir.functions import entries, is_blank, returned
from tilewright.ir.host import WeightGradient
from tilewright.ir.locations import at
from tilewright.ir.parameters.assumptions import assuming
from tilewright.ir.parameters.dialect import PARAM_OPS, assumptions_of, declared, without_declarations
from tilewright.ir.schedule import Chosen
from tilewright.ir.spelling import as_tt_mlir_spells_it
from tilewright.ir.text import to_text
from tilewright.ir.types import spec_of
from tilewright.loops.apply_schedule import ApplySchedule
from tilewright.loops.bufferize import Bufferize
from tilewright.loops.fuse import Fuse
from tilewright.loops.lower.table import LOWERINGS
from tilewright.loops.to_linalg import ToLinalg
from tilewright.options import CARD_STAGES, PASSES, STAGES, Options
from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Executable
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.memory import uncollected
from tilewright.targets.cpu.codegen import assembly
from tilewright.targets.cpu.image import Image
from tilewright.targets.cpu.link import Linker
from tilewright.targets.cpu.machine import Machine, host
from tilewright.targets.cpu.schedules import ChooseSchedules
from tilewright.targets.cpu.to_llvm import to_llvm
from tilewright.targets.cpu.vector_math import expand
from tilewright.targets.tenstorrent.choices import MarkNamed
from tilewright.targets.tenstorrent.exact import KeepExact
from tilewright.targets.tenstorrent.exact.attention import UnfuseBiasedAttention
from tilewright.targets.tenstorrent.legalize import Legalize
from tilewright.targets.tenstorrent.limits import refusals
from tilewright.targets.tenstorrent.lower import ToTTNN
from tilewright.targets.tenstorrent.memory.apply import PlanMemory
from tilewright.targets.tenstorrent.memory.budget import Recompute
from tilewright.targets.tenstorrent.memory.checker import CheckPlan
from tilewright.targets.tenstorrent.memory.lifetimes import Deallocate, is_upload
from tilewright.targets.tenstorrent.memory.pins import PinLayouts
from tilewright.targets.tenstorrent.splitting import SplitWindows


class Stage(NamedTuple):
    name: str
    passes: list[ModulePass]
    dialects: str


_DEFAULTS: Chosen = MappingProxyType({})
_DYNAMIC = "its shapes are dynamic, and of the passes only simplify and recognise take those"
_TTIR = "ttir host scf tensor arith"
_TTNN = f"ttnn {_TTIR}"
_LOOPS = "arith math cf scf memref"
_LINALG = f"linalg tensor affine bufferization {_LOOPS}"


def _graph_passes() -> list[ModulePass]:
    return [Simplify(), FoldConstants(_evaluate), Recognise()]


def cpu_pipeline(
    machine: Machine, chosen: Chosen = _DEFAULTS, *, winograd: bool = False, layered: bool = False
) -> list[Stage]:
    """``layered`` compiles a deep model sooner, and fuses nothing from one layer into the next."""
    # A blank that was kept would be copied at each call, which takes longer than filling one.
    once = ConstEval(lambda op: isinstance(op, func.CallOp) and not is_blank(op))
    return [
        Stage("ttir", [], _TTIR),
        Stage("optimized", [UnrollMesh(), *_graph_passes()], _TTIR),
        Stage("linalg", [Decompose((WeightGradient,)), *[ShareLayers()] * layered, ToLinalg(winograd)], _LINALG),
        Stage("fused", [Fuse(machine.panel_width, chosen), once], _LINALG),
        Stage("schedule", [ChooseSchedules(machine, chosen)], f"schedule param {_LINALG}"),
        Stage("vector", [ApplySchedule(expand), Bufferize()], f"vector {_LOOPS}"),
    ]


def _fusion(options: Options) -> list[ModulePass]:
    if not options.fuse_kernels or options.chip is None:
        return []
    from tilewright.targets.tenstorrent.fusion import (
        FuseKernels,  # it brings in the kernel language, which is slow to import
    )

    return [FuseKernels(options.chip)]


def card_pipeline(options: Options, written: int = 0) -> list[Stage]:
    """The last ``written`` results are new values of arguments."""
    chip, const_eval = options.chip, options.const_eval or "host"
    assert chip is not None
    shared = [Partition(options.mesh_shape, options.shard), Simplify()] if options.shard else []
    legal = [UnfuseBiasedAttention(), Legalize(), KeepExact(chip, written), SplitWindows(options)]
    once = ConstEval(bool, is_upload if const_eval == "off" else bool)
    return [
        Stage("ttir", [], _TTIR),
        Stage("optimized", [MarkNamed(options), *_graph_passes(), *shared], _TTIR),
        Stage("hoisted", [*legal, Hoist(partial(refusals, chip), const_eval)], _TTIR),
        Stage("unplanned", [ToTTNN(options), once, *_fusion(options), Recompute(chip)], _TTNN),
        Stage(
            "ttnn",
            [PinLayouts(options), PlanMemory(options), Deallocate(), CheckPlan(options)],
            _TTNN,
        ),
    ]


_compiling = ForkSafeLock()  # expressions are interned in one table


@contextmanager
def exclusively() -> Iterator[None]:
    with _compiling, uncollected():
        yield


def _lower(module: ModuleOp, stages: list[Stage]) -> None:
    if any(isinstance(op, PARAM_OPS) for op in module.ops):
        raise UnsupportedError(_DYNAMIC)
    for stage in stages:
        for each in stage.passes:
            each.apply(Context(), module)
        legal = {"builtin", "func", *stage.dialects.split()}
        for op in module.walk():
            if op.name.partition(".")[0] not in legal:
                raise InvalidIRError(f"{op.name}{at(op.location)} is not legal in the stage {stage.name}")


def _compile(module: ModuleOp, machine: Machine, stages: list[Stage]) -> Image:
    arguments, results = (list(map(spec_of, values(entries(module)[0]))) for values in (attrgetter("args"), returned))
    *earlier, last = stages
    linker = Linker(machine)
    _lower(module, [*earlier, last._replace(passes=[ApplySchedule(expand, linker.add), *last.passes[1:]])])
    return linker.link(module, arguments, results)


def _evaluate(module: ModuleOp) -> Sequence[Array]:
    """Constants are folded by the code that would have computed them, so the two cannot differ."""
    stages = [stage for stage in cpu_pipeline(host()) if stage.name != "optimized"]
    return Executable(_compile(module, host(), stages), threads=1)({}, {})


def compile_module(module: ModuleOp, machine: Machine, chosen: Chosen = _DEFAULTS, **how: bool) -> Image:
    """Machine code for a TTIR module, which is used up."""
    with exclusively():
        return _compile(module, machine, cpu_pipeline(machine, chosen, **how))


def optimized_once(parametric: ModuleOp) -> ModuleOp:
    """A copy after the graph's passes that need no sizes. What they take for granted joins its assumptions."""
    with exclusively(), assuming(assumptions_of(module := parametric.clone())) as assumptions:
        _lower(without_declarations(module), [Stage("optimized", [Simplify(), Recognise()], _TTIR)])
    return declared(module, assumptions)


def scheduled(module: ModuleOp, machine: Machine, chosen: Chosen, *, layered: bool = False) -> ModuleOp:
    """Turns a TTIR module into kernels and their schedules."""
    with exclusively():
        _lower(module, cpu_pipeline(machine, chosen, winograd=True, layered=layered)[:-1])
    return module


def compile_scheduled(module: ModuleOp, machine: Machine) -> Image:
    with exclusively():
        return _compile(module, machine, cpu_pipeline(machine)[-1:])


def lower_for_card(module: ModuleOp, options: Options, last: str = "ttnn", written: int = 0) -> ModuleOp:
    """Turns a TTIR module into what it is at that stage."""
    with exclusively():
        _lower(module, card_pipeline(options, written)[: CARD_STAGES.index(last) + 1])
    return module


def planned(unplanned: ModuleOp, options: Options) -> ModuleOp:
    """A copy of the module, taken through the last stage. A user's policy may run in it, so it takes no lock."""
    _lower(module := unplanned.clone(), card_pipeline(options)[-1:])
    return module


def run_pass(name: str, module: ModuleOp) -> None:
    """Runs one pass of this machine's pipeline, which must come at the stage that the module is in."""
    stages = cpu_pipeline(host())
    number, found = next((n, each) for n, stage in enumerate(stages) for each in stage.passes if each.name == name)
    legal = {"builtin", "func", "param", *stages[number - 1].dialects.split(), *stages[number].dialects.split()}
    legal -= {"linalg", "memref"} if "ttir" in legal else {"linalg", "schedule"} if name == Bufferize.name else set()
    for op in module.walk():
        undecomposed = name == ToLinalg.name and type(op) in DECOMPOSITIONS and type(op) not in LOWERINGS
        bufferized = op.name == "memref.view" and isinstance(op.operands[0], BlockArgument)
        if op.name.partition(".")[0] not in legal or undecomposed or bufferized:
            hint = f"  hint: the passes come in this order: {', '.join(PASSES)}"
            raise diagnostic(InvalidIRError, op.location, f"the pass {name} does not take {op.name}\n{hint}")
    with (
        exclusively(),
        blaming(f"the input of the pass {name}", module.location),
        assuming(assumptions_of(module)) as assumed,
    ):
        if assumed.ranges and name not in (Simplify.name, Recognise.name):
            raise UnsupportedError(_DYNAMIC)
        found.apply(Context(), module)
    if assumed.ranges:
        declared(module, assumed)


def printed(module: ModuleOp, *, generic: bool = False) -> str:
    """The module, which is used up, as other tools read it."""
    with assuming(assumptions_of(module)):
        return to_text(as_tt_mlir_spells_it(module), generic=generic)


def stage_text(
    module: ModuleOp,
    stage: str,
    machine: Machine,
    chosen: Chosen = _DEFAULTS,
    *,
    winograd: bool = True,
    layered: bool = False,
) -> str:
    """A TTIR module, which is used up, as it is at a later stage."""
    if stage not in STAGES:
        raise OptionError(f"there is no stage {stage!r}; the stages are: {', '.join(STAGES)}")
    with exclusively():
        _lower(module, cpu_pipeline(machine, chosen, winograd=winograd, layered=layered)[: STAGES.index(stage) + 1])
        if stage not in ("llvm", "asm"):
            return printed(module)
        text = to_llvm(module, machine).text
        return text if stage == "llvm" else assembly(text, machine)
