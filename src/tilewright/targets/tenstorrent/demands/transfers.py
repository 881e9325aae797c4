"""Copies to and from the host, and between places."""

from typing import Any

from tilewright.ir import ttnn
from tilewright.ir.ttnn import DRAM, FORMATS, TILE
from tilewright.targets.tenstorrent.buffers import DOWNLOAD, UPLOAD, Buffer, Kernel, alignment, round_up
from tilewright.targets.tenstorrent.demands.table import (
    Refusal,
    Site,
    demands,
    require_dram,
    require_interleaved,
    unknown,
)


@demands(ttnn.ToDevice, ttnn.Full)
def upload(site: Site, *_: None, **__: Any) -> list[Kernel]:
    require_interleaved(site.out)
    return [Kernel(UPLOAD, (), site.out)]


@demands(ttnn.PrepareConvWeights, ttnn.PrepareConvBias)
def prepared(site: Site, _: None, **__: Any) -> list[Kernel]:
    require_dram("ttnn prepares a convolution's weights in DRAM", site.out)
    return unknown(site) if FORMATS[site.out.held.format].block_bits else [Kernel(UPLOAD, (), site.out)]


@demands(ttnn.FromDevice)
def download(site: Site, x: Buffer) -> list[Kernel]:
    return [Kernel(DOWNLOAD, (x,), None)]


@demands(ttnn.ToMemoryConfig)
def move(site: Site, x: Buffer) -> list[Kernel]:
    out = site.out
    if x.place == out.place:
        raise Refusal("ttnn would return the tensor itself, and no copy")
    if x.place.is_sharded and out.place.is_sharded:
        raise Refusal("shards are not copied straight to other shards")
    if x.place.is_sharded or out.place.is_sharded:
        if x.held.layout != TILE:
            raise Refusal("only tiles are sharded")
        return [Kernel("shard", (x,), out)]
    row = round_up(x.shape[-1] * x.element_bytes, alignment(site.chip))
    return [Kernel("copy", (x,), out, 2 * x.tile_bytes if x.held.layout == TILE else 3 * row)]


def to_dram(site: Site) -> Site:
    """The copy of an op's result to DRAM."""
    return Site(ttnn.ToMemoryConfig, (site.out._replace(name=0),), site.out.at(DRAM), (), site.chip)
