"""The attributes of tt-mlir's ttcore dialect."""

from enum import auto
from types import new_class
from typing import Any

from xdsl.dialects.utils import EnumAttribute
from xdsl.ir import Data, Dialect
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.str_enum import StrEnum

from tilewright.ir.parameters.operators import INT, define_operator
from tilewright.ir.shapes.transformer import TILE


class ArgumentType(StrEnum):
    INPUT = auto()
    PARAMETER = auto()
    CONSTANT = auto()


class ReduceType(StrEnum):
    SUM = auto()
    MAX = auto()
    MIN = auto()
    PROD = auto()
    INVALID = auto()  # a scatter that overwrites


class ShardType(StrEnum):
    REPLICATE = auto()
    DEVICES = auto()


class ShardDirection(StrEnum):
    FULL_TO_SHARD = auto()
    SHARD_TO_FULL = auto()


class _Bracketed:
    """Spells an enum ``#ttcore.name<value>``."""

    data: StrEnum
    enum_type: type[StrEnum]

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> StrEnum:
        with parser.in_angle_brackets():
            return parser.parse_str_enum(cls.enum_type)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data.value}>")


def _enum_attribute(name: str, enum: type[StrEnum]) -> Any:
    bases = _Bracketed, EnumAttribute[enum]  # type: ignore[valid-type]
    fields = {"name": name, "__module__": __name__}
    return irdl_attr_definition(new_class(f"{enum.__name__}Attr", bases, None, lambda body: body.update(fields)))


ArgumentTypeAttr = _enum_attribute("ttcore.argument_type", ArgumentType)
ReduceTypeAttr = _enum_attribute("ttcore.reduce_type", ReduceType)
ShardTypeAttr = _enum_attribute("ttcore.shard_type", ShardType)
ShardDirectionAttr = _enum_attribute("ttcore.shard_direction", ShardDirection)


@irdl_attr_definition
class MeshesAttr(Data[str]):
    """A module's one mesh, such as ``1x2``. It is only printed: a file's is read as text."""

    name = "ttcore.meshes"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> str:
        parser.raise_error("a mesh is read from each op that spans it")

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f'<[<"mesh" = {self.data}>]>')


#: In an expression: how many tiles a size takes.
define_operator("ttcore.tiles", lambda size: -(-size // TILE), INT)

TTCore = Dialect("ttcore", [], [ArgumentTypeAttr, ReduceTypeAttr, ShardTypeAttr, ShardDirectionAttr])
