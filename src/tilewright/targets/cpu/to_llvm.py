"""Writes the vector stage as LLVM text: whole, or with kernels in modules of their own."""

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

_KERNEL = "ptr %arguments, i64 %first, i64 %end, ptr %scratch, ptr %team"


def _global(op: Any) -> str:
    data = op.initial_value.data.data
    text = ("\\" + data.hex(" ")).replace(" ", "\\")
    return f'@{symbol(op.sym_name.data)} = private constant [{len(data)} x i8] c"{text}", align {ALIGNMENT}'


class Writer:
    """Writes a module a function at a time, so that LLVM can start on the first kernels while the others are built."""

    def __init__(self, machine: Machine) -> None:
        self.written, self._machine = LLVMModule(), machine

    def _definition(self, function: func.FuncOp, declarations: dict[str, str]) -> str:
        name, result = function.sym_name.data, self.written
        if is_routine(function) or any(op.name == "cf.assert" for op in function.walk()):
            result.fallible.add(name)
        if is_routine(function):
            # Straight-line calls gain nothing from optimization, and there may be thousands.
            head = f"define void @{symbol(name)}(ptr %arguments, ptr %team) nounwind noinline optnone"
        else:
            loop = next(op for op in function.body.block.ops if isinstance(op, scf.ParallelOp))
            result.tasks[name], linkage = task_count(loop), "internal " * (name not in result.apart)
            head = (
                f"define {linkage}void @{result.symbol(name)}({_KERNEL}) nounwind {self._machine.function_attributes}"
            )
        return "\n".join([f"{head} {{", *Function(result, declarations).body(function), "}"])

    def _text(self, functions: Iterable[func.FuncOp], before: Iterable[str] = ()) -> str:
        declarations: dict[str, str] = {}
        definitions = [self._definition(function, declarations) for function in functions]
        head = f'target triple = "{self._machine.triple}"'
        return "\n\n".join([head, *before, *definitions, *declarations.values(), DECLARATIONS])

    def kernel(self, function: func.FuncOp, exported: str) -> str:
        """A module that holds only that kernel, under that symbol."""
        self.written.apart[function.sym_name.data] = exported
        return self._text([function])

    def rest(self, module: ModuleOp) -> str:
        """All but the kernels that are apart."""
        apart = self.written.apart
        own = (each for each in functions(module) if each.sym_name.data not in apart)
        data = [_global(op) for op in module.ops if isinstance(op, memref.GlobalOp)]
        elsewhere = [f"declare void @{each}({_KERNEL})" for each in dict.fromkeys(apart.values())]
        return self._text(sorted(own, key=lambda each: (is_routine(each), is_entry(each))), data + elsewhere)
