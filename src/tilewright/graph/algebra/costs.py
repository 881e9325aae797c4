"""What extraction asks of a target, and the model of the targets that fuse elementwise ops into their neighbours."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.ir import Block, Operation, SSAValue

from tilewright.dtypes import Shape
from tilewright.ir import ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import MAIN, argument_tag, make_function
from tilewright.ir.parameters.assumptions import in_force
from tilewright.ir.parameters.sizes import expression_of, is_symbolic
from tilewright.ir.ttcore import ArgumentType
from tilewright.ir.types import spec_of

#: The seconds of one op, given which of its operands depend only on weights.
CostModel: TypeAlias = Callable[[TableOp, Sequence[bool]], float]
_VIEWS = ttir.Reshape, ttir.Broadcast, ttir.Full, ttir.Constant, ttir.Arange
_ARITHMETIC = (
    ttir.Add,
    ttir.Subtract,
    ttir.Multiply,
    ttir.Div,
    ttir.Neg,
    ttir.Abs,
    ttir.Relu,
    ttir.Maximum,
    ttir.Minimum,
)
#: In the operations of a product at its peak.
_PLAIN_OP, _FUNCTION = 4, 60


def example_shape(value: SSAValue) -> Shape:
    return tuple(int(in_force().example(expression_of(n))) if is_symbolic(n) else n for n in spec_of(value).shape)


def bytes_of(value: SSAValue) -> int:
    return math.prod(example_shape(value)) * spec_of(value).dtype.bytes if isinstance(value.type, TensorType) else 0


def product_sizes(op: Operation) -> tuple[int, int, int] | None:
    """For a matrix product or a convolution: its rows, its columns, and the length of each sum."""
    if not isinstance(op, ttir.Matmul | ttir.Linear | ttir.Conv2d | ttir.Conv3d):
        return None
    a, b, (*rows, columns) = map(example_shape, (*op.operands[:2], op.results[0]))
    inner = a[-2 if op.settings["transpose_a"] and len(a) > 1 else -1] if "transpose_a" in op.SETTINGS else None
    return math.prod(rows), columns, math.prod(b[1:]) if inner is None else inner


def alone(op: TableOp, is_fixed: Sequence[bool]) -> ModuleOp:
    """A program of that one op."""
    block = Block(arg_types=op.operand_types)
    block.add_op(copy := op.clone())
    copy.operands = block.args
    tags = [argument_tag(f"x{n}", ArgumentType.PARAMETER if x else ArgumentType.INPUT) for n, x in enumerate(is_fixed)]
    return ModuleOp([make_function(MAIN, block, copy.results, public=True, tags=tags)])


@dataclass(frozen=True)
class Roofline:
    """All rates are for a second."""

    flops: float
    #: Weights come from memory, and other tensors mostly from a cache.
    weight_bytes: float
    cached_bytes: float
    launch_seconds: float
    #: A product works on so many columns at once.
    columns: int

    def __call__(self, op: TableOp, is_fixed: Sequence[bool]) -> float:
        if isinstance(op, _VIEWS):
            return 0
        rates = (self.weight_bytes if each else self.cached_bytes for each in is_fixed)
        reads = sorted(bytes_of(each) / rate for each, rate in zip(op.operands, rates, strict=True))
        written, size = bytes_of(op.results[0]) / self.cached_bytes, math.prod(example_shape(op.results[0]))
        if type(op) in ttir.ELEMENTWISE:  # its largest operand and its result stay in registers
            return size * (_PLAIN_OP if isinstance(op, _ARITHMETIC) else _FUNCTION) / self.flops + sum(reads[:-1])
        if isinstance(op, ttir.SliceStatic):
            return written
        work = 0
        if sizes := product_sizes(op):
            rows, columns, inner = sizes
            work = 2 * rows * inner * (math.ceil(columns / self.columns) * self.columns if columns > 1 else 2)
        elif isinstance(op, ttir.Attention):
            work = 4 * size * example_shape(op.operands[1])[-2]
        return self.launch_seconds + math.hypot(work / self.flops, sum(reads)) + written
