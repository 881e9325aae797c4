"""Makes an `Image` of the vector stage: its machine code, and what the runtime must know to call it."""

import gc
import hashlib
import re
from collections.abc import Callable
from dataclasses import replace

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from tilewright.dtypes import Spec
from tilewright.graph.const_eval import PREPARED_BY, RESULT, SOURCES
from tilewright.ir.definition import TEXT, decode
from tilewright.ir.functions import MAIN, functions, tags_of, updates
from tilewright.ir.locations import main_path
from tilewright.ir.types import spec_of
from tilewright.loops.fuse import SUPERSEDED
from tilewright.loops.kernel import BYTES, EXTENTS, FINGERPRINT, FLOPS
from tilewright.targets.cpu.codegen import begin_object_code
from tilewright.targets.cpu.image import Entry, Image, Kernel, Preparation
from tilewright.targets.cpu.llvm_function import LLVMModule, symbol
from tilewright.targets.cpu.machine import Machine
from tilewright.targets.cpu.support import support_code
from tilewright.targets.cpu.to_llvm import Writer

_PIECE_LINES = 2500  # each piece costs LLVM a few milliseconds more
_DEFINITION = re.compile(r"^define [^@]*@(tw\.\w+)(.*?)^}|^@(tw\.\w+)(.*?)$", re.MULTILINE | re.DOTALL)
_CALL_NUMBER = re.compile(r"(@tw_run.*), i64 \d+")
_USE = re.compile(r"@(tw\.\w+)")


def _fingerprints(text: str) -> dict[str, str]:
    """A digest of each function that is the same in any program, whatever its kernels are named there."""
    digests: dict[str, str] = {}
    for name, body, constant, data in _DEFINITION.findall(text):
        spelled = _USE.sub(lambda use: digests[use[1]], _CALL_NUMBER.sub(r"\1", body) or data)
        digests[name or constant] = hashlib.sha256(spelled.encode()).hexdigest()
    return digests


def _described(module: ModuleOp, llvm: LLVMModule, arguments: list[Spec], results: list[Spec]) -> Image:
    """All but its code."""
    digests, named = _fingerprints(llvm.text), {function.sym_name.data: function for function in functions(module)}

    def kernels(name: str) -> list[str]:
        callees = [op.callee.string_value() for op in named[name].walk() if isinstance(op, func.CallOp)]
        return [kernel for callee in callees for kernel in ([callee] if callee in llvm.tasks else kernels(callee))]

    def entry(name: str, count: int) -> Entry:
        *sizes, arena = (spec_of(argument).bytes for argument in named[name].args)
        callees = kernels(name)
        tasks = max((llvm.tasks[callee] for callee in callees), default=1)
        flops = sum(decode(named[callee].attributes[FLOPS]) for callee in callees if FLOPS in named[callee].attributes)
        return Entry(symbol(name), digests[symbol(name)], sizes[count:], arena, tasks, flops)

    def described(name: str) -> Kernel:
        facts = {key: decode(value) for key, value in named[name].attributes.items()}
        moved = facts.get(BYTES) or sum(spec_of(argument).bytes for argument in named[name].args)
        return Kernel(name, facts.get(FINGERPRINT, ""), facts.get(EXTENTS, ""), facts.get(FLOPS, 0), moved)

    main, positions = named[MAIN], {name: position for position, name in enumerate(llvm.tasks)}
    count = len(main.args) - len(results) - 1
    preparations: dict[tuple[str, tuple[int, ...]], Preparation] = {}
    for position, tag in enumerate(tags_of(main)):
        if PREPARED_BY in tag:
            name, sources = tag[PREPARED_BY].string_value(), decode(tag[SOURCES])  # type: ignore[attr-defined]
            if (name, sources) not in preparations:
                preparations[name, sources] = Preparation(entry(name, len(sources)), list(sources), [])
            preparations[name, sources].targets.append([position, decode(tag[RESULT])])
    return Image(
        code=(),
        support=support_code(),
        main=entry(MAIN, count),
        used=[bool(argument.first_use) for argument in main.args[:count]],
        arguments=arguments,
        results=results,
        updates=[[result, position] for result, position in updates(main).items()],
        preparations=list(preparations.values()),
        scratch_bytes=llvm.scratch_bytes,
        checks=llvm.checks,
        kernels=(listed := list(map(described, llvm.tasks))),
        calls=[(positions[call.callee.string_value()], main_path(call.location)) for call in llvm.calls],
        fingerprints=[each.fingerprint for each in listed]
        + decode(module.attributes.get(SUPERSEDED, TEXT.encode(""))).split(),
        has_loops=any(isinstance(op, scf.WhileOp) for each in named.values() for op in each.body.block.ops),
    )


class Linker:
    """Hands LLVM each piece of a program as soon as its kernels are built."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._writer = machine, Writer(machine)
        self._pieces: list[Callable[[], bytes]] = []

    def add(self, kernel: func.FuncOp) -> None:
        """It empties the kernel. Python gives little memory back, so a process keeps room for all that it ever held."""
        self._writer.add(kernel)
        kernel.body.add_block(Block([func.ReturnOp()], arg_types=kernel.body.detach_block(0).arg_types))
        if text := self._writer.piece(_PIECE_LINES):
            self._pieces.append(begin_object_code(text, self._machine))
            gc.collect(0)

    def link(self, module: ModuleOp, arguments: list[Spec], results: list[Spec]) -> Image:
        """It empties the module. The specs are those of the TTIR function, whose types are only bytes by now."""
        rest = self._writer.finish(module)
        image = _described(module, self._writer.written, arguments, results)
        self._pieces.append(begin_object_code(rest, self._machine))
        if self._pieces[1:]:  # freeing a large program's IR takes about as long as its last piece
            self._writer = Writer(self._machine)
            module.body.detach_block(0)
            gc.collect(1)
        return replace(image, code=tuple(piece() for piece in self._pieces))
