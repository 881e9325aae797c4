"""Changes of layout and of shape. Other ops go through rows for what they cannot do in tiles, and use these kernels.

ttnn has leaner forms of them for when L1 is short, which allocate the same tensors. So their scratch is given as it
is in an empty L1, except where the leaner form would fail.
"""

import math
from functools import partial
from itertools import count

from tilewright.ir import ttnn
from tilewright.ir.chips import L1_ALIGNMENT, Chip
from tilewright.ir.ttnn import DRAM, FORMATS, ROW_MAJOR, TILE, TILE_SIDE
from tilewright.targets.tenstorrent.buffers import Buffer, DeviceLaunch, alignment, divide_up, in_tiles, l1_capacity
from tilewright.targets.tenstorrent.demands.table import Site, demands, unknown

#: Enough for the counters or indices that a kernel keeps beside its data, and for the gaps that align its buffers.
NOTES = 256
_WIDE = 32  # tiles in a row, beyond which ttnn may share the row among cores
FACE_SIDE = TILE_SIDE // 2
_CODEGEN_BYTES = 800_000  # of two rows of tiles, beyond which ttnn does not use its generated kernel
_SEGMENT_BYTES = 16


def row_alignment(x: Buffer, chip: Chip) -> int:
    return alignment(chip) if x.place == DRAM else L1_ALIGNMENT


def is_whole_tiles(x: Buffer) -> bool:
    return x.shape[-2] % TILE_SIDE == x.shape[-1] % TILE_SIDE == 0


def largest_divisor(number: int, most: int) -> int:
    return next(each for each in range(most, 0, -1) if number % each == 0)


def cores_for(count: int, most: int) -> int:
    """As many as make the largest share smallest, with none left idle."""
    return divide_up(count, divide_up(count, most))


def _squares(height: int, width: int, tiles: int, chip: Chip) -> tuple[int, int]:
    """The side and number of the smallest squares of tiles that cover a matrix, at most one to a core."""
    sides = count(math.isqrt(max(divide_up(tiles, chip.cores), 1) - 1) + 1)
    covers = ((side, divide_up(height, side) * divide_up(width, side)) for side in sides)
    return next(each for each in covers if each[1] < max(chip.cores, 2))


def with_headroom(kernel: DeviceLaunch, chip: Chip) -> DeviceLaunch:
    """For one that ttnn picks only if its result, as well as its scratch, would fit below the lowest tensor.

    ttnn asks that before it allocates the result, and so even of a result that then goes into a hole.
    """
    assert kernel.writes is not None
    return kernel._replace(headroom=kernel.scratch + kernel.writes.l1_bytes(chip))


def _by_rows(kernel: DeviceLaunch, chip: Chip) -> DeviceLaunch:
    """Short of L1, ttnn turns to squares. It shrinks those to fit, but fails if they are wider than the matrix."""
    height, width = map(in_tiles, kernel.reads[0].shape[-2:])
    side, _ = _squares(height, width, height * width, chip)
    return with_headroom(kernel, chip) if side > width else kernel


def _convert(family: str, x: Buffer, out: Buffer, chip: Chip, *, is_stacked: bool = False) -> DeviceLaunch:
    """A core takes whole rows of tiles, or a square of each matrix if those are too long or too few."""
    (rows, width), height = x.tile_grid, in_tiles(x.shape[-2])
    # A tilize wants room to stage a row of elements, even where it will not.
    per_tile = 2 * x.tile_bytes + x.tile_bytes // TILE_SIDE * (family == "tilize")
    tiles = math.prod(x.shape[-2:]) // TILE_SIDE**2 if family == "tilize" else height * width
    seen = rows if is_stacked else height
    is_faster = width > _WIDE and _squares(seen, width, tiles, chip)[1] > cores_for(rows, chip.cores)
    if not is_faster and width * per_tile < l1_capacity(chip):
        scratch = (2 if is_stacked and rows > chip.cores else 1) * width * per_tile + NOTES
        return _by_rows(DeviceLaunch(family, (x,), out, scratch, cores=cores_for(rows, chip.cores)), chip)
    side, cores = _squares(height, width, height * width, chip)
    # The narrower squares at the edge have buffers of their own.
    scratch = min((side + width % side) * per_tile + NOTES, l1_capacity(chip))
    return DeviceLaunch(family, (x,), out, scratch, cores=cores)


#: The kernels of `ttnn.tilize` and `ttnn.untilize_with_unpadding`.
tilize, unpad = partial(_convert, "tilize"), partial(_convert, "untilize")


