"""The block dialect: what one block of a GPU's grid does, on tiles. Every GPU target starts from it.

A tile's axes have numbers, those of the loops that they are cut from, and sizes that are powers of two. Ops match axes
by number and repeat an operand along those that it lacks, so there is no reshape, broadcast or transpose.

A kernel is a function of buffers. It reads none that it writes, except each element of its result just before that.
"""

from functools import cache
from typing import Any, NamedTuple

from xdsl import irdl
from xdsl.ir import Data, Dialect, Operation, SSAValue, TypeAttribute

from tilewright.dtypes import DType
from tilewright.ir.definition import define_loosely, settings_of
from tilewright.ir.types import dtype_of, element_type, signless

#: On a kernel: how many blocks it has; how many a multiprocessor should hold at once; and the warps of each.
GRID, OCCUPANCY, WARPS = "block.grid", "block.occupancy", "block.warps"
#: Each buffer starts at a multiple of so many bytes.
ALIGNMENT = 16


class Axis(NamedTuple):
    number: int
    size: int


class Tile(NamedTuple):
    dtype: DType
    #: In the order of their numbers. A scalar has none.
    axes: tuple[Axis, ...]


@irdl.irdl_attr_definition
class TileType(Data[Tile], TypeAttribute):
    """Such as ``!block.tile<f32, 0:64, 2:32>``."""

    name = "block.tile"

    @classmethod
    def parse_parameter(cls, parser: Any) -> Tile:
        with parser.in_angle_brackets():
            dtype, axes = dtype_of(parser.parse_type()), []
            while parser.parse_optional_punctuation(","):
                number, _, size = parser.parse_integer(), parser.parse_punctuation(":"), parser.parse_integer()
                axes.append(Axis(number, size))
        return Tile(dtype, tuple(axes))

    def print_parameter(self, printer: Any) -> None:
        axes = "".join(f", {number}:{size}" for number, size in self.data.axes)
        printer.print_string(f"<{element_type(self.data.dtype)}{axes}>")


@cache
def tile_type(dtype: DType, axes: tuple[Axis, ...] = ()) -> TileType:
    return tile_type(signless(dtype), axes) if dtype.kind == "unsigned" else TileType(Tile(dtype, axes))


def tile_of(value: SSAValue) -> Tile:
    assert isinstance(value.type, TileType)
    return value.type.data


# The block's own number.
Id = define_loosely("block.id")
# A size that comes at run time.
Size = define_loosely("block.size", "of")
Constant = define_loosely("block.constant", "value")
# The numbers from 0 along its one axis.
Lanes = define_loosely("block.lanes")
# Its operand, which is known to be a multiple of that power of two.
Multiple = define_loosely("block.multiple", "of")
# An op of `arith` or `math` on each element. With no `function`, it only repeats its operand along more axes.
Map = define_loosely("block.map", "function", "predicate")
# Takes a buffer, an offset in it, and then an index, an extent and a stride for each of `axes`. An index counts tiles;
# or elements, for an axis that the tile lacks. What lies past an extent reads as 0.
Load = define_loosely("block.load", "axes")
# Takes a tile, then the same. What lies past an extent is not written.
Store = define_loosely("block.store", "axes")
# Takes a buffer, offsets and a mask. Where the mask is false, it gives 0.
Gather = define_loosely("block.gather")
# Takes a tile, then the same. With a `combiner`, it updates each element atomically.
Scatter = define_loosely("block.scatter", "combiner")
# Adds to its third operand the products of the other two, summed along the axes that the third lacks.
Product = define_loosely("block.product", "tf32")
# Folds its operand along the axes that its result lacks.
Reduce = define_loosely("block.reduce", "combiner")
# Takes a count and the first values to carry. Its region takes a counter and those values, and yields the next.
Loop = define_loosely("block.loop")
Yield = define_loosely("block.yield")
# The call fails if any element is true. The kernel goes on.
FailIf = define_loosely("block.fail_if", "message")

_OPS = [Id, Size, Constant, Lanes, Multiple, Map, Load, Store, Gather, Scatter, Product, Reduce, Loop, Yield, FailIf]
BLOCK = Dialect("block", [*_OPS], [TileType])


def messages_of(kernel: Operation) -> list[str]:
    """A failure's status is its position here, counted from 1."""
    return list(dict.fromkeys(settings_of(op)["message"] for op in kernel.walk() if isinstance(op, FailIf)))
