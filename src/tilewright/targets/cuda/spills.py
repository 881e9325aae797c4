"""The pass that replaces each schedule whose kernel spills registers, which can make it twenty times as slow."""

from collections.abc import Callable, Container, Iterable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from tilewright.errors import UnsupportedError, warn
from tilewright.ir import schedule
from tilewright.ir.diagnostics import blaming
from tilewright.ir.functions import functions
from tilewright.ir.passes import Pass
from tilewright.loops.choose_schedules import sequence_of
from tilewright.loops.flow_op import SCHEDULED_KERNELS
from tilewright.loops.kernel import FusedKernel, kernel_of
from tilewright.loops.plan import Plan, read_plan
from tilewright.targets.cuda.assembler import Assembler, usage_of
from tilewright.targets.cuda.image import Image

_MOST_STRAIN = 5


class AvoidSpills(Pass):
    """Assembles each kernel, and gives one that spills registers a schedule with smaller tiles."""

    name = "avoid-spills"
    takes = SCHEDULED_KERNELS
    assembler: Assembler
    bytecode: Callable[[str, FusedKernel, Plan], bytes]
    #: The default schedule under a ``strain``, each step of which halves its tiles.
    default: Callable[..., Iterable[Operation]]
    #: The fingerprints of the kernels whose schedules are not the default.
    chosen: Container[str]

    def _bytecode(self, sequence: schedule.Sequence, kernel: FusedKernel) -> bytes:
        with blaming(sequence.name, sequence.location):
            return self.bytecode(sequence.kernel.string_value(), kernel, read_plan(sequence, kernel))

    def apply(self, module: ModuleOp) -> None:
        kernels = {each.sym_name.data: kernel for each in functions(module) if (kernel := kernel_of(each))}
        sequences = {op.kernel.string_value(): op for op in module.ops if isinstance(op, schedule.Sequence)}
        strains = {name: -(op.fingerprint in self.chosen) for name, op in sequences.items() if name in kernels}
        while strains:
            cubins = self.assembler(self._bytecode(sequences[name], kernels[name]) for name in strains)
            spilling = (name for name, cubin in zip(strains, cubins, strict=True) if usage_of(cubin).spills)
            strains = {name: strains[name] + 1 for name in spilling if strains[name] < _MOST_STRAIN}
            for name, strain in strains.items():
                if not strain:
                    warn(f"the schedule for {name} spills registers, so the default is used")
                old, sequences[name] = (
                    sequences[name],
                    sequence_of(name, kernels[name], self.default(kernels[name], strain=strain)),
                )
                Rewriter.replace_op(old, sequences[name])


def require_no_spill(image: Image) -> None:
    if any(usage_of(kernel.cubin).spills for kernel in image.code):
        raise UnsupportedError("the schedule spills registers")
