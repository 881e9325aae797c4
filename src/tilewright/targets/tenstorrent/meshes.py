"""Rewrites collectives into those that ttnn takes. What it cannot hold goes through the host, by ``mesh_shard``."""

from typing import Any

from xdsl.dialects import func
from xdsl.ir import BlockArgument

from tilewright.dtypes import BOOL
from tilewright.graph.const_eval import fixed_values
from tilewright.graph.decompose import DECOMPOSITIONS
from tilewright.graph.decompose.collectives import REDUCTIONS, partitioned, scattered
from tilewright.graph.rewrite import Rules, kind_of
from tilewright.ir import ttir
from tilewright.ir.functions import resident
from tilewright.ir.mesh import all_gather
from tilewright.ir.tensor import Tensor
from tilewright.options import Mesh

_HIGHEST_RANK = 6


def collective_rules(function: func.FuncOp) -> Rules:
    rules, fixed, kept = Rules(), fixed_values(function), resident(function)

    @rules.on(*ttir.COLLECTIVES)
    def through_the_host(out: Tensor, x: Tensor, **settings: Any) -> Any:
        is_held = (x.dtype.is_float and x.dtype.bits <= 32) or (x.dtype is BOOL and "reduce_type" not in settings)
        return (
            None
            if is_held and x.size and x.rank < _HIGHEST_RANK
            else DECOMPOSITIONS[kind_of(out)][0](out, x, **settings)
        )

    @rules.on(ttir.MeshPartition)
    def before_it_is_uploaded(out: Tensor, x: Tensor, **settings: Any) -> Tensor | None:
        """Then no chip holds more than its part."""
        is_hosts = (isinstance(x.value, BlockArgument) and x.value not in kept) or x.value in fixed
        return partitioned(out, x, **settings) if is_hosts else None

    @rules.on(ttir.ReduceScatter)
    def only_sums_scatter(out: Tensor, x: Tensor, **settings: Any) -> Tensor | None:
        return None if settings["reduce_type"] == "sum" else scattered(out, x, **settings)

    @rules.on(ttir.AllReduce)
    def only_sums(out: Tensor, x: Tensor, *, reduce_type: str, cluster_axis: int, mesh: Mesh) -> Tensor | None:
        if reduce_type == "sum":
            return None
        return all_gather(x.unsqueeze(0), 0, cluster_axis, mesh).reduce(REDUCTIONS[reduce_type], 0)

    return rules
