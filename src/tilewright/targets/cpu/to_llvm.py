"""Writes the vector stage as LLVM text: whole, or in pieces that compile apart."""

from collections.abc import Iterable
from typing import Any

from xdsl.dialects import func, memref, scf
from xdsl.dialects.builtin import ModuleOp

from tilewright.ir.functions import functions, is_entry, is_routine
from tilewright.loops.arena import ALIGNMENT
from tilewright.targets.cpu.image import symbol
from tilewright.targets.cpu.llvm_function import Function, LLVMModule, task_count
from tilewright.targets.cpu.machine import Machine
from tilewright.targets.cpu.support import DECLARATIONS

_INTERNAL, _KERNEL = "define internal ", "ptr %arguments, i64 %first, i64 %end, ptr %scratch, ptr %team"


def _global(op: Any) -> str:
    data = op.initial_value.data.data
    text = ("\\" + data.hex(" ")).replace(" ", "\\")
    return f'@{symbol(op.sym_name.data)} = private constant [{len(data)} x i8] c"{text}", align {ALIGNMENT}'


class Writer:
    """Writes a module a function at a time, so that LLVM can start on the first kernels while the others are built."""

    def __init__(self, machine: Machine) -> None:
        self.written, self._machine = LLVMModule(), machine
        self._declarations: dict[str, str] = {}
        self._definitions: dict[str, str] = {}
        self._taken = 0

    def add(self, function: func.FuncOp) -> None:
        name, result = function.sym_name.data, self.written
        if is_routine(function) or any(op.name == "cf.assert" for op in function.walk()):
            result.fallible.add(name)
        if is_routine(function):
            # Straight-line calls gain nothing from optimization, and there may be thousands.
            head = f"define void @{symbol(name)}(ptr %arguments, ptr %team) nounwind noinline optnone"
        else:
            loop = next(op for op in function.body.block.ops if isinstance(op, scf.ParallelOp))
            result.tasks[name] = task_count(loop)
            head = f"{_INTERNAL}void @{symbol(name)}({_KERNEL}) nounwind {self._machine.function_attributes}"
        self._definitions[name] = "\n".join([f"{head} {{", *Function(result, self._declarations).body(function), "}"])

    def _text(self, parts: Iterable[str]) -> str:
        head = f'target triple = "{self._machine.triple}"'
        return "\n\n".join([head, *parts, *self._declarations.values(), DECLARATIONS])

    def piece(self, fewest_lines: int) -> str | None:
        """The kernels since the last piece, as a module of their own, if they have so many lines."""
        fresh = list(self._definitions.values())[self._taken :]
        if sum(each.count("\n") for each in fresh) < fewest_lines:
            return None
        self._taken = len(self._definitions)
        return self._text(each.replace(_INTERNAL, "define ", 1) for each in fresh)

    def finish(self, module: ModuleOp) -> str:
        """Writes the rest, and gives what no piece has."""
        for function in sorted(functions(module), key=lambda each: (is_routine(each), is_entry(each))):
            if function.sym_name.data not in self._definitions:
                self.add(function)
        data = [_global(op) for op in module.ops if isinstance(op, memref.GlobalOp)]
        self.written.text = self._text([*data, *self._definitions.values()])
        elsewhere = (f"declare void @{symbol(name)}({_KERNEL})" for name in list(self._definitions)[: self._taken])
        return self._text([*data, *elsewhere, *list(self._definitions.values())[self._taken :]])


def to_llvm(module: ModuleOp, machine: Machine) -> LLVMModule:
    (writer := Writer(machine)).finish(module)
    return writer.written
