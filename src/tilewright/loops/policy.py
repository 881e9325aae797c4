"""What the passes on nests ask of a target. They know nothing else of its caches, threads or registers."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tilewright.dtypes import DType

if TYPE_CHECKING:
    from tilewright.loops.expr import Expr
    from tilewright.loops.group import Group
    from tilewright.loops.nest import Call, Flow


class Winograd(NamedTuple):
    #: The side of the square of results that is made at once.
    tile: int
    #: Whether each product takes one row of tiles, and so fuses with both transforms, rather than all the tiles.
    by_rows: bool


class LoopPolicy(Protocol):
    #: Nests are not fused into a kernel that would have fewer independent rows, which would leave threads idle.
    fewest_tasks: int
    #: Such rows are fused all the same, if none has more points than this.
    longest_lone_row: int
    #: A right operand with a side this short, as in attention, is cheap to read again for each tile of rows.
    longest_streamed_side: int
    #: An operand that changes at each call is packed only if at least so many rows are multiplied by it.
    fewest_packed_rows: int
    #: Whether a product's left operand is converted to the type of the sums beforehand, rather than as it is read.
    widens_left_operand: bool
    #: Whether a convolution tests the indices of its image, rather than read a padded copy.
    reads_through_padding: bool
    #: A kernel is given the part of each operand that it reads, from a multiple of so many bytes.
    operand_alignment: int
    #: The ops that it lowers in a way of its own.
    lowerings: Mapping[type, Callable[..., Any]]
    cache_line_bytes: int
    #: The arithmetic that takes as long as moving one byte.
    flops_per_byte: float

    #: The bytes in a vector, and in the cache that one thread's operands should stay in.
    vector_bytes: int = 0
    cache_bytes: int = 0

    def with_math_spelled(self, body: "Expr") -> "Expr":
        """For a procedure: with functions such as ``math.exp`` spelled out as arithmetic that vectorizes."""
        return body

    def panel_width(self, columns: int, sum_type: DType) -> int:
        """The columns in each panel of a packed right operand, unless a schedule says otherwise. 0 packs nothing."""

    def winograd(self, height: int, width: int, inputs: int, outputs: int) -> Winograd | None:
        """How to make a 3×3 convolution's result of that size, or None if the direct sums are quicker."""

    def sum_run(self, results: int, terms: int) -> int | None:
        """For a product with few results: the length of the runs that its sums are cut into, if that pays."""

    def can_fuse(self, group: "Group") -> bool:
        """For stages that read each other only within their rows."""

    def arrange(self, groups: "Sequence[Group | Call]", flow: "Flow") -> "list[Group | Call]":
        """The last word on a function's kernels."""
