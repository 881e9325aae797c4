"""The table of ATen ops on complex values, which are pairs of real tensors.

A row is a lowering whose `Call` has the type of each result's parts. An op with no row goes through torch's own
decomposition, and never to its row for real values.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils import _pytree as pytree

from tilewright.dtypes import BOOL, F32, F64, DType, Spec
from tilewright.errors import UnsupportedError
from tilewright.frontends import complex_numbers as z
from tilewright.frontends import fourier
from tilewright.frontends.complex_numbers import Complex, as_complex, each_part
from tilewright.frontends.torch.ops.layout import SAME_ORDER, SAME_VALUES, view_as_type
from tilewright.frontends.torch.ops.promotion import as_type, common_type
from tilewright.frontends.torch.table import LOWERINGS, Call, Lowering, aten, named, overloads_of, prims
from tilewright.ir import formulas as f
from tilewright.ir.tensor import Tensor, concat, constant

COMPLEX_LOWERINGS: dict[OpOverload, Lowering] = {}

#: These are linear in their data, so their rows for real values serve each part.
_LINEAR = f"""{SAME_VALUES} {SAME_ORDER} to view view_copy squeeze squeeze_copy expand expand_as expand_copy
    broadcast_to broadcast_in_dim copy repeat permute permute_copy transpose transpose_copy t t_copy swapaxes swapdims
    flip rev slice slice_copy select select_copy split split_with_sizes split_with_sizes_copy chunk unbind unbind_copy
    cat concat concatenate stack slice_scatter select_scatter diagonal diagonal_copy diagonal_scatter tril triu roll
    unfold unfold_copy as_strided as_strided_copy as_strided_scatter masked_scatter put constant_pad_nd index
    _unsafe_index index_select gather take embedding index_put index_copy index_fill index_add scatter_add masked_fill
    where add sub subtract rsub neg negative sum mean cumsum zeros zeros_like new_zeros zero empty empty_like new_empty
    empty_strided full full_like new_full fill scalar_tensor"""
#: What their schemas call the data, as opposed to indices, conditions and settings.
_DATA = {"self", "other", "a", "b", "s", "tensors", "src", "source", "weight", "values", "value", "fill_value"}
_FORMULAS: dict[str, Callable[..., Any]] = {
    **z.FUNCTIONS,
    "abs absolute": z.magnitude,
    "angle": z.angle,
    "complex": lambda real, imag: Complex(real.real, imag.real),
    "conj _conj _conj_copy conj_physical _conj_physical": z.conjugate,
    "imag": lambda x: x.imag,
    "mul multiply": z.product,
    "polar": lambda size, angle: Complex(size.real * f.cos(angle.real), size.real * f.sin(angle.real)),
    "real": lambda x: x.real,
    "reciprocal": lambda x: z.quotient(_as_operand(1, x.real.dtype), x),
    "sgn": z.sign,
}
_MOST_FACTORS = 3


def is_complex(example: Any) -> bool:
    return isinstance(example, complex) or (isinstance(example, torch.Tensor) and example.is_complex())


def involves_complex(node: Node) -> bool:
    given = torch.fx.node.map_arg((node, node.args, node.kwargs), lambda each: each.meta.get("val"))
    return any(map(is_complex, pytree.tree_leaves(given)))


def from_pairs(x: Tensor) -> Complex:
    """The parts are along the last dimension."""
    return Complex(*(x.narrow(-1, part, 1).reshape(*x.shape[:-1]) for part in (0, 1)))


def _as_pairs(x: Complex) -> Tensor:
    return concat([x.real.unsqueeze(-1), x.imag.unsqueeze(-1)], -1)


def _enter(ops: Sequence[Any], lowering: Lowering) -> None:
    COMPLEX_LOWERINGS.update(dict.fromkeys(overloads_of(*ops), lowering))


def _gives_complex(call: Call) -> bool:
    return any(map(is_complex, pytree.tree_leaves(call.node.meta["val"])))


def _part(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_part(name, each) for each in value]
    if isinstance(value, Tensor | Complex):
        return getattr(as_complex(value), name)
    if isinstance(value, complex):
        return getattr(value, name)
    return value if name == "real" or value is None else 0


def _part_by_part(op: OpOverload, call: Call, *args: Any, **kwargs: Any) -> Any:
    """A real result, as of a cast, is the real part's."""
    pairs = list(zip((each.name in _DATA for each in op._schema.arguments), args, strict=False))
    if any(isinstance(x, complex | Complex) for x in (*(x for is_data, x in pairs if not is_data), *kwargs.values())):
        raise UnsupportedError("")

    def lowered(name: str) -> Any:
        of_part = replace(call, value_of=lambda node: _part(name, call.value_of(node)))
        return LOWERINGS[op](of_part, *(_part(name, x) if is_data else x for is_data, x in pairs), **kwargs)

    real = lowered("real")
    if not _gives_complex(call):
        return real.to(BOOL) | lowered("imag").to(BOOL) if call.dtype is BOOL else real
    return Complex(real, lowered("imag")) if isinstance(real, Tensor) else list(map(Complex, real, lowered("imag")))


