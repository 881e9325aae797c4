"""Matrix products. ttnn's own choice of blocks depends on what L1 holds at the time, so we give it ours."""

import math
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

from tilewright.dtypes import divisors
from tilewright.ir import ttnn
from tilewright.ir.chips import PHASES
from tilewright.ir.ttnn import BLOCK, FORMATS, HEIGHT, TILE_SIDE, WIDTH, Place
from tilewright.targets.tenstorrent.buffers import Buffer, DeviceLaunch, divide_up, in_tiles, most_shards, round_up
from tilewright.targets.tenstorrent.cost import FROM_BANKS, STREAMED, estimate, total_seconds
from tilewright.targets.tenstorrent.demands.layouts import largest_divisor
from tilewright.targets.tenstorrent.demands.table import Refusal, Site, demands, require_interleaved, shards

#: Each core takes whole rows of whole products of a batch.
BATCH = "batch"
#: One row of tiles times a weight that is sharded in DRAM: a core beside each bank multiplies that bank's shard.
#: The grid is the cores that hold the left operand, and the block is a bank's columns.
BANKS = "dram_sharded"
_DEEPEST = 8  # tiles of the contracted dimension in a block


class Tiling(NamedTuple):
    """Sizes are in tiles."""

    #: `BATCH`, `BANKS`, or the way in which the result would be sharded.
    split: str
    #: The rows and columns of cores that it may use.
    grid: tuple[int, int]
    #: The rows and columns of the result that one core computes.
    per_core: tuple[int, int]
    #: Those that it computes at a time, and the depth of one step.
    block: tuple[int, int, int]


class _Sizes(NamedTuple):
    #: 1 if the right operand has no batch, for then the left's counts as rows.
    batch: int
    rows: int
    columns: int
    depth: int


