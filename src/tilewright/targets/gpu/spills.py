"""The pass that replaces each schedule whose kernel spills registers, which can make it twenty times as slow."""

from collections.abc import Callable, Container, Iterable, Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from tilewright.errors import warn
from tilewright.ir import schedule
from tilewright.ir.diagnostics import blaming
from tilewright.ir.functions import functions
from tilewright.ir.passes import Pass
from tilewright.loops.choose_schedules import sequence_of
from tilewright.loops.flow_op import SCHEDULED_KERNELS
from tilewright.loops.kernel import FusedKernel, kernel_of
from tilewright.loops.plan import Plan, read_plan

_MOST_STRAIN = 5


class AvoidSpills(Pass):
    """Compiles each kernel, and gives one that does not fit the registers a schedule with smaller tiles."""

    name = "avoid-spills"
    takes = SCHEDULED_KERNELS
    #: Takes each kernel's blocks, and says of each how it fails to fit, if it does.
    misfits: Callable[[list[func.FuncOp]], Sequence[str | None]]
    blocks: Callable[[str, FusedKernel, Plan], func.FuncOp]
    #: The default schedule under a ``strain``, each step of which halves its tiles.
    default: Callable[..., Iterable[Operation]]
    #: The fingerprints of the kernels whose schedules are not the default.
    chosen: Container[str]

    def _blocks(self, sequence: schedule.Sequence, kernel: FusedKernel) -> func.FuncOp:
        with blaming(sequence.name, sequence.location):
            return self.blocks(sequence.kernel.string_value(), kernel, read_plan(sequence, kernel))

    def apply(self, module: ModuleOp) -> None:
        kernels = {each.sym_name.data: kernel for each in functions(module) if (kernel := kernel_of(each))}
        sequences = {op.kernel.string_value(): op for op in module.ops if isinstance(op, schedule.Sequence)}
        strains = {name: -(op.fingerprint in self.chosen) for name, op in sequences.items() if name in kernels}
        while strains:
            found = self.misfits([self._blocks(sequences[name], kernels[name]) for name in strains])
            faults = {name: fault for name, fault in zip(strains, found, strict=True) if fault}
            for name in (name for name in faults if strains[name] == _MOST_STRAIN):
                warn(f"{name} {faults[name]} even with the smallest tiles, so it may be slow")
            strains = {name: strains[name] + 1 for name in faults if strains[name] < _MOST_STRAIN}
            for name, strain in strains.items():
                if not strain:
                    warn(f"the schedule for {name} {faults[name]}, so the default is used")
                old, sequences[name] = (
                    sequences[name],
                    sequence_of(name, kernels[name], self.default(kernels[name], strain=strain)),
                )
                Rewriter.replace_op(old, sequences[name])
