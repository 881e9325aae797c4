"""Copies to and from the host, between places, and between the chips of a mesh."""

from typing import Any

from tilewright.ir import ttnn
from tilewright.ir.ttnn import DRAM, FORMATS, TILE, Place
from tilewright.options import Mesh
from tilewright.targets.tenstorrent.buffers import DOWNLOAD, UPLOAD, Buffer, DeviceLaunch
from tilewright.targets.tenstorrent.demands.layouts import copy_scratch
from tilewright.targets.tenstorrent.demands.table import Refusal, Site, demands, require_dram, unknown


@demands(ttnn.ToDevice, ttnn.Full)
def upload(site: Site, *_: None, **__: Any) -> list[DeviceLaunch]:
    return [DeviceLaunch(UPLOAD, (), site.out)]


@demands(ttnn.PrepareConvWeights, ttnn.PrepareConvBias, judges_shards=True)
def prepare_conv(site: Site, _: None, **__: Any) -> list[DeviceLaunch]:
    require_dram("ttnn prepares a convolution's weights in DRAM", site.out)
    return unknown(site) if FORMATS[site.out.held.format].block_bits else [DeviceLaunch(UPLOAD, (), site.out)]


@demands(ttnn.FromDevice, judges_shards=True)
def download(site: Site, x: Buffer) -> list[DeviceLaunch]:
    return [DeviceLaunch(DOWNLOAD, (x,), None)]


@demands(ttnn.ToMemoryConfig, judges_shards=True)
def move(site: Site, x: Buffer) -> list[DeviceLaunch]:
    out = site.out
    if x.place == out.place:
        raise Refusal("ttnn would return the tensor itself, and no copy")
    if x.place.is_sharded and out.place.is_sharded:
        raise Refusal("shards are not copied straight to other shards")
    if x.place.is_sharded or out.place.is_sharded:
        if x.held.layout != TILE:
            raise Refusal("only tiles are sharded")
        return [DeviceLaunch("shard", (x,), out)]
    return [DeviceLaunch("copy", (x,), out, copy_scratch(x, site.chip))]


def to_dram(site: Site, place: Place) -> Site:
    """The copy of an op's result from that place to DRAM."""
    return Site(ttnn.ToMemoryConfig, (site.out.like(0, place=place),), site.out.at(DRAM), (), site.chip)


#: What each of so many chips sends, in units of its operand. It is the least possible, as round a ring.
_SENT = {
    ttnn.AllGather: lambda chips: chips - 1,
    ttnn.ReduceScatter: lambda chips: (chips - 1) / chips,
    ttnn.AllReduce: lambda chips: 2 * (chips - 1) / chips,
    ttnn.MeshPartition: lambda _: 0,
}


@demands(*_SENT, judges_shards=True)
def collective(site: Site, x: Buffer, *, cluster_axis: int, mesh: Mesh, **_: Any) -> list[DeviceLaunch]:
    return [each._replace(sent=int(x.bytes * _SENT[site.op](mesh[cluster_axis]))) for each in unknown(site)]  # type: ignore[no-untyped-call]
