"""The bodies of reductions, scatters and sorts.

A body is written for scalars, so it is elementwise, and can be applied to whole tensors. That turns an op with any
body into plain TTIR. The common bodies are recognised, and reach TTIR's own op.
"""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import BlockArgument, Region, SSAValue

from tilewright.dtypes import BOOL, DType, Number
from tilewright.frontends.mlir.literals import Literal
from tilewright.frontends.mlir.table import Source, op_name, reads
from tilewright.ir.tensor import Tensor

Group = list[Tensor]  # the tensors that a variadic op works on together
Combine = Callable[[Group, Group], Group]

_KINDS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_BOOL_KINDS = {"add": "max", "or": "max", "maximum": "max", "multiply": "min", "and": "min", "minimum": "min"}
_LARGEST_FORMULA = 64


def combiner(source: Source, region: Region) -> Combine:
    def combine(first: Group, second: Group) -> Group:
        results = source.walker.elementwise(region, [*first, *second])
        if [each.dtype for each in results] != [each.dtype for each in first]:
            raise ValueError("needs a body that gives values of the types that it takes")
        return results

    return combine


def formulas(source: Source, region: Region) -> list[Any]:
    """What a small body returns, as nested tuples of an op's name and its operands. An argument is its position."""
    known: dict[SSAValue, Any] = {argument: argument.index for argument in region.block.args}
    *ops, end = region.block.ops
    for op in ops if len(ops) <= _LARGEST_FORMULA else ():
        settings = Source(op, source.walker).settings
        value, name = settings.get("value"), op_name(op).removeprefix("stablehlo.")
        label = value.text if isinstance(value, Literal) else settings.get("comparison_direction", name)
        operands = [known.get(operand, operand) for operand in op.operands]
        # The size is capped, since a formula spells out what the body shares.
        if len(op.results) == 1 and name not in ("func.call", "composite", "custom_call") and len(str(operands)) < 4096:
            known[op.results[0]] = (label, *operands)
    return [known.get(operand, operand) for operand in end.operands]


def simple_kind(source: Source, region: Region, dtype: DType) -> str | None:
    """``sum``, ``prod``, ``max`` or ``min`` for a body of that one op, and ``second`` for one that overwrites."""
    arguments: Sequence[BlockArgument] = region.block.args
    match formulas(source, region) if len(arguments) == 2 else None:
        case [1]:
            return "second"
        case [(str(name), 0, 1) | (str(name), 1, 0)]:
            return (_BOOL_KINDS if dtype is BOOL else _KINDS).get(name)
    return None


def neutral(kind: str, dtype: DType) -> Number:
    return dtype.convert({"sum": -0.0, "prod": 1, "max": dtype.lowest, "min": dtype.highest}[kind])


def require_alike(group: Sequence[Tensor], what: str) -> None:
    if len({each.shape for each in group}) != 1:
        raise ValueError(f"needs {what} of one shape")


@reads("stablehlo.map")
def map_elements(source: Source, *operands: Tensor) -> Group:
    require_alike(operands, "operands")
    return source.walker.elementwise(source.op.regions[0], operands)
