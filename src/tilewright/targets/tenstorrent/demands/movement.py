"""Ops that move elements."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.dtypes import Shape
from tilewright.ir import shapes, ttnn
from tilewright.ir.chips import L1_ALIGNMENT, Chip
from tilewright.ir.ttnn import DRAM, ROW_MAJOR, TILE_SIDE
from tilewright.targets.tenstorrent.buffers import Buffer, DeviceLaunch, divide_up, in_tiles, l1_capacity, round_up
from tilewright.targets.tenstorrent.demands import layouts
from tilewright.targets.tenstorrent.demands.layouts import NOTES, is_whole_tiles, relayout, tilize
from tilewright.targets.tenstorrent.demands.table import Site, demands, require_dram, swapped, unknown

_MOST_PARTS, _MOST_RAGGED_PARTS = 47, 32  # of one kernel of a concatenation
_FIRMWARE = 100_000  # bytes at the bottom of L1, at least
_DOUBLE_BUFFERED, _NARROW_GATHER = 64, 60  # the most tiles in a row


def _from_back(dim: int, x: Buffer) -> int:
    return dim % len(x.shape) - len(x.shape)


def _transposed(x: Buffer, dim: int = -2) -> Buffer:
    return x.like(f"swapped {x.name}", swapped(x.shape, dim, -1))


def _transpose(x: Buffer, out: Buffer) -> DeviceLaunch:
    """The most that a permutation takes, in either layout."""
    return DeviceLaunch("permute", (x,), out, 6 * x.tile_bytes + NOTES)


@demands(ttnn.Permute)
def permute(site: Site, x: Buffer, *, dims: Shape) -> list[DeviceLaunch]:
    """Two tiles are read at a time. Two more are needed to transpose them, and two more to tilize gathered rows."""
    last = len(dims) - 1
    tiles = {last: 2, last - 1: 4}.get(dims[-1], 6)
    return [DeviceLaunch("permute", (x,), site.out, tiles * x.tile_bytes + x.tile_bytes // 4)]  # and a face of padding


def _slice_tiles(x: Buffer, out: Buffer) -> DeviceLaunch:
    return DeviceLaunch("slice", (x,), out, 2 * x.tile_bytes + NOTES, passes=(out.pages / x.pages,))


@demands(ttnn.Slice)
def slice_(site: Site, x: Buffer, *, starts: Shape, steps: Shape, **_: Any) -> list[DeviceLaunch]:
    out, chip, is_strided = site.out, site.chip, max(steps) > 1
    if not is_strided and starts[-2] % TILE_SIDE == starts[-1] % TILE_SIDE == 0:
        return [_slice_tiles(x, out)]
    rows, cut = x.like("rows", layout=ROW_MAJOR, place=out.place), out.like("cut", layout=ROW_MAJOR)
    if is_strided:
        scratch, fraction = 2 * x.dram_row_bytes(chip), cut.pages / rows.pages
    else:  # short rows are read 4 KiB at a time, and a row that starts out of line is padded further
        unit = layouts.row_alignment(out, chip)
        together = max(1, min(4096 // cut.row_bytes(unit), round_up(divide_up(cut.pages, chip.cores), 32)))
        row = cut.row_bytes(unit * (2 if starts[-1] * x.element_bytes % unit else 1))
        scratch, fraction = min(2 * together * row + NOTES, l1_capacity(chip)), cut.bytes / rows.bytes
    slicing = DeviceLaunch("slice", (rows,), cut, scratch, passes=(fraction,))
    return [relayout(x, rows, chip), slicing, tilize(cut, out, chip)]


def _join(parts: Sequence[Buffer], out: Buffer, chip: Chip) -> DeviceLaunch:
    page = out.dram_row_bytes(chip) if out.held.layout == ROW_MAJOR else out.tile_bytes
    return DeviceLaunch("concat", tuple(parts), out, page * (2 if 2 * page <= l1_capacity(chip) else 1))


def _join_as_rows(site: Site, parts: Sequence[Buffer], dim: int) -> list[DeviceLaunch]:
    chip, joined = site.chip, site.out.like("joined", layout=ROW_MAJOR)
    rows = [each.like(f"rows {each.name}", layout=ROW_MAJOR) for each in parts]
    kernels = [layouts.unpad(*each, chip) for each in zip(parts, rows, strict=True)]
    if dim == -2 or not any(each.row_bytes() % layouts.row_alignment(each, chip) for each in rows):
        return [*kernels, _join(rows, joined, chip), tilize(joined, site.out, chip)]
    # Rows that would meet out of line are joined as columns.
    if joined.shape[-2] * joined.element_bytes > l1_capacity(chip):
        return unknown(site)
    if len(parts) > _MOST_RAGGED_PARTS or any(each.shape[-2:] == (1, 1) for each in parts):
        require_dram("ttnn transposes many tensors for it, or only some", *site.buffers)
    columns, turned = [_transposed(each) for each in rows], _transposed(joined)
    kernels += map(_transpose, rows, columns)
    kernels[-1] = kernels[-1]._replace(frees=tuple(rows))
    return [*kernels, _join(columns, turned, chip), _transpose(turned, joined), tilize(joined, site.out, chip)]


@demands(ttnn.Concat)
def concat(site: Site, *parts: Buffer, dim: int) -> list[DeviceLaunch]:
    out, chip, dim = site.out, site.chip, _from_back(dim, site.out)
    if len(parts) > _MOST_PARTS:
        require_dram("ttnn joins so many tensors in batches", *parts, out)
    if dim < -2 or all(each.shape[dim] % TILE_SIDE == 0 for each in parts):
        return [_join(parts, out, chip)]
    if dim == -1 and out.held.format in ("bf16", "f32") and len(parts) <= _MOST_RAGGED_PARTS:
        scratch = 3 * sum(each.tile_grid[1] for each in (*parts, out)) * out.tile_bytes
        if scratch <= l1_capacity(chip):
            join = DeviceLaunch("concat", parts, out, scratch, cores=min(out.tile_grid[0], chip.cores))
            return [layouts.with_headroom(join, chip)]
    return _join_as_rows(site, parts, dim)


def _held_rows(x: Buffer, chip: Chip) -> int:
    """The bytes of one row, or of two if a core has a next one to read."""
    return x.dram_row_bytes(chip) * (2 if x.pages > chip.cores else 1)


@demands(ttnn.Embedding)
def embedding(site: Site, indices: Buffer, table: Buffer) -> list[DeviceLaunch]:
    out, chip = site.out, site.chip
    reads, passes = (indices, table), (1, math.prod(indices.shape) / table.pages)
    if not is_whole_tiles(out):
        rows = out.like("rows", layout=ROW_MAJOR)
        scratch = min(_held_rows(rows, chip), l1_capacity(chip)) + 2 * NOTES
        return [DeviceLaunch("embedding", reads, rows, scratch, passes=passes), tilize(rows, out, chip)]
    bands, width = out.tile_grid
    if 2 * width * out.tile_bytes > chip.l1_bytes:  # ttnn does not look at what is free
        width = layouts.largest_divisor(width, _DOUBLE_BUFFERED)
    scratch = (4 if width <= _DOUBLE_BUFFERED else 2) * width * out.tile_bytes + NOTES
    return [DeviceLaunch("embedding", reads, out, scratch, cores=min(bands, chip.cores), passes=passes)]


def _repeat_scratch(out: Buffer, chip: Chip) -> int:
    is_generated = len(out.shape) <= 4  # that kernel holds 8 pages, unless it can write tiles straight to L1
    if out.held.layout == ROW_MAJOR:
        return min((8 if is_generated else 2) * out.dram_row_bytes(chip) + 2 * NOTES, l1_capacity(chip))
    return (8 if is_generated and out.place == DRAM else 1) * out.tile_bytes + NOTES


def _repeats(x: Buffer, last: Buffer, dims: Sequence[int], chip: Chip) -> list[DeviceLaunch]:
    """A kernel for each dimension. What one writes is freed after the next."""
    kernels = []
    for dim in dims:
        shape = shapes.with_size(x.shape, dim, last.shape[dim])
        grown = last if dim == dims[-1] else last.like(f"repeated {dim}", shape)
        frees, passes = (x,) * isinstance(x.name, str), (grown.pages / x.pages,)
        kernels.append(DeviceLaunch("repeat", (x,), grown, _repeat_scratch(grown, chip), frees, passes=passes))
        x = grown
    return kernels


@demands(ttnn.Repeat)
def repeat(site: Site, x: Buffer, *, repeats: Shape) -> list[DeviceLaunch]:
    out, chip, rank = site.out, site.chip, len(repeats)
    dims = [dim for dim in reversed(range(rank)) if repeats[dim] > 1]
    if rank > 4 and is_whole_tiles(x):
        return _repeats(x, out, dims, chip)
    if rank <= 4 and max(repeats[-2:]) == 1:  # the two dimensions of the batch are repeated as one
        return _repeats(x, out, dims[:1], chip)
    if len(dims) > 1:
        require_dram("ttnn chooses its steps by how much L1 is free", x, out)
    rows, repeated = x.like("rows", layout=ROW_MAJOR), out.like("repeated", layout=ROW_MAJOR)
    first = (layouts.untilize if rank <= 4 else relayout)(x, rows, chip)
    return [first, *_repeats(rows, repeated, dims, chip), tilize(repeated, out, chip)]


@demands(ttnn.Pad)
def pad(site: Site, x: Buffer, **_: Any) -> list[DeviceLaunch]:
    """It holds up to 16 batches of rows in the lower half of L1, a row of padding, and perhaps a row to stage."""
    out, chip = site.out, site.chip
    batch = round_up(2048, out.row_bytes(L1_ALIGNMENT))
    batches = max(1, min(16, (chip.l1_bytes - _FIRMWARE) // 2 // batch))
    return [DeviceLaunch("pad", (x,), out, batches * batch + 2 * out.dram_row_bytes(chip))]


@demands(ttnn.Upsample)
def upsample(site: Site, x: Buffer, **_: Any) -> list[DeviceLaunch]:
    return [DeviceLaunch("upsample", (x,), site.out, _held_rows(x, site.chip), cores=min(x.pages, site.chip.cores))]


def _fill(x: Buffer) -> list[DeviceLaunch]:
    """The kernel that fills the padding of its tiles in place, if they have any."""
    return [] if is_whole_tiles(x) else [DeviceLaunch("fill", (), x, 6 * x.tile_bytes)]


@demands(ttnn.Gather)
def gather(site: Site, x: Buffer, indices: Buffer, *, dim: int) -> list[DeviceLaunch]:
    out, chip, dim, kernels, last = site.out, site.chip, _from_back(dim, x), [], []
    if dim != -1:
        require_dram("ttnn would leave the result where the indices are", *site.buffers)
        given = indices, x
        indices, x, out = (_transposed(each, dim) for each in (indices, x, out))
        kernels, last = [*map(_transpose, given, (indices, x))], [_transpose(out, site.out)]
    kernels += _fill(indices)
    needed = (*indices.shape[:-2], round_up(indices.shape[-2], TILE_SIDE), x.shape[-1])
    if needed != x.shape:
        kernels.append(_slice_tiles(x, x := x.like("needed", needed)))
    width, picked = in_tiles(x.shape[-1]), in_tiles(indices.shape[-1])
    if x.held.format == "bf16":
        tiles = width + max(4, picked)
    else:
        tiles = width + 1 if max(width, picked) <= _NARROW_GATHER else 3
    scratch = min(tiles * x.tile_bytes + indices.tile_bytes, l1_capacity(chip))
    return [*kernels, *_fill(x), DeviceLaunch("gather", (x, indices), out, scratch), *last]
