"""The pass that gives each kernel a schedule: a user's, a tuned one, or the target's default."""

from collections.abc import Callable, Iterable
from dataclasses import field

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from tilewright.ir import schedule
from tilewright.ir.definition import decode
from tilewright.ir.diagnostics import blaming
from tilewright.ir.functions import functions, replace_function
from tilewright.ir.passes import Pass
from tilewright.loops.draft import Draft
from tilewright.loops.flow_op import KERNELS, SCHEDULED_KERNELS
from tilewright.loops.kernel import EXTENTS, FINGERPRINT, KNOBS, FusedKernel, extents, fingerprint, kernel_of
from tilewright.loops.knobs import values_of
from tilewright.loops.plan import Plan, is_packed_for, read_plan


def sequence_of(name: str, kernel: FusedKernel, ops: Iterable[Operation]) -> schedule.Sequence:
    return schedule.Sequence.of(name, ops, fingerprint=fingerprint(kernel), extents=extents(kernel))


def _knobs_of(procedure: func.FuncOp) -> schedule.Sequence:
    """For one that has been built with them already."""
    facts, draft = procedure.attributes, Draft()
    for name, listed in decode(facts[KNOBS]).items():
        value, *choices = decode(listed)
        draft.knob(name, value, choices)
    labels = {"fingerprint": decode(facts[FINGERPRINT]), "extents": decode(facts[EXTENTS])}
    return schedule.Sequence.of(procedure.sym_name.data, draft.ops, **labels)


def apply_schedules(module: ModuleOp, build: Callable[[str, FusedKernel, Plan], func.FuncOp]) -> None:
    """Replaces each kernel that has a schedule, and that schedule, by what is built of the two."""
    named = {function.sym_name.data: function for function in functions(module)}
    for sequence in [each for each in module.ops if isinstance(each, schedule.Sequence)]:
        name = sequence.kernel.string_value()
        with blaming(sequence.name, sequence.location):
            if name in named and KNOBS in named[name].attributes:
                if values_of(sequence) != values_of(_knobs_of(named[name])):
                    raise ValueError("cannot change a sparse kernel once it is loops; pass it to --schedule")
                module.body.block.detach_op(sequence)
                continue
            if name not in named or (kernel := kernel_of(named[name])) is None:
                raise ValueError(f"is for @{name}, which is not a kernel")
            plan = read_plan(sequence, kernel)
            if not is_packed_for(plan, kernel):
                raise ValueError("cannot change a panel's width once the kernel is fused; pass it to --schedule")
            built = build(name, kernel, plan)
        replace_function(named.pop(name), built)
        module.body.block.detach_op(sequence)


class ChooseSchedules(Pass):
    """Gives each kernel its schedule: by default, the one for the target's hardware."""

    name = "choose-schedules"
    takes = KERNELS
    gives = SCHEDULED_KERNELS
    default: Callable[[FusedKernel], Iterable[Operation]]
    chosen: schedule.Chosen = field(default_factory=dict)

    def apply(self, module: ModuleOp) -> None:
        for function in functions(module):
            if kernel := kernel_of(function):
                given = self.chosen.get(fingerprint(kernel)) if self.chosen else None
                ops = [op.clone() for op in given.body.block.ops] if given else self.default(kernel)
                module.body.block.insert_op_after(sequence_of(function.sym_name.data, kernel, ops), function)
            elif KNOBS in function.attributes:
                module.body.block.insert_op_after(_knobs_of(function), function)
