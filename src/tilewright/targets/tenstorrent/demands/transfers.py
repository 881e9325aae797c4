"""Copies to and from the host, and between places."""

from typing import Any

from tilewright.ir import ttnn
from tilewright.ir.ttnn import DRAM, FORMATS, TILE
from tilewright.targets.tenstorrent.buffers import DOWNLOAD, UPLOAD, Buffer, Kernel
from tilewright.targets.tenstorrent.demands.layouts import copy_scratch
from tilewright.targets.tenstorrent.demands.table import Refusal, Site, demands, require_dram, unknown


@demands(ttnn.ToDevice, ttnn.Full)
def upload(site: Site, *_: None, **__: Any) -> list[Kernel]:
    return [Kernel(UPLOAD, (), site.out)]


@demands(ttnn.PrepareConvWeights, ttnn.PrepareConvBias, judges_shards=True)
def prepare_conv(site: Site, _: None, **__: Any) -> list[Kernel]:
    require_dram("ttnn prepares a convolution's weights in DRAM", site.out)
    return unknown(site) if FORMATS[site.out.held.format].block_bits else [Kernel(UPLOAD, (), site.out)]


@demands(ttnn.FromDevice, judges_shards=True)
def download(site: Site, x: Buffer) -> list[Kernel]:
    return [Kernel(DOWNLOAD, (x,), None)]


@demands(ttnn.ToMemoryConfig, judges_shards=True)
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
    return [Kernel("copy", (x,), out, copy_scratch(x, site.chip))]


def to_dram(site: Site) -> Site:
    """The copy of an op's result to DRAM."""
    return Site(ttnn.ToMemoryConfig, (site.out._replace(name=0),), site.out.at(DRAM), (), site.chip)
