"""IR as one graph of control flow and data flow, which is what an agent sees of a program.

Each op and block argument is a node, and so is each loop, whether it is an op's region or a dimension of a linalg op.
Nothing here knows a particular kernel, and an op of an unknown dialect still has its name, types and edges.
"""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects import affine, arith, func, scf
from xdsl.dialects.builtin import IntegerAttr, ShapedType
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir import Attribute, Block, Operation, SSAValue

from tilewright.ir.definition import OpaqueBody
from tilewright.ir.functions import weights

Features = NDArray[np.float32]


class Kind(IntEnum):
    OP, VALUE, LOOP, TRANSFORM, KNOB = range(5)


class Edge(IntEnum):
    #: From a value's maker to its user; from an op to the next; and from an op to what it holds or calls.
    DATA, NEXT, HOLDS = range(3)
    #: From a loop to an operand that it steps through one element at a time, or further.
    CONTIGUOUS, STRIDED = range(3, 5)
    #: From a knob to a transform that uses it, and from that to what it changes.
    SETS, CHANGES = range(5, 7)


#: A name is a few of so many bits, chosen by its hash, so that a new op needs no entry in a table.
_NAME_BITS, _BITS_A_NAME, _NUMBERS = 40, 3, 11
NODE_FEATURES = len(Kind) + _NAME_BITS + _NUMBERS
#: Every feature lies within this.
BOUND = 8.0


class Graph(NamedTuple):
    nodes: Features
    #: For each edge: its `Edge`, and its two nodes.
    kinds: NDArray[np.int64]
    ends: NDArray[np.int64]


def magnitude(count: float) -> float:
    return math.log2(max(count, 0) + 1) / 8


def _evenness(count: int) -> float:
    """Large powers of two divide into tiles well, and make a stride's cache lines evict each other."""
    return (count & -count).bit_length() / 8


def _type_numbers(kind: Attribute) -> list[float]:
    shape = [max(size, 1) for size in kind.get_shape()] if isinstance(kind, ShapedType) else []
    bits = getattr(getattr(kind, "element_type", kind), "bitwidth", 0)
    return [magnitude(math.prod(shape)), len(shape) / 4, bits / 32, *map(magnitude, [0, 0, *shape][-2:])]


def _constant(value: SSAValue) -> int | None:
    is_known = isinstance(value.owner, arith.ConstantOp) and isinstance(value.owner.value, IntegerAttr)
    return value.owner.value.value.data if is_known else None  # type: ignore[union-attr]


def _trips(op: Operation) -> list[int]:
    """For each induction variable of a loop, the first of its block's arguments. One that is not known is 0."""
    if isinstance(op, affine.ForOp):
        ends = [each.data for each in (op.lowerBoundMap, op.upperBoundMap)]
        low, high = (None if each.num_dims + each.num_symbols else each.eval([], [])[0] for each in ends)
        bounds: Iterable[Any] = [(low, high, op.step.value.data)]
    elif isinstance(op, scf.ForOp):
        bounds = [map(_constant, (op.lb, op.ub, op.step))]
    elif isinstance(op, scf.ParallelOp):
        bounds = (map(_constant, each) for each in zip(op.lowerBound, op.upperBound, op.step, strict=True))
    else:
        return []
    return [len(range(*each)) if None not in each and each[2] else 0 for each in map(tuple, bounds)]


def _strides(op: LinalgStructuredOperation) -> Iterator[tuple[SSAValue, list[int]]]:
    """For each operand, how many elements one step of each loop moves by."""
    for operand, attribute in zip(op.operands, op.get_indexing_maps(), strict=True):
        if isinstance(operand.type, ShapedType):
            shape, count = operand.type.get_shape(), attribute.data.num_dims
            steps = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
            points = [[0] * count, *np.eye(count, dtype=int).tolist()]
            origin, *moved = (int(np.dot(attribute.data.eval(point, []), steps)) for point in points)
            yield operand, [abs(each - origin) for each in moved]


