"""The attributes of tt-mlir's ttcore dialect."""

from enum import auto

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


@irdl_attr_definition
class ArgumentTypeAttr(_Bracketed, EnumAttribute[ArgumentType]):  # type: ignore[misc]
    name = "ttcore.argument_type"


@irdl_attr_definition
class ReduceTypeAttr(_Bracketed, EnumAttribute[ReduceType]):  # type: ignore[misc]
    name = "ttcore.reduce_type"


@irdl_attr_definition
class ShardTypeAttr(_Bracketed, EnumAttribute[ShardType]):  # type: ignore[misc]
    name = "ttcore.shard_type"


@irdl_attr_definition
class ShardDirectionAttr(_Bracketed, EnumAttribute[ShardDirection]):  # type: ignore[misc]
    name = "ttcore.shard_direction"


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
