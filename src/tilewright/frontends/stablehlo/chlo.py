"""CHLO's elementwise ops, which are mostly special functions."""

import math
from collections.abc import Sequence
from functools import partial

from tilewright.dtypes import BY_NAME, F32, F64, U64
from tilewright.frontends import special
from tilewright.frontends.mlir.attributes import ANY_KIND, FLOATS, INTEGERS, NUMBERS, require_kind, sizes
from tilewright.frontends.mlir.table import Source, reads
from tilewright.frontends.stablehlo import elementwise
from tilewright.frontends.stablehlo.elementwise import Formula, Formulas, by_formula, compare_values
from tilewright.frontends.stablehlo.movement import broadcast_into
from tilewright.graph.simplify import splat
from tilewright.ir import formulas as f
from tilewright.ir import shapes, ttir
from tilewright.ir.tensor import Tensor, apply, full, where

# Giles's polynomials for the inverse error function, from the constant term up: for the centre, and for the tails.
_CENTRE, _TAILS = zip(
    (1.50140941, 2.83297682),
    (2.46640727e-1, 1.00167406),
    (-4.17768164e-3, 9.43887047e-3),
    (-1.25372503e-3, -7.6224613e-3),
    (2.1858087e-4, 5.73950773e-3),
    (-4.39150654e-6, -3.67342844e-3),
    (-3.5233877e-6, 1.34934322e-3),
    (3.43273939e-7, 1.00950558e-4),
    (2.81022636e-8, -2.00214257e-4),
    strict=True,
)
_HIGHEST_REFLECTED_ORDER = 32


def _in_f64(formula: Formula) -> Formula:
    return lambda *operands: formula(*(x.to(F64) for x in operands)).to(operands[0].dtype)


def _erf_inv(y: Tensor) -> Tensor:
    """Every normal random number goes through this, so below f64 it is a polynomial that vectorizes."""
    if y.dtype is F64:
        return special.erf_inv(y)
    x = y.to(F32)
    w = -f.log(1 - x * x)
    centre, tails = special.polynomial(w - 2.5, _CENTRE), special.polynomial(f.sqrt(w) - 3, _TAILS)
    return (x * where(abs(x).eq(1), math.inf, where(w < 5, centre, tails))).to(y.dtype)


def _half_exp(x: Tensor) -> Tensor:
    """Halved in the exponent, where it cannot overflow. XLA does the same, so the two round alike."""
    return f.exp(x.widen() - math.log(2))


def _cosh(x: Tensor) -> Tensor:
    return (_half_exp(x) + _half_exp(-x)).to(x.dtype)


def _sinh(x: Tensor) -> Tensor:
    return where(abs(x) < 1, special.sinh(x.widen()), _half_exp(x) - _half_exp(-x)).to(x.dtype)


def _digamma(x: Tensor) -> Tensor:
    return where(x.eq(0), math.nan, special.digamma(x))


def _zeta(s: Tensor, q: Tensor) -> Tensor:
    """At a pole in ``q``, the two sides agree only for an even ``s``."""
    is_pole = (q <= 0) & f.floor(q).eq(q)
    value = where(is_pole, where((s % 2).eq(0), math.inf, full((), math.nan, F64)), special.zeta(s, q))
    return where(s.eq(1), math.inf, where((s < 1) | ((q <= 0) & f.floor(s).ne(s)), math.nan, value))


def _polygamma(order: Tensor, x: Tensor) -> Tensor:
    known, n, wide = splat(order) or 0, order.to(F64), x.to(F64)
    if known in range(1, _HIGHEST_REFLECTED_ORDER):
        value = special.polygamma(int(known), wide)
        return where((n % 2).eq(0) & (wide <= 0) & f.floor(wide).eq(wide), math.nan, value).to(x.dtype)
    higher = (n % 2 * 2 - 1) * f.exp(special.lgamma(n + 1)) * _zeta(n + 1, wide)
    return where(n.eq(0), _digamma(wide), where((n < 0) | f.floor(n).ne(n), math.nan, higher)).to(x.dtype)


