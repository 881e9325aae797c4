"""Each TTIR op as an expression of torch.

Torch has few ops on unsigned integers wider than a byte, so those are held as signed ones with the same bits.
"""

import base64
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xdsl.ir import Operation

from tilewright.dtypes import BOOL, BY_NUMPY_NAME, I64, SIGNED_BY_BITS, DType, Number, Shape, Spec
from tilewright.ir import host, shapes, ttir
from tilewright.ir.definition import as_written
from tilewright.runtime.arrays import Array

_LONGEST_LISTED = 32


class Term(NamedTuple):
    """Python for a tensor, in a form that a method call can follow."""

    text: str
    shape: Shape
    dtype: DType
    #: For a constant scalar: its value, which an operator can take as it is.
    number: Number | None = None

    def __str__(self) -> str:
        return self.text


def held_as(dtype: DType) -> DType:
    return SIGNED_BY_BITS[dtype.bits] if dtype.kind == "unsigned" and dtype.bits > 8 else dtype


def type_name(dtype: DType) -> str:
    return f"torch.{dtype.numpy.name}"


def held_name(dtype: DType) -> str:
    return type_name(held_as(dtype))


def python_literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return "torch.nan" if math.isnan(value) else "torch.inf" if value > 0 else "-torch.inf"
    return repr(value)


def _number(value: Number, dtype: DType) -> str:
    value = held_as(dtype).convert(dtype.convert(value))
    # The short spelling of the largest f32 lies beyond it, and torch refuses that.
    return python_literal(as_written(value) if dtype.is_float and dtype.bits == 32 and abs(value) < 3.4e38 else value)


def _full(shape: Shape, value: Number, dtype: DType) -> str:
    return f"torch.full({tuple(shape)}, {_number(value, dtype)}, dtype={held_name(dtype)})"


def literal(values: Array) -> str:
    dtype = BY_NUMPY_NAME[values.dtype.name]
    if values.size > _LONGEST_LISTED:
        data = base64.b64encode(values.tobytes()).decode()
        return f'from_base64("{data}", {held_name(dtype)}).reshape({values.shape})'
    if not values.ndim:
        return _full((), values.item(), dtype)
    items = ", ".join(_number(each, dtype) for each in values.reshape(-1).tolist())
    return f"torch.tensor([{items}], dtype={held_name(dtype)})" + f".reshape({values.shape})" * (values.ndim != 1)


def _cast(x: Term, dtype: DType) -> str:
    if x.dtype is dtype:
        return x.text
    text = x.text
    if held_as(x.dtype) is not x.dtype and x.dtype.bits < 64:
        text = f"({x}.long() & {x.dtype.highest:#x})"
    elif held_as(x.dtype) is not x.dtype and dtype.is_float:
        text = f"{x}.view(torch.uint64)"
    if held_as(dtype) is not dtype and x.dtype.is_float:
        return f"{text}.to({type_name(dtype)}).view({held_name(dtype)})"
    return f"{text}.to({held_name(dtype)})"


def _sort_key(x: Term | str, dtype: DType) -> str:
    """With its top bit flipped, an unsigned integer sorts as a signed one. This is its own inverse."""
    return str(x) if held_as(dtype) is dtype else f"({x} ^ {held_as(dtype).lowest})"


def _operand(x: Term) -> str:
    return x.text if x.number is None or x.dtype is BOOL else _number(x.number, x.dtype)


def _operator(symbol: str) -> Callable[..., str]:
    return lambda out, a, b: f"({a} {symbol} {_operand(b)})"


def _comparison(symbol: str) -> Callable[..., str]:
    def compare(out: Spec, a: Term, b: Term) -> str:
        if a == b and symbol in ("!=", "=="):
            return _cast(Term(f"({'~' * (symbol == '==')}{a}.isnan())", out.shape, BOOL), out.dtype)
        right = _operand(b) if held_as(b.dtype) is b.dtype else _sort_key(b, b.dtype)
        return _cast(Term(f"({_sort_key(a, a.dtype)} {symbol} {right})", out.shape, BOOL), out.dtype)

    return compare


def _function(name: str) -> Callable[..., str]:
    return lambda out, *operands: f"{name}({', '.join(map(str, operands))})"


def _extreme(name: str) -> Callable[..., str]:
    return lambda out, a, b: _sort_key(f"torch.{name}({_sort_key(a, a.dtype)}, {_sort_key(b, b.dtype)})", out.dtype)


