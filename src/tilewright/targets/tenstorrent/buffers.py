"""What ttnn's allocator takes for a tensor, and what one launch of a kernel reads, writes and needs."""

import math
from typing import NamedTuple

from tilewright.dtypes import Shape
from tilewright.ir.chips import DRAM_ALIGNMENT, L1_ALIGNMENT, Chip
from tilewright.ir.ttnn import BLOCK, DRAM, FORMATS, HEIGHT, TILE, TILE_SIDE, WIDTH, Held, Place

#: The top of each core's L1, which an emitted program sets aside for ttnn's own small tables.
L1_SMALL_BYTES = 32768
RESULT = "result"
#: The families of the copies from and to the host, which launch nothing on the cores.
UPLOAD, DOWNLOAD = "upload", "download"


def divide_up(count: int, parts: int) -> int:
    return -(-count // parts)


def round_up(count: int, multiple: int) -> int:
    return divide_up(count, multiple) * multiple


def in_tiles(count: int) -> int:
    return divide_up(count, TILE_SIDE)


def alignment(chip: Chip) -> int:
    """A buffer's alignment. L1 uses the same as DRAM, so that either can be copied to the other."""
    return DRAM_ALIGNMENT[chip.architecture]


def l1_capacity(chip: Chip) -> int:
    """What a core's tensors and scratch share."""
    return max(chip.l1_bytes - L1_SMALL_BYTES, 0)


def most_shards(kind: str, chip: Chip) -> tuple[int, int]:
    """How many shards a place of this kind can have, down a tensor and across it."""
    return {HEIGHT: (chip.cores, 1), WIDTH: (1, chip.cores), BLOCK: (chip.rows, chip.columns)}.get(kind, (0, 0))


class Buffer(NamedTuple):
    #: An operand's position, `RESULT`, or any other word for a temporary.
    name: int | str
    shape: Shape
    held: Held

    @property
    def place(self) -> Place:
        return self.held.place

    @property
    def tile_bytes(self) -> int:
        return FORMATS[self.held.format].tile_bytes

    @property
    def element_bytes(self) -> int:
        """Not for block floats, which exist only in tiles."""
        return self.tile_bytes // TILE_SIDE**2

    @property
    def tile_grid(self) -> tuple[int, int]:
        """Its rows and columns of tiles, with each matrix padded and the matrices stacked."""
        return math.prod(self.shape[:-2]) * in_tiles(self.shape[-2]), in_tiles(self.shape[-1])

    @property
    def pages(self) -> int:
        """The units in which it is read and written: tiles, or rows."""
        return math.prod(self.tile_grid if self.held.layout == TILE else self.shape[:-1])

    @property
    def bytes(self) -> int:
        return self.held.bytes(self.shape)

    @property
    def shard_shape(self) -> tuple[int, int]:
        _, rows, columns = self.place
        if self.held.layout != TILE:
            return divide_up(self.pages, rows), divide_up(self.shape[-1], columns)
        return divide_up(self.tile_grid[0], rows) * TILE_SIDE, divide_up(self.tile_grid[1], columns) * TILE_SIDE

    def row_bytes(self, multiple: int = 1) -> int:
        return round_up(self.shape[-1] * self.element_bytes, multiple)

    def dram_row_bytes(self, chip: Chip) -> int:
        return self.row_bytes(alignment(chip))

    def l1_bytes(self, chip: Chip) -> int:
        """On each core. A buffer has one address, so it takes that much even of the cores that hold none of it."""
        if self.place == DRAM:
            return 0
        height, width = self.shard_shape if self.place.is_sharded else (divide_up(self.pages, chip.cores), 0)
        if self.held.layout == TILE:
            size = (height * width // TILE_SIDE**2 if width else height) * self.tile_bytes
        else:
            size = height * round_up((width or self.shape[-1]) * self.element_bytes, L1_ALIGNMENT)
        return round_up(size, alignment(chip))

    def at(self, place: Place) -> "Buffer":
        return self._replace(held=self.held._replace(place=place))

    def like(self, name: int | str, shape: Shape | None = None, **held: object) -> "Buffer":
        """A temporary that differs from this buffer only as the arguments say."""
        return Buffer(name, shape or self.shape, self.held._replace(**held))  # type: ignore[arg-type]


class DeviceLaunch(NamedTuple):
    """One program that the cores run. A call of ttnn's is one or several."""

    #: Its row of the cost model.
    family: str
    reads: tuple[Buffer, ...]
    #: It is allocated just before the first kernel that writes it. A download writes nothing.
    writes: Buffer | None
    #: The bytes of a core's circular buffers, which grow from the bottom of L1. This may err only on the high side.
    scratch: int = 0
    #: The temporaries that are freed once it has been launched. The rest go when the call returns.
    frees: tuple[Buffer, ...] = ()
    #: Those that share its work. By default they are the cores that hold a sharded result, or else all.
    cores: int | None = None
    #: For a product: the tile multiplications of one core, each counted once for each phase of its fidelity.
    multiplies: int = 0
    #: The times that it goes through each of ``reads``, where that is not once.
    passes: tuple[float, ...] = ()
    #: What must be free below the lowest tensor before its result is allocated, or ttnn would pick another kernel.
    headroom: int = 0
    #: For a collective: the bytes that each chip sends to the others.
    sent: int = 0

    @property
    def is_transfer(self) -> bool:
        return self.family in (UPLOAD, DOWNLOAD)
