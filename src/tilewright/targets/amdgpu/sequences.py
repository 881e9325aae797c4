"""The ops that take several instructions: divisions, roots and powers, from the hardware's rough estimates."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from tilewright.targets.amdgpu.builder import KernelBuilder, Signed, literal_of

#: Beyond this, an f32's exp is 0 or infinite.
_EXP_LIMIT = 128.0


def choose(code: KernelBuilder, mask: SSAValue, chosen: Any, otherwise: Any) -> SSAValue:
    pairs = zip(code.parts(otherwise), code.parts(chosen), strict=True)
    return code.range([code.instruction("v_cndmask_b32", *pair, mask) for pair in pairs])


def quotient(code: KernelBuilder, a: SSAValue, b: SSAValue) -> Any:
    """Of unsigned words, by Rodeheffer's method: a float's reciprocal, a step of Newton's, and two corrections."""
    do = code.instruction
    inverse = do("v_cvt_u32_f32", do("v_mul_f32", 2.0**32 - 512, do("v_rcp_f32", do("v_cvt_f32_u32", b))))
    inverse = do("v_add_u32", inverse, do("v_mul_hi_u32", inverse, do("v_mul_lo_u32", do("v_sub_u32", 0, b), inverse)))
    found = do("v_mul_hi_u32", a, inverse)
    rest = do("v_sub_u32", a, do("v_mul_lo_u32", found, b))
    for _ in range(2):
        is_short = do("v_cmp_ge_u32", rest, b)
        found, rest = (
            choose(code, is_short, do("v_add_u32", 1, found), found),
            choose(code, is_short, do("v_sub_u32", rest, b), rest),
        )
    return found


def _split(do: Callable[..., Any], type: str, x: SSAValue) -> tuple[Any, Any]:
    """Its mantissa and its exponent, as numbers if it is a literal."""
    if (bits := literal_of(x)) is None:
        return do(f"v_frexp_mant_{type}", x), do(f"v_frexp_exp_i32_{type}", x)
    return math.frexp(np.int32(bits).view(np.float32))


def divide(do: Callable[..., Any], type: str, a: SSAValue, b: SSAValue) -> Any:
    """The mantissas are divided, so nothing overflows on the way. A quotient that the type can hold is exact."""
    (top, first), (bottom, second), fma = _split(do, type, a), _split(do, type, b), f"v_fma_{type}"
    if bottom in (0.5, -0.5) and abs(second) < 126:
        return do("v_mul_f32", math.ldexp(1 / bottom, -second), a)
    is_known = isinstance(bottom, float)
    inverse, minus = (1 / (bottom or 1), -bottom) if is_known else (do(f"v_rcp_{type}", bottom), Signed(bottom, True))
    for _ in range(2 * (type == "f64")):
        inverse = do(fma, do(fma, minus, inverse, 1), inverse, inverse)
    rough = do(f"v_mul_{type}", top, inverse)
    near = do(fma, do(fma, minus, rough, top), inverse, rough)
    power = do("v_sub_u32", first, second)
    return do(f"v_div_fixup_{type}", do(f"v_ldexp_{type}", near, power), b, a)


def square_root(code: KernelBuilder, type: str, x: SSAValue) -> Any:
    """Of a number near 1, by Goldschmidt's method. Zero and infinity are their own roots."""
    do, fma = code.instruction, f"v_fma_{type}"
    power = do("v_ashrrev_i32", 1, do(f"v_frexp_exp_i32_{type}", x))
    scaled = do(f"v_ldexp_{type}", x, do("v_sub_u32", 0, do("v_lshlrev_b32", 1, power)))
    inverse = do(f"v_rsq_{type}", scaled)
    root, half = do(f"v_mul_{type}", scaled, inverse), do(f"v_mul_{type}", 0.5, inverse)
    if type == "f64":
        error = do(fma, Signed(half, True), root, 0.5)
        root, half = (do(fma, each, error, each) for each in (root, half))
    root = do(f"v_ldexp_{type}", do(fma, do(fma, Signed(root, True), root, scaled), half, root), power)
    return choose(code, _is_own_root(code, type, x), x, root)


def _is_own_root(code: KernelBuilder, type: str, x: SSAValue) -> Any:
    tests = (code.instruction(f"v_cmp_eq_{type}", x, each) for each in (0, math.inf))
    return code.instruction(f"s_or_b{code.chip.wave}", *tests)


def exp(code: KernelBuilder, x: SSAValue) -> Any:
    """For f32. The whole part of the power of two is applied apart, and the product's rounding is made up for."""
    do, high = code.instruction, float(np.float32(math.log2(math.e)))
    bounded = choose(code, do("v_cmp_u_f32", x, x), x, do("v_med3_f32", x, -_EXP_LIMIT, _EXP_LIMIT))
    whole = do("v_rndne_f32", do("v_mul_f32", high, bounded))
    rest = do("v_fma_f32", bounded, math.log2(math.e) - high, do("v_fma_f32", bounded, high, Signed(whole, True)))
    return do("v_ldexp_f32", do("v_exp_f32", rest), do("v_cvt_i32_f32", whole))
