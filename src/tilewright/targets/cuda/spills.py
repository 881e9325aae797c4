"""The pass that replaces each schedule whose kernel spills registers, which can make it twenty times as slow."""

from collections.abc import Callable, Container, Iterable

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
from tilewright.targets.cuda.assembler import Assembler, spills
from tilewright.targets.cuda.image import Kernel

_MOST_STRAIN = 5


class AvoidSpills(Pass):
    """Assembles each kernel, and gives one that spills registers a schedule with smaller tiles."""

    name = "avoid-spills"
    takes = SCHEDULED_KERNELS
    assembler: Assembler
    code: Callable[[str, FusedKernel, Plan], Kernel]
    #: The default schedule under a ``strain``, each step of which halves its tiles.
    default: Callable[..., Iterable[Operation]]
    #: The fingerprints of the kernels whose schedules are not the default.
    chosen: Container[str]

    def _code(self, sequence: schedule.Sequence, kernel: FusedKernel) -> Kernel:
        with blaming(sequence.name, sequence.location):
            return self.code(sequence.kernel.string_value(), kernel, read_plan(sequence, kernel))

    def apply(self, module: ModuleOp) -> None:
        kernels = {each.sym_name.data: kernel for each in functions(module) if (kernel := kernel_of(each))}
        sequences = {op.kernel.string_value(): op for op in module.ops if isinstance(op, schedule.Sequence)}
        strains = {name: -(op.fingerprint in self.chosen) for name, op in sequences.items() if name in kernels}
        while strains:
            assembled = self.assembler(self._code(sequences[name], kernels[name]) for name in strains)
            spilling = [name for name, each in zip(strains, assembled, strict=True) if spills(each)]
            for name in (name for name in spilling if strains[name] == _MOST_STRAIN):
                warn(f"{name} spills registers even with the smallest tiles, so it may be slow")
            strains = {name: strains[name] + 1 for name in spilling if strains[name] < _MOST_STRAIN}
            for name, strain in strains.items():
                if not strain:
                    warn(f"the schedule for {name} spills registers, so the default is used")
                old, sequences[name] = (
                    sequences[name],
                    sequence_of(name, kernels[name], self.default(kernels[name], strain=strain)),
                )
                Rewriter.replace_op(old, sequences[name])
