"""Tensors made from nothing but a shape and numbers."""

from typing import Any

from tilewright.dtypes import F64, Number
from tilewright.frontends.torch.ops.layout import diagonals
from tilewright.frontends.torch.ops.promotion import as_type
from tilewright.frontends.torch.table import Call, aten, lowers, named, prims
from tilewright.ir.formulas import power
from tilewright.ir.parameters.sizes import larger
from tilewright.ir.tensor import Operand, Tensor, arange, full, where

_ZEROS = "zeros zeros_like new_zeros zero _efficientzerotensor"
_UNINITIALISED = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"


def fill(call: Call, value: Operand) -> Tensor:
    if isinstance(value, Tensor):
        return as_type(value, call.dtype).expand(*call.shape)
    return full(call.shape, value, call.dtype)


lowers(*named(_ZEROS), *named(_UNINITIALISED))(lambda call, *_, **__: fill(call, 0))
lowers(*named("ones ones_like new_ones"))(lambda call, *_, **__: fill(call, 1))
lowers(*named("full full_like new_full fill scalar_tensor"))(lambda call, *given, **_: fill(call, given[-1]))


def _progression(call: Call, start: Number, step: Number) -> Tensor:
    if not isinstance(start, float) and not isinstance(step, float):
        return arange(call.shape[0], start, step)
    if not call.dtype.is_float:
        return arange(call.shape[0], int(start), int(step))
    return arange(call.shape[0]).to(F64) * step + start


lowers(aten.arange)(lambda call, start, end=None, step=1, **_: _progression(call, 0 if end is None else start, step))
lowers(prims.iota)(lambda call, _length, *, start, step, **_: _progression(call, start, step))
lowers(aten.eye)(lambda call, *_, **__: diagonals(*call.shape).eq(0))


@lowers(aten.fft_fftfreq, aten.fft_rfftfreq)
def frequencies(call: Call, size: int, spacing: float, **_: Any) -> Tensor:
    """A whole spectrum's second half is the negative frequencies."""
    steps = arange(call.shape[0])
    if call.node.target is aten.fft_fftfreq.default:
        steps = where(steps < (size + 1) // 2, steps, steps - size)
    return steps.to(call.dtype) * (1 / (as_type(size, F64) * spacing)).to(call.dtype)


@lowers(aten.linspace)
def linspace(call: Call, start: Operand, end: Operand, count: int, **_: Any) -> Tensor:
    """Each half is measured from its own end, so that both ends are exact."""
    start, end = (as_type(each, call.dtype).to(F64) for each in (start, end))
    if count == 1:
        return start.reshape(1)
    place, step = arange(count).to(F64), (end - start) / larger(count - 1, 1)
    return where(place < larger(count // 2, 1), start + step * place, end - step * (count - 1 - place))


@lowers(aten.logspace)
def logspace(call: Call, start: Operand, end: Operand, count: int, base: float, **_: Any) -> Tensor:
    return power(base, as_type(start, F64).reshape(1) if count == 1 else linspace(call, start, end, count))
