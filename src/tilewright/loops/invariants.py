"""Moves the kernels that give the same result in every iteration out of a loop, such as the packing of a weight.

They go to the function that calls the loop. From there an outer loop's turn, or const-eval, may move them further.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation

from tilewright.ir.functions import functions, is_entry, is_routine, loop_body_tags, replace_function, tags_of, updates
from tilewright.ir.passes import Pass
from tilewright.loops.calls import CallWriter
from tilewright.loops.expr import Storage, Window
from tilewright.loops.flow_op import KERNELS, flow_of
from tilewright.loops.kernel import CHECKS, FINGERPRINT
from tilewright.loops.lower.control import loop_function
from tilewright.loops.nest import Call, Flow, Step


def _control(function: func.FuncOp) -> Operation | None:
    return next((op for op in function.body.block.ops if isinstance(op, scf.WhileOp | scf.IndexSwitchOp)), None)


def _callees(op: Operation) -> list[str]:
    return [each.callee.string_value() for each in op.walk() if isinstance(each, func.CallOp)]


def _split(flow: Flow, unchanging: set[Storage], named: Mapping[str, func.FuncOp]) -> tuple[list[Call], list[Call]]:
    """The calls of a body that can run before the loop, and the rest.

    A kernel that may fail stays, since the loop may not run at all. So does one whose result is to be overwritten.
    """
    calls = [step for step in flow.steps if isinstance(step, Call)]
    known = unchanging | set(flow.constants)
    written = {call.operands[position].storage for call in calls for position in updates(named[call.callee]).values()}
    written |= {array.storage for array in flow.results}
    moved, kept = list[Call](), list[Call]()
    for call in calls:
        facts = named[call.callee].attributes
        is_safe = FINGERPRINT in facts and CHECKS not in facts
        if is_safe and known.issuperset(call.reads) and written.isdisjoint(call.results):
            known.update(call.results)
            moved.append(call)
        else:
            kept.append(call)
    return moved, kept


def _needed(flow: Flow) -> set[Storage]:
    return {*(storage for step in flow.steps for storage in step.reads), *(array.storage for array in flow.results)}


def _with_prologue(call: Call, prologue: Flow) -> list[Step]:
    """The calls that were moved, on the caller's storages, and then the loop's on what they give."""
    renamed = {array.storage: operand for array, operand in zip(prologue.arguments, call.operands, strict=True)}
    renamed |= {storage: storage.whole for storage in prologue.constants}

    def window(old: Window) -> Window:
        storage, start, _ = renamed.setdefault(old.storage, Storage(old.storage.size, old.storage.dtype).whole)
        return Window(storage, start + old.start, old.size)

    def copy(step: Step) -> Call:
        assert isinstance(step, Call)
        results = tuple(window(storage.whole).storage for storage in step.results)
        return replace(step, operands=tuple(map(window, step.operands)), results=results)

    passed = tuple(window(array.storage.whole) for array in prologue.results)
    return [*map(copy, prologue.steps), replace(call, operands=passed)]


@dataclass(frozen=True)
class _Hoisting:
    named: dict[str, func.FuncOp]
    #: For each loop that has lost kernels: those, from the arguments that it took to the ones that it now takes.
    prologues: dict[str, Flow]

    def _install(self, new: func.FuncOp) -> func.FuncOp:
        replace_function(self.named[new.sym_name.data], new)
        self.named[new.sym_name.data] = new
        return new

    def _rewrite(self, function: func.FuncOp, flow: Flow, tags: Sequence[Mapping[str, Attribute]]) -> func.FuncOp:
        return self._install(CallWriter(flow).function(function.sym_name.data, public=is_entry(function), tags=tags))

    def _loop(self, name: str, op: scf.WhileOp, parts: Sequence[str]) -> None:
        condition, body = (self.named[each] for each in parts)
        test, whole, count = flow_of(condition), flow_of(body), len(op.results)
        moved, kept = _split(whole, {array.storage for array in whole.arguments[count:]}, self.named)
        if not moved:
            return
        rest = replace(whole, steps=kept)
        needed = _needed(test) | _needed(rest)
        # An argument that only the moved kernels read is dropped, so that no weight is kept beside its packed copy.
        pairs = list(zip(test.arguments, whole.arguments, strict=True))
        pairs[count:] = [pair for pair in pairs[count:] if any(array.storage in needed for array in pair)]
        pairs += [(storage.flat, storage.flat) for call in moved for storage in call.results if storage in needed]
        tested, taken = zip(*pairs, strict=True)
        condition = self._rewrite(condition, replace(test, arguments=tested), [])
        body = self._rewrite(body, replace(rest, arguments=taken), loop_body_tags(count, len(taken)))
        self._install(loop_function(name, op, condition, body))
        self.prologues[name] = replace(whole, steps=moved, results=taken)

    def _caller(self, function: func.FuncOp) -> None:
        flow, steps = flow_of(function), list[Step]()
        constants = dict(flow.constants)
        for step in flow.steps:
            if isinstance(step, Call) and step.callee in self.prologues:
                steps += _with_prologue(step, self.prologues[step.callee])
                constants |= self.prologues[step.callee].constants
            else:
                steps.append(step)
        self._rewrite(function, replace(flow, steps=steps, constants=constants), tags_of(function))

    def visit(self, name: str) -> None:
        """Each subroutine has one caller, and is done before it."""
        function = self.named[name]
        callees, control = [each for each in _callees(function) if is_routine(self.named[each])], _control(function)
        for callee in callees:
            self.visit(callee)
        if isinstance(control, scf.WhileOp):
            self._loop(name, control, callees)
        elif not self.prologues.keys().isdisjoint(callees):
            self._caller(function)


class HoistInvariants(Pass):
    """Moves the kernels that are the same in every iteration out of their loops."""

    name = "hoist-invariants"
    takes = KERNELS

    def apply(self, module: ModuleOp) -> None:
        hoisting = _Hoisting({function.sym_name.data: function for function in functions(module)}, {})
        for function in filter(is_entry, functions(module)):
            hoisting.visit(function.sym_name.data)
