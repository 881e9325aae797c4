"""The types of Tile IR."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from xdsl import irdl
from xdsl.ir import Data, SSAValue, TypeAttribute

from tilewright.dtypes import BY_NAME, F32, DType

#: With None for a size that an operand gives.
Sizes = tuple[int | None, ...]


def _spelled(sizes: Sizes, between: str) -> str:
    return between.join("?" if size is None else str(size) for size in sizes)


def dtype_named(element: str) -> DType:
    """What holds its values."""
    return F32 if element == "tf32" else BY_NAME[element]


@dataclass(frozen=True)
class Token:
    def __str__(self) -> str:
        return "token"


@dataclass(frozen=True)
class Tile:
    element: str
    shape: tuple[int, ...] = ()
    is_pointer: bool = False

    def __str__(self) -> str:
        element = f"ptr<{self.element}>" if self.is_pointer else self.element
        return f"tile<{'x'.join([*map(str, self.shape), element])}>"


@dataclass(frozen=True)
class TensorView:
    element: str
    shape: Sizes
    strides: Sizes

    def __str__(self) -> str:
        return f"tensor_view<{_spelled(self.shape, 'x')}x{self.element}, strides=[{_spelled(self.strides, ',')}]>"


@dataclass(frozen=True)
class PartitionView:
    tile: tuple[int, ...]
    view: TensorView
    #: Whether what lies outside the view reads as 0. Otherwise it is undefined.
    is_padded: bool

    def __str__(self) -> str:
        return (
            f"partition_view<tile=({_spelled(self.tile, 'x')}), {'padding_value = zero, ' * self.is_padded}{self.view}>"
        )


Type = Token | Tile | TensorView | PartitionView


@irdl.irdl_attr_definition
class TileIRType(Data[Type], TypeAttribute):
    name = "cuda_tile.type"

    @classmethod
    def parse_parameter(cls, parser: Any) -> Any:
        with parser.in_angle_brackets():
            return parse_type(parser.parse_str_literal())

    def print_parameter(self, printer: Any) -> None:
        printer.print_string(f'<"{self.data}">')


attribute = cache(TileIRType)


def type_of(value: SSAValue) -> Any:
    assert isinstance(value.type, TileIRType)
    return value.type.data


def _sizes(text: str) -> Any:
    return tuple(None if size == "?" else int(size) for size in re.findall(r"\?|\d+", text))


def parse_type(text: str) -> Any:
    if text == "token":
        return Token()
    if found := re.fullmatch(r"tile<((?:\d+x)*)(ptr<)?(\w+)>?>", text):
        return Tile(found[3], _sizes(found[1]), bool(found[2]))
    if found := re.fullmatch(r"tensor_view<((?:(?:\d+|\?)x)*)(\w+), strides=\[(.*)\]>", text):
        return TensorView(found[2], _sizes(found[1]), _sizes(found[3]))
    if found := re.fullmatch(r"partition_view<tile=\((.*?)\), (padding_value = zero, )?(.*)>", text):
        return PartitionView(_sizes(found[1]), parse_type(found[3]), bool(found[2]))
    raise ValueError(f"{text} is not a type of Tile IR")
