"""A kernel's loads and stores in SPIR-V: its bindings, its push constants and its shared memory.

The push constants are the number of the dispatch's first block, then the sizes that come at run time, and then, if the
device wants its bindings aligned further than our buffers are, a byte for each buffer with its start in its binding.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerType, VectorType, f32, i1, i32
from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue

from tilewright.errors import UnsupportedError
from tilewright.ir import thread
from tilewright.ir.block import ALIGNMENT
from tilewright.ir.definition import decode, settings_of
from tilewright.ir.types import spec_of
from tilewright.loops.kernel import OVERWRITES
from tilewright.loops.scopes import Values
from tilewright.loops.threads.placement import place_shared
from tilewright.targets.vulkan.features import Features
from tilewright.targets.vulkan.spirv import dialect
from tilewright.targets.vulkan.spirv.builder import ModuleBuilder

_ATOMICS = {
    "addi": "IAdd",
    "maxsi": "SMax",
    "minsi": "SMin",
    "maxui": "UMax",
    "minui": "UMin",
    "ori": "Or",
    "andi": "And",
}
MOST_PUSHED = 32  # words, on any device


class Bindings:
    def __init__(self, kernel: func.FuncOp, code: ModuleBuilder, features: Features, sizes: Sequence[str]) -> None:
        self._code, self._features, self._sizes = code, features, sizes
        self._is_shifted = features.alignment > ALIGNMENT
        self._pushed = 1 + len(sizes) + -(-len(kernel.args) // 4) * self._is_shifted
        #: For each buffer, how many bindings it takes.
        self.pieces = [self._count(spec_of(each).bytes) for each in kernel.args]
        if sum(self.pieces) > features.most_bindings or self._pushed > MOST_PUSHED:
            hint = "an op such as cat has too many operands; apply it to groups of them"
            raise UnsupportedError(
                f"a kernel needs {sum(self.pieces)} buffers, more than the device allows\n  hint: {hint}"
            )
        self._written = {op.operands[0] for op in kernel.walk() if isinstance(op, thread.Store)}
        overwritten = decode(kernel.attributes[OVERWRITES]) if OVERWRITES in kernel.attributes else ()
        self._aliased = {kernel.args[n] for n in overwritten} | (self._written if overwritten else set())
        #: A barrier orders a thread's read before another's write only in buffers that say so.
        self._ordered = self._aliased if any("loads" in op.properties for op in kernel.walk()) else set()
        shared = {op.results[0]: spec_of(op.results[0]).bytes for op in kernel.walk() if isinstance(op, thread.Shared)}
        self._starts, self.shared_bytes = place_shared(
            kernel.body.block, shared, lambda op: isinstance(op, thread.Barrier), features.shared_bytes
        )
        #: Under Vulkan's own memory model, which cooperative matrices need, a barrier orders only accesses that say so.
        self.sharing = "NonPrivatePointer" if features.matrix else None

    def _count(self, nbytes: int) -> int:
        """For a size that comes at run time, that it is enough becomes an assumption."""
        reach = nbytes + (self._features.alignment - ALIGNMENT) * self._is_shifted
        return next(count for count in range(1, 1 << 10) if reach <= count * self._features.binding_bytes)

    def _word(self, name: str, a: SSAValue, b: SSAValue | int) -> Any:
        if isinstance(b, int) and not b and name != "BitwiseAnd":
            return a
        return self._code.op(name, i32, a, self._code.constant(b) if isinstance(b, int) else b)

    def pushed(self, position: int) -> Any:
        block = self._code.variable("pushed", dialect.struct(*[i32] * self._pushed, is_block=True), "PushConstant")
        return self._code.op("Load", i32, self._code.element(block, i32, position))

    def shared(self, buffer: SSAValue, offset: SSAValue, plus: int = 0) -> SSAValue:
        """A pointer to a word."""
        words = self._code.variable("shared", dialect.array(self.shared_bytes // 4, i32), "Workgroup")
        index = self._word("IAdd", self._word("ShiftRightLogical", offset, 2), (self._starts[buffer] + plus) // 4)
        return self._code.element(words, i32, index)

    def _pieces(self, buffer: BlockArgument, offset: SSAValue) -> Iterator[tuple[int, SSAValue, Any]]:
        """Each binding, the offset within it, and whether that is the one."""
        code, number, size = self._code, buffer.index, self._features.binding_bytes
        if self._is_shifted:
            shifts = self._word("ShiftRightLogical", self.pushed(1 + len(self._sizes) + number // 4), number % 4 * 8)
            offset = self._word("IAdd", offset, self._word("BitwiseAnd", shifts, 255))
        first, count = sum(self.pieces[:number]), self.pieces[number]
        for piece in range(count):
            within = self._word("ISub", offset, piece * size)
            is_it = code.op("ULessThan", i1, within, code.constant(size)) if count > 1 else None
            yield first + piece, code.op("Select", i32, is_it, within, code.constant(0)) if is_it else within, is_it

    def _pointer(self, buffer: SSAValue, binding: int, offset: SSAValue, type: Attribute, nbytes: int) -> SSAValue:
        """A binding is declared once for each type that it is seen as."""
        is_aliased = buffer in self._aliased
        facts = {"non_writable": not is_aliased and buffer not in self._written, "aliased": is_aliased}
        facts["coherent"] = buffer in self._ordered and not self.sharing
        block = dialect.struct(dialect.runtime_array(type, nbytes), is_block=True)
        name = f"buffer{binding}_{'floats' if type is f32 else nbytes}"
        variable = self._code.variable(name, block, "StorageBuffer", descriptor_set=0, binding=binding, **facts)
        return self._code.element(variable, type, 0, self._word("ShiftRightLogical", offset, nbytes.bit_length() - 1))

    def _type(self, nbytes: int) -> Any:
        """None for a part of a word that the device cannot touch alone."""
        if nbytes >= 4:
            return VectorType(i32, [nbytes // 4]) if nbytes > 4 else i32
        if 8 * nbytes not in self._features.storage:
            return None
        self._code.capabilities.add(f"StorageBuffer{8 * nbytes}BitAccess")
        return IntegerType(8 * nbytes)

    def _access(self, buffer: SSAValue) -> dict[str, Any]:
        return {"memory_access": self.sharing if buffer in self._ordered else None}

    def _bit_of(self, offset: SSAValue) -> Any:
        return self._word("ShiftLeftLogical", self._word("BitwiseAnd", offset, 3), 3)

    def _read(self, buffer: SSAValue, binding: int, offset: SSAValue, nbytes: int) -> Values:
        code, type = self._code, self._type(nbytes)
        value = code.op(
            "Load",
            type or i32,
            self._pointer(buffer, binding, offset, type or i32, nbytes if type else 4),
            **self._access(buffer),
        )
        if nbytes < 4:
            return [
                code.op("UConvert", i32, value)
                if type
                else self._word("ShiftRightLogical", value, self._bit_of(offset))
            ]
        return (
            [code.op("CompositeExtract", i32, value, indices=[n]) for n in range(nbytes // 4)]
            if nbytes > 4
            else [value]
        )

    def load(self, op: Operation, offset: SSAValue) -> Values:
        code, buffer, settings = self._code, op.operands[0], settings_of(op)
        plus, nbytes = settings["plus"], settings["bytes"]
        if isinstance(buffer, BlockArgument):
            pieces = self._pieces(buffer, self._word("IAdd", offset, plus))
            (_, first), *others = ((is_it, self._read(buffer, n, at, nbytes)) for n, at, is_it in pieces)
            return reduce(
                lambda old, x: [code.op("Select", i32, x[0], *pair) for pair in zip(x[1], old, strict=True)],
                others,
                first,
            )
        offset, plus = (self._word("IAdd", offset, plus), 0) if nbytes < 4 else (offset, plus)
        pointers = [self.shared(buffer, offset, plus + start) for start in range(0, nbytes, 4)]
        words = [code.op("Load", i32, each, memory_access=self.sharing) for each in pointers]
        return [self._word("ShiftRightLogical", *words, self._bit_of(offset))] if nbytes < 4 else words  # type: ignore[call-arg]

    def _atomic(self, name: str, pointer: SSAValue, *values: SSAValue) -> Any:
        keys = ("equal_semantics", "unequal_semantics") if len(values) > 1 else ("semantics",)
        scope = "QueueFamily" if self._features.matrix else "Device"
        return self._code.op(name, values[0].type, pointer, *values, memory_scope=scope, **dict.fromkeys(keys, "None"))

    def _add_float(self, buffer: SSAValue, binding: int, offset: SSAValue, bits: SSAValue) -> None:
        code, term = self._code, self._code.op("Bitcast", f32, bits)
        if self._features.adds_floats_atomically:
            code.capabilities.add("AtomicFloat32AddEXT")
            self._atomic("EXT.AtomicFAdd", self._pointer(buffer, binding, offset, f32, 4), term)
            return

        def attempt(carried: Values) -> Values:
            total = code.op("Bitcast", i32, code.op("FAdd", f32, code.op("Bitcast", f32, carried[0]), term))
            found = self._atomic(
                "AtomicCompareExchange", self._pointer(buffer, binding, offset, i32, 4), total, carried[0]
            )
            return [found, code.op("INotEqual", i1, found, carried[0])]

        code.loop([code.constant(0), code.constant(True, i1)], lambda carried: carried[1], attempt)

    def _write(self, op: Operation, binding: int, offset: SSAValue, words: Values) -> None:
        code, buffer, settings = self._code, op.operands[0], settings_of(op)
        nbytes, combiner = settings["bytes"], settings.get("combiner")
        if combiner == "addf":
            self._add_float(buffer, binding, offset, words[0])
        elif combiner:
            self._atomic(f"Atomic{_ATOMICS[combiner]}", self._pointer(buffer, binding, offset, i32, 4), words[0])
        elif type := self._type(nbytes):
            value = (
                words[0] if nbytes == 4 else code.op("CompositeConstruct" if nbytes > 4 else "UConvert", type, *words)
            )
            code.op("Store", None, self._pointer(buffer, binding, offset, type, nbytes), value, **self._access(buffer))
        else:  # other threads write the rest of the word
            pointer, bit = self._pointer(buffer, binding, offset, i32, 4), self._bit_of(offset)
            own = self._word("ShiftLeftLogical", code.constant((1 << 8 * nbytes) - 1), bit)
            self._atomic("AtomicAnd", pointer, code.op("Not", i32, own))
            self._atomic(
                "AtomicOr", pointer, self._word("BitwiseAnd", self._word("ShiftLeftLogical", words[0], bit), own)
            )

    def store(self, op: Operation, offset: SSAValue, words: Values) -> None:
        buffer, plus = op.operands[0], decode(op.properties["plus"])
        if not isinstance(buffer, BlockArgument):
            for number, word in enumerate(words):
                self._code.op(
                    "Store", None, self.shared(buffer, offset, plus + 4 * number), word, memory_access=self.sharing
                )
            return
        for binding, within, is_it in self._pieces(buffer, self._word("IAdd", offset, plus)):
            with self._code.when(is_it) if is_it else nullcontext():
                self._write(op, binding, within, words)