def _division(symbol: str, part: int) -> Callable[..., str]:
    def divide(out: Spec, a: Term, b: Term) -> str:
        if a.dtype.is_float:
            return f"({a} {symbol} {_operand(b)})"
        return f"{'divide' if held_as(a.dtype) is a.dtype else 'divide_unsigned'}({a}, {b})[{part}]"

    return divide


def _unless_unsigned(name: str, otherwise: str) -> Callable[..., str]:
    return lambda out, x: otherwise.format(x) if x.dtype.kind in ("unsigned", "bool") else f"torch.{name}({x})"


def _where(out: Spec, test: Term, a: Term, b: Term) -> str:
    """One of the two may be a plain number, since the other then gives the type."""
    first, second = _cast(a, out.dtype), _cast(b, out.dtype)
    if b.number is not None and b.dtype is out.dtype:
        second = _operand(b)
    elif a.dtype is out.dtype:
        first = _operand(a)
    return f"torch.where({_cast(test, BOOL)}, {first}, {second})"


def _reduction(name: str) -> Callable[..., str]:
    def reduce(out: Spec, x: Term, *, keep_dim: bool, dim_arg: Sequence[int] | None) -> str:
        dims = shapes.axes(dim_arg, len(x.shape))
        if not dims:
            return _cast(x, out.dtype)
        where = f"{dims[0] if len(dims) == 1 else dims}{', keepdim=True' * keep_dim}"
        if name in ("amax", "amin"):
            if not math.prod(x.shape):
                return _full(out.shape, x.dtype.lowest if name == "amax" else x.dtype.highest, out.dtype)
            return _sort_key(f"{_sort_key(x, x.dtype)}.{name}({where})", x.dtype)
        if name == "prod":
            last = tuple(range(len(x.shape) - len(dims), len(x.shape)))
            text = f"{x}.movedim({dims}, {last}).flatten({last[0]}).prod(-1).reshape({out.shape})"
        else:
            text = f"{x}.{name}({where})"
        return text if x.dtype is out.dtype and x.dtype.is_float else f"{text}.to({held_name(out.dtype)})"

    return reduce


def _arange(out: Spec, *, start: int, end: int, step: int, arange_dimension: int) -> str:
    size, rank = out.shape[arange_dimension], len(out.shape)
    text = f"torch.arange({size})" if (start, step) == (0, 1) else f"(torch.arange({size}) * {step} + {start})"
    shaped = f".reshape({shapes.with_size((1,) * rank, arange_dimension, size)}).expand({out.shape})" * (rank > 1)
    return _cast(Term(text, (size,), I64), out.dtype) + shaped


def _slice(out: Spec, x: Term, *, begins: Shape, ends: Shape, step: Shape) -> str:
    taken = shapes.slice_ranges(x.shape, begins, ends, step)
    forward = [each if each.step > 0 else each[::-1] for each in taken]
    parts = [
        f"{each[0] or ''}:{each[-1] + 1 if each[-1] + 1 < size else ''}" + f":{each.step}" * (each.step > 1)
        for each, size in zip(forward, x.shape, strict=True)
    ]
    backward = tuple(dim for dim, each in enumerate(taken) if each.step < 0)
    return f"{x}[{', '.join(parts) or '...'}]" + f".flip({backward})" * bool(backward)


def _pad(out: Spec, x: Term, *, padding: Shape, value: float) -> str:
    widths = tuple(width for dim in reversed(range(len(x.shape))) for width in padding[2 * dim : 2 * dim + 2])
    return f"F.pad({x}, {widths}, value={_number(value, x.dtype)})"


def _product(
    out: Spec, a: Term, b: Term, bias: Term | None = None, *, transpose_a: bool, transpose_b: bool, **_: Any
) -> str:
    # The bias is added before the sum is rounded.
    dtype = out.dtype.widened if bias else I64 if out.dtype is BOOL else out.dtype
    left = _cast(a, dtype) + ".mT" * (transpose_a and len(a.shape) > 1)
    right = _cast(b, dtype) + ".mT" * (transpose_b and len(b.shape) > 1)
    product = f"({left} @ {right}{f' + {_cast(bias, dtype)}' if bias else ''})"
    return _cast(Term(product + f".reshape({out.shape})" * (len(a.shape + b.shape) == 2), out.shape, dtype), out.dtype)


