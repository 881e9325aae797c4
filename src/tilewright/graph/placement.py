"""Chooses a side for the ops that could run on either, so that as few bytes as possible cross."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from xdsl.ir import Operation, SSAValue

from tilewright.ir.mesh import deals_shards
from tilewright.ir.types import spec_of

_HOST, _DEVICE = "host", "device"


def drawn_to_host(
    inputs: Mapping[Operation, Sequence[SSAValue]],
    hoisted: Collection[Operation],
    is_cheap: Callable[[Operation], bool],
) -> list[Operation]:
    """The cheap ops that should join the hoisted ones: a minimum cut, whose ties go to the device.

    ``inputs`` has each op that runs at every call, and the values that it reads which are not constant. Whatever is
    not among those ops counts as the device's, a function's arguments and results too, or nothing would be left there.
    """
    import networkx  # it is slow to import, and only a card needs it

    users: dict[SSAValue, list[Operation]] = {}
    for op, values in inputs.items():
        for value in values:
            users.setdefault(value, []).append(op)

    def ends(value: SSAValue) -> Iterator[object]:
        for op in (value.owner, *users.get(value, ())):
            yield _HOST if op in hoisted else op if op in inputs and op.results and is_cheap(op) else _DEVICE  # type: ignore[arg-type,union-attr]

    graph, pending, seen = networkx.DiGraph(), list(hoisted), set[SSAValue]()
    graph.add_nodes_from((_HOST, _DEVICE))
    while pending:
        op = pending.pop()
        for value in (each for each in (*inputs[op], *op.results) if each not in seen):
            seen.add(value)
            # The value crosses once, however many ops read it on the other side. An edge with no capacity is uncut.
            graph.add_edge((value, "in"), (value, "out"), capacity=spec_of(value).bytes)
            for end in ends(value):
                pending += [end] if isinstance(end, Operation) and end not in graph else []
                graph.add_edges_from([(end, (value, "in")), ((value, "out"), end)])
    _, (_, with_host) = networkx.minimum_cut(graph, _DEVICE, _HOST)
    return [op for op in inputs if op in with_host]


def between_host_and_shards(
    inputs: Mapping[Operation, Sequence[SSAValue]],
    is_on_host: Callable[[SSAValue], bool],
    is_cheap: Callable[[Operation], bool],
) -> list[Operation]:
    """The cheap ops that would upload what the host has, only for it to come back and be dealt to a mesh's chips."""
    feeding: set[Operation] = {op for op in inputs if deals_shards(op)}
    for op in reversed([*inputs]):
        users = [use.operation for result in op.results for use in result.uses]
        if users and is_cheap(op) and feeding.issuperset(users):
            feeding.add(op)
    found: dict[object, Operation] = {}
    for op in (op for op in inputs if op in feeding and is_cheap(op)):
        if all(is_on_host(value) or value.owner in found for value in inputs[op]):
            found[op] = op
    return [*found.values()]
