"""Complex values inside a program. This wraps the readers of the ops that take them."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from xdsl.dialects.builtin import ComplexType

from tilewright.errors import UnsupportedError
from tilewright.frontends import complex_numbers as z
from tilewright.frontends.complex_numbers import Complex, as_complex, conjugate, each_part, product
from tilewright.frontends.mlir.attributes import FLOATS, require_dimensions, require_kind, word
from tilewright.frontends.mlir.table import READERS, Source, reads, require_operands
from tilewright.frontends.stablehlo import elementwise, reductions
from tilewright.frontends.stablehlo.bodies import Group, simple_kind
from tilewright.ir.tensor import Tensor

Reader = Callable[..., Any]


def _atan2(y: Complex, x: Complex) -> Complex:
    """-i log((x + iy) / sqrt(x² + y²))"""
    turned, mirrored = Complex(x.real - y.imag, x.imag + y.real), Complex(x.real + y.imag, x.imag - y.real)
    logarithm = z.log(z.quotient(turned, z.sqrt(product(turned, mirrored))))
    return Complex(logarithm.imag, -logarithm.real)


def _before(a: Complex, b: Complex) -> Tensor:
    return (a.real < b.real) | (a.real.eq(b.real) & (a.imag < b.imag))


_FORMULAS: dict[str, Callable[..., Tensor | Complex]] = {
    "stablehlo.abs": z.magnitude,
    "stablehlo.atan2": _atan2,
    "stablehlo.cbrt": lambda x: z.exp(each_part(z.log(x), lambda part: part / 3)),
    "stablehlo.cosine": z.cos,
    "stablehlo.divide": z.quotient,
    "stablehlo.exponential": z.exp,
    "stablehlo.exponential_minus_one": z.expm1,
    "stablehlo.log": z.log,
    "stablehlo.log_plus_one": z.log1p,
    "stablehlo.maximum": lambda a, b: z.choose(_before(a, b), b, a),
    "stablehlo.minimum": lambda a, b: z.choose(_before(b, a), b, a),
    "stablehlo.multiply": product,
    "stablehlo.power": z.power,
    "stablehlo.rsqrt": z.rsqrt,
    "stablehlo.sign": z.sign,
    "stablehlo.sine": z.sin,
    "stablehlo.sqrt": z.sqrt,
    "stablehlo.tanh": z.tanh,
    "chlo.conj": conjugate,
    "chlo.square": lambda x: product(x, x),
}
_LINEAR = (
    "add subtract negate select broadcast broadcast_in_dim reshape transpose reverse slice concatenate pad "
    "gather dynamic_slice dynamic_update_slice"
)


def _by_formula(plain: Reader, source: Source, *operands: Complex) -> Tensor | Complex:
    if not all(isinstance(x, Complex) for x in operands):
        raise ValueError("needs all its operands to be complex, if one of them or its result is")
    require_kind(FLOATS, *(x.real for x in operands))
    elementwise.require_one_shape(source)
    return _FORMULAS[source.name](*operands)


def _part_by_part(plain: Reader, source: Source, *operands: Any) -> Complex:
    """The operands that are not complex are conditions and indices, which serve both parts."""
    return Complex(*(plain(source, *(getattr(x, part, x) for x in operands)) for part in ("real", "imag")))


def _bilinear(plain: Reader, source: Source, a: Tensor | Complex, b: Tensor | Complex) -> Complex:
    return product(as_complex(a), as_complex(b), partial(plain, source))


def _convert(plain: Reader, source: Source, x: Tensor | Complex) -> Any:
    x = as_complex(x)
    return each_part(x, partial(plain, source)) if _gives_complex(source) else plain(source, x.real)


def _compare(plain: Reader, source: Source, a: Complex, b: Complex) -> Any:
    merge = operator.and_ if word(source, "comparison_direction", ("EQ", "NE")) == "EQ" else operator.or_
    return merge(plain(source, a.real, b.real), plain(source, a.imag, b.imag))


def _reduce(plain: Reader, source: Source, *operands: Any) -> Complex:
    kind = simple_kind(source, source.op.regions[0], source.dtype)
    if len(operands) != 2 or kind not in ("sum", "prod"):
        raise UnsupportedError("of complex values, only a sum or a product can be compiled")
    (x, start), dims = operands, source.integers("dimensions")
    require_dimensions(dims, x.real.rank, "dimensions")
    if not x.real.size:
        return each_part(start, lambda part: part.expand(*source.shape))
    if kind == "sum":
        total = each_part(x, lambda part: part.sum(dims) if dims else part)
        return Complex(total.real + start.real, total.imag + start.imag)

    def multiply(a: Group, b: Group) -> Group:
        result = product(Complex(*a), Complex(*b))
        return [result.real, result.imag]

    return product(start, Complex(*reductions.tree_reduce([x.real, x.imag], dims, multiply)))


def _scatter(plain: Reader, source: Source, *operands: Any) -> Complex:
    if simple_kind(source, source.op.regions[0], source.dtype) not in ("second", "sum"):
        raise UnsupportedError("complex updates can only be added or written")
    return _part_by_part(lambda *each: plain(*each)[0], source, *operands)


def _gives_complex(source: Source) -> bool:
    return any(isinstance(getattr(type, "element_type", None), ComplexType) for type in source.op.result_types)


def _either(plain: Reader, on_complex: Reader, source: Source, *operands: Any) -> Any:
    if any(isinstance(x, tuple) for x in operands):
        raise ValueError("does not take a tuple")
    require_operands(plain, operands)
    if _gives_complex(source) or any(isinstance(x, Complex) for x in operands):
        return on_complex(plain, source, *operands)
    return plain(source, *operands)


_EXTENSIONS: dict[str, Reader] = {
    **dict.fromkeys(_FORMULAS, _by_formula),
    **{f"stablehlo.{name}": _part_by_part for name in _LINEAR.split()},
    **{f"stablehlo.{name}": _bilinear for name in ("dot", "dot_general", "convolution")},
    "stablehlo.compare": _compare,
    "stablehlo.convert": _convert,
    "stablehlo.iota": lambda plain, source: as_complex(plain(source)),
    "stablehlo.reduce": _reduce,
    "stablehlo.scatter": _scatter,
}
for _name, _extension in _EXTENSIONS.items():
    reads(_name, any_value=True)(partial(_either, READERS[_name], _extension))


@reads("stablehlo.complex")
def from_parts(source: Source, real: Tensor, imag: Tensor) -> Complex:
    require_kind(FLOATS, real, imag)
    elementwise.require_one_shape(source)
    return Complex(real, imag)


@reads("stablehlo.real", "stablehlo.imag", any_value=True)
def one_part(source: Source, x: Tensor | Complex) -> Tensor:
    x = as_complex(x)
    return x.real if source.name == "stablehlo.real" else x.imag
