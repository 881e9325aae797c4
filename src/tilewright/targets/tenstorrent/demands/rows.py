"""Ops that work on whole rows: reductions, scans, softmax, the norms and attention."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.ir import shapes, ttir, ttnn
from tilewright.ir.chips import PHASES
from tilewright.ir.ttnn import FORMATS, ROW_MAJOR, TILE_SIDE
from tilewright.targets.tenstorrent.buffers import Buffer, DeviceLaunch, divide_up, in_tiles, l1_capacity, round_up
from tilewright.targets.tenstorrent.demands.elementwise import stream_bytes
from tilewright.targets.tenstorrent.demands.layouts import is_whole_tiles, largest_divisor
from tilewright.targets.tenstorrent.demands.table import Site, demands, require_dram, swapped

_BF16, _F32 = FORMATS["bf16"].tile_bytes, FORMATS["f32"].tile_bytes
_SUM, _MEAN = ttnn.REDUCTIONS[ttir.Sum], ttnn.REDUCTIONS[ttir.Mean]
#: A norm takes at most this share of the L1 that is free when it is called.
_NORM_SHARE = 0.95
#: The most that softmax takes to hold whole rows: nine tenths of a core's L1, whatever is in it.
_SOFTMAX_ROW_BYTES = {"wormhole_b0": 1_349_222, "blackhole": 1_415_577}
#: The same for whole columns: what the firmware leaves of 512 KiB.
_SOFTMAX_COLUMN_BYTES = {"wormhole_b0": 418_464, "blackhole": 412_544}
_SHORTEST_BANDED = 20  # tiles in a column of a reduction


def _accumulator(site: Site) -> tuple[int, int]:
    """The bytes of a tile of intermediate values, and how many of those half of Dst holds."""
    return (_F32, 4) if dict(site.settings)["fp32_dest_acc_en"] else (_BF16, 8)


def _cores(site: Site, shares: int) -> int:
    return min(shares, site.chip.cores)


@demands(ttnn.LayerNorm, ttnn.RMSNorm)
def norm(site: Site, x: Buffer, *affine: Buffer | None, **_: Any) -> list[DeviceLaunch]:
    """A core holds a row of tiles. If that does not fit in the free L1, it goes over the row in pieces that do."""
    reads, (rows, width), (inner, block) = (x, *filter(None, affine)), x.tile_grid, _accumulator(site)
    is_centred, has_weights = site.op is ttnn.LayerNorm, len(reads) > 1
    # Two blocks of the result, two before the weights, the statistics, and two constants.
    fixed = block * stream_bytes(site.out) + (2 * block * has_weights + 10 + 2 * is_centred) * inner + 4 * _BF16
    operands = sum(each.tile_bytes for each in reads)

    def in_pieces(tiles: int) -> int:
        return fixed + inner + tiles * (operands + 2 * inner)

    scratch, passes = fixed + round_up(width, block) * (operands + (1 + is_centred) * inner), 1
    if scratch >= _NORM_SHARE * l1_capacity(site.chip):
        scratch, passes = in_pieces(block * (7 if has_weights or x.held.format == "f32" else 14)), 2 + is_centred
    # In a crowded L1 its smallest form must still be within its share.
    scratch = max(scratch, math.ceil(min(scratch, in_pieces(block)) / _NORM_SHARE) + 1)
    cores = _cores(site, rows)
    of_weights = [rows if passes > 1 else cores] * len(reads[1:])
    return [DeviceLaunch("norm", reads, site.out, scratch, cores=cores, passes=(passes, *of_weights))]


@demands(ttnn.Attention)
def attention(site: Site, q: Buffer, k: Buffer, v: Buffer, mask: Buffer | None, **settings: Any) -> list[DeviceLaunch]:
    """A core takes one row of tiles of the queries at a time, and streams the keys and values past it."""
    require_dram("ttnn's attention takes its mask only in DRAM", mask)
    kernels, is_causal, is_wide = [], settings["is_causal"], settings["fp32_dest_acc_en"]
    if mask and settings["scale"] != 1:  # the kernel adds the mask before it scales
        scaled = mask.like("scaled mask")
        kernels.append(DeviceLaunch("binary", (mask,), scaled, stream_bytes(mask, scaled) + mask.tile_bytes))
        mask = scaled
    (rows, depth), keys, width = q.tile_grid, in_tiles(k.shape[-2]), site.out.tile_grid[1]
    # An even number of causal rows is dealt in pairs, a short one with a long one.
    together = 2 if is_causal and keys % 2 == 0 else 1
    cores = _cores(site, rows // together)
    turns = together * divide_up(rows // together, cores)
    is_masked = bool(mask) or is_causal or not (is_whole_tiles(q) and is_whole_tiles(k))
    # Rows of the operands and of the running result, the mask, then the scores and their statistics.
    tiles = (min(turns, 2) + 2) * depth + (5 if is_wide else 6) * width + 2 * is_masked + (11 if is_wide else 9)
    scratch = tiles * _BF16 + 128 * (together > 1)  # Blackhole has a few more words for pairs
    seen = (keys + 1) / 2 if is_causal else keys
    multiplies = max(math.ceil(turns * seen), keys) * (depth + width) * PHASES[settings["math_fidelity"]]
    reads, again = tuple(filter(None, (q, k, v, mask))), rows * seen / k.tile_grid[0]
    passes = (1, again, again, *([rows * keys / mask.pages] if mask else []))
    last = DeviceLaunch("attention", reads, site.out, scratch, cores=cores, multiplies=multiplies, passes=passes)
    return [*kernels, last]


def _softmax_of_rows(site: Site, x: Buffer) -> DeviceLaunch:
    (rows, width), (inner, block) = x.tile_grid, _accumulator(site)
    pieces = 80 * (x.tile_bytes + 2 * inner) + block * stream_bytes(site.out) + 6 * inner + x.tile_bytes + _BF16
    # A short row has a smaller block, where that leaves no remainder.
    smaller = block * 3 // 4
    block = width if width <= 4 else smaller if width in (smaller, 2 * smaller, 3 * smaller) else block
    held = round_up(width, block)
    # It holds the row and its exponentials. A padded row is held only once its padding has been masked.
    row = block * stream_bytes(x) + held * inner if x.shape[-1] % TILE_SIDE else held * x.tile_bytes
    whole = row + held * inner + block * stream_bytes(site.out) + 3 * inner + x.tile_bytes + _BF16
    scratch, passes = (whole, 1) if whole <= _SOFTMAX_ROW_BYTES[site.chip.architecture] else (pieces, 3)
    return DeviceLaunch("softmax", (x,), site.out, scratch, cores=_cores(site, rows), passes=(passes,))


@demands(ttnn.Softmax)
def softmax(site: Site, x: Buffer, *, dim: int, **_: Any) -> list[DeviceLaunch]:
    if dim == len(x.shape) - 1:
        return [_softmax_of_rows(site, x)]
    inner, is_down_tiles = _accumulator(site)[0], dim == len(x.shape) - 2
    length = in_tiles(x.shape[dim]) if is_down_tiles else x.shape[dim]
    scratch, passes = (2 * length + 3) * (x.tile_bytes + inner), 1
    if not is_down_tiles or scratch > _SOFTMAX_COLUMN_BYTES[site.chip.architecture]:
        scratch, passes = (7 * x.tile_bytes + 6 * inner if is_down_tiles else 5 * (x.tile_bytes + inner)), 3
    return [DeviceLaunch("softmax", (x,), site.out, scratch, cores=_cores(site, x.pages // length), passes=(passes,))]


def _step(family: str, x: Buffer, out: Buffer, scratch: int, cores: int | None = None) -> DeviceLaunch:
    """One of a chain of kernels, each of which is the last to read the temporary before it."""
    return DeviceLaunch(family, (x,), out, scratch, frees=(x,) * isinstance(x.name, str), cores=cores)


def _swap(x: Buffer, out: Buffer, *, moves_columns: bool = False) -> DeviceLaunch:
    """A kernel that swaps two dimensions. A quarter of a tile of its scratch holds the value that it pads with."""
    return _step("permute", x, out, stream_bytes(x) * (3 if moves_columns else 1) + x.tile_bytes // 4)


def _reduce(site: Site, x: Buffer, out: Buffer, shares: int, batch: int) -> DeviceLaunch:
    return _step("reduction", x, out, batch * stream_bytes(x) + x.tile_bytes + stream_bytes(out), _cores(site, shares))


def _reduce_rows(site: Site, x: Buffer, out: Buffer) -> list[DeviceLaunch]:
    """If every core has four tiles to read, it reads four at a time."""
    rows, width = x.tile_grid
    return [_reduce(site, x, out, rows, 4 if max(rows // site.chip.cores, 1) * width >= 4 else 1)]


def _reduce_columns(site: Site, x: Buffer, out: Buffer) -> list[DeviceLaunch]:
    """Tall columns that would leave half of the cores idle are cut in bands, each of which gives a row."""
    columns, batch, height = out.pages, _accumulator(site)[1], in_tiles(x.shape[-2])
    bands = min(site.chip.cores // columns, height)
    if bands < 2 or height < _SHORTEST_BANDED:
        return [_reduce(site, x, out, columns, batch if columns // site.chip.cores >= batch else 1)]
    format = "f32" if site.op in (_SUM, _MEAN) else x.held.format
    rows = out.like("bands", shapes.with_size(x.shape, len(x.shape) - 2, bands), format=format, layout=ROW_MAJOR)
    first = _reduce(site, x, rows, columns * bands, 1 if x.held.format == "f32" else batch)
    return [first, _step("reduction", rows, out, 7 * rows.tile_bytes + stream_bytes(out), columns)]


def _add_matrices(x: Buffer, out: Buffer, count: int) -> list[DeviceLaunch]:
    """Sums over a dimension of the batch. That kernel's result includes the padding, which is then sliced off."""
    batch, is_padded = largest_divisor(count, 8), not is_whole_tiles(x)
    padded = out.like("padded") if is_padded else out
    kernels = [_step("reduction", x, padded, batch * stream_bytes(x) + x.tile_bytes + stream_bytes(out))]
    return kernels + [_step("slice", padded, out, stream_bytes(out) + 32)] * is_padded


