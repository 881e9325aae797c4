"""Adds to an e-graph of TTIR what follows from the equations on tensors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any

from xdsl.dialects import func
from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr, ModuleOp
from xdsl.ir import Operation, SSAValue

from tilewright.dtypes import F32, F64, DType
from tilewright.egraph.graph import EGraph, Node
from tilewright.egraph.terms import NUMBER
from tilewright.errors import OptionError, needing
from tilewright.graph.algebra.extract import Extraction
from tilewright.graph.algebra.operators import OPERATORS
from tilewright.graph.algebra.reading import READERS, Reading
from tilewright.graph.simplify import splat
from tilewright.ir import ttir
from tilewright.ir.changes import record
from tilewright.ir.definition import TableOp
from tilewright.ir.equivalence import EGRAPH, Equivalences
from tilewright.ir.parameters.dialect import assumptions_of
from tilewright.ir.passes import Pass
from tilewright.ir.tensor import Tensor, full

if TYPE_CHECKING:
    from tilewright.egraph.search import Saturation
    from tilewright.graph.algebra.typing import TensorTyping

#: In 16 bits, a product in another order may overflow, and a merged weight rounds a small adapter away.
_TYPES = F32, F64
FIRST_NODES, NODES_AN_OP, MOST_SECONDS = 5000, 20, 3.0


def _dtype(op: Operation) -> DType | None:
    """If it is an op that can be read. One with a tag, such as a request to hoist it, stays as it is."""
    if type(op) not in READERS or op.attributes:
        return None
    tensors = [Tensor(each) for each in (*op.results, *op.operands)]
    is_plain = all(each.dtype is tensors[0].dtype and 0 not in each.shape for each in tensors)
    return tensors[0].dtype if is_plain and tensors[0].dtype in _TYPES else None


def _readings(graph: Equivalences) -> Iterator[tuple[TableOp, Reading]]:
    """Ops that are spelled out on the way join the e-graph, and are read in their turn."""
    op = graph.block.first_op
    while op is not None:
        if isinstance(op, TableOp) and _dtype(op):
            found: list[Any] = []

            def read(op: TableOp = op, found: list[Any] = found) -> Tensor | None:
                operands = (each and Tensor(each) for each in op.arguments)
                found.append(READERS[type(op)](Tensor(op.results[0]), *operands, **op.settings))
                return found[0] if isinstance(found[0], Tensor) else None

            if spelled := graph.add(read, op.location):
                graph.merge(graph.class_of(op.results[0]), spelled)
            elif found[0]:
                yield op, found[0]
        op = op.next_op


class _Translation:
    """Between the classes of one element type in the IR, and those of the search."""

    def __init__(self, graph: Equivalences, dtype: DType, typing: "TensorTyping", fixed: set[SSAValue]) -> None:
        self._graph, self._dtype, self._fixed, self.typing, self.egraph = graph, dtype, fixed, typing, EGraph()
        self._numbers: dict[Any, int] = {}
        #: For each class of the search: a class of the IR, or a setting.
        self._meanings: list[Any] = []
        self._locations: dict[int, LocationAttr] = {}

    def _number(self, meaning: Any, copy: bool = False) -> int:
        from tilewright.graph.algebra.typing import TensorKind

        if (key := (type(meaning), meaning, copy)) not in self._numbers:
            self._numbers[key] = number = self.egraph.new_class()
            self._meanings.append(meaning)
            if isinstance(meaning, Fraction):
                self.egraph.classes[number].append(Node(NUMBER, (), meaning))
            else:
                is_tensor = isinstance(meaning, SSAValue)
                kind = TensorKind(Tensor(meaning).shape, meaning in self._fixed) if is_tensor else meaning
                self.typing.types[number] = self.typing.word_for(kind)
        return self._numbers[key]

    def _argument(self, x: Any, may_be_number: bool, cuts: set[SSAValue]) -> int:
        if not isinstance(x, Tensor):
            return self._number(x)
        group = self._graph.find(x.value)
        value = splat(Tensor(self._graph.members(group)[0])) if may_be_number else None
        if value is not None and math.isfinite(value):
            return self._number(Fraction(value))
        return self._number(group, group in cuts)

    def read(self, op: TableOp, reading: Reading, cuts: set[SSAValue]) -> None:
        name, *args = reading
        shape, is_binary = Tensor(op.results[0]).shape, type(op) in ttir.ELEMENTWISE and len(args) == 2
        may_be_numbers = [args[1].shape == shape, args[0].shape == shape] if is_binary else [False] * len(args)
        may_be_numbers[0] &= not all(may_be_numbers) or not shape
        numbers = tuple(self._argument(each, may, cuts) for each, may in zip(args, may_be_numbers, strict=True))
        self.egraph.classes[owner := self._number(self._graph.class_of(op.results[0]))].append(Node(name, numbers))
        self._locations.setdefault(owner, op.location)

    def _located(self, found: "Saturation") -> dict[int, LocationAttr]:
        """A new class has the location of an op that it helps to replace."""
        locations = {found.places[number]: each for number, each in reversed(self._locations.items())}
        for start in sorted(locations):
            pending = [start]
            while pending:
                new = {
                    each for node in found.graph.classes[pending.pop()] for each in node.args if each not in locations
                }
                locations |= dict.fromkeys(new, locations[start])
                pending += new
        return locations

    def _build(self, node: Node, known: dict[int, Any]) -> Tensor:
        if node.op == NUMBER:
            return full((), float(node.value), self._dtype)
        args = (Tensor(self._graph.find(x)) if isinstance(x := known[each], SSAValue) else x for each in node.args)
        return OPERATORS[node.op](*args)  # type: ignore[no-any-return]

    def write(self, found: "Saturation") -> None:
        graph, known, locations = self._graph, dict[int, Any](), self._located(found)
        for place, meaning in zip(found.places, self._meanings, strict=True):
            if not isinstance(meaning, Fraction) and isinstance(known.setdefault(place, meaning), SSAValue):
                graph.merge(known[place], meaning)
        graph.rehash()
        waiting = defaultdict[int, list[tuple[int, Node]]](list)
        pending = [(owner, node) for owner, nodes in enumerate(found.graph.classes) for node in nodes][::-1]
        while pending:
            owner, node = pending.pop()
            if (lacking := next((each for each in node.args if each not in known), None)) is not None:
                waiting[lacking].append((owner, node))
            elif node.op != NUMBER or _fits(node.value, self._dtype):
                built = graph.add(partial(self._build, node, known), locations.get(owner, UNKNOWN_LOC))
                graph.merge(known.setdefault(owner, built), built)  # type: ignore[arg-type]
                pending += waiting.pop(owner, ())


def _fits(value: Fraction, dtype: DType) -> bool:
    """The product of two scales may overflow, or lose its digits, where neither does."""
    return abs(value) < 1e308 and math.isclose(dtype.convert(float(value)), value, rel_tol=2**-20)


def _cuts(graph: Equivalences, fixed: set[SSAValue]) -> set[SSAValue]:
    """Rules do not look into a shared sum or norm. Else they would reorder all of a residual stream, for no gain."""
    sums = (op for op in graph.ops() if isinstance(op, ttir.Add) and fixed.isdisjoint(op.operands))
    norms = (op for op in graph.ops() if isinstance(op, ttir.LayerNorm | ttir.RMSNorm))
    return {each for op in (*sums, *norms) if not (each := graph.class_of(op.results[0])).has_one_use()}


class Saturate(Pass):
    """Adds to an e-graph what is equal by the algebra of real numbers."""

    name = "saturate"
    takes = EGRAPH
    rules: Sequence[str] = ()
    #: The search adds about so many nodes at most, in at most so long. With 0, that depends on the function's length.
    nodes: int = 0
    seconds: float = MOST_SECONDS

    def apply_to(self, function: func.FuncOp) -> None:
        if not (self.nodes >= 0 and self.seconds >= 0):
            raise OptionError(f"saturate takes limits of 0 or more, not nodes={self.nodes} and seconds={self.seconds}")
        with needing("egraph", "saturate"):
            from tilewright.egraph.search import Limits, saturate
            from tilewright.graph.algebra.typing import TensorTyping
            from tilewright.graph.algebra.vocabulary import tensor_rules

        rules, module = tensor_rules(tuple(self.rules)), function.parent_op()
        assert isinstance(module, ModuleOp)
        graph = Equivalences(function)
        cuts = _cuts(graph, Extraction(function).fixed_classes)
        readings = list(_readings(graph))
        for dtype in dict.fromkeys(_dtype(op) for op, _ in readings):
            assert dtype is not None
            typing = TensorTyping(dtype, partial(assumptions_of, module))
            translation = _Translation(graph, dtype, typing, Extraction(function).fixed_classes)
            cuts = set(map(graph.find, cuts))
            for op, reading in (each for each in readings if _dtype(each[0]) is dtype):
                translation.read(op, reading, cuts)
            limits = Limits(self.nodes or FIRST_NODES + NODES_AN_OP * len(readings), self.seconds)
            translation.write(found := saturate(translation.egraph, rules, limits, typing))
            record(function, f"saturate: {found}")
