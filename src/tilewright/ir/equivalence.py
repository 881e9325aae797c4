"""A function's body as an e-graph, in xDSL's ``equivalence`` dialect.

Each value stands in one ``equivalence.class``, and ops take only classes. The original program is in the first ops.
"""

from collections.abc import Callable, Hashable, Iterator

from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerAttr, LocationAttr
from xdsl.dialects.equivalence import ClassOp, GraphOp, YieldOp
from xdsl.ir import Block, Operation, Region, SSAValue

from tilewright.errors import InvalidIRError
from tilewright.ir.diagnostics import diagnostic
from tilewright.ir.passes import PARAMETRIC_GRAPH, Level
from tilewright.ir.tensor import Tensor, building

EGRAPH = Level("an e-graph of TTIR", f"equivalence {PARAMETRIC_GRAPH.dialects}", is_verbatim=True)
#: On an e-graph: how many of its first ops are the original program.
_ORIGINAL_OPS = "tilewright.original_ops"


def graph_in(function: func.FuncOp) -> GraphOp | None:
    first = function.body.block.first_op
    return first if isinstance(first, GraphOp) else None


def inputs_of(op: Operation) -> list[SSAValue]:
    """Its operands, and the values from outside that its regions use."""
    used = (each for inner in op.walk() for each in inner.operands)
    return list(dict.fromkeys(each for each in used if not op.regions or not op.is_ancestor(each.owner)))


class Equivalences:
    """Makes a function's body an e-graph, if it is not one, and edits that. A class is named by its result."""

    def __init__(self, function: func.FuncOp) -> None:
        self.graph = graph_in(function) or self._enclose(function.body.block)
        self.block, self._merged = self.graph.body.block, dict[SSAValue, SSAValue]()
        self._require_form(function)
        self.end: Operation = self.block.last_op  # type: ignore[assignment]
        for value in (*function.args, *(result for op in self.ops() for result in op.results)):
            if not any(isinstance(use.operation, ClassOp) for use in value.uses):
                self._classify(value)
        self.rehash()

    @staticmethod
    def _enclose(outer: Block) -> GraphOp:
        *ops, end = outer.ops
        body = Block([*map(outer.detach_op, ops), YieldOp(*end.operands)])
        outer.insert_op_before(graph := GraphOp(end.operand_types, Region(body)), end)
        graph.attributes[_ORIGINAL_OPS] = IntegerAttr(len(ops), 64)
        end.operands = graph.results
        return graph

    def _require_form(self, function: func.FuncOp) -> None:
        stray = (op for op in function.walk() if op.name.startswith("equivalence.") and op is not self.graph)
        for op in (op for op in stray if op.parent is not self.block or not isinstance(op, ClassOp | YieldOp)):
            reason = "an e-graph must be a function's first op, and may hold only plain classes"
            raise diagnostic(InvalidIRError, op.location, f"{op.name} is out of place: {reason}")

    def ops(self) -> list[Operation]:
        """The nodes."""
        return [op for op in self.block.ops if not isinstance(op, ClassOp | YieldOp)]

    def original_ops(self) -> list[Operation]:
        """None, if the e-graph was not made from a program."""
        count = self.graph.attributes.get(_ORIGINAL_OPS)
        return self.ops()[: count.value.data] if isinstance(count, IntegerAttr) else []

    def classes(self) -> list[SSAValue]:
        return [op.result for op in self.block.ops if isinstance(op, ClassOp)]

    @staticmethod
    def members(group: SSAValue) -> list[SSAValue]:
        assert isinstance(group.owner, ClassOp)
        return list(group.owner.operands)

    @staticmethod
    def class_of(member: SSAValue) -> SSAValue:
        assert member.first_use is not None
        return member.first_use.operation.results[0]

    def _classify(self, value: SSAValue) -> SSAValue:
        group = ClassOp.create(result_types=[value.type])
        value.replace_all_uses_with(group.result)
        group.operands = [value]
        if isinstance(value.owner, Operation):
            self.block.insert_op_after(group, value.owner)
        else:
            self.block.insert_op_before(group, self.block.first_op)  # type: ignore[arg-type]
        return group.result

    @staticmethod
    def _key(op: Operation) -> Hashable:
        settings = *sorted(op.properties.items()), *sorted(op.attributes.items())
        return op if op.regions else (type(op), *op.operands, *settings, *op.result_types)

    def rehash(self) -> None:
        """After merges, so that a node that is added again is still known."""
        self._nodes = {self._key(op): op for op in reversed(self.ops())}

    def find(self, group: SSAValue) -> SSAValue:
        """The class that it has since been merged into."""
        while group in self._merged:
            group = self._merged[group]
        return group

    def merge(self, kept: SSAValue, other: SSAValue) -> None:
        if (kept := self.find(kept)) is not (other := self.find(other)):
            assert isinstance(kept.owner, ClassOp) and isinstance(other.owner, ClassOp) and kept.type == other.type
            kept.owner.operands = [*kept.owner.operands, *other.owner.operands]
            other.replace_all_uses_with(kept)
            self.block.erase_op(other.owner)
            self._merged[other] = kept

    def _absorb(self, op: Operation) -> Iterator[tuple[SSAValue, SSAValue]]:
        """For an op in the block, whose operands are classes. Gives each of its results, with its class."""
        twin = self._nodes.setdefault(self._key(op), op)
        for result, known in zip(op.results, twin.results, strict=True):
            group = self._classify(result) if twin is op else self.class_of(known)
            if twin is not op:
                result.replace_all_uses_with(group)
            yield result, group
        if twin is not op:
            self.block.erase_op(op)

    def add_op(self, op: Operation) -> list[SSAValue]:
        """Gives its results' classes."""
        self.block.insert_op_before(op, self.end)
        return [group for _, group in self._absorb(op)]

    def add(self, build: Callable[[], Tensor | None], location: LocationAttr) -> SSAValue | None:
        """Adds the ops that a formula of classes builds, and gives the class of its result."""
        last, built = self.end.prev_op, list[Operation]()
        with building(self.end, location):
            result = build()
        while (op := (built[-1] if built else self.end).prev_op) is not last:
            built.append(op)  # type: ignore[arg-type]
        classes = dict(pair for op in reversed(built) for pair in self._absorb(op))
        return None if result is None else classes.get(result.value, result.value)
