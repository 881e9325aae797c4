"""Brings an op's operands to one type, as eager PyTorch does."""

from functools import cache, reduce

import torch

from tilewright.dtypes import BOOL, F32, I64, DType
from tilewright.frontends.torch.table import from_torch, to_torch
from tilewright.ir.parameters.sizes import Symbolic
from tilewright.ir.tensor import Operand, Tensor, full

_NUMBERS = {bool: BOOL, int: I64, Symbolic: I64, float: F32}
_KINDS = {"bool": 0, "unsigned": 1, "signed": 1, "float": 2}


@cache
def _promote(first: DType, second: DType) -> DType:
    return first if first is second else from_torch(torch.promote_types(to_torch(first), to_torch(second)))


def common_type(*operands: Operand) -> DType:
    """A 0-dimensional tensor counts only if its kind is higher than the other tensors', and a number likewise."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    tiers = (
        [tensor.dtype for tensor in tensors if tensor.rank],
        [tensor.dtype for tensor in tensors if not tensor.rank],
        [_NUMBERS[type(operand)] for operand in operands if not isinstance(operand, Tensor)],
    )
    return max((reduce(_promote, tier) for tier in tiers if tier), key=lambda dtype: _KINDS[dtype.kind])


def as_type(operand: Operand, dtype: DType) -> Tensor:
    return operand.to(dtype) if isinstance(operand, Tensor) else full((), operand, dtype)


def promote(*operands: Operand) -> list[Tensor]:
    dtype = common_type(*operands)
    return [as_type(operand, dtype) for operand in operands]