def _image(x: Term, settings: dict[str, Any], rank: int) -> tuple[str, str]:
    """The image with its channels first, and the padding that is left for torch's op to do."""
    text = f"{x}.reshape({shapes.image(x.shape, **settings)})" if settings.get("flattened_compat_info") else x.text
    pairs = shapes.paddings(settings["padding"], rank)
    if all(low == high for low, high in pairs):
        return f"{text}.movedim(-1, 1)", f", padding={tuple(low for low, _ in pairs)}" * any(map(sum, pairs))
    return f"F.pad({text}.movedim(-1, 1), {sum(reversed(pairs), ())})", ""


def _channels_last(text: str, out: Spec, settings: dict[str, Any]) -> str:
    return f"{text}.movedim(1, -1)" + f".reshape({out.shape})" * bool(settings.get("flattened_compat_info"))


def _convolution(out: Spec, x: Term, weight: Term, bias: Term | None, **settings: Any) -> str:
    rank = len(weight.shape) - 2
    image, padding = _image(x._replace(text=_cast(x, out.dtype)), settings, rank)
    steps = {name: shapes.per_dimension(settings.get(name, 1), rank) for name in ("stride", "dilation")}
    options = "".join(f", {name}={sizes}" for name, sizes in steps.items() if set(sizes) != {1})
    options += padding + f", groups={settings['groups']}" * (settings["groups"] > 1)
    operands = f"{image}, {_cast(weight, out.dtype)}{f', {_cast(bias, out.dtype)}.flatten()' if bias else ''}"
    return _channels_last(f"F.conv{rank}d({operands}{options})", out, settings)


def _transposed_convolution(out: Spec, x: Term, weight: Term, bias: Term | None, **settings: Any) -> str:
    dtype = out.dtype.widened if out.dtype.is_float else I64
    stride, dilation = (shapes.per_dimension(settings[name], 2) for name in ("stride", "dilation"))
    (top, _), (left, _) = shapes.paddings(settings["padding"], 2)
    window = f"{stride}, {dilation}, {settings['groups']}, {(top, left)}, {out.shape[1:3]}"
    text = f"transposed_convolution({_cast(x, dtype)}, {_cast(weight, dtype)}, {window})"
    return _cast(Term(f"({text} + {_cast(bias, dtype)})" if bias else text, out.shape, dtype), out.dtype)


def _pool(name: str) -> Callable[..., str]:
    def pool(out: Spec, x: Term, **settings: Any) -> str:
        window = ", ".join(str(shapes.per_dimension(settings[key], 2)) for key in ("kernel", "stride", "dilation"))
        shape, is_flat = shapes.image(x.shape, **settings), bool(settings["flattened_compat_info"])
        counts = shapes.pool(shape, **settings | {"flattened_compat_info": None})[1:3]
        image, padding = f"{x}.reshape({shape})" if is_flat else x.text, tuple(shapes.paddings(settings["padding"], 2))
        counted = f", {settings['count_include_pad']}" if "count_include_pad" in settings else ""
        return f"{name}({image}, {counts}, {window}, {padding}{counted}{f', shape={out.shape}' * is_flat})"

    return pool


def _scatter(out: Spec, x: Term, index: Term, source: Term, *, dim: int, scatter_reduce_type: str) -> str:
    how = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}.get(scatter_reduce_type)
    dtype = x.dtype if how in ("amax", "amin") else I64
    arguments = f"{dim}, {_cast(index, I64)}, {_sort_key(_cast(source, x.dtype), dtype)}"
    if how is None:
        return f"{x}.scatter({arguments})"
    return _sort_key(f'{_sort_key(x, dtype)}.scatter_reduce({arguments}, "{how}")', dtype)


def _sort(out: Spec, x: Term, *, dim: int, descending: bool, stable: bool) -> str:
    order = f"{_sort_key(x, x.dtype)}.argsort(dim={dim}, descending={descending}, stable=True)"
    return f"take_with_order({x}, {order}, {dim})"


def _norm(name: str) -> Callable[..., str]:
    def norm(
        out: Spec, x: Term, weight: Term | None, bias: Term | None, *, normalized_shape: Shape, epsilon: float, **_: Any
    ) -> str:
        wide = x.dtype.widened
        text = f"F.{name}({_cast(x, wide)}, {tuple(normalized_shape)}, eps={as_written(epsilon)})"
        text += "".join(f" {symbol} {_cast(each, wide)}" for symbol, each in (("*", weight), ("+", bias)) if each)
        return _cast(Term(f"({text})" if weight or bias else text, out.shape, wide), out.dtype)

    return norm


_SAME_NAME = """Acos Asin Asinh Atan Atan2 Ceil Cos Erf Erfc Exp Expm1 Floor Isfinite Log Log1P Neg Pow Reciprocal Rsqrt
    Sigmoid Sin Sqrt Tan Tanh Trunc"""
