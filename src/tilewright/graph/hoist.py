"""Moves what a device cannot do into functions that the host runs. What is left in the entry is the device's."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.disjoint_set import DisjointSet

from tilewright.graph.const_eval import structure_of, weight_only
from tilewright.ir import sparse, ttir
from tilewright.ir.control import is_plumbing, read_by
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import NAME, entries, make_function, resident, tags_of, weights
from tilewright.ir.host import ASSERTS, REASON, must_run
from tilewright.ir.mesh import deals_shards
from tilewright.ir.passes import DEVICE_GRAPH, Pass
from tilewright.ir.types import spec_of

MOVES = (ttir.Reshape, ttir.Permute, ttir.Broadcast, ttir.SliceStatic, ttir.Concat, ttir.Pad)
_HOST, _DEVICE = "host", "device"
_FEWER_BYTES = "fewer bytes cross if it joins its neighbours"
SPARSE = "only the host has kernels for sparse tensors"
SPARSE_IS_NOT_EMITTED = (
    "a program with sparse tensors cannot be emitted for this target, since its host needs Tilewright's kernels"
    "\n  hint: write it with save(), and read it with tilewright.load()"
)


def _is_literal(op: object) -> bool:
    """Each function that needs one has a copy."""
    return isinstance(op, ttir.Full | ttir.Constant | ttir.Arange)


def _is_cheap(op: Operation) -> bool:
    return type(op) in ttir.ELEMENTWISE or type(op) in ttir.REDUCTIONS or isinstance(op, MOVES)


def _drawn_to_host(inputs: Mapping[Operation, Sequence[SSAValue]], hoisted: Collection[Operation]) -> list[Operation]:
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
            yield _HOST if op in hoisted else op if op in inputs and op.results and _is_cheap(op) else _DEVICE  # type: ignore[arg-type,union-attr]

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


def has_sparse_kernel(op: Operation) -> bool:
    return any(isinstance(each, sparse.Kernel) for each in op.walk())


def _round_trips(
    inputs: Mapping[Operation, Sequence[SSAValue]], readers: Collection[Operation], on_host: Callable[[SSAValue], bool]
) -> list[Any]:
    """The cheap ops that would upload what the host has, only for it to come back for those readers."""
    feeding = set(readers)
    for op in reversed([*inputs]):
        users = [use.operation for result in op.results for use in result.uses]
        if users and _is_cheap(op) and feeding.issuperset(users):
            feeding.add(op)
    found: set[object] = set()
    for op in inputs:
        if op in feeding and _is_cheap(op) and all(on_host(value) or value.owner in found for value in inputs[op]):
            found.add(op)
    return [*found]


def _outline(ops: Sequence[Operation], name: str, named: bool) -> tuple[func.FuncOp, list[SSAValue], list[SSAValue]]:
    """A copy of the ops as a function, with the values that it takes and those that it gives."""
    members, read = set(ops), dict.fromkeys(value for op in ops for value in read_by(op))
    outside = [value for value in read if value.owner not in members]
    taken = [value for value in outside if not _is_literal(value.owner)]
    block = Block(arg_types=[value.type for value in taken])
    copies: dict[SSAValue, SSAValue] = dict(zip(taken, block.args, strict=True))

    def copy(op: Operation) -> None:
        for operand in op.operands:
            if operand not in copies and isinstance(operand.owner, Operation):  # it hands a value to control flow
                copy(operand.owner)
        block.add_op(op.clone(copies))

    for op in (*(value.owner for value in outside if _is_literal(value.owner)), *ops):
        copy(op)  # type: ignore[arg-type]

    def is_outside(user: Operation) -> bool:
        while user.parent is not ops[0].parent:
            user = user.parent_op()  # type: ignore[assignment]
        if is_plumbing(user):
            return any(is_outside(use.operation) for use in user.results[0].uses)
        return user not in members

    given: list[SSAValue] = [r for op in ops for r in op.results if any(is_outside(use.operation) for use in r.uses)]
    given = given or [*ops[-1].results]  # a call that only asserts still needs a result, to be planned
    function = ops[0].parent_op()
    assert isinstance(function, func.FuncOp)
    names = dict(zip(function.args, tags_of(function), strict=True)) if named else {}
    tags = [{key: tag for key, tag in names.get(value, {}).items() if key == NAME} for value in taken]  # type: ignore[call-overload]
    return make_function(name, block, [copies[value] for value in given], tags=tags), taken, given


class Hoist(Pass):
    """Moves what the device cannot do into functions for the host."""

    name = "hoist"
    gives = DEVICE_GRAPH
    #: Given a function's ops in order: why the device must not run some.
    refusals: Callable[[Sequence[Operation]], dict[Operation, str]]
    #: Where what depends only on the weights runs: "host", "device", or "off" for along with the rest.
    const_eval: str = "host"
    #: Whether the device can fill a tensor with a number.
    device_fills: bool = True

    def apply(self, module: ModuleOp) -> None:
        made: dict[Hashable, func.FuncOp] = {}
        for function in entries(module):
            block = function.body.block
            static = set(weight_only(function, lambda op: isinstance(op, TableOp) and self.const_eval != "off"))
            ops = [op for op in block.ops if not is_plumbing(op) and not _is_literal(op)]
            hoisted = self._choose(function, ops, static)
            for group in _in_order(ops, hoisted, static):
                if group[0] in hoisted:
                    self._call(group, made, group[0] in static)
                else:
                    group[0].detach()
                    block.add_op(group[0])
            self._literals(block, made)
        module.body.block.add_ops(made.values())

    def phases(self, function: func.FuncOp, aside: set[Operation]) -> list[tuple[bool, list[Operation]]]:
        """The ops of each turn, and whether they are the host's. Those ``aside`` need only weights, and are in none."""
        ops = [op for op in function.body.block.ops if not is_plumbing(op) and not _is_literal(op)]
        hoisted, found = self._choose(function, ops, aside), dict[int, list[Operation]]()
        for op, turn in _turns([op for op in ops[:-1] if op not in aside], hoisted, ()).items():
            found.setdefault(turn, []).append(op)
        return [(found[turn][0] in hoisted, found[turn]) for turn in sorted(found)]

    def _choose(self, function: func.FuncOp, ops: list[Operation], static: set[Operation]) -> set[Operation]:
        """The ops that the host runs. Each is tagged with its reason, but for those that only prepare weights."""
        fixed, passed = set(weights(function)), set[SSAValue](function.args) - set(resident(function))
        spanning = {op for op in ops if isinstance(op, ttir.MESH_OPS)}  # a host function sees one chip's values
        on_host = static - spanning if self.const_eval == "host" else set()

        def varies(value: SSAValue) -> bool:
            return value not in fixed and value.owner not in static and not _is_literal(value.owner)

        reasons = self.refusals([op for op in ops[:-1] if op not in on_host and op not in spanning])
        inputs = {op: list(filter(varies, read_by(op))) for op in ops if op not in static}
        reasons |= dict.fromkeys(_drawn_to_host(inputs, {op: None for op in inputs if op in reasons}), _FEWER_BYTES)

        def is_on_host(value: SSAValue) -> bool:
            return value in passed or value.owner in reasons or isinstance(value.owner, ttir.MeshShard)

        readers = [op for op in inputs if deals_shards(op)]
        if any(map(has_sparse_kernel, reasons)):  # the parts of a sparse tensor stay where its kernels are
            readers += [*reasons, ops[-1]]
        reasons = dict.fromkeys(_round_trips(inputs, readers, is_on_host), _FEWER_BYTES) | reasons
        for op, reason in reasons.items():
            op.attributes[REASON] = StringAttr(reason)
        return on_host | set(reasons)

    def _call(self, ops: Sequence[Operation], made: dict[Hashable, func.FuncOp], is_static: bool) -> func.CallOp:
        """Replaces the ops by a call at the end of their block. Layers that prepare weights alike share a function."""
        name = f"{'constant' if is_static else 'host'}_{len(made)}"
        function, taken, given = _outline(ops, name, named=not is_static)
        function = made.setdefault(structure_of(function) if is_static else function, function)
        call = func.CallOp(function.sym_name.data, taken, [value.type for value in given])
        call.attributes |= {ASSERTS: UnitAttr()} if any(map(must_run, ops)) else {}
        call.location, block = ops[-1].location, ops[0].parent
        assert block is not None
        block.add_op(call)
        for old, new in zip(given, call.results, strict=True):
            old.replace_all_uses_with(new)
        for op in reversed(ops):
            block.erase_op(op, safe_erase=False)
        return call

    def _literals(self, block: Block, made: dict[Hashable, func.FuncOp]) -> None:
        """The host makes the literals that the device cannot, and those that are returned."""
        for op in reversed([op for op in block.ops if is_plumbing(op)]):
            block.erase_op(op, safe_erase=False)
        for op in [op for op in block.ops if _is_literal(op)]:
            is_returned = any(isinstance(use.operation, func.ReturnOp) for use in op.results[0].uses)
            if not op.results[0].first_use:
                block.erase_op(op)
            elif is_returned or not (self.device_fills and isinstance(op, ttir.Full)):
                call = self._call([op], made, is_static=True)
                call.detach()
                block.insert_op_before(call, block.first_op)  # type: ignore[arg-type]


