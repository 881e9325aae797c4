"""The ops that span a mesh. Traffic is that of the least that can be sent, as round a ring."""

from typing import Any

from tilewright.ir import ttnn
from tilewright.options import Mesh
from tilewright.targets.tenstorrent.buffers import Buffer, Kernel
from tilewright.targets.tenstorrent.demands.table import Site, demands, unknown

#: What each of so many chips sends, in units of its operand.
_SENT = {
    ttnn.AllGather: lambda chips: chips - 1,
    ttnn.ReduceScatter: lambda chips: (chips - 1) / chips,
    ttnn.AllReduce: lambda chips: 2 * (chips - 1) / chips,
    ttnn.MeshPartition: lambda _: 0,
}


@demands(*_SENT, judges_shards=True)
def collective(site: Site, x: Buffer, *, cluster_axis: int, mesh: Mesh, **_: Any) -> list[Kernel]:
    return [each._replace(sent=int(x.bytes * _SENT[site.op](mesh[cluster_axis]))) for each in unknown(site)]  # type: ignore[no-untyped-call]
