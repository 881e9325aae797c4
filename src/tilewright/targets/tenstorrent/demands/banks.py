"""A product of one row of tiles whose weight is sharded in DRAM. A core beside each bank multiplies its shard."""

from typing import Any

from tilewright.ir.chips import PHASES
from tilewright.ir.ttnn import FORMATS, WIDTH, Place
from tilewright.targets.tenstorrent.buffers import Buffer, Kernel, divide_up, in_tiles, round_up
from tilewright.targets.tenstorrent.cost import FROM_BANKS
from tilewright.targets.tenstorrent.demands.layouts import largest_divisor
from tilewright.targets.tenstorrent.demands.table import Site

#: The split of such a product. Its grid is the cores that hold the left operand, and its block is a bank's columns.
BANKS = "dram_sharded"


def in_l1(site: Site) -> tuple[Buffer, Buffer]:
    """The left operand and the result as the kernel has them. Each is copied, and lasts only for the call."""
    settings = dict(site.settings)
    shards = divide_up(site.out.tile_grid[1], settings["per_core"][1])
    left = site.operands[0].like("left", place=Place(WIDTH, 1, settings["grid"][1]))
    return left, site.out.like("right", place=Place(WIDTH, 1, shards))


def _pad_to_subblocks(width: int, room: int) -> int:
    """ttnn widens a bank's columns to whole subblocks, if wider subblocks then make fewer of them."""
    subblock = min(range(largest_divisor(width, room), room + 1), key=lambda each: divide_up(width, each))
    return round_up(width, subblock)


def from_banks(site: Site, a: Buffer, b: Buffer, bias: Buffer | None, **settings: Any) -> list[Kernel]:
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
        Kernel("shard", (a,), left),
        Kernel(FROM_BANKS, reads, right, scratch, frees=(left,), cores=cores, multiplies=multiplies),
        Kernel("shard", (right,), site.out, frees=(right,)),
    ]