def _reduce_one(site: Site, x: Buffer, out: Buffer, dim: int) -> list[DeviceLaunch]:
    down = len(x.shape) - 2
    if dim >= down:
        return (_reduce_columns if dim == down else _reduce_rows)(site, x, out)
    if site.op is _SUM and x.held.format == "bf16":
        return _add_matrices(x, out, x.shape[dim])
    turned = out.like("turned", swapped(x.shape, dim, down))
    reduced = out.like("reduced", shapes.with_size(turned.shape, down, 1))
    return [_swap(x, turned), *_reduce_columns(site, turned, reduced), _swap(reduced, out)]


@demands(*ttnn.REDUCTIONS.values())
def reduction(site: Site, x: Buffer, *, dim: Sequence[int], **_: Any) -> list[DeviceLaunch]:
    """Temporaries go where the result does. Only bools come with several dimensions, which go from last to first."""
    if len(dim) > 1:
        require_dram("ttnn has shortcuts for several dimensions, which change what it allocates", site.out)
    # The identity is first written over the operand's own padding, with a tile of mask for each padded edge.
    edges = sum(size % TILE_SIDE > 0 for size in x.shape[-2:])
    kernels = [DeviceLaunch("fill", (), x, 2 * stream_bytes(x) + edges * x.tile_bytes)] * (edges > 0)
    for each in sorted(dim, reverse=True):
        out = site.out if each == min(dim) else site.out.like(f"over {each}", shapes.with_size(x.shape, each, 1))
        kernels, x = kernels + _reduce_one(site, x, out, each), out
    return kernels


@demands(*ttnn.SCANS.values())
def scan(site: Site, x: Buffer, *, dim: int) -> list[DeviceLaunch]:
    """The kernel runs along the first of four dimensions. A sum of bf16 can also run within tiles."""
    out, shape, dim = site.out, (1,) * (4 - len(x.shape)) + x.shape, dim + 4 - len(x.shape)
    scratch = 2 * stream_bytes(x, out) + 2 * _F32
    if dim == 0 or (dim >= 2 and site.op is ttnn.SCANS[ttir.Cumsum] and x.held.format == "bf16"):
        length = shape[dim] if dim < 2 else in_tiles(shape[dim])
        return [DeviceLaunch("scan", (x,), out, scratch - _F32 * (dim > 0), cores=_cores(site, x.pages // length))]
    turned = x.like("turned", swapped(shape, 0, dim))
    scanned = out.like("scanned", turned.shape)
    return [
        _swap(x, turned, moves_columns=dim == 3),
        _step("scan", turned, scanned, scratch, _cores(site, turned.pages // shape[dim])),
        _swap(scanned, out, moves_columns=dim == 3),
    ]