def _high_product(a: Tensor, b: Tensor) -> Tensor:
    """The upper half of the product of twice the width. For 64 bits it is put together from halves."""
    bits, signed = a.dtype.bits, a.dtype.kind == "signed"

    def upper(x: Tensor) -> Tensor:
        return f.shift_right(x, min(bits, 32))

    if bits < 64:
        wide = BY_NAME[f"{'i' if signed else 'ui'}{2 * bits}"]
        return upper(a.to(wide) * b.to(wide)).to(a.dtype)
    x, y, lower = f.bitcast(a, U64), f.bitcast(b, U64), (1 << 32) - 1
    first = upper(x) * (y & lower) + upper((x & lower) * (y & lower))
    second = (x & lower) * upper(y) + (first & lower)
    high = f.bitcast(upper(x) * upper(y) + upper(first) + upper(second), a.dtype)
    return high - where(a < 0, b, 0) - where(b < 0, a, 0) if signed else high


_SAME_NAME = "acos", "asin", "asinh", "atan", "erf", "erfc", "tan"
_SERIES: dict[str, Formula] = {
    "acosh": special.acosh,
    "atanh": special.atanh,
    "bessel_i1e": partial(special.scaled_bessel, 1),
    "digamma": _digamma,
    "lgamma": special.lgamma,
}
UNARY: Formulas = {
    **{name: (FLOATS, partial(apply, ttir.BY_NAME[name])) for name in _SAME_NAME},
    **{name: (FLOATS, _in_f64(formula)) for name, formula in _SERIES.items()},
    "conj": (NUMBERS, lambda x: x),
    "cosh": (FLOATS, _cosh),
    "erf_inv": (FLOATS, _erf_inv),
    "is_inf": (FLOATS, f.isinf),
    "is_neg_inf": (FLOATS, lambda x: x.eq(-math.inf)),
    "is_pos_inf": (FLOATS, lambda x: x.eq(math.inf)),
    "sinh": (FLOATS, _sinh),
    "square": (NUMBERS, lambda x: x * x),
}
BINARY: Formulas = {
    "mulhi": (INTEGERS, _high_product),
    "next_after": (FLOATS, special.next_after),
    "polygamma": (FLOATS, _polygamma),
    "zeta": (FLOATS, _in_f64(_zeta)),
}

elementwise.read_formulas("chlo", UNARY, BINARY)
# How `jax.export` has kept these ops in a file.
for _name in ("erf", "tan"):
    reads(f"@mhlo.{_name}")(partial(by_formula, 1, *UNARY[_name]))


def _align(source: Source, a: Tensor, b: Tensor) -> list[Tensor]:
    """As NumPy broadcasts, unless the op says where the dimensions of the lower rank go."""
    if "broadcast_dimensions" not in source.settings or a.rank == b.rank:
        return [x.expand(*shapes.broadcast_together(a.shape, b.shape)) for x in (a, b)]
    dims = sizes(source, "broadcast_dimensions", min(a.rank, b.rank))
    return [broadcast_into(x, dims if x.rank == len(dims) else range(x.rank), source.shape) for x in (a, b)]


def _broadcasting(kinds: Sequence[str], formula: Formula, source: Source, a: Tensor, b: Tensor) -> Tensor:
    require_kind(kinds, a, b)
    return formula(*_align(source, a, b))


for _name, _row in (elementwise.BINARY | BINARY).items():
    reads(f"chlo.broadcast_{_name}")(partial(_broadcasting, *_row))


@reads("chlo.broadcast_compare")
def broadcast_compare(source: Source, a: Tensor, b: Tensor) -> Tensor:
    return compare_values(source, *_align(source, a, b))


@reads("chlo.broadcast_select")
def broadcast_select(source: Source, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    require_kind(("bool",), condition)
    require_kind(ANY_KIND, chosen, otherwise)
    return where(condition, chosen, otherwise)


@reads("chlo.constant_like")
def constant_like(source: Source, x: Tensor) -> Tensor:
    return full(x.shape, source.settings["value"], source.dtype)
