"""From a program as it was written to one that a card can run, and to MLIR text and back."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.utils.exceptions import ParseError, VerifyException

from tilewright.errors import InvalidIRError
from tilewright.ir import ttkernel
from tilewright.ir.passes import Compilation, Level, Pass, Stage
from tilewright.ir.text import TextParser
from tilewright.kernels import legality
from tilewright.kernels.configure import configure
from tilewright.kernels.split import split

_KERNEL = Level("a tile kernel", "ttkernel arith scf", is_verbatim=True)


class _KernelPass(Pass):
    takes = _KERNEL
    transform: ClassVar[Callable[[ttkernel.Op], object]]

    def apply(self, module: ModuleOp) -> None:
        for program in [op for op in module.ops if isinstance(op, ttkernel.Program)]:
            type(self).transform(program)


class CheckLegality(_KernelPass):
    """Refuses a tile kernel that breaks a rule of the language."""

    name, transform = "ttkernel-check", legality.check


class Split(_KernelPass):
    """Splits a tile kernel's single thread into a reader, a compute thread and a writer."""

    name, transform = "ttkernel-split", split


class Configure(_KernelPass):
    """Inserts the inits that each call of a tile kernel needs."""

    name, transform = "ttkernel-configure", configure


STAGES = [Stage("written", [CheckLegality()]), Stage("split", [Split()]), Stage("configured", [Configure()])]


def lowered(written: ttkernel.Op, stage: str = "configured", stages: Sequence[Stage] = STAGES) -> ttkernel.Op:
    module = Compilation(ModuleOp([program := written.clone()]), stages).run_to(stage).module
    return module.body.block.detach_op(program)  # type: ignore[return-value]


def unsplit(written: ttkernel.Op) -> ttkernel.Op:
    """With its inits. Only the simulator can run a single thread in this form."""
    return lowered(written, stages=STAGES[-1:])


def parse(text: str) -> ttkernel.Op:
    context = Context()
    for dialect in (Builtin, scf.Scf, arith.Arith, ttkernel.dialect()):
        context.load_dialect(dialect)
    try:
        (program := TextParser(context, text, "<kernel>").parse_op()).verify()
    except (ParseError, VerifyException) as error:
        raise InvalidIRError(str(error)) from None
    if not isinstance(program, ttkernel.Program):
        raise InvalidIRError(f"expected a ttkernel.program, not {program.name}")
    return program