def untilize(x: Buffer, out: Buffer, chip: Chip) -> DeviceLaunch:
    """`ttnn.untilize`, which has a generated kernel for bf16."""
    (rows, width), is_whole = x.tile_grid, is_whole_tiles(x)
    is_one_row = is_whole and rows == 1
    if x.held.format != "bf16" or (2 * width * x.tile_bytes > _CODEGEN_BYTES and not is_one_row):
        return _convert("untilize", x, out, chip, is_stacked=is_whole)
    parts = largest_divisor(width, max(chip.cores // rows, 1)) if is_whole else 1
    parts = min(width, chip.cores) if is_one_row else parts
    run = divide_up(width, parts) * x.tile_bytes
    copies = max(2, min(4, l1_capacity(chip) // run))  # each side is buffered twice if there is room
    return _by_rows(DeviceLaunch("untilize", (x,), out, copies * run, cores=min(rows * parts, chip.cores)), chip)


def relayout(x: Buffer, out: Buffer, chip: Chip) -> DeviceLaunch:
    """`ttnn.to_layout`."""
    return (tilize if out.held.layout == TILE else untilize if is_whole_tiles(x) else unpad)(x, out, chip)


def copy_scratch(x: Buffer, chip: Chip) -> int:
    return 2 * x.tile_bytes if x.held.layout == TILE else 3 * x.dram_row_bytes(chip)


@demands(ttnn.ToLayout)
def to_layout(site: Site, x: Buffer) -> list[DeviceLaunch]:
    return [relayout(x, site.out, site.chip)]


def _pieces(length: int, size: int, unit: int, grain: int = 1) -> int:
    """The most that a run is cut into by lines of ``size`` in parts of ``unit``. It starts on a multiple of grain."""
    period = unit if size % unit == 0 else size
    lines = divide_up(length + period - math.gcd(period, grain), period)
    return min(length, lines + divide_up(length - 1, unit) * (period > unit))


def _rows_and_runs(x: Buffer, other: Buffer, grain: int) -> tuple[int, int]:
    """The rows of a tile of ``x`` that can share elements with one tile of the other, and the runs in each."""
    (height, width), (other_height, other_width) = _corner(x), _corner(other)
    spanned = _pieces((other_height - 1) * other.shape[-1] + other_width, x.shape[-1], x.shape[-1], grain)
    runs = _pieces(width, other.shape[-1], FACE_SIDE, grain) + (width > FACE_SIDE > grain)
    return min(height, spanned), min(runs, width)


def _corner(x: Buffer) -> tuple[int, int]:
    return min(x.shape[-2], TILE_SIDE), min(x.shape[-1], TILE_SIDE)


def _segments(x: Buffer, out: Buffer) -> int:
    """A bound on the map of one tile of the result. Each tile that it draws on gets as many runs as the busiest."""
    (*_, rows, columns), (height, width) = x.shape, _corner(out)
    if columns == out.shape[-1]:  # rows stay whole, so it draws on one column of tiles
        return _pieces(height, rows, TILE_SIDE) * min(height, rows) * divide_up(width, FACE_SIDE)
    grain = math.gcd(columns, out.shape[-1], TILE_SIDE)

    def tiles_under(length: int) -> int:
        bands = _pieces(_pieces(length, columns, columns, grain), rows, TILE_SIDE)
        return min(_pieces(length, columns, TILE_SIDE, grain), bands * in_tiles(columns), x.pages)

    sources = min(height * tiles_under(width), tiles_under((height - 1) * out.shape[-1] + width))
    runs = min(math.prod(_rows_and_runs(*pair, grain)) for pair in ((x, out), (out, x)))
    return sources * runs


@demands(ttnn.Reshape)
def reshape(site: Site, x: Buffer) -> list[DeviceLaunch]:
    out = site.out
    if FORMATS[x.held.format].block_bits:
        return unknown(site)
    if x.held.layout != ROW_MAJOR:
        return [DeviceLaunch("reshape", (x,), out, 2 * x.tile_bytes + _SEGMENT_BYTES * _segments(x, out) + NOTES)]
    source, target = x.row_bytes(), out.row_bytes()
    slots = 8 if source % L1_ALIGNMENT or target % L1_ALIGNMENT else 1
    # Both of a core's movers work if the one kind of row is a whole number of the other.
    is_even = max(source, target) % min(source, target) == 0 and (target % L1_ALIGNMENT == 0 or out.place != DRAM)
    movers, reading, slot = 1 + is_even, 2 * (x.row_bytes(64) + 64), out.row_bytes(64) + 16
    slots = max(1, min(slots, (l1_capacity(site.chip) // movers - reading) // slot))
    return [DeviceLaunch("reshape", (x,), out, movers * (reading + slots * slot) + NOTES)]
