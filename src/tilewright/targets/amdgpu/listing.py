"""A kernel once its registers are allocated: a flat list of instructions, and their text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilewright.targets.amdgpu.dialect import Registers
from tilewright.targets.amdgpu.isa import ROWS, Row

Register = tuple[str, int]
_REGISTERS = re.compile(r"(-?)(\|?)([vas])(?:(\d+)|\[(\d+):(\d+)\])\|?")


class Operand(NamedTuple):
    registers: Registers
    is_negated: bool = False
    is_absolute: bool = False

    def __str__(self) -> str:
        return "-" * self.is_negated + (f"|{self.registers}|" if self.is_absolute else str(self.registers))


def each_of(operands: "tuple[Operand | int | str, ...]") -> frozenset[Register]:
    ranges = (each.registers for each in operands if isinstance(each, Operand))
    return frozenset((file, (first or 0) + n) for file, count, first in ranges for n in range(count))


@dataclass(frozen=True)
class Instruction:
    name: str
    #: Any result comes first. A text is a label, or the mask of the lanes that run.
    operands: tuple[Operand | int | str, ...] = ()
    modifiers: str = ""
    #: The line of Python that it is from.
    source: str = ""
    #: For a barrier: whether global loads must have ended too.
    awaits_loads: bool = False

    @cached_property
    def row(self) -> Row:
        return ROWS[self.name]

    @cached_property
    def sources(self) -> tuple[Operand | int | str, ...]:
        return self.operands[bool(self.row.result) :]

    @cached_property
    def reads(self) -> frozenset[Register]:
        return each_of(self.sources)

    @cached_property
    def writes(self) -> frozenset[Register]:
        return each_of(self.operands[: bool(self.row.result)])

    @property
    def states(self) -> int:
        """The wait states that it stands for."""
        return 1 + int(str(self.operands[0])) if self.name == "s_nop" else int(self.name != "label")

    def setting(self, name: str) -> int | None:
        """Such as its ``offset`` or its ``vmcnt``."""
        found = re.search(rf"\b{name}[:(](-?\d+)", self.modifiers)
        return int(found[1]) if found else None

    def __str__(self) -> str:
        if self.name == "label":
            return f"{self.operands[0]}:"
        operands = ", ".join(
            hex(x & (1 << 32) - 1) if isinstance(x, int) and abs(x) > 64 else str(x) for x in self.operands
        )
        return " ".join(filter(None, ["   ", self.name, operands, self.modifiers, self.source and f" ; {self.source}"]))


def _operand(text: str) -> Operand | int | str:
    if found := _REGISTERS.fullmatch(text):
        first, last = (int(found[4] or found[n]) for n in (5, 6))
        return Operand(Registers(found[3], last - first + 1, first), bool(found[1]), bool(found[2]))
    return int(text, 0) if re.fullmatch(r"-?\d\w*", text) else text


def parse(text: str) -> Iterator[tuple[int, Instruction]]:
    """The instructions of a kernel that we have printed, each with the number of its line."""
    for number, line in enumerate(text.partition("\n.rodata")[0].split("\n"), 1):
        code, _, source = map(str.strip, line.partition(";"))
        name, _, rest = code.partition(" ")
        if name in ROWS:
            operands, modifiers = [*re.split(r"(?=\b[a-z_]{3,}[:(])", rest, maxsplit=1), ""][:2]
            yield number, Instruction(name, tuple(map(_operand, operands.replace(",", " ").split())), modifiers, source)
        elif name.startswith(".L") and name.endswith(":"):
            yield number, Instruction("label", (name[:-1],))


def predecessors(code: list[Instruction]) -> list[list[int]]:
    labels = {each.operands[0]: number for number, each in enumerate(code) if each.name == "label"}
    found = [[number - 1] * (number > 0) for number in range(len(code))]
    for number, each in enumerate(code):
        if each.name.startswith("s_cbranch"):
            found[labels[each.operands[0]]].append(number)
    return found
