"""What the lowering to threads must know of a GPU."""

from typing import NamedTuple

from tilewright.dtypes import DType
from tilewright.errors import UnsupportedError


class DoesNotFitError(UnsupportedError):
    """A kernel needs more registers or shared memory than there is. With smaller tiles it may not."""


class MatrixUnit(NamedTuple):
    """An instruction with which a wave adds the products of two matrices to f32 sums.

    Each layout names what each bit of a lane's number selects: ``r0`` is the lowest bit of the row, ``c`` is the
    column, ``t`` the term, and ``-`` nothing. A thread holds all that the other bits select, in order.
    """

    name: str
    dtype: DType
    #: The rows, columns and terms that the layouts span.
    shape: tuple[int, int, int]
    #: Without layouts, the operands are fragments.
    left: str = ""
    right: str = ""
    sums: str = ""
    #: How many of a thread's terms one instruction takes.
    terms: int = 0


class Machine(NamedTuple):
    #: The threads that can exchange values with no barrier, or 1.
    wave: int
    fewest_threads: int
    most_threads: int
    shared_bytes: int
    #: Whether a product's operands pass through shared memory. Where that is only the cache, each thread loads its own.
    stages_operands: bool = True
    #: Whether it converts between f16 and f32 itself.
    has_halves: bool = True
    units: tuple[MatrixUnit, ...] = ()
