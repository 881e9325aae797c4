"""In eager, a sparse tensor shares memory with its parts. A stand-in does not, and would miss a write to them."""

from torch.fx import Graph

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.functionalize import written_values
from tilewright.frontends.torch.geometry import storage_of
from tilewright.frontends.torch.sparse import formulas


def require_unwritten(graph: Graph) -> None:
    """``graph`` is as it was recorded, with its writes."""
    shared = set()
    for node in graph.nodes:
        if node.target in (formulas.from_parts, formulas.from_coordinates, formulas.part):
            shared |= {storage_of(each.meta.get("val")) for each in (node, *node.all_input_nodes)} - {None}
        elif shared and any(storage_of(each.meta.get("val")) in shared for each in written_values(node)):
            raise UnsupportedError("the model writes the indices or the values of a sparse tensor in place")