def _as_operand(value: Any, dtype: DType) -> Complex:
    return Complex(*(as_type(_part(name, value), dtype) for name in ("real", "imag")))


def _by_formula(formula: Callable[..., Any], call: Call, *operands: Any) -> Any:
    result = formula(*(_as_operand(x, call.dtype.widened) for x in operands))
    return each_part(result, lambda part: part.expand(*call.shape)) if isinstance(result, Complex) else result


def _compare(is_equal: bool, call: Call, a: Any, b: Any) -> Tensor:
    dtype = common_type(_part("real", a), _part("real", b))
    a, b = (_as_operand(x, F64 if dtype is F64 else F32) for x in (a, b))
    same: Tensor = a.real.eq(b.real) & a.imag.eq(b.imag)
    return same if is_equal else ~same


def _power(call: Call, base: Any, exponent: Any) -> Any:
    """Eager multiplies out a small whole power, which keeps it exact."""
    if isinstance(exponent, int | float) and exponent in range(1, _MOST_FACTORS + 1):
        return _by_formula(lambda x: reduce(z.product, [x] * int(exponent)), call, base)
    return _by_formula(z.power, call, base, exponent)


def _bilinear(op: OpOverload, call: Call, a: Complex, b: Complex) -> Complex:
    return z.product(a, b, partial(LOWERINGS[op], call))


def _view_as_type(call: Call, x: Tensor | Complex, dtype: object) -> Tensor | Complex:
    """By way of the parts, side by side."""
    if isinstance(x, Complex):
        x = _as_pairs(x).reshape(*x.real.shape[:-1], 2 * math.prod(x.real.shape[-1:]))
    if not _gives_complex(call):
        return view_as_type(call, x, dtype)
    return from_pairs(view_as_type(replace(call, results=(Spec((*call.shape, 2), call.dtype),)), x, dtype))


def _normalize(part: Tensor, shape: Sequence[int], dims: Sequence[int], normalization: int) -> Tensor:
    """By the signal's size to the power of 0, -1/2 or -1."""
    return part / math.prod(int(shape[dim]) for dim in dims) ** (normalization / 2) if normalization else part


def _fft(call: Call, x: Complex, dims: Sequence[int], normalization: int, forward: bool) -> Complex:
    spectrum = fourier.transform(constant, each_part(x, Tensor.widen), dims, not forward)
    return each_part(spectrum, lambda part: _normalize(part, call.shape, dims, normalization))


def _real_fft(call: Call, x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Complex:
    if not onesided:
        return _fft(call, as_complex(x), dims, normalization, True)
    spectrum = fourier.half_spectrum(constant, x.widen(), dims)
    return each_part(spectrum, lambda part: _normalize(part, x.shape, dims, normalization))


def _inverse_real_fft(call: Call, x: Complex, dims: Sequence[int], normalization: int, size: int) -> Tensor:
    signal = fourier.real_signal(constant, each_part(x, Tensor.widen), dims, size)
    return _normalize(signal, call.shape, dims, normalization)


for _op in filter(LOWERINGS.__contains__, overloads_of(*named(_LINEAR), aten.scatter.src, aten.scatter.value)):
    _enter([_op], partial(_part_by_part, _op))
for _op in overloads_of(*named("ones ones_like new_ones eye")):
    _enter([_op], LOWERINGS[_op])
for _op in (aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default):
    _enter([_op], partial(_bilinear, _op))
for _names, _formula in _FORMULAS.items():
    _enter(named(_names), partial(_by_formula, _formula))
_enter([aten.div.Tensor, aten.div.Scalar, aten.true_divide, prims.div], partial(_by_formula, z.quotient))
_enter(named("eq"), partial(_compare, True))
_enter(named("ne"), partial(_compare, False))
_enter(named("pow"), _power)
_enter([aten._assert_tensor_metadata], LOWERINGS[aten._assert_tensor_metadata.default])
_enter(named("view_as_complex view_as_complex_copy"), lambda call, x: from_pairs(x))
_enter(named("view_as_real view_as_real_copy"), lambda call, x: _as_pairs(x))
_enter(named("_neg_view _neg_view_copy"), lambda call, x: each_part(x, operator.neg))
_enter([aten.view.dtype, aten.view_copy.dtype, prims.view_of_dtype], _view_as_type)
_enter([aten._fft_c2c], _fft)
_enter([aten._fft_r2c], _real_fft)
_enter([aten._fft_c2r], _inverse_real_fft)
_enter([prims.fft_c2c], lambda call, x, *, dim, forward: _fft(call, x, dim, 0, forward))
_enter([prims.fft_r2c], lambda call, x, *, dim, onesided: _real_fft(call, x, dim, 0, onesided))
_enter([prims.fft_c2r], lambda call, x, *, dim, last_dim_size: _inverse_real_fft(call, x, dim, 0, last_dim_size))
