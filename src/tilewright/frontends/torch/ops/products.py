"""Matrix products, which stay whole so that they reach the tuned kernels."""

import math
from functools import reduce
from itertools import permutations
from typing import Any

from tilewright.dtypes import Number
from tilewright.frontends.torch.ops.reductions import axes_of, norm
from tilewright.frontends.torch.table import Call, aten, lowers
from tilewright.ir import ttir
from tilewright.ir.shapes import broadcast_together
from tilewright.ir.tensor import Tensor, apply, matmul, maximum


@lowers(aten.linear.default)
def linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = bias and bias.with_rank(max(bias.rank, 1))
    return apply(ttir.Linear, x, weight, bias, transpose_b=weight.rank > 1).reshape(*call.shape)


_PRODUCTS = aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default, aten.vdot.default
lowers(*_PRODUCTS)(lambda call, a, b: matmul(a, b))
lowers(aten._int_mm.default)(lambda call, a, b: matmul(a.to(call.dtype), b.to(call.dtype)))


@lowers(aten.addmm.default, aten.addmv.default, aten.baddbmm.default)
def added_product(call: Call, bias: Tensor, a: Tensor, b: Tensor, *, beta: Number, alpha: Number) -> Tensor:
    """With a ``beta`` of 0 the bias is not read, so its NaNs do not spread."""
    if alpha == 1 and beta in (0, 1):
        return apply(ttir.Linear, a, b, bias.with_rank(max(bias.rank, 1)) if beta else None)
    scaled = matmul(a.widen(), b.widen()) * alpha
    return scaled + bias.widen() * beta if beta else scaled


@lowers(aten.addbmm.default)
def added_sum_of_products(call: Call, bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    inner = b.shape[0] * b.shape[1]
    rows, columns = a.transpose(0, 1).reshape(a.shape[1], inner), b.reshape(inner, b.shape[2])
    return added_product(call, bias, rows, columns, **scales)


@lowers(aten.bilinear)
def bilinear(call: Call, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, rows, columns = weight.shape
    half = apply(ttir.Matmul, b.widen(), weight.widen().reshape(outputs * rows, columns), transpose_b=True)
    whole = (half.reshape(*call.shape, rows) * a.widen().unsqueeze(-2)).sum(-1)
    return whole if bias is None else whole + bias.widen()


@lowers(aten._trilinear)
def trilinear(call: Call, *arguments: Any) -> Tensor:
    """The bilinear layer and its gradients: two operands multiply, and their product is contracted with the third."""
    operands: list[Tensor] = [x.widen() for x in arguments[:3]]
    summed = arguments[6]
    for number, dims in enumerate(arguments[3:6]):
        operands[number] = reduce(Tensor.unsqueeze, sorted(dims), operands[number])
    a, b, c = min(permutations(operands), key=lambda x: math.prod(broadcast_together(x[0].shape, x[1].shape)))
    pair = a * b
    kept = [dim for dim in range(c.rank) if dim not in summed]
    is_contraction = all(pair.shape[dim] == c.shape[dim] for dim in summed)
    if not is_contraction or any(1 not in (pair.shape[dim], c.shape[dim]) for dim in kept):
        return (pair * c).sum(summed)
    inner = math.prod(c.shape[dim] for dim in summed)
    left, right = ([x.shape[dim] for dim in kept] for x in (pair, c))
    rows, columns = pair.permute(*kept, *summed), c.permute(*summed, *kept)
    product = matmul(rows.reshape(math.prod(left), inner), columns.reshape(inner, math.prod(right)))
    order = (each for dim in range(len(kept)) for each in (dim, dim + len(kept)))
    return product.reshape(*left, *right).permute(*order).reshape(*call.shape)


@lowers(aten.cosine_similarity)
def cosine_similarity(call: Call, a: Tensor, b: Tensor, dim: int, eps: float) -> Tensor:
    shape = broadcast_together(a.shape, b.shape)
    a, b = (x.to(call.dtype).widen().expand(*shape) for x in (a, b))
    a, b = (x / maximum(norm(x, 2, axes_of(x, dim), keep=True), eps) for x in (a, b))
    return (a * b).sum(axes_of(a, dim))
