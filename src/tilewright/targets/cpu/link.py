"""Makes an `Image` of the vector stage: its machine code, and what the runtime must know to call it."""

import gc
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from xdsl.dialects import cf, func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from tilewright.dtypes import Size, Spec
from tilewright.graph.const_eval import entries_of
from tilewright.ir.definition import decode
from tilewright.ir.digest import DIGEST
from tilewright.ir.functions import MAIN, functions, is_entry, updates
from tilewright.ir.locations import main_path
from tilewright.ir.parameters.assumptions import in_force
from tilewright.ir.parameters.expression import parse
from tilewright.ir.parameters.sizes import size_of
from tilewright.ir.types import spec_of
from tilewright.loops.apply_schedule import Sink
from tilewright.loops.code import STATUS
from tilewright.loops.kernel import FLOPS
from tilewright.loops.sizes import in_example
from tilewright.runtime import cache
from tilewright.runtime.status import Status
from tilewright.targets.cpu.codegen import begin_object_code
from tilewright.targets.cpu.image import Formulas, Image, symbol
from tilewright.targets.cpu.llvm_function import LLVMModule
from tilewright.targets.cpu.machine import Machine
from tilewright.targets.cpu.support import support_code
from tilewright.targets.cpu.to_llvm import Writer
from tilewright.targets.describe import facts_of, formula_text, in_example_specs, shapes_of
from tilewright.targets.sizes import Shapes

_LINES_PER_COLLECTION, _MANY_CALLS = 2500, 32
_SYMBOL_DIGITS = 32


def _buffer_sizes(function: func.FuncOp, arguments: int) -> tuple[list[int], int]:
    *sizes, arena = (spec_of(buffer).bytes for buffer in function.args[arguments:])
    return list(map(in_example, sizes)), in_example(arena)


def _describe(module: ModuleOp, llvm: LLVMModule, arguments: list[Spec], results: list[Spec]) -> Image:
    """All but its code."""
    named = {each.sym_name.data: each for each in functions(module)}
    positions = {name: number for number, name in enumerate(llvm.tasks)}

    def kernels_in(name: str) -> list[str]:
        callees = [op.callee.string_value() for op in named[name].walk() if isinstance(op, func.CallOp)]
        return [kernel for callee in callees for kernel in ([callee] if callee in llvm.tasks else kernels_in(callee))]

    def largest(numbers: dict[str, Size], least: int) -> dict[str, int]:
        return {name: max([least, *(in_example(numbers[each]) for each in kernels_in(name))]) for name in public}

    def formulas(shapes: Shapes) -> Formulas:
        own = kernels_in(MAIN)
        flops = (decode(named[name].attributes[FLOPS]) for name in own if FLOPS in named[name].attributes)
        return Formulas(
            **vars(shapes),
            arena_bytes=formula_text(spec_of(named[MAIN].args[-1]).bytes),
            flops=formula_text(sum(flops)),
            tasks=sorted({formula_text(llvm.tasks[name]) for name in own}),
            scratch_bytes=sorted({formula_text(llvm.scratch_bytes[name]) for name in own}),
        )

    kernels, public = (
        [facts_of(named[name]) for name in llvm.tasks],
        [name for name, each in named.items() if is_entry(each)],
    )
    return Image(
        **vars(entries_of(module, in_example_specs(arguments), in_example_specs(results), _buffer_sizes)),
        code=(),
        support=support_code(),
        tasks=largest(llvm.tasks, 1),
        updates=[[result, position] for result, position in updates(named[MAIN]).items()],
        scratch_bytes=largest(llvm.scratch_bytes, 0),
        checks=llvm.checks,
        kernels=kernels,
        calls=[(positions[call.callee.string_value()], main_path(call.location)) for call in llvm.calls],
        flops=sum(kernels[positions[name]].flops for name in kernels_in(MAIN)),
        has_loops=any(isinstance(op, scf.WhileOp) for each in named.values() for op in each.body.block.ops),
        may_be_inexact=Status.INEXACT in llvm.statuses,
        formulas=formulas(shapes) if (shapes := shapes_of(arguments, results)) else None,
        sizes=[each.example for each in in_force().ranges.values()],
    )


class Linker(Sink):
    """Hands LLVM each kernel as soon as it is built, unless the cache has its code."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._writer, self._lines = machine, Writer(machine), 0
        self._worker = ThreadPoolExecutor(1)  # llvmlite takes one call at a time
        #: By their symbols.
        self._objects: dict[str, Callable[[], bytes]] = {}
        #: For those to keep in the cache: the symbol, and what a caller must know of the kernel.
        self._fresh: dict[str, tuple[str, bytes]] = {}
        #: That of the kernel that is being built.
        self._identity = ""

    def _identity_of(self, key: str) -> str:
        known = in_force()
        ranges = [(name, each.least, each.most) for name, each in known.ranges.items()]
        return f"{self._machine}\n{key}\n{ranges}\n{[each.text for each in (*known.conditions, *known.requirements)]}"

    def reuse(self, name: str, digest: str) -> bool:
        self._identity, written = self._identity_of(digest), self._writer.written
        if not (data := cache.KERNELS.fetch(self._identity)):
            return False
        facts, _, code = data.partition(b"\n")
        *sizes, statuses = json.loads(facts)
        written.tasks[name], written.scratch_bytes[name] = (size_of(parse(each, is_ours=True)) for each in sizes)
        written.statuses += statuses
        written.fallible.update([name] * bool(statuses))
        written.apart[name] = symbol(digest[:_SYMBOL_DIGITS])
        self._objects[written.apart[name]] = lambda: code
        return True

    def add(self, kernel: func.FuncOp) -> None:
        """It empties the kernel. Python gives little memory back, so a process keeps room for all that it ever held."""
        name, key, written = kernel.sym_name.data, decode(kernel.attributes[DIGEST]), self._writer.written
        # A message goes by its number in the program. And what was assumed on the way would not be assumed again.
        has_messages = any(isinstance(op, cf.AssertOp) and STATUS not in op.attributes for op in kernel.walk())
        is_shared, count = not has_messages and self._identity == self._identity_of(key), len(written.statuses)
        text = self._writer.kernel(kernel, exported := symbol(key[:_SYMBOL_DIGITS] if is_shared else name))
        self._objects[exported] = begin_object_code(text, self._machine, self._worker)
        if is_shared:
            facts = [
                formula_text(written.tasks[name]),
                formula_text(written.scratch_bytes[name]),
                written.statuses[count:],
            ]
            self._fresh[self._identity] = exported, json.dumps(facts).encode()
        kernel.body.add_block(Block([func.ReturnOp()], arg_types=kernel.body.detach_block(0).arg_types))
        self._lines += text.count("\n")
        if self._lines >= _LINES_PER_COLLECTION:
            self._lines = 0
            gc.collect(0)

    def link(self, module: ModuleOp, arguments: list[Spec], results: list[Spec]) -> Image:
        """The specs are those of the TTIR function, whose types are only bytes by now."""
        self._objects[""] = begin_object_code(self._writer.rest(module), self._machine, self._worker)
        image = _describe(module, self._writer.written, arguments, results)
        if len(image.calls) >= _MANY_CALLS:  # freeing a large program's IR takes about as long as its last piece
            self._writer = Writer(self._machine)
            module.body.detach_block(0)
            gc.collect(1)
        code = {exported: finish() for exported, finish in self._objects.items()}
        cache.KERNELS.store({key: facts + b"\n" + code[exported] for key, (exported, facts) in self._fresh.items()})
        return replace(image, code=tuple(code.values()))
