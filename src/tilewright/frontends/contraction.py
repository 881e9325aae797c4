"""A general product of two tensors, as one matmul."""

import math
from collections.abc import Sequence

from tilewright.ir import ttir
from tilewright.ir.parameters.sizes import same
from tilewright.ir.tensor import Tensor, apply

Dims = Sequence[int]


def _free(x: Tensor, batch: Dims, contract: Dims, side: str) -> list[int]:
    named = [*batch, *contract]
    if len(set(named)) != len(named) or not all(0 <= dim < x.rank for dim in named):
        raise ValueError(f"needs distinct dimensions of its {side} operand of rank {x.rank}, not {named}")
    return [dim for dim in range(x.rank) if dim not in named]


def _sizes(x: Tensor, dims: Dims) -> list[int]:
    return [x.shape[dim] for dim in dims]


def _matrices(x: Tensor, batch: Dims, rows: Dims, columns: Dims) -> tuple[Tensor, bool]:
    """A stack of matrices, and whether they are transposed, which they are if that keeps the last dimension last."""
    transposed = bool(rows and columns) and rows[-1] == x.rank - 1
    first, second = (columns, rows) if transposed else (rows, columns)
    shape = *_sizes(x, batch), math.prod(_sizes(x, first)), math.prod(_sizes(x, second))
    return x.permute(*batch, *first, *second).reshape(*shape), transposed


def dot_general(a: Tensor, b: Tensor, batch_a: Dims, batch_b: Dims, contract_a: Dims, contract_b: Dims) -> Tensor:
    """The result has the type of ``a``, and the batch dimensions, then the others of ``a``, then those of ``b``."""
    free_a, free_b = _free(a, batch_a, contract_a, "left"), _free(b, batch_b, contract_b, "right")
    if not same(_sizes(a, batch_a), _sizes(b, batch_b)):
        raise ValueError(f"has the batch sizes {_sizes(a, batch_a)} and {_sizes(b, batch_b)}, which differ")
    if not same(_sizes(a, contract_a), _sizes(b, contract_b)):
        raise ValueError(f"contracts {_sizes(a, contract_a)} with {_sizes(b, contract_b)}")
    left, transpose_a = _matrices(a, batch_a, free_a, contract_a)
    right, transpose_b = _matrices(b, batch_b, contract_b, free_b)
    product = apply(ttir.Matmul, left, right, transpose_a=transpose_a, transpose_b=transpose_b)
    return product.reshape(*_sizes(a, batch_a), *_sizes(a, free_a), *_sizes(b, free_b))
