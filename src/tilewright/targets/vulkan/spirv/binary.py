"""Writes a `spirv.module` in SPIR-V's binary form. Each type and constant is written once."""

import json
import struct
from collections import defaultdict
from collections.abc import Iterator
from importlib import resources
from itertools import count
from typing import Any

import numpy as np
from xdsl.dialects import builtin
from xdsl.ir import Attribute, Block, Operation

from tilewright.ir.definition import decode
from tilewright.ir.types import dtype_of
from tilewright.targets.vulkan.spirv.dialect import ENUMS, INSTRUCTIONS, is_block, parts, required, short_name

NUMBERS = json.loads(resources.files(__package__).joinpath("numbers.json").read_bytes())
_MAGIC, _VERSION = 0x07230203, 0x00010300
_SECTIONS = "requirements", "imports", "model", "entries", "modes", "decorations", "globals", "functions"
_GLSL = "GLSL.std.450"
_USES = {"MatrixA": "MatrixAKHR", "MatrixB": "MatrixBKHR", "MatrixAcc": "MatrixAccumulatorKHR"}
_MERGES = {"mlir.loop": ("LoopMerge", "loop_control"), "mlir.selection": ("SelectionMerge", "selection_control")}


def grammar_name(name: str) -> str:
    """Upstream puts a vendor's prefix first."""
    vendor, _, rest = name.rpartition(".")
    return rest + vendor


def _number(kind: str, names: str) -> int:
    return sum(NUMBERS[kind][name if name in NUMBERS[kind] else f"{name}KHR"] for name in names.split("|"))


def _text(text: str) -> list[int]:
    data = text.encode()
    return list(struct.unpack(f"<{len(data) // 4 + 1}I", data + bytes(4 - len(data) % 4)))


