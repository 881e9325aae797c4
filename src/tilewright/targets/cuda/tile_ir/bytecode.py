"""Writes a kernel as Tile IR's bytecode, version 13.5, which is all that the assembler reads."""

import struct
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from tilewright.ir.definition import settings_of
from tilewright.targets.cuda.tile_ir.ops import HINTS, ROWS, WORDS, name_of
from tilewright.targets.cuda.tile_ir.types import PartitionView, TensorView, Tile, Token, dtype_named, type_of

_HEADER = b"\x7fTileIR\x00" + struct.pack("<BBH", 13, 5, 0)
_STRINGS, _FUNCTIONS, _CONSTANTS, _TYPES = 1, 2, 4, 5
_ELEMENTS = ("i1", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "tf32", "f64")
_POINTER, _TILE, _TENSOR_VIEW, _PARTITION_VIEW, _FUNCTION, _TOKEN = range(12, 18)
_INTEGER, _FLOAT, _BOOL, _ARRAY, _DICTIONARY, _HINTS = 1, 2, 3, 6, 10, 11  # the tags of attributes
_IS_ENTRY, _IS_ALIGNED, _PADDING, _DYNAMIC = 2, 0x80, b"\xcb", -(1 << 63)


def _varints(*numbers: int) -> bytes:
    data = bytearray()
    for number in numbers:
        while number >= 0x80:
            data.append(number & 0x7F | 0x80)
            number >>= 7
        data.append(number)
    return bytes(data)


def _counted(numbers: Iterable[int]) -> bytes:
    return _varints(len(listed := list(numbers)), *listed)


def _array(format: str, sizes: Sequence[int | None]) -> bytes:
    return _varints(len(sizes)) + struct.pack(f"<{len(sizes)}{format}", *(_DYNAMIC if n is None else n for n in sizes))


def _aligned(data: bytes, alignment: int) -> bytes:
    return data + _PADDING * (-len(data) % alignment)


class _Table(dict[bytes, int]):
    def __missing__(self, entry: bytes) -> int:
        return self.setdefault(entry, len(self))

    def section(self, format: str) -> bytes:
        starts = list(accumulate(map(len, self), initial=0))[:-1]
        count = _aligned(_varints(len(self)), struct.calcsize(format))
        return count + struct.pack(f"<{len(self)}{format}", *starts) + b"".join(self)


class _Writer:
    def __init__(self) -> None:
        self.strings, self.constants, self.types = _Table(), _Table(), _Table()
        self._numbers: dict[SSAValue, int] = {}

    def _element(self, name: str) -> int:
        return self.types[_varints(_ELEMENTS.index(name))]

    def _type(self, type: Any) -> int:
        match type:
            case Token():
                entry = _varints(_TOKEN)
            case Tile(element, shape, is_pointer):
                held = (
                    self.types[_varints(_POINTER, 0, self._element(element))] if is_pointer else self._element(element)
                )
                entry = _varints(_TILE, held) + _array("q", shape)
            case TensorView(element, shape, strides):
                entry = _varints(_TENSOR_VIEW, 0, self._element(element)) + _array("q", shape) + _array("q", strides)
            case PartitionView(tile, view, is_padded):
                entry = _varints(_PARTITION_VIEW, is_padded) + _array("i", tile) + _varints(self._type(view))
                entry += _array("i", range(len(tile))) + bytes(is_padded)
        return self.types[entry]

    def _types(self, values: Iterable[SSAValue]) -> list[int]:
        return [self._type(type_of(value)) for value in values]

    def _setting(self, op: Operation, key: str) -> bytes:
        value = settings_of(op)[key]
        if key == "tma":  # the flags, a weak ordering, and any hint
            hint = (1, self.strings[b"default"], _DICTIONARY, 1, self.strings[b"allow_tma"], _BOOL, 0) if value else ()
            return _varints(WORDS[key][value], 0, *hint)
        if key not in ("value", "identity"):
            return _array("i", value) if key == "order" else _varints(WORDS[key][value] if key in WORDS else value)
        dtype = dtype_named(element := type_of(op.results[0]).element)
        if key == "value":
            data = (-value if element == "i1" else value).to_bytes(8, "little", signed=True)[: dtype.bytes]
            return _varints(self.constants[_varints(len(data)) + data])
        if dtype.is_float:
            return _varints(_FLOAT, self._element(element), value << 1 if value >= 0 else ~(value << 1))
        return _varints(_INTEGER, self._element(element), value % (1 << 64))

    def _field(self, op: Operation, field: str) -> bytes:
        operands = [self._numbers[value] for value in op.operands]
        if field == "bounds":  # none of the view's dimensions is known to hold the whole tile
            view = next(type for type in map(type_of, op.operands) if isinstance(type, PartitionView))
            return _counted([0] * len(view.tile))
        if field == "sizes":
            count = type_of(op.results[0]).shape.count(None)
            return _counted(operands[1 : 1 + count]) + _counted(operands[1 + count :])
        if field.isdigit() or field.startswith("{"):
            return _varints(int(field)) if field.isdigit() else self._setting(op, field.strip("{}"))
        what = field.removeprefix("#")
        first = int(what.strip("$*r") or 0)
        numbers = (
            self._types(op.results) if what == "r" else operands[first : first + 1 if what[-1].isdigit() else None]
        )
        return _counted(numbers) if field.startswith("#") else _varints(*numbers)

    def _define(self, values: Sequence[SSAValue]) -> None:
        self._numbers |= {value: number for number, value in enumerate(values, len(self._numbers))}

    def _op(self, op: Operation) -> bytes:
        row = ROWS[name_of(op)]
        data = _varints(row.opcode) + b"".join(self._field(op, field) for field in row.code.split())
        for block in (region.block for region in op.regions):
            data += _varints(1, 1) + _counted(self._types(block.args)) + _varints(len(block.ops)) + self._body(block)
        self._define(op.results)
        return data

    def _body(self, block: Block) -> bytes:
        """Its values' numbers are used again after it."""
        outside = dict(self._numbers)
        self._define(block.args)
        data, self._numbers = b"".join(map(self._op, block.ops)), outside
        return data

    def function(self, entry: Operation) -> bytes:
        settings, block = settings_of(entry), entry.regions[0].block
        type = self.types[_varints(_FUNCTION) + _counted(self._types(block.args)) + _counted(())]
        hints = [
            (self.strings[key.encode()], _INTEGER, self._element("i32"), settings[key])
            for key in HINTS
            if key in settings
        ]
        head = _varints(self.strings[settings["symbol"].encode()], type, _IS_ENTRY, 0)
        head += _varints(_HINTS, 1, self.strings[settings["arch"].encode()], _DICTIONARY, len(hints), *sum(hints, ()))
        return head + _varints(_ARRAY, 0, len(body := self._body(block))) + body


def bytecode(entry: Operation) -> bytes:
    writer, data = _Writer(), _HEADER
    sections = (
        (_FUNCTIONS, 8, _varints(1) + writer.function(entry)),
        (_CONSTANTS, 8, writer.constants.section("Q")),
        (_TYPES, 4, writer.types.section("I")),
        (_STRINGS, 4, writer.strings.section("I")),
    )
    for number, alignment, contents in sections:
        data = _aligned(data + bytes([number | _IS_ALIGNED]) + _varints(len(contents), alignment), alignment) + contents
    return data + bytes(1)
