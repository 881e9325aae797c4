"""The ``sparse_tensor`` ops within a body, which tell an absent entry from a zero.

Each gives ``where(has a value, the value, 0)``, so that the next can find where it has one.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from xdsl.ir import Operation, Region, SSAValue

from tilewright.dtypes import BOOL
from tilewright.errors import UnsupportedError, require
from tilewright.frontends.linalg.lanes import current_lanes, on_lanes
from tilewright.frontends.mlir.table import Source, op_name, reads
from tilewright.graph.rewrite import made_by
from tilewright.graph.sparse.forms import Forms
from tilewright.ir import ttir
from tilewright.ir.sparse import stored
from tilewright.ir.tensor import Tensor, full, where

REDUCE = "sparse_tensor.reduce"
_MAY_GIVE_NOTHING = ("sparse_tensor.unary", "sparse_tensor.binary", "sparse_tensor.select")


def presence(value: SSAValue, x: Tensor) -> Tensor:
    """Where a scalar of the body, whose lanes are ``x``, has a value."""
    if isinstance(value.owner, Operation) and op_name(value.owner) in _MAY_GIVE_NOTHING:
        lanes = made.operands[0] if (made := made_by(x, ttir.Reshape)) else x
        return Tensor(lanes.value.owner.operands[0]).with_rank(x.rank)  # type: ignore[union-attr]
    return stored(x) if Forms().encoding_of(x) else full((), True, BOOL)


class _Case(NamedTuple):
    holds: Tensor
    region: Region
    arguments: Sequence[Tensor]
    is_identity: bool = False


def _result(source: Source, case: _Case) -> Tensor:
    lanes = current_lanes()
    if lanes.shape is None:
        raise UnsupportedError("it must be in the body of a linalg.generic that works on scalars alone")
    with on_lanes(lanes.where(case.holds)):
        given = case.arguments if case.is_identity else source.walker.region(case.region, case.arguments)
    require(len(given) == 1, "needs each region to yield one value")
    result: Tensor = given[0]
    return result


def _by_cases(source: Source, *cases: _Case) -> Tensor:
    """No two of them hold at once. One with an empty region gives nothing."""
    given = [case for case in cases if case.is_identity or case.region.blocks]
    value = zero = full((), 0, source.dtype)
    for case in given:
        require((result := _result(source, case)).dtype is source.dtype, f"needs each case to give {source.dtype}")
        value = result if value is zero else where(case.holds, result, value)
    has_value = reduce(operator.or_, (case.holds for case in given)) if given else full((), False, BOOL)
    return where(has_value, value, zero)


def _regions(source: Source, count: int) -> Sequence[Region]:
    require(len(source.op.regions) == count, f"needs {count} region{'s' * (count > 1)}")
    return source.op.regions


@reads("sparse_tensor.unary")
def unary(source: Source, x: Tensor) -> Tensor:
    (present, absent), has_x = _regions(source, 2), presence(source.op.operands[0], x)
    return _by_cases(source, _Case(has_x, present, [x]), _Case(~has_x, absent, []))


@reads("sparse_tensor.binary")
def binary(source: Source, x: Tensor, y: Tensor) -> Tensor:
    (overlap, left, right), (has_x, has_y) = _regions(source, 3), map(presence, source.op.operands, (x, y))
    return _by_cases(
        source,
        _Case(has_x & has_y, overlap, [x, y]),
        _Case(has_x & ~has_y, left, [x], bool(source.settings.get("left_identity"))),
        _Case(~has_x & has_y, right, [y], bool(source.settings.get("right_identity"))),
    )


@reads("sparse_tensor.select")
def select(source: Source, x: Tensor) -> Tensor:
    has_x = presence(source.op.operands[0], x)
    is_kept = _result(source, _Case(has_x, _regions(source, 1)[0], [x]))
    require(is_kept.dtype is BOOL, "needs its region to yield an i1")
    return where(has_x & is_kept, x, 0)


@reads(REDUCE)
def misplaced_reduce(source: Source, *operands: Tensor) -> Tensor:
    """One that is in its place is part of its generic's formula, and is never built alone."""
    raise UnsupportedError("it must be what a linalg.generic with a sparse operand yields")


def combiner_of(op: Operation) -> str:
    """The name of the one op that a ``sparse_tensor.reduce`` applies to its two values, if that is all it does."""
    blocks = [block for region in op.regions for block in region.blocks]
    if len(blocks) != 1 or len(ops := list(blocks[0].ops)) != 2 or len(blocks[0].args) != 2:
        return ""
    is_plain = {*ops[0].operands} == {*blocks[0].args} and tuple(ops[1].operands) == tuple(ops[0].results)
    return op_name(ops[0]) if is_plain else ""
