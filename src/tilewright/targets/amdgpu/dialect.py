"""The amdgcn dialect: instructions on typed registers, in SSA form."""

from functools import cache
from typing import Any, NamedTuple

from xdsl import irdl
from xdsl.ir import Data, Dialect, Operation, SSAValue, TypeAttribute

from tilewright.ir.definition import define_loosely
from tilewright.targets.amdgpu.isa import INTERNAL, ROWS, Row

FILES = {"v": "vector", "a": "accumulator", "s": "scalar"}


class Registers(NamedTuple):
    """A range of them. The file is one of `FILES`; or ``#`` for a literal, and ``lds`` for a shared buffer."""

    file: str
    count: int = 1  # type: ignore[assignment]
    #: Once it is pinned or allocated.
    first: int | None = None

    def __str__(self) -> str:
        if self.first is None:
            return self.file + f" x {self.count}" * (self.count > 1)
        return (
            f"{self.file}{self.first}"
            if self.count == 1
            else f"{self.file}[{self.first}:{self.first + self.count - 1}]"
        )


@irdl.irdl_attr_definition
class RegisterType(Data[Registers], TypeAttribute):
    """Such as ``!amdgcn.reg<v x 4>``, or ``!amdgcn.reg<v[8:11]>``."""

    name = "amdgcn.reg"

    @classmethod
    def parse_parameter(cls, parser: Any) -> Any:
        parser.raise_error("the amdgcn dialect is only printed")

    def print_parameter(self, printer: Any) -> None:
        printer.print_string(f"<{self.data}>")


@cache
def register_type(file: str, count: int = 1, first: int | None = None) -> RegisterType:
    return RegisterType(Registers(file, count, first))


def registers_of(value: SSAValue) -> Registers:
    return value.type.data  # type: ignore[attr-defined, no-any-return]


# Gives the address of the kernel's arguments, the block's number and the thread's, in the registers where they arrive.
Entry = define_loosely("amdgcn.entry")
Literal = define_loosely("amdgcn.literal", "value")
Lds = define_loosely("amdgcn.lds", "bytes")
# Joins registers into a range, and parts one. They cost a move only where the allocator cannot coalesce them.
Range, Parts = define_loosely("amdgcn.range"), define_loosely("amdgcn.parts")
# As in the block dialect, with a count and a counter in scalar registers.
Loop, Yield = define_loosely("amdgcn.loop"), define_loosely("amdgcn.yield")
# An instruction's operands are its row's, then any buffer in shared memory, then any mask. In `signs`, two bits for
# each operand say whether it is negated and whether its size is taken. A barrier may wait for all `loads`.
INSTRUCTIONS = {
    name: define_loosely(f"amdgcn.{name}", "offset", "signs", "modifiers", "loads")
    for name in ROWS
    if name not in INTERNAL
}
_ROWS: dict[type, Row] = {op: ROWS[name] for name, op in INSTRUCTIONS.items()}
AMDGCN = Dialect("amdgcn", [Entry, Literal, Lds, Range, Parts, Loop, Yield, *INSTRUCTIONS.values()], [RegisterType])


def row_of(op: Operation) -> Row | None:
    return _ROWS.get(type(op))