def _turns(ops: Sequence[Operation], hoisted: Collection[Operation], static: Collection[Operation]) -> dict[Any, int]:
    """The most transfers between host and device on any path to each op, so no path leaves a turn and comes back."""
    turns: dict[Any, int] = {}
    for op in ops:
        sources = [value.owner for value in read_by(op) if value.owner in turns]
        earliest = max((turns[each] for each in sources if (each in static) == (op in static)), default=0)
        turns[op] = earliest + (earliest + (op not in hoisted)) % 2  # the host has the even turns
    return turns


def _in_order(ops: list[Operation], hoisted: set[Operation], static: set[Operation]) -> list[list[Operation]]:
    """Each op of the device alone, and those of the host in groups, in an order in which they can run.

    The host's ops of one turn are one group, except that const-eval stays apart, in connected pieces.
    """
    turns, pieces = _turns(ops[:-1], hoisted, static), DisjointSet[Operation]([op for op in ops if op in static])
    for op in filter(static.__contains__, ops):
        for each in (value.owner for value in read_by(op) if value.owner in static and value.owner in turns):
            pieces.union(op, each)  # type: ignore[arg-type]
    groups: dict[Hashable, list[Operation]] = {}
    for op in sorted(ops[:-1], key=lambda op: (op not in static, turns[op])):
        key = (turns[op], pieces.find(op) if op in static else None) if op in hoisted else op
        groups.setdefault(key, []).append(op)
    return [*groups.values(), ops[-1:]]
