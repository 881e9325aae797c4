"""Special functions, from their series in f64, and functions of a number's bits."""

import math
from functools import partial

from tilewright.dtypes import F64, I32, I64
from tilewright.frontends import special
from tilewright.frontends.torch.ops.elementwise import Formula
from tilewright.frontends.torch.ops.promotion import as_type
from tilewright.frontends.torch.table import Call, aten, lowers, lowers_each, named
from tilewright.ir import formulas as f
from tilewright.ir.tensor import Tensor, where

SERIES: dict[str, Formula] = {
    "lgamma": special.lgamma,
    "digamma": special.digamma,
    "special_ndtri ndtri": special.ndtri,
    "special_erfcx erfcx": special.erfcx,
    "special_i0e bessel_i0e": partial(special.scaled_bessel, 0),
    "special_i1e bessel_i1e": partial(special.scaled_bessel, 1),
    "i0 bessel_i0 special_modified_bessel_i0": lambda x: special.scaled_bessel(0, x) * f.exp(abs(x)),
    "special_i1 bessel_i1 special_modified_bessel_i1": lambda x: special.scaled_bessel(1, x) * f.exp(abs(x)),
    "special_spherical_bessel_j0 spherical_bessel_j0": lambda x: where(x.eq(0), 1, where(f.isinf(x), 0, f.sin(x) / x)),
}


lowers_each(SERIES, lambda function, call, x: function(x.to(F64)))
lowers(aten.polygamma)(lambda call, order, x: special.polygamma(order, x.to(F64)))


@lowers(*named("nextafter"))
def nextafter(call: Call, start: Tensor, goal: Tensor) -> Tensor:
    return special.next_after(as_type(start, call.dtype), as_type(goal, call.dtype))


@lowers(*named("frexp"))
def frexp(call: Call, x: Tensor) -> list[Tensor]:
    x = x.to(F64)
    subnormal = abs(x) < 2.0**-1022
    bits, field = f.bits_of(where(subnormal, x * 2.0**64, x)), 0x7FF << 52
    exponent = (bits & field) / (1 << 52) - 1022 - 64 * subnormal.to(I64)
    ordinary = f.isfinite(x) & x.ne(0)
    return [where(ordinary, f.bitcast(bits & ~field | 1022 << 52, F64), x), where(ordinary, exponent, 0).to(I32)]


@lowers(*named("gcd"))
def gcd(call: Call, a: Tensor, b: Tensor) -> Tensor:
    """Euclid's algorithm, for as many steps as consecutive Fibonacci numbers of this width would need."""
    a, b = (abs(as_type(each, call.dtype).to(I64)) for each in (a, b))
    for _ in range(math.ceil(call.dtype.bits * 1.45) + 1):
        a, b = where(b.eq(0), a, b), where(b.eq(0), b, a % b)
    return a