_OPERATORS = {"Add": "+", "Subtract": "-", "Multiply": "*", "BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^"}
_COMPARISONS = {"Eq": "==", "Ne": "!=", "Lt": "<", "Le": "<=", "Gt": ">", "Ge": ">="}
_REDUCTIONS = {"Sum": "sum", "Prod": "prod", "Max": "amax", "Min": "amin", "ReduceAnd": "all", "ReduceOr": "any"}
_FUNCTIONS = {
    **{name: f"torch.{name.lower()}" for name in _SAME_NAME.split()},
    **{f"Logical{name}": f"torch.logical_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    "BitwiseNot": "torch.bitwise_not",
    "Gelu": "F.gelu",
    "Silu": "F.silu",
    "Cbrt": "cube_root",
    "LogicalLeftShift": "shift_left",
    "LogicalRightShift": "shift_right_logical",
}

#: ``(the first result's spec, *operands, **settings)`` to Python.
EXPRESSIONS: dict[type[Operation], Callable[..., str]] = {
    **{getattr(ttir, name): _function(function) for name, function in _FUNCTIONS.items()},
    **{getattr(ttir, name): _operator(symbol) for name, symbol in _OPERATORS.items()},
    **{getattr(ttir, name): _comparison(symbol) for name, symbol in _COMPARISONS.items()},
    **{getattr(ttir, name): _reduction(method) for name, method in _REDUCTIONS.items()},
    ttir.Abs: _unless_unsigned("abs", "{}"),
    ttir.Relu: _unless_unsigned("relu", "{}"),
    ttir.Sign: _unless_unsigned("sign", "({0} != 0).to({0}.dtype)"),
    ttir.Div: _division("/", 0),
    ttir.Remainder: _division("%", 1),
    ttir.Maximum: _extreme("maximum"),
    ttir.Minimum: _extreme("minimum"),
    ttir.RightShift: lambda out, x, by: f"shift_right{'_logical' * (x.dtype.kind != 'signed')}({x}, {by})",
    ttir.Where: _where,
    ttir.Typecast: lambda out, x, **_: _cast(x, out.dtype),
    ttir.BitcastConvert: lambda out, x: f"{x}.view({held_name(out.dtype)})",
    ttir.Full: lambda out, *, shape, fill_value: _full(out.shape, fill_value, out.dtype),
    ttir.Constant: lambda out, *, value: literal(value),
    ttir.Arange: _arange,
    ttir.Broadcast: lambda out, x, **_: f"{x}.expand({out.shape})",
    ttir.Concat: lambda out, *parts, dim: f"torch.cat([{', '.join(map(str, parts))}], {dim})",
    ttir.Pad: _pad,
    ttir.Permute: lambda out, x, *, permutation: f"{x}.permute({tuple(permutation)})",
    ttir.Reshape: lambda out, x, **_: f"{x}.reshape({out.shape})",
    ttir.Reverse: lambda out, x, *, dimensions: f"{x}.flip({tuple(dimensions)})",
    ttir.SliceStatic: _slice,
    ttir.Cumsum: lambda out, x, *, dim: f"{x}.cumsum({dim}).to({held_name(out.dtype)})",
    ttir.Cumprod: lambda out, x, *, dim: f"{x}.cumprod({dim}).to({held_name(out.dtype)})",
    ttir.Embedding: lambda out, index, table: f"F.embedding({_cast(index, I64)}, {table})",
    ttir.Gather: lambda out, x, index, *, dim: f"{x}.gather({dim}, {_cast(index, I64)})",
    ttir.Scatter: _scatter,
    ttir.Sort: _sort,
    host.CheckedIndices: lambda out, x, *, size, user: f'checked_indices({_cast(x, I64)}, {size}, "{user}")',
    ttir.Matmul: _product,
    ttir.Linear: _product,
    ttir.Conv2d: _convolution,
    ttir.Conv3d: _convolution,
    ttir.ConvTranspose2d: _transposed_convolution,
    ttir.MaxPool2d: _pool("max_pool"),
    ttir.MaxPool2dWithIndices: _pool("max_pool_with_indices"),
    ttir.AvgPool2d: _pool("average_pool"),
    ttir.Softmax: lambda out, x, *, dimension, **_: _cast(x._replace(text=f"{x}.softmax({dimension})"), out.dtype),
    ttir.LayerNorm: _norm("layer_norm"),
    ttir.RMSNorm: _norm("rms_norm"),
}