class _Writer:
    def __init__(self) -> None:
        self.sections: dict[str, list[list[Any]]] = {name: [] for name in _SECTIONS}
        self._counter = count(1)
        #: Of values, blocks and symbols; and of types and constants.
        self.ids, self._unique = defaultdict[Any, int](self._counter.__next__), dict[Any, int]()
        self._phis: dict[Any, list[Any]] = {}
        self._label = 0

    def write(self, section: str, name: str, *words: int) -> list[int]:
        self.sections[section].append(instruction := [NUMBERS["Op"][name], *words])
        return instruction

    def _decorate(self, target: int, decoration: str, *words: int) -> None:
        self.write("decorations", "Decorate", target, _number("Decoration", decoration), *words)

    def _word(self, number: int) -> int:
        return self._constant(builtin.i32, number)

    def _definition(self, type: Any) -> tuple[Any, ...]:
        kind = short_name(type)
        if isinstance(type, builtin.VectorType):
            return "TypeVector", self.type(type.element_type), type.get_shape()[0]
        if isinstance(type, builtin.NoneType | builtin.FunctionType):
            return (
                ("TypeVoid",) if isinstance(type, builtin.NoneType) else ("TypeFunction", self.type(builtin.NoneType()))
            )
        if kind == type.name:
            dtype = dtype_of(type)
            return (
                ("TypeFloat", dtype.bits)
                if dtype.is_float
                else ("TypeInt", dtype.bits, 0)
                if dtype.bits > 1
                else ("TypeBool",)
            )
        first, *rest = parts(type)
        if kind == "ptr":
            return "TypePointer", _number("StorageClass", *rest), self.type(first)
        if kind == "array":
            return "TypeArray", self.type(*rest), self._word(first)
        if kind == "coopmatrix":
            numbers = _number("Scope", "Subgroup"), first, rest[0], _number("CooperativeMatrixUse", _USES[rest[2]])
            return "TypeCooperativeMatrixKHR", self.type(rest[1]), *map(self._word, numbers)
        return (
            ("TypeRuntimeArray", self.type(first))
            if kind == "rtarray"
            else ("TypeStruct", *map(self.type, parts(type)))
        )

    def type(self, type: Attribute) -> int:
        if type not in self._unique:
            (name, *words), made = self._definition(type), next(self._counter)
            self.write("globals", name, made, *words)
            self._unique[type] = made
            if short_name(type) == "rtarray":
                self._decorate(made, "ArrayStride", parts(type)[1])
            if short_name(type) == "struct" and is_block(type):
                self._decorate(made, "Block")
                for member in range(len(words)):
                    self.write(
                        "decorations", "MemberDecorate", made, member, _number("Decoration", "Offset"), 4 * member
                    )
        return self._unique[type]

    def _constant(self, type: Attribute, value: Any) -> int:
        dtype = dtype_of(type)
        data = np.array(dtype.convert(value), dtype.numpy).tobytes()
        if (key := (type, data)) not in self._unique:
            words = np.frombuffer(data, "<u4").tolist() if dtype.bits > 1 else ()
            name = "Constant" if words else f"Constant{bool(value)}"
            self.write("globals", name, self.type(type), self._unique.setdefault(key, next(self._counter)), *words)
        return self._unique[key]

    def _property(self, op: Operation, name: str) -> list[int]:
        if name not in ENUMS or name not in op.attributes:
            return list(decode(op.attributes[name])) if name in op.attributes else []
        number = _number(ENUMS[name].kind, *parts(op.attributes[name]))
        return [self._word(number) if ENUMS[name].is_constant else number]

    def _instruction(self, op: Operation, name: str) -> None:
        operands, results = (
            (self.ids[x] for x in op.operands),
            [n for x in op.results for n in (self.type(x.type), self.ids[x])],
        )
        words = [
            n for x in INSTRUCTIONS[name].split() for n in ([next(operands)] if x == "%" else self._property(op, x))
        ]
        if name.startswith("GL."):
            name, words = "ExtInst", [self.ids[_GLSL], NUMBERS[_GLSL][name.removeprefix("GL.")]]
        self.write("functions", grammar_name(name), *results, *words, *operands)
        if "no_contraction" in op.attributes:
            self._decorate(results[1], "NoContraction")

    def _phi(self, argument: Any) -> list[Any]:
        return self._phis.setdefault(argument, [NUMBERS["Op"]["Phi"], self.type(argument.type), self.ids[argument]])

    def _branch(self, op: Operation) -> None:
        if len(op.successors) > 1:
            self.write("functions", "BranchConditional", *map(self.ids.__getitem__, (*op.operands, *op.successors)))
            return
        for argument, value in zip(op.successors[0].args, op.operands, strict=True):
            self._phi(argument).extend([self.ids[value], self._label])
        self.write("functions", "Branch", self.ids[op.successors[0]])

    def _start(self, block: Block) -> None:
        self._label = self.write("functions", "Label", self.ids[block])[1]
        self.sections["functions"] += map(self._phi, block.args)

    def _structured(self, op: Operation, name: str) -> None:
        """A selection branches in its first block. A loop does so in its second, and its last but one goes back."""
        (first, *others), (instruction, control) = op.regions[0].blocks, _MERGES[name]
        is_loop = name == "mlir.loop"
        merge: list[Any] = [
            instruction,
            *map(self.ids.__getitem__, others[: -2 - is_loop : -1]),
            *self._property(op, control),
        ]
        for block in first, *others:
            if block is not first:
                self._start(block)
            *ops, end = block.ops
            self._ops(ops)
            if block is (others[0] if is_loop else first):
                self.write("functions", *merge)
            if block is not others[-1]:
                self._branch(end)
        self.ids.update(zip(op.results, [self.ids[each] for each in end.operands], strict=True))

    def _ops(self, ops: Any) -> None:
        for op in ops:
            if (name := short_name(op)) in INSTRUCTIONS:
                self._instruction(op, name)
            elif name == "Constant":
                self.ids[op.results[0]] = self._constant(op.results[0].type, decode(op.attributes["value"]))
            elif name == "mlir.addressof":
                self.ids[op.results[0]] = self._symbol(op.attributes["variable"])
            else:
                self._structured(op, name)

    def _symbol(self, reference: Any) -> int:
        return self.ids["@", getattr(reference, "root_reference", reference).data]

    def _global(self, op: Operation, name: str, own: int) -> None:
        facts: Any = op.attributes
        if name == "GlobalVariable":
            self.write(
                "globals", "Variable", self.type(facts["type"]), own, _number("StorageClass", parts(facts["type"])[1])
            )
        elif name == "SpecConstant":
            self.write("globals", name, self.type(builtin.i32), own, decode(facts["default_value"]))
        else:
            self.write("globals", name, self.type(facts["type"]), own, *map(self._symbol, facts["constituents"]))
        for key in (
            key
            for key in ("built_in", "binding", "descriptor_set", "spec_id", "non_writable", "aliased", "coherent")
            if key in facts
        ):
            words = [] if isinstance(facts[key], builtin.UnitAttr) else [decode(facts[key])]
            self._decorate(
                own, key.title().replace("_", ""), *([_number("BuiltIn", *words)] if key == "built_in" else words)
            )

    def top_level(self, op: Any) -> None:
        name, facts = short_name(op), op.attributes
        if name == "func":
            types = self.type(builtin.NoneType()), self.type(facts["function_type"])
            self.write("functions", "Function", types[0], self._symbol(facts["sym_name"]), 0, types[1])
            self._start(op.regions[0].block)
            self._ops(op.regions[0].block.ops)
            self.write("functions", "FunctionEnd")
        elif name == "EntryPoint":
            words = (
                self._symbol(facts["fn"]),
                *_text(facts["fn"].string_value()),
                *map(self._symbol, facts["interface"]),
            )
            self.write("entries", name, *self._property(op, "execution_model"), *words)
        elif name == "ExecutionMode":
            self.write(
                "modes",
                name,
                self._symbol(facts["fn"]),
                *self._property(op, "execution_mode"),
                *decode(facts["values"]),
            )
        else:
            self._global(op, name, self._symbol(facts["sym_name"]))

    def words(self, module: Operation) -> Iterator[int]:
        capabilities, extensions = map(sorted, required(module))
        for each in capabilities:
            self.write("requirements", "Capability", _number("Capability", each))
        for each in extensions:
            self.write("requirements", "Extension", *_text(each))
        self.write("imports", "ExtInstImport", self.ids[_GLSL], *_text(_GLSL))
        self.write(
            "model", "MemoryModel", *self._property(module, "addressing_model"), *self._property(module, "memory_model")
        )
        for op in module.regions[0].block.ops:
            self.top_level(op)
        yield from (_MAGIC, _VERSION, 0, next(self._counter), 0)
        for opcode, *rest in (each for section in self.sections.values() for each in section):
            yield from (len(rest) + 1 << 16 | opcode, *rest)


def binary(module: Operation) -> bytes:
    return np.fromiter(_Writer().words(module), "<u4").tobytes()
