"""Makes parametric TTIR right for inputs that are padded beyond their true lengths, whatever the padding holds.

A dimension is *padded* if its size is a length, or a number times one: then element ``i`` is real where ``i`` modulo
the padded length is below the true one. A length plus a number is a length too. Most ops keep real elements apart from
the rest. One that mixes along a padded dimension gets a mask, and any other is refused.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Operation

from tilewright.dtypes import BOOL, I64, Number, Shape
from tilewright.errors import UnsupportedError
from tilewright.ir import shapes, ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import argument_tag, rebuilt, replace_function, returned, tags_of
from tilewright.ir.parameters.expression import PARAMETER, parameter
from tilewright.ir.parameters.sizes import is_symbolic, size_of
from tilewright.ir.tensor import Tensor, apply, arange, building, full, where
from tilewright.ir.ttcore import ArgumentType
from tilewright.ir.types import tensor_type

_IDENTITIES: dict[type, Callable[[Any], Number]] = {
    **dict.fromkeys((ttir.Sum, ttir.Mean, ttir.ReduceOr), lambda _: 0),
    **dict.fromkeys((ttir.Prod, ttir.ReduceAnd), lambda _: 1),
    **dict.fromkeys((ttir.Max, ttir.Argmax), lambda dtype: dtype.lowest),
    ttir.Min: lambda dtype: dtype.highest,
}
#: These never move an element along a dimension, or only towards its end.
_HARMLESS = {*ttir.ELEMENTWISE, ttir.Permute, ttir.Broadcast, ttir.Constant}
#: For these, the dimensions of the first operand that must not be padded.
_MIXING: dict[type, Callable[..., Sequence[int]]] = {
    **dict.fromkeys((ttir.Sort, ttir.Cumsum, ttir.Cumprod), lambda x, dim, **_: [dim]),
    **dict.fromkeys((ttir.LayerNorm, ttir.RMSNorm), lambda x, normalized_shape, **_: range(-len(normalized_shape), 0)),
    ttir.Reverse: lambda x, dimensions: dimensions,
    ttir.Pad: lambda x, padding, **_: [number // 2 for number, width in enumerate(padding) if width != 0],
    ttir.BatchNormInference: lambda x, dimension, **_: [dimension],
}


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedError("an op would mix padding with real elements")


def _is_length(size: Any) -> bool:
    """Whether a dimension of this size has its real elements first, and then its padding."""
    terms = [(factors, k) for factors, k in size.terms.items() if factors] if is_symbolic(size) else []
    return [(len(factors), factors[0].data.kind, k) for factors, k in terms] == [(1, PARAMETER, 1)]


def _length(size: Any) -> Any:
    """The length that a padded dimension is a multiple of."""
    if _is_length(size):
        return size
    (factors, _), *others = size.terms.items()
    _require(not others and len(factors) == 1 and not factors[0].data.operands)
    return size_of(factors[0])


def _strides(shape: Shape) -> list[Any]:
    return [(_length(size), math.prod(shape[dim + 1 :])) for dim, size in enumerate(shape) if is_symbolic(size)]


class _Masker:
    def __init__(self, lengths: dict[Any, Tensor]) -> None:
        self._true = lengths

    def _real(self, shape: Shape, dims: Sequence[int]) -> Tensor | None:
        mask = None
        for dim in (dim for dim in dims if is_symbolic(shape[dim])):
            real = arange(length := _length(shape[dim])) < self._value(length)
            real = real.expand(shape[dim] // length, length).along(dim, len(shape))
            mask = real if mask is None else mask & real
        return mask

    def _mask(self, op: Operation, position: int, dims: Sequence[int], value: Number) -> None:
        x = Tensor(op.operands[position])
        if real := self._real(x.shape, dims):
            op.operands[position] = where(real, x, value).value

    def _value(self, size: Any) -> Tensor:
        """A size that is used as a number."""
        if size in self._true:
            return self._true[size]
        total = full((), 0, I64)
        for factors, k in size.terms.items():
            _require(not any(factor.data.operands for factor in factors))
            total += math.prod((self._true[size_of(factor)] for factor in factors), start=full((), k, I64))
        return total

    def _attention(self, op: TableOp, query: Tensor, key: Tensor, _: Tensor, mask: Tensor | None) -> Tensor | None:
        _require(not is_symbolic(query.shape[1::2]))
        for position in (1, 2):
            self._mask(op, position, [2], 0)
        if not (real := self._real((1, 1, 1, key.shape[2]), [3])) or op.settings["is_causal"]:
            return None
        mask = real if mask is None else mask & real if mask.dtype is BOOL else where(real, mask, -math.inf)
        sink = op.arguments[4]
        return apply(ttir.Attention, *map(Tensor, op.operands[:3]), mask, Tensor(sink) if sink else None, **op.settings)

    def _slice(self, x: Tensor, out: Tensor, begins: Shape, ends: Shape, step: Shape) -> Tensor | None:
        """Along a length it may take a run from a fixed place, or the last element."""
        for dim, (size, begin, end, count) in enumerate(zip(x.shape, begins, ends, out.shape, strict=True)):
            if _is_length(size) and is_symbolic(begin) and (begin, end) == (size - 1, size):
                place = self._value(size - 1).expand(*shapes.with_size(x.shape, dim, 1))
                x = apply(ttir.Gather, x, place, dim=dim)
                _require(x.shape == out.shape)
                return x
            if is_symbolic((size, begin, end)):
                is_run = all(_is_length(each) or not is_symbolic(each) for each in (size, count))
                _require(step[dim] == 1 and not is_symbolic(begin) and begin >= 0 and (is_run or count == size))
        return None

    def _lookup(self, op: TableOp, position: int, dim: int) -> None:
        """An index counts real elements. One in the padding must not fail its check."""
        table, index = Tensor(op.operands[1 - position]), Tensor(op.operands[position])
        others = zip(*(shapes.with_size(x.shape, dim, 0) for x in (table, index)), strict=True) if position else ()
        _require(all(a == b or not is_symbolic((a, b)) for a, b in others))
        if is_symbolic(size := table.shape[dim]):
            index, true = index.to(I64), self._value(length := _length(size))
            op.operands[position] = where(index < 0, index, index / true * length + index % true).value
        self._mask(op, position, range(index.rank), 0)

    def replacement(self, op: TableOp) -> Tensor | None:
        """What replaces the op. None if it can stay, once those of its operands that need it have been masked."""
        kind, settings, out = type(op), op.settings, Tensor(op.results[0])
        x, *others = [Tensor(value) if value else None for value in op.arguments] or [out]
        assert x is not None
        if kind is ttir.Full:
            value = settings["fill_value"]
            return self._value(value).to(out.dtype).expand(*out.shape) if is_symbolic(value) else None
        if kind is ttir.Arange:
            _require(not is_symbolic((settings["start"], settings["step"])) and all(map(_is_length, out.shape)))
        elif kind is ttir.Reshape:
            _require(_strides(x.shape) == _strides(out.shape))
        elif kind is ttir.SliceStatic:
            return self._slice(x, out, **settings)
        elif kind is ttir.Attention:
            return self._attention(op, x, *others[:3])  # type: ignore[arg-type]
        elif kind in (ttir.Matmul, ttir.Linear):
            for position, flag in enumerate((not settings["transpose_a"], settings["transpose_b"])):
                self._mask(op, position, [-1 if flag or Tensor(op.operands[position]).rank == 1 else -2], 0)
        elif kind is ttir.Softmax:
            self._mask(op, 0, [settings["dimension"]], -math.inf)
        elif kind in (ttir.Embedding, ttir.Gather):
            self._lookup(op, int(kind is ttir.Gather), settings.get("dim", 0))
        elif kind in _IDENTITIES:
            dims = shapes.axes(settings["dim_arg"], x.rank)
            count = math.prod(x.shape[dim] for dim in dims)
            _require(kind is not ttir.Argmax or _is_length(count) or not is_symbolic(count))
            self._mask(op, 0, dims, _IDENTITIES[kind](x.dtype))
            if kind is ttir.Mean and is_symbolic(count):
                total = Tensor(op.operands[0]).widen().sum(dims, settings["keep_dim"])
                return (total / self._value(count).to(total.dtype)).to(out.dtype)
        elif kind is ttir.Concat:
            *before, last = (Tensor(value).shape[settings["dim"]] for value in op.operands)
            _require(not is_symbolic(before) and (_is_length(last) or not is_symbolic(last)))
        elif kind in _MIXING:
            sizes = [x.shape[dim] for dim in _MIXING[kind](x, **settings)]
            is_scan = kind in (ttir.Cumsum, ttir.Cumprod) and _is_length(sizes[0])
            _require(is_scan or not is_symbolic(sizes))
        else:
            _require(kind in _HARMLESS)
        return None


def ignore_padding(function: func.FuncOp, lengths: Sequence[str], position: int) -> None:
    """The function comes to take each true length, as an argument from that position on."""
    block, tags = function.body.block, tags_of(function)
    sizes = [size_of(parameter(name)) for name in lengths]
    _require(all(size in sizes for x in block.args for size in Tensor(x).shape if is_symbolic(size)))
    _require(all(_is_length(size) for x in returned(function) for size in Tensor(x).shape if is_symbolic(size)))
    added = [Tensor(block.insert_arg(tensor_type((), I64), position + number)) for number in range(len(lengths))]
    tags[position:position] = [argument_tag(name, ArgumentType.INPUT) for name in lengths]
    masker = _Masker(dict(zip(sizes, added, strict=True)))
    for op in list(block.ops)[:-1]:
        _require(isinstance(op, TableOp))
        assert isinstance(op, TableOp)
        involved = [*(Tensor(value).shape for value in (*op.operands, *op.results)), *op.settings.values()]
        if any(map(is_symbolic, involved)):
            for result in op.results:
                _strides(Tensor(result).shape)
            with building(op, op.location):
                if new := masker.replacement(op):
                    op.results[0].replace_all_uses_with(new.value)
                    block.erase_op(op)
    replace_function(function, rebuilt(function, function.sym_name.data, tags))
