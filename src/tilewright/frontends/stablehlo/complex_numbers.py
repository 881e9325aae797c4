"""Complex values inside a program: the ops that make them, and wrappers of the readers of those that take them."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from xdsl.dialects.builtin import ComplexType

from tilewright.errors import UnsupportedError, require
from tilewright.frontends import complex_numbers as z
from tilewright.frontends.complex_numbers import Complex, as_complex, conjugate, each_part, product
from tilewright.frontends.fourier import half_spectrum, real_signal, transform
from tilewright.frontends.mlir.attributes import FLOATS, require_dimensions, require_kind, word
from tilewright.frontends.mlir.table import READERS, Source, reads, require_operands
from tilewright.frontends.stablehlo import elementwise, reductions
from tilewright.frontends.stablehlo.bodies import Group, simple_kind
from tilewright.ir.tensor import Tensor, full
from tilewright.runtime.arrays import Array

Reader = Callable[..., Any]


def _atan2(y: Complex, x: Complex) -> Complex:
    """-i log((x + iy) / sqrt(x² + y²))"""
    turned, mirrored = Complex(x.real - y.imag, x.imag + y.real), Complex(x.real + y.imag, x.imag - y.real)
    logarithm = z.log(z.quotient(turned, z.sqrt(product(turned, mirrored))))
    return Complex(logarithm.imag, -logarithm.real)


def _before(a: Complex, b: Complex) -> Tensor:
    return (a.real < b.real) | (a.real.eq(b.real) & (a.imag < b.imag))


_FORMULAS: dict[str, Callable[..., Tensor | Complex]] = {
    **{f"stablehlo.{name}": z.FUNCTIONS[op] for name, op in elementwise.FUNCTIONS.items() if op in z.FUNCTIONS},
    "stablehlo.abs": z.magnitude,
    "stablehlo.atan2": _atan2,
    "stablehlo.cbrt": lambda x: z.exp(each_part(z.log(x), lambda part: part / 3)),
    "stablehlo.divide": z.quotient,
    "stablehlo.maximum": lambda a, b: z.choose(_before(a, b), b, a),
    "stablehlo.minimum": lambda a, b: z.choose(_before(b, a), b, a),
    "stablehlo.multiply": product,
    "stablehlo.power": z.power,
    "stablehlo.sign": z.sign,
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


@reads("stablehlo.fft", any_value=True)
def fft(source: Source, operand: Tensor | Complex) -> Tensor | Complex:
    kind, lengths = word(source, "fft_type", ("FFT", "IFFT", "RFFT", "IRFFT")), source.integers("fft_length")
    is_real = isinstance(operand, Tensor)
    require(is_real == (kind == "RFFT"), "needs a real operand for RFFT, and a complex one otherwise")
    x = as_complex(operand)
    require_kind(FLOATS, x.real)
    require(0 < len(lengths) <= min(x.real.rank, 3), "needs 1 to 3 lengths, and an operand of at least that rank")
    half = lengths[-1] and lengths[-1] // 2 + 1
    wanted = (*lengths[:-1], half) if kind == "IRFFT" else lengths
    require(x.real.shape[-len(lengths) :] == wanted, f"needs an operand that ends in {list(wanted)}")
    if not x.real.size:
        zeros = full(source.shape, 0, source.dtype)
        return zeros if kind == "IRFFT" else Complex(zeros, zeros)
    x, dims = each_part(x, Tensor.widen), range(x.real.rank - len(lengths), x.real.rank)

    def constant(values: Array) -> Tensor:
        return source.walker.constant(values, values.shape)

    def scaled(part: Tensor) -> Tensor:
        return (part / math.prod(lengths) if kind.startswith("I") else part).to(source.dtype)

    if kind == "IRFFT":
        return scaled(real_signal(constant, x, dims, lengths[-1]))
    x = half_spectrum(constant, x.real, dims) if kind == "RFFT" else transform(constant, x, dims, kind == "IFFT")
    return each_part(x, scaled)