def _sizes(site: Site) -> _Sizes:
    (a, b, _), (rows, columns) = site.operands, site.out.tile_grid
    batch = math.prod(site.out.shape[:-2]) if math.prod(b.shape[:-2]) > 1 or _is_transposed(site) else 1
    return _Sizes(batch, rows // batch, columns, in_tiles(a.shape[-2 if _is_transposed(site) else -1]))


def is_batched(site: Site) -> bool:
    return _sizes(site).batch > 1


def _is_transposed(site: Site) -> bool:
    return bool(dict(site.settings)["transpose_a"])


def _grid(site: Site, tiling: Tiling) -> tuple[int, int]:
    sizes = _sizes(site)
    return divide_up(sizes.rows, tiling.per_core[0]), divide_up(sizes.columns, tiling.per_core[1])


def _own_shards(site: Site, tiling: Tiling) -> Place | None:
    """A core writes its own shard, if it computes that in one block."""
    if tiling.split in (BATCH, BANKS) or _sizes(site).batch > 1 or tiling.block[:2] != tiling.per_core:
        return None
    rows, columns = _grid(site, tiling)
    if tiling.split == BLOCK and 1 in (rows, columns):  # ttnn would call it sharded by height or by width
        return None
    return Place(tiling.split, rows, columns)


def _takes_shards(site: Site, tiling: Tiling, a: Buffer) -> bool:
    (rows, columns), width = _grid(site, tiling), in_tiles(a.shard_shape[1])
    if _is_transposed(site) or not _own_shards(site, tiling) or a.place[:2] != (tiling.split, rows):
        return False
    is_whole = a.shape[-1] % a.shard_shape[1] == 0 and width % tiling.block[2] == 0
    return is_whole and (a.place.columns == columns if tiling.split == BLOCK else tiling.split == HEIGHT)


def partial_sum_bytes(site: Site) -> int:
    """The scratch for one tile of partial sums. It is 0 if they have the result's format, and use its buffer."""
    format = "f32" if dict(site.settings)["fp32_dest_acc_en"] else "bf16"
    return FORMATS[format].tile_bytes * bool(format != site.out.held.format)


def _kernel(site: Site, tiling: Tiling) -> DeviceLaunch:
    (a, b, bias), out, sizes, settings = site.operands, site.out, _sizes(site), dict(site.settings)
    (height, width, step), (rows, columns) = tiling.block, _grid(site, tiling)
    steps, cores = sizes.depth // step, rows * columns
    copies = 2 if sizes.batch * steps > 1 or tiling.split == BATCH else 1
    left, right = copies * height * step * a.tile_bytes, copies * width * step * b.tile_bytes
    result = height * width * out.tile_bytes
    scratch = right + height * width * partial_sum_bytes(site) + left * _is_transposed(site)
    # A shard of whole rows is read in place, or else cut into steps in a copy.
    scratch += a.l1_bytes(site.chip) * (steps > 1) if a.place.kind == HEIGHT else left
    scratch += result * (not out.place.is_sharded)
    scratch += width * bias.tile_bytes if bias else 0
    rounds, passes = sizes.batch, (tiling.per_core[1] // width, tiling.per_core[0] // height, 1)
    if tiling.split == BATCH:
        cores = min(sizes.batch * rows, site.chip.cores)
        rounds, passes = divide_up(sizes.batch * rows, cores), (1, rows, 1)
    multiplies = rounds * math.prod(tiling.per_core) * sizes.depth * PHASES[settings["math_fidelity"]]
    reads = (a, b, bias) if bias else (a, b)
    family = STREAMED if settings["streams"] else "product"
    return DeviceLaunch(family, reads, out, scratch, cores=cores, multiplies=multiplies, passes=passes[: len(reads)])


def in_l1(site: Site) -> tuple[Buffer, Buffer]:
    """For `BANKS`: the left operand and the result as the kernel has them. Each is a copy that lasts for the call."""
    settings = dict(site.settings)
    shards = divide_up(site.out.tile_grid[1], settings["per_core"][1])
    left = site.operands[0].like("left", place=Place(WIDTH, 1, settings["grid"][1]))
    return left, site.out.like("right", place=Place(WIDTH, 1, shards))


def _pad_to_subblocks(width: int, room: int) -> int:
    """ttnn widens a bank's columns to whole subblocks, if wider subblocks then make fewer of them."""
    subblock = min(range(largest_divisor(width, room), room + 1), key=lambda each: divide_up(width, each))
    return round_up(width, subblock)


def _from_banks(site: Site, a: Buffer, b: Buffer, bias: Buffer | None, **settings: Any) -> list[DeviceLaunch]:
    (left, right), (_, width, step), depth = in_l1(site), settings["block"], in_tiles(b.shape[0])
    is_wide, has_steps = settings["fp32_dest_acc_en"], depth > step
    sums = FORMATS["f32" if is_wide else "bf16"].tile_bytes * (is_wide != (right.held.format == "f32"))
    left_copies, right_copies = (2, 3) if has_steps else (1, 1)
    scratch = step * (left_copies * a.tile_bytes + right_copies * width * b.tile_bytes)
    per_column = right.tile_bytes + sums + (bias.tile_bytes if bias else 0)
    scratch += _pad_to_subblocks(width, 4 if is_wide else 8) * per_column
    multiplies, cores = width * depth * PHASES[settings["math_fidelity"]], divide_up(right.tile_grid[1], width)
    reads = (left, b, bias) if bias else (left, b)
    return [
        DeviceLaunch("shard", (a,), left),
        DeviceLaunch(FROM_BANKS, reads, right, scratch, frees=(left,), cores=cores, multiplies=multiplies),
        DeviceLaunch("shard", (right,), site.out, frees=(right,)),
    ]


def _tilings(site: Site) -> Iterator[Tiling]:
    chip, (batch, rows, columns, depth) = site.chip, _sizes(site)
    grid, steps = (chip.rows, chip.columns), [each for each in divisors(depth) if each <= _DEEPEST]
    # Of the others, only the split into blocks reads a weight that is sharded in DRAM, a core's columns at once.
    is_banked = bool(site.operands[1].held.banks)
    for split in (BLOCK, WIDTH, HEIGHT) if batch == 1 and not is_banked else (BLOCK,):
        down, across = most_shards(split, chip)
        per_core = divide_up(rows, down), divide_up(columns, across)
        for height in divisors(per_core[0]):
            for width in per_core[1:] if is_banked else divisors(per_core[1]):
                if height * width <= 256:  # no more would fit in L1
                    yield from (Tiling(split, grid, per_core, (height, width, step)) for step in steps)
    if math.prod(site.operands[1].shape[:-2]) > 1 and not (_is_transposed(site) or dict(site.settings)["activation"]):
        yield from (Tiling(BATCH, grid, (rows, columns), (rows, columns, step)) for step in steps)


@lru_cache(maxsize=1024)
def choose_tiling(site: Site, budget: int) -> Tiling:
    """The fastest whose scratch is within the budget, or else the smallest."""

    def rank(tiling: Tiling) -> tuple[Any, ...]:
        kernel = _kernel(site, tiling)
        # A step that divides a core's share of the depth can read shards in place.
        suits_shards = divide_up(_sizes(site).depth, site.chip.columns) % tiling.block[2] == 0
        depth = tiling.block[2] * (4 if suits_shards and tiling.split == BLOCK else 1)
        return max(kernel.scratch, budget), estimate(kernel, site.chip).seconds, -math.prod(tiling.block[:2]), -depth

    return min(_tilings(site), key=rank)


def _by_banks(site: Site) -> Iterator[Tiling]:
    """The deepest steps first. The left operand's shards must be whole steps."""
    chip, (_, _, columns, depth) = site.chip, _sizes(site)
    for step in (each for each in reversed(divisors(depth)) if each <= _DEEPEST):
        cores = largest_divisor(depth // step, chip.cores)
        block = 1, divide_up(columns, chip.dram_banks), step
        yield Tiling(BANKS, (1, cores), (1, divide_up(columns, chip.cores)), block)


def _with_banks(site: Site) -> Site:
    a, *weights = site.operands
    return site._replace(operands=(a, *(x and x.like(x.name, banks=site.chip.dram_banks) for x in weights)))


def _streaming_from_banks(site: Site, budget: int, traced: bool) -> Tiling | None:
    def tiled(site: Site, tiling: Tiling) -> list[DeviceLaunch]:
        return site.with_settings(**tiling._asdict()).kernels()

    banked, seconds = _with_banks(site), partial(total_seconds, chip=site.chip, traced=traced)
    fitting = (each for each in _by_banks(site) if max(kernel.scratch for kernel in tiled(banked, each)) <= budget)
    tiling = next(fitting, None)
    is_faster = tiling and seconds(tiled(banked, tiling)) < seconds(tiled(site, choose_tiling(site, budget)))
    return tiling if is_faster else None


@lru_cache(maxsize=1024)
def choose_banked_tiling(site: Site, budget: int, *, traced: bool) -> Tiling | None:
    """How to multiply by the weight once it is sharded in DRAM, or None if it should stay interleaved.

    What is faster for one row of tiles decides for any number, so a prefill shares its decode step's copy.
    """
    (a, *weights), settings = site.operands, dict(site.settings)
    if a.shape[-1] % TILE_SIDE or settings["transpose_a"] or settings["transpose_b"]:
        return None
    left, out = (x._replace(shape=(1, x.shape[-1])) for x in (a, site.out))
    row = site._replace(operands=(left, *weights), out=out).with_settings(streams=True)
    tiling = _streaming_from_banks(row, budget, traced)
    if tiling is None or settings["streams"]:
        return tiling
    banked = _with_banks(site)
    if not any(_kernel(banked, each).scratch <= budget for each in _tilings(banked)):
        return None
    return choose_tiling(banked, budget)


def _tiling(settings: dict[str, Any]) -> Tiling:
    return Tiling(*(settings[name] for name in Tiling._fields))


@shards(ttnn.Linear)
def result_shards(site: Site, *_: Buffer | None, **settings: Any) -> Place | None:
    return _own_shards(site, _tiling(settings))


@demands(ttnn.Linear, judges_shards=True)
def linear(site: Site, a: Buffer, b: Buffer, bias: Buffer | None, **settings: Any) -> list[DeviceLaunch]:
    tiling = _tiling(settings)
    require_interleaved(b, bias)
    if tiling.split == BANKS:
        require_interleaved(a, site.out)
        return _from_banks(site, a, b, bias, **settings)
    if site.out.place.is_sharded and site.out.place != _own_shards(site, tiling):
        raise Refusal("its cores do not compute those shards")
    if a.place.is_sharded and not _takes_shards(site, tiling, a):
        raise Refusal("its cores do not read those shards")
    return [_kernel(site, tiling)]
