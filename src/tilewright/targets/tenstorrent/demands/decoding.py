"""The ops of a generation step: writes to resident tensors, attention of one token, and the greedy choice."""

import math
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from tilewright.ir import shapes, ttnn
from tilewright.ir.chips import L1_ALIGNMENT, PHASES
from tilewright.ir.ttnn import FORMATS, HEIGHT, TILE_SIDE, Place
from tilewright.targets.tenstorrent.buffers import Buffer, DeviceLaunch, alignment, divide_up, in_tiles, round_up
from tilewright.targets.tenstorrent.demands.layouts import NOTES, copy_scratch
from tilewright.targets.tenstorrent.demands.table import Site, demands, require_dram, require_interleaved

_STAYS = "it is written in place, and stays in DRAM between calls"
_CHUNKS = (128, 64, 32)
_MOST_CORES_A_HEAD = 16


def _written(cache: Buffer, users: int, positions: int) -> Buffer:
    return cache._replace(shape=shapes.with_size(shapes.with_size(cache.shape, 0, users), 2, positions))


def by_user(rows: Buffer) -> Buffer:
    """A token's keys or values as ttnn's update takes them: each user's on a core of its own."""
    return rows.like("by user", place=Place(HEIGHT, rows.shape[1], 1))


def update_scratch(users: int, head_size: int) -> int:
    """Every core has room for every user's tiles, and a tile for the positions."""
    return (6 + users) * in_tiles(head_size) * FORMATS["bf16"].tile_bytes + FORMATS["i32"].tile_bytes


@demands(ttnn.UpdateCache, judges_shards=True)
def update_cache(site: Site, cache: Buffer, rows: Buffer, positions: Buffer) -> list[DeviceLaunch]:
    """For each head, a core takes apart the tiles that hold the position, and writes them back with the new row."""
    require_dram(_STAYS, cache, positions, site.out)
    require_interleaved(rows)
    shards, users = by_user(rows), rows.shape[1]
    touched, scratch = _written(cache, users, TILE_SIDE), update_scratch(users, cache.shape[3])
    update = DeviceLaunch("cache", (touched, shards), touched, scratch, frees=(shards,), cores=users)
    return [DeviceLaunch("shard", (rows,), shards), update]


@demands(ttnn.FillCache, judges_shards=True)
def fill_cache(site: Site, cache: Buffer, values: Buffer, **_: Any) -> list[DeviceLaunch]:
    require_dram(_STAYS, cache, site.out)
    require_interleaved(values)
    cores = min(values.tile_grid[0], site.chip.cores)
    return [DeviceLaunch("copy", (values,), _written(cache, 1, values.shape[2]), 2 * values.tile_bytes, cores=cores)]


@demands(ttnn.PlusOne, judges_shards=True)
def plus_one(site: Site, x: Buffer) -> list[DeviceLaunch]:
    require_dram(_STAYS, x, site.out)
    return [DeviceLaunch("copy", (x,), x, x.dram_row_bytes(site.chip), cores=1)]


@demands(ttnn.Copy, judges_shards=True)
def copy(site: Site, target: Buffer, x: Buffer) -> list[DeviceLaunch]:
    require_dram(_STAYS, target, site.out)
    require_interleaved(x)
    return [DeviceLaunch("copy", (x,), target, copy_scratch(x, site.chip))]


@demands(ttnn.Argmax)
def argmax(site: Site, x: Buffer, **_: Any) -> list[DeviceLaunch]:
    """Each core searches a stretch of every row, and one of them then compares their findings."""
    chip, line = site.chip, alignment(site.chip)
    stretch = round_up(divide_up(x.row_bytes(line), chip.cores), line) + line
    findings = 2 * 2 * L1_ALIGNMENT * chip.cores  # an index and a value from each of a core's two readers
    return [DeviceLaunch("argmax", (x,), site.out, 2 * stretch + findings + NOTES, cores=chip.cores)]


class Flash(NamedTuple):
    """How the cores share the attention of one token."""

    #: The rows and columns of cores that it may use.
    grid: tuple[int, int]
    #: Those that share one head of a user's cache.
    cores_per_head: int
    #: The positions that a core takes at a time.
    chunk: int


def _kernel(site: Site, flash: Flash) -> DeviceLaunch:
    """The estimate is for a full cache. The kernel stops at each user's position."""
    q, k, v, positions = site.operands
    (users, heads, length, size), rows = k.shape, in_tiles(q.shape[2])
    depth, chunk = in_tiles(size), in_tiles(flash.chunk)
    cores = min(math.prod(flash.grid) // users, heads * flash.cores_per_head) * users
    # Two chunks each of keys and values. Then the queries, scores, mask, running results and statistics.
    cached = 4 * chunk * depth
    running = rows * (7 * depth + 2 * chunk + 11) + 3 + rows * (depth + 2) * (flash.cores_per_head - 1)
    if q.shape[2] <= TILE_SIDE // 2:  # those are then half tiles, but for the result and one constant
        running = divide_up(running + depth + 1, 2)
    scratch = (cached + running) * q.tile_bytes + 2 * positions.dram_row_bytes(site.chip)
    tiles = divide_up(users * heads * in_tiles(length), cores) * depth
    multiplies = 2 * rows * tiles * PHASES[dict(site.settings)["math_fidelity"]]
    return DeviceLaunch("attention", (q, k, v), site.out, scratch, cores=cores, multiplies=multiplies)


@lru_cache(maxsize=256)
def choose_flash(site: Site, budget: int) -> Flash:
    """The longest chunks within the budget, on the most cores. Heads and cores must divide evenly, either way round."""
    chip, (users, heads, length, _) = site.chip, site.operands[1].shape
    chunks = [each for each in _CHUNKS if length % each == 0]
    if (spare := chip.cores // (users * heads)) > 0:
        ways = [
            Flash((chip.rows, chip.columns), cores, chunk)
            for chunk in chunks
            for cores in range(1, min(spare, length // chunk, _MOST_CORES_A_HEAD) + 1)
        ]
    else:
        grids = product(range(1, chip.rows + 1), range(1, chip.columns + 1))
        even = [grid for grid in grids if (share := math.prod(grid) // users) and heads % share == 0]
        ways = [Flash(grid, 1, chunk) for grid in even for chunk in chunks]

    def rank(flash: Flash) -> tuple[int, ...]:
        kernel = _kernel(site, flash)
        return max(kernel.scratch, budget), -flash.chunk, -(kernel.cores or 0)

    return min(ways, key=rank)


@demands(ttnn.DecodeAttention, judges_shards=True)
def attention(site: Site, *operands: Buffer, **settings: Any) -> list[DeviceLaunch]:
    require_dram("ttnn's decode attention takes its operands in DRAM", *operands)
    require_interleaved(site.out)
    return [_kernel(site, Flash(*(settings[name] for name in Flash._fields)))]