class GraphBuilder:
    def __init__(self) -> None:
        self._rows: list[Features] = []
        self._edges: list[tuple[int, int, int]] = []
        self._makers: dict[SSAValue, int] = {}
        self._functions: dict[str, int] = {}
        self._calls: list[tuple[int, str]] = []
        self._weights: set[SSAValue] = set()
        #: For each linalg op that has a body, in order: its node, and those of its loops.
        self.nests: list[tuple[int, list[int]]] = []

    def node(self, kind: Kind, names: Iterable[str] = (), numbers: Sequence[float] = ()) -> int:
        row = np.zeros(NODE_FEATURES, np.float32)
        bits = (zlib.crc32(name.encode()) >> 8 * n for name in names for n in range(_BITS_A_NAME))
        row[[kind, *(len(Kind) + each % _NAME_BITS for each in bits)]] = 1
        row[-_NUMBERS:][: len(numbers)] = numbers
        self._rows.append(row)
        return len(self._rows) - 1

    def edge(self, kind: Edge, start: int, end: int) -> None:
        self._edges.append((kind, start, end))

    def _loop(self, extent: int, name: str, numbers: Sequence[float] = ()) -> int:
        return self.node(Kind.LOOP, [name], [magnitude(extent), _evenness(extent), *numbers])

    def _dimensions(self, op: LinalgStructuredOperation, extents: Sequence[int], owner: int) -> list[int]:
        kinds, operands, loops = [each.data.value for each in op.get_iterator_types()], list(_strides(op)), []
        for dim, (extent, kind) in enumerate(zip(extents, kinds, strict=True)):
            strides = [each[dim] for _, each in operands]
            classes = [strides.count(0), strides.count(1), sum(each > 1 for each in strides)]
            longest, place = max(strides, default=0), [kinds[dim + 1 :].count(kind), kinds[:dim].count(kind)]
            numbers = [*(each / 2 for each in (*classes, *place)), magnitude(longest), _evenness(longest)]
            loops.append(loop := self._loop(extent, kind, numbers))
            self.edge(Edge.HOLDS, owner, loop)
            for operand, each in (pair for pair in operands if pair[1][dim] and pair[0] in self._makers):
                self.edge(Edge.CONTIGUOUS if each[dim] == 1 else Edge.STRIDED, loop, self._makers[operand])
        return loops

    def _block(self, block: Block, owner: int, trips: Sequence[int]) -> None:
        for position, arg in enumerate(block.args):
            if position < len(trips):
                self._makers[arg] = self._loop(trips[position], "counter")
            else:
                names = ["weight"] * (arg in self._weights)
                self._makers[arg] = self.node(Kind.VALUE, names, _type_numbers(arg.type))
            self.edge(Edge.HOLDS, owner, self._makers[arg])
        last = None
        for op in block.ops:
            self.edge(Edge.HOLDS, owner, node := self.add(op))
            if last is not None:
                self.edge(Edge.NEXT, last, node)
            last = node

    def add(self, op: Operation) -> int:
        """With all that it holds."""
        if isinstance(op, func.FuncOp) and op.body.blocks and isinstance(first := op.body.block.first_op, OpaqueBody):
            op = first.as_ops()
        if isinstance(op, func.FuncOp):
            self._weights.update(weights(op))
        extents = list(op.get_static_loop_ranges()) if isinstance(op, LinalgStructuredOperation) else []
        numbers = _type_numbers(op.result_types[0]) if op.results else [0.0] * 5
        sizes = math.prod(extents), sum(1 for _ in op.walk()) - 1, len(op.operands)
        node = self.node(Kind.OP, [op.name], [*numbers, *map(magnitude, sizes)])
        for each in (each for each in op.operands if each in self._makers):
            self.edge(Edge.DATA, self._makers[each], node)
        if isinstance(op, LinalgStructuredOperation) and not op.name.endswith(".fill"):
            self.nests.append((node, self._dimensions(op, extents, node)))
        for block in (block for region in op.regions for block in region.blocks):
            self._block(block, node, _trips(op))
        self._makers.update(dict.fromkeys(op.results, node))
        if isinstance(op, func.FuncOp):
            self._functions[op.sym_name.data] = node
        elif isinstance(op, func.CallOp):
            self._calls.append((node, op.callee.string_value()))
        return node

    def finish(self) -> Graph:
        calls = ((Edge.HOLDS, node, self._functions[name]) for node, name in self._calls if name in self._functions)
        edges = np.array([*self._edges, *calls], np.int64).reshape(-1, 3)
        return Graph(np.array(self._rows).clip(-BOUND, BOUND), edges[:, 0].copy(), edges[:, 1:].copy())


def graph_of(op: Operation) -> Graph:
    (builder := GraphBuilder()).add(op)
    return builder.finish()
