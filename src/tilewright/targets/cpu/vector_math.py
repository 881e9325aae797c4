"""exp, log, tanh and erf for f32 as straight-line arithmetic, which vectorizes. docs/numerics.md gives their errors.

benchmarks/fit_polynomials.py makes the coefficients, which are listed from the lowest power up.
"""

import math
from collections.abc import Callable, Sequence

from tilewright.dtypes import F32, I32
from tilewright.loops.expr import Expr, Operand, call, rewrite, select

_EXP = (0.49999994, 0.16666515, 0.041668456, 0.008369414, 0.0013813165)
_LOG = (-0.49999988, 0.33333325, -0.25001583, 0.20001976, -0.16609073, 0.14181775, -0.13243021, 0.12904753, -0.0762208)
_TANH = (-0.3333328, 0.13331442, -0.053739697, 0.020639023, -0.005704911)
_ERF_NEAR = (0.12837917, -0.37612626, 0.112835854, -0.026853811, 0.005188325, -0.00080101687, 7.8537734e-05)
_ERF_FAR = (-2.6684167, -3.8072243, -1.2163626, -0.059872855, 0.014269564, -0.002634612, 0.00026773033)
_ERFC = (-1.6279137, -0.91832864, -0.14896366, 0.029452514, -0.0023022392, -0.0004615714, 0.000100220655)
_EXP2 = (0.693147, 0.24022242, 0.05550734, 0.009671519, 0.0013264724)

# ln 2 in two parts, of which the first times an exponent is exact.
_LN2_HIGH = round(math.log(2) * 2**12) / 2**12
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits
_MANTISSA_BITS = 23
_SMALLEST_NORMAL = 2.0**-126


def _fma(a: Expr, b: Operand, c: Operand) -> Expr:
    return call("math.fma", a, b, c)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _exp_near_zero(r: Expr) -> Expr:
    return _polynomial(r, (1, 1, *_EXP))


def _scaled(x: Expr, exponent: Expr) -> Expr:
    """``x * 2**exponent``, where the result is a normal number."""
    return (x.bitcast(I32) + (exponent << _MANTISSA_BITS)).bitcast(F32)


def _with_exponent(shifted: Expr) -> Expr:
    """The power of two whose exponent field is the low bits of a sum with the rounder."""
    return (shifted.bitcast(I32) << _MANTISSA_BITS).bitcast(F32)


def exp(x: Expr) -> Expr:
    # Where the result is zero, 0 stands in for x: a product that underflows takes a hundred cycles on some cores.
    vanishes = x < -103.98
    x = select(vanishes, 0, x.minimum(89))
    shifted = _fma(x, math.log2(math.e), _ROUNDER)
    n, exponent = shifted - _ROUNDER, shifted.bitcast(I32) - x.like(_ROUNDER).bitcast(I32)
    power = _exp_near_zero(_fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x)))
    # Scaled in two steps, so that it overflows and fades into the denormals as it should.
    half, one = exponent >> 1, x.like(1)
    return select(vanishes, 0, power * _scaled(one, half) * _scaled(one, exponent - half))


def _normal_exp(x: Expr) -> Expr:
    """Zero below about 2**-126, and otherwise the same as `exp`, in two thirds of the instructions."""
    x = x.maximum(-87.5).minimum(89)
    shifted = _fma(x, math.log2(math.e), _ROUNDER + 126)  # for 2**(n - 1), since 2**128 would be infinite
    n = shifted - (_ROUNDER + 126)
    twice = _polynomial(_fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x)), [2 * each for each in (1, 1, *_EXP)])
    return twice * _with_exponent(shifted)


def log(x: Expr) -> Expr:
    denormal = x < _SMALLEST_NORMAL
    bits = select(denormal, x * 2.0**_MANTISSA_BITS, x).bitcast(I32)
    exponent = (bits - x.like(math.sqrt(0.5)).bitcast(I32)) >> _MANTISSA_BITS
    f = (bits - (exponent << _MANTISSA_BITS)).bitcast(F32) - 1
    n = exponent.to(F32) - select(denormal, x.like(_MANTISSA_BITS), 0)
    result = _fma(n, _LN2_HIGH, f + _fma(f * f, _polynomial(f, _LOG), n * _LN2_LOW))
    return select((x > 0) & (x < math.inf), result, select(x.eq(0), -math.inf, select(x < 0, math.nan, x)))


def tanh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    near = _fma(size * square, _polynomial(square, _TANH), size)
    far = 1 - 2 / (exp(size.minimum(10) * 2) + 1)
    return call("math.copysign", select(size < 0.625, near, far), x)


def erf(x: Expr) -> Expr:
    size = abs(x)
    near = _fma(size, _polynomial(x * x, _ERF_NEAR), size)
    log2_of_tail = _polynomial(size.minimum(4) - 1, _ERF_FAR)
    shifted = log2_of_tail + _ROUNDER
    tail = _scaled(_exp_near_zero((log2_of_tail - (shifted - _ROUNDER)) * math.log(2)), shifted.bitcast(I32))
    return call("math.copysign", select(size >= 1, 1 - tail, near), x)


def _one_plus_erf(x: Expr) -> Expr:
    """The sum hides an error that would be large beside a small erf, so one polynomial serves for every x."""
    size = abs(x).minimum(4)
    slope = _polynomial(size, _ERFC)
    shifted = _fma(size, slope, _ROUNDER + 127)
    tail = _polynomial(_fma(size, slope, (_ROUNDER + 127) - shifted), (1, *_EXP2)) * _with_exponent(shifted)
    return 1 + call("math.copysign", 1 - tail, x)


_EXPANSIONS: dict[str, Callable[[Expr], Expr]] = {"math.exp": exp, "math.log": log, "math.tanh": tanh, "math.erf": erf}


def expand(body: Expr, flushes: bool) -> Expr:
    """The body with its f32 functions spelled out. ``flushes`` is whether the kernel takes denormals as zero."""
    table = _EXPANSIONS | ({"math.exp": _normal_exp} if flushes else {})

    def sums(expr: Expr) -> Expr:
        """Those of both forms of GELU."""
        if expr.op == "arith.addf" and expr.dtype is F32 and (one := expr.like(1)) in expr.args:
            other = expr.args[expr.args[0] is one]
            if other.op == "math.erf":
                return _one_plus_erf(*other.args)
            if other.op == "math.tanh" and flushes:
                return 2 / (1 + _normal_exp(other.args[0] * -2))
        return expr

    return rewrite(rewrite(body, sums), lambda e: table[e.op](*e.args) if e.dtype is F32 and e.op in table else e)
