"""The reductions whose order does not matter, beyond the rounding of an f32 or f64 sum or product."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.ir import SSAValue

from tilewright.dtypes import BOOL, Shape
from tilewright.frontends.contraction import dot_general
from tilewright.frontends.linalg.arith import FORMULAS, as_unsigned
from tilewright.frontends.linalg.nest import Nest
from tilewright.frontends.mlir.table import op_name, setting
from tilewright.frontends.stablehlo.bodies import neutral
from tilewright.graph.simplify import splat
from tilewright.ir import ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.formulas import bitcast, isnan
from tilewright.ir.tensor import Tensor, where

Fold = Callable[[Tensor, Sequence[int]], Tensor]


def _plain(op: type[TableOp], x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.reduce(op, dims, keep=True)


def _unsigned(op: type[TableOp], x: Tensor, dims: Sequence[int]) -> Tensor:
    return bitcast(_plain(op, as_unsigned(x), dims), x.dtype)


def _of_numbers(op: type[TableOp], x: Tensor, dims: Sequence[int]) -> Tensor:
    """It is NaN only if all are."""
    numbers = where(isnan(x), x.dtype.lowest if op is ttir.Max else x.dtype.highest, x)
    return where(_plain(ttir.ReduceAnd, isnan(x), dims), math.nan, _plain(op, numbers, dims))


_SUMS = ("arith.addf", "arith.addi", "arith.subf", "arith.subi")
_FOLDS: dict[str, Fold] = {
    **dict.fromkeys(_SUMS, partial(_plain, ttir.Sum)),
    **dict.fromkeys(("arith.mulf", "arith.muli"), partial(_plain, ttir.Prod)),
    **dict.fromkeys(("arith.maximumf", "arith.maxsi"), partial(_plain, ttir.Max)),
    **dict.fromkeys(("arith.minimumf", "arith.minsi"), partial(_plain, ttir.Min)),
    "arith.maxui": partial(_unsigned, ttir.Max),
    "arith.minui": partial(_unsigned, ttir.Min),
    "arith.maxnumf": partial(_of_numbers, ttir.Max),
    "arith.minnumf": partial(_of_numbers, ttir.Min),
}
_BOOL_FOLDS: dict[str, Fold] = {
    "arith.ori": partial(_plain, ttir.ReduceOr),
    "arith.andi": partial(_plain, ttir.ReduceAnd),
}
_ROUNDING = ("arith.addf", "arith.subf", "arith.mulf")


def _contract(a: Tensor, b: Tensor, dims: Sequence[int]) -> Tensor:
    """Both have their whole length along ``dims``."""
    kept = [dim for dim in range(a.rank) if dim not in dims]
    of_a, of_b = ([dim for dim in kept if x.shape[dim] != 1] for x in (a, b))
    batch = [dim for dim in of_a if dim in of_b]
    if batch and of_a == of_b:  # no element is used twice, so a matmul has nothing to gain
        return (a * b).sum(dims, keep=True)
    left, right = sorted({*of_a, *dims}), sorted({*of_b, *dims})
    product = dot_general(
        a.reshape(*(a.shape[dim] for dim in left)),
        b.reshape(*(b.shape[dim] for dim in right)),
        *([side.index(dim) for dim in group] for group in (batch, dims) for side in (left, right)),
    )
    order = [*batch, *(dim for dim in (*of_a, *of_b) if dim not in batch)]
    shape = (product.shape[order.index(dim)] if dim in order else 1 for dim in range(a.rank))
    return product.permute(*sorted(range(len(order)), key=order.__getitem__)).reshape(*shape)


def stretched(x: Tensor, dims: Sequence[int], extents: Shape) -> Tensor:
    """A term counts once for each point, even along the loops that it does not depend on."""
    return x.expand(*(extents[dim] if dim in dims else size for dim, size in enumerate(x.shape)))


@dataclass(frozen=True)
class Reduction:
    """``out = combiner(out, term)``, where nothing else sees ``out`` before the end."""

    combiner: str
    #: The term, or the two factors of a term that is summed.
    factors: Sequence[SSAValue]

    @property
    def is_sum(self) -> bool:
        return self.combiner in _SUMS

    def over(self, factors: Sequence[Tensor], dims: Sequence[int], extents: Shape) -> Tensor:
        x, *other = (stretched(each, dims, extents) for each in factors)
        return _contract(x, other[0], dims) if other else (_FOLDS | _BOOL_FOLDS)[self.combiner](x, dims)

    def onto(self, initial: Tensor, total: Tensor) -> Tensor:
        kind = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}.get(self.combiner[6:9])
        if kind and not self.combiner.endswith(("ui", "numf")) and splat(initial) == neutral(kind, total.dtype):
            return total
        combined: Tensor = FORMULAS[self.combiner].function(initial, total)
        return combined


def reduction_in(nest: Nest, number: int) -> Reduction | None:
    body, dtype = nest.body, nest.outputs[number].tensor.dtype
    carried, result = body.arguments[len(nest.inputs) + number], body.results[number]
    op = body.maker(result)
    if op is None or not carried.has_one_use() or not result.has_one_use() or carried not in op.operands:
        return None
    name, terms = op_name(op), [operand for operand in op.operands if operand is not carried]
    if name == "math.fma" and op.operands[-1] is carried and len(terms) == 2:
        name = "arith.addf"
    elif name not in (_BOOL_FOLDS if dtype is BOOL else _FOLDS) or len(terms) != 1:
        return None
    if name.startswith("arith.sub") and op.operands[0] is not carried:
        return None
    if dtype.kind not in FORMULAS[name].kinds or any(term.type != carried.type for term in terms):
        return None  # the op is wrong, as its reader will say
    # A half rounds at each step, by enough to see. Only a flag lets it be summed in f32.
    flags = str(setting(op.get_attr_or_prop("fastmath")))
    if name in _ROUNDING and dtype.widened is not dtype and "reassoc" not in flags and "fast" not in flags:
        return None
    product = body.maker(terms[0]) if name in _SUMS and len(terms) == 1 else None
    if product and op_name(product) == ("arith.mulf" if dtype.is_float else "arith.muli"):
        terms = list(product.operands) if product.operand_types == (carried.type,) * 2 else terms
    return Reduction(name, terms)
