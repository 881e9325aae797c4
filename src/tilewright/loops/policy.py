"""What the passes on nests ask of a target. They know nothing else of its caches, threads or registers."""

from typing import NamedTuple, Protocol

from tilewright.dtypes import DType


class Winograd(NamedTuple):
    #: The side of the square of results that is made at once.
    tile: int
    #: Whether each product takes one row of tiles, and so fuses with both transforms, rather than all the tiles.
    by_rows: bool


class LoopPolicy(Protocol):
    #: Nests are not fused into a kernel that would have fewer independent rows, which would leave threads idle.
    fewest_tasks: int
    #: A right operand with a side this short, as in attention, is cheap to read again for each tile of rows.
    longest_streamed_side: int
    #: The sums of a product with more columns are made in scratch memory, since the result's rows lie too far apart.
    most_columns_in_place: int
    #: An operand that changes at each call is packed only if at least so many rows are multiplied by it.
    fewest_packed_rows: int
    #: Whether a product's left operand is converted to the type of the sums beforehand, rather than as it is read.
    widens_left_operand: bool
    cache_line_bytes: int
    #: The arithmetic that takes as long as moving one byte.
    flops_per_byte: float

    def panel_width(self, columns: int, sum_type: DType) -> int:
        """The columns in each panel of a packed right operand, unless a schedule says otherwise. 0 packs nothing."""

    def winograd(self, height: int, width: int, inputs: int, outputs: int) -> Winograd | None:
        """How to make a 3×3 convolution's result of that size, or None if the direct sums are quicker."""
