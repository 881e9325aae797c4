"""Moves what a device cannot do into functions that the host runs. What is left in the entry is the device's."""

from collections.abc import Callable, Hashable, Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.disjoint_set import DisjointSet

from tilewright.graph.const_eval import structure_of, weight_only
from tilewright.graph.placement import between_host_and_shards, drawn_to_host
from tilewright.ir import ttir
from tilewright.ir.control import is_plumbing, read_by
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import NAME, entries, make_function, resident, tags_of, weights
from tilewright.ir.host import ASSERTS, REASON, must_run
from tilewright.ir.passes import DEVICE_GRAPH, Pass

_MOVES = (ttir.Reshape, ttir.Permute, ttir.Broadcast, ttir.SliceStatic, ttir.Concat, ttir.Pad)
_FEWER_BYTES = "fewer bytes cross if it joins its neighbours"


def _is_literal(op: object) -> bool:
    """Each function that needs one has a copy."""
    return isinstance(op, ttir.Full | ttir.Constant | ttir.Arange)


def _is_cheap(op: Operation) -> bool:
    return type(op) in ttir.ELEMENTWISE or type(op) in ttir.REDUCTIONS or isinstance(op, _MOVES)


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
        return (
            any(is_outside(use.operation) for use in user.results[0].uses) if is_plumbing(user) else user not in members
        )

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
            hoisted = self._choose(
                ops, static, set(weights(function)), set[SSAValue](function.args) - set(resident(function))
            )
            for group in _in_order(ops, hoisted, static):
                if group[0] in hoisted:
                    self._call(group, made, group[0] in static)
                else:
                    group[0].detach()
                    block.add_op(group[0])
            self._literals(block, made)
        module.body.block.add_ops(made.values())

    def _choose(
        self, ops: list[Operation], static: set[Operation], fixed: set[SSAValue], passed: set[SSAValue]
    ) -> set[Operation]:
        """Each op that is hoisted for a reason is given it."""
        spanning = {op for op in ops if isinstance(op, ttir.MESH_OPS)}  # a host function sees one chip's values
        on_host = static - spanning if self.const_eval == "host" else set()

        def varies(value: SSAValue) -> bool:
            return value not in fixed and value.owner not in static and not _is_literal(value.owner)

        reasons = self.refusals([op for op in ops[:-1] if op not in on_host and op not in spanning])
        inputs = {op: list(filter(varies, read_by(op))) for op in ops if op not in static}
        reasons |= dict.fromkeys(
            (op for op in drawn_to_host(inputs, {op: None for op in inputs if op in reasons}, _is_cheap)), _FEWER_BYTES
        )

        def is_on_host(value: SSAValue) -> bool:
            return value in passed or value.owner in reasons or isinstance(value.owner, ttir.MeshShard)

        reasons = dict.fromkeys(between_host_and_shards(inputs, is_on_host, _is_cheap), _FEWER_BYTES) | reasons
        for op, reason in reasons.items():
            op.attributes[REASON] = StringAttr(reason)
        return on_host | set(reasons)

    def _call(self, ops: Sequence[Operation], made: dict[Hashable, func.FuncOp], is_static: bool) -> func.CallOp:
        """Replaces the ops by a call at the end of their block. Layers that prepare weights alike share a function."""
        function, taken, given = _outline(
            ops, f"{'constant' if is_static else 'host'}_{len(made)}", named=not is_static
        )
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
            users = [use.operation for use in op.results[0].uses]
            if not users:
                block.erase_op(op)
            elif not (self.device_fills and isinstance(op, ttir.Full)) or any(
                isinstance(x, func.ReturnOp) for x in users
            ):
                call = self._call([op], made, is_static=True)
                call.detach()
                block.insert_op_before(call, block.first_op)  # type: ignore[arg-type]


def _in_order(ops: list[Operation], hoisted: set[Operation], static: set[Operation]) -> list[list[Operation]]:
    """Each op of the device alone, and those of the host in groups, in an order in which they can run.

    An op's turn is the most crossings on any path to it, so no path leaves a turn and comes back to it. The host's
    ops of one turn are one group, except that const-eval stays apart, in connected pieces.
    """
    turns: dict[object, int] = {}
    pieces = DisjointSet[Operation]([op for op in ops if op in static])
    for op in ops[:-1]:
        sources = [value.owner for value in read_by(op) if value.owner in turns]
        sources = [each for each in sources if (each in static) == (op in static)]
        earliest = max((turns[each] for each in sources), default=0)
        turns[op] = earliest + (earliest + (op not in hoisted)) % 2  # the host has the even turns
        for each in sources if op in static else ():
            pieces.union(op, each)  # type: ignore[arg-type]
    groups: dict[Hashable, list[Operation]] = {}
    for op in sorted(ops[:-1], key=lambda op: (op not in static, turns[op])):
        key = (turns[op], pieces.find(op) if op in static else None) if op in hoisted else op
        groups.setdefault(key, []).append(op)
    return [*groups.values(), ops[-1:]]
