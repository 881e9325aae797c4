"""Products of two tensors. Each is one matmul."""

import math
from typing import Any

from tilewright.dtypes import BOOL, I32, Shape
from tilewright.errors import require
from tilewright.frontends.contraction import dot_general
from tilewright.frontends.mlir.table import Source
from tilewright.frontends.ttir.elementwise import top
from tilewright.frontends.ttir.table import as_declared, promote, spells
from tilewright.ir import shapes, ttir
from tilewright.ir.tensor import Tensor, apply, matmul, where


@spells("dot_general")
def general_product(
    source: Source,
    lhs: Tensor,
    rhs: Tensor,
    *,
    batch_dims_lhs: Shape,
    contract_dims_lhs: Shape,
    batch_dims_rhs: Shape,
    contract_dims_rhs: Shape,
) -> Tensor:
    dims = batch_dims_lhs, batch_dims_rhs, contract_dims_lhs, contract_dims_rhs
    lhs, rhs = _in_one_type(source, lhs, rhs)
    return dot_general(lhs, rhs, *dims).to(source.dtype)


def _in_one_type(source: Source, *operands: Tensor) -> list[Tensor]:
    dtype = promote(source.dtype, *(x.dtype for x in operands))
    return [x.to(I32 if dtype is BOOL else dtype) for x in operands]


@spells("matmul")
def product(source: Source, a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    result = apply(ttir.Matmul, *_in_one_type(source, a, b), transpose_a=transpose_a, transpose_b=transpose_b)
    return result.to(source.dtype)


@spells("linear", operands="a b bias?")
def linear(source: Source, *operands: Any, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    a, b, bias = operands
    result = apply(ttir.Linear, *_in_one_type(source, a, b), bias, transpose_a=transpose_a, transpose_b=transpose_b)
    return result.to(source.dtype)


@spells("sparse_matmul")
def sparse_matmul(
    source: Source,
    a: Tensor,
    b: Tensor,
    sparsity: Tensor,
    *,
    is_input_a_sparse: bool = False,
    is_input_b_sparse: bool = True,
    nnz: int | None = None,
) -> Tensor:
    """A product with each expert's matrix, which is zero where ``sparsity`` is. Every block is computed."""
    shapes.require_rank(4, a=a.shape, b=b.shape, sparsity=sparsity.shape)
    require(is_input_a_sparse or is_input_b_sparse, "needs one of its inputs to be sparse")
    shapes.require_shape((1, *b.shape[1:]), b=b.shape)
    require(nnz is None or nnz > 0, f"needs a positive nnz, not {nnz}")
    shapes.require_shape((*sparsity.shape[:3], b.shape[1]), sparsity=sparsity.shape)
    a, b = _in_one_type(source, a, b)
    (first, second, rows, inner), (_, experts, _, columns) = a.shape, b.shape
    # All the rows for one expert form one matrix, so that its weights are read once.
    if is_input_a_sparse:
        shapes.require_shape((1 if is_input_b_sparse else first, experts, rows, inner), a=a.shape)
        blocks = matmul(a.transpose(0, 1).reshape(experts, first * rows, inner), b)
        blocks = blocks.reshape(experts, first, rows, columns).transpose(0, 1)
    else:
        blocks = matmul(a.reshape(first * second * rows, inner), b)
        blocks = blocks.reshape(experts, first, second, 1, rows, columns).move(0, 3)
    grid = list(blocks.shape[:-2])
    require(sparsity.size == math.prod(grid), f"needs one sparsity for each of {grid} blocks")
    return where(sparsity.to(BOOL).reshape(*grid, 1, 1), blocks, 0).to(source.dtype)


@spells("topk_router_gpt")
def router(source: Source, input: Tensor, weight: Tensor, bias: Tensor, *, k: int, num_experts: int) -> list[Tensor]:
    """The ``k`` experts with the largest logits, and the softmax of those logits."""
    shapes.require_rank(2, input=input.shape)
    shapes.require_shape((input.shape[1], num_experts), weight=weight.shape)
    shapes.require_shape((input.shape[0], num_experts), bias=bias.shape)
    logits, experts = top(apply(ttir.Linear, input, weight.to(input.dtype), bias), k)
    return as_declared(source, experts, apply(ttir.Softmax, logits, dimension=-1, numericStable=True))
