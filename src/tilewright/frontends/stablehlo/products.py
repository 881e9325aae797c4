"""``dot_general`` and its kin, each as one matmul."""

from collections.abc import Sequence
from typing import Any

from tilewright.dtypes import I64, DType, Shape
from tilewright.errors import require
from tilewright.frontends import contraction
from tilewright.frontends.mlir.attributes import INTEGERS, listed, require_dimensions, require_kind, structure
from tilewright.frontends.mlir.table import Source, reads
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor, apply, arange, where


def promote_for(result: DType, *operands: Tensor) -> list[Tensor]:
    """The operands of a product in one type, which is the result's unless that would lose some of them."""
    dtypes = [result, *(x.dtype for x in operands)]
    floats = [dtype for dtype in dtypes if dtype.is_float]
    widest = max(floats, key=lambda dtype: dtype.bits) if floats else result
    return [x.to(widest.widened if len(set(floats)) > 1 else widest) for x in operands]


def _dimensions(numbers: dict[str, Any]) -> list[Shape]:
    kinds, sides = ("batching", "contracting"), ("lhs", "rhs")
    return [listed(numbers, f"{side}_{kind}_dimensions") for kind in kinds for side in sides]


def _product(source: Source, a: Tensor, b: Tensor, dimensions: Sequence[Sequence[int]]) -> Tensor:
    a, b = promote_for(source.dtype, a, b)
    return contraction.dot_general(a, b, *dimensions).to(source.dtype)


@reads("stablehlo.dot_general")
def dot_general(source: Source, a: Tensor, b: Tensor) -> Tensor:
    return _product(source, a, b, _dimensions(structure(source, "dot_dimension_numbers")))


@reads("stablehlo.dot")
def dot(source: Source, a: Tensor, b: Tensor) -> Tensor:
    require({a.rank, b.rank} <= {1, 2}, "needs vectors or matrices")
    return _product(source, a, b, [(), (), (a.rank - 1,), (0,)])


@reads("chlo.ragged_dot")
def ragged_dot(source: Source, a: Tensor, b: Tensor, group_sizes: Tensor) -> Tensor:
    """Gives each group a copy of ``a`` that is zero outside it, so it costs a dense product for each group."""
    numbers = structure(source, "ragged_dot_dimension_numbers")
    batch_a, batch_b, contract_a, contract_b = _dimensions(numbers)
    ragged, grouped = listed(numbers, "lhs_ragged_dimensions"), listed(numbers, "rhs_group_dimensions")
    require_kind(INTEGERS, group_sizes)
    require_dimensions(ragged, a.rank, "lhs_ragged_dimensions")
    require(len(ragged) == 1 and group_sizes.rank, "needs one ragged dimension, and a list of group sizes")
    (dim,) = ragged
    if dim in batch_a:
        return _product(source, a, b, [batch_a, batch_b, contract_a, contract_b])
    # The sizes may differ along the batch, and along the dimensions of the ragged one's kind that come before it.
    kind = contract_a if dim in contract_a else [n for n in range(a.rank) if n not in batch_a + contract_a]
    leading = [*batch_a, *kind[: kind.index(dim)]] if group_sizes.rank > 1 else []
    require(group_sizes.shape[:-1] == tuple(a.shape[n] for n in leading), "has group sizes that do not fit")
    counts = group_sizes.to(I64).permute(*sorted(range(len(leading)), key=leading.__getitem__), len(leading))
    shape = (*(size if n in leading else 1 for n, size in enumerate(a.shape)), counts.shape[-1])
    ends, place = apply(ttir.Cumsum, counts.reshape(*shape), dim=a.rank), arange(a.shape[dim]).along(dim, a.rank + 1)
    copies = where((place < ends) & (place >= ends - counts.reshape(*shape)), a.unsqueeze(-1), 0)
    if dim not in contract_a:
        return _product(source, copies, b, [batch_a, batch_b, (a.rank, *contract_a), grouped + contract_b])
    return _product(source, copies, b, [batch_a, batch_b, contract_a, contract_b]).move(a.rank - len(contract_a), 0)
