"""The instructions, as one table that makes their ops, checks their operands, and tells the simulator what they do.

They have CDNA's names, which LLVM's assembler takes for RDNA too. In a signature, each letter is the result or an
operand: ``u``, ``i`` and ``f`` are 32 bits, unsigned, signed or float; ``d`` is an f64; ``h`` is an f16 in
a register's low half; ``q`` is 64 scalar bits; ``m`` is
a mask, with a bit for each lane; and a digit is so many vector registers.
"""

import operator
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import numpy as np


class Unit(Enum):
    SCALAR, VECTOR, TRANSCENDENTAL, MATRIX, SCALAR_MEMORY, GLOBAL, SHARED, CONTROL = range(8)


VECTOR_UNITS = Unit.VECTOR, Unit.TRANSCENDENTAL, Unit.MATRIX
#: Roughly, in the time that a vector instruction takes to issue.
MEMORY_LATENCIES = {Unit.GLOBAL: 120, Unit.SHARED: 24, Unit.SCALAR_MEMORY: 24}


class Row(NamedTuple):
    name: str
    unit: Unit
    result: str
    operands: str
    #: On NumPy's arrays. For an access it is the bytes, or else how an atomic one combines; for a product, the type.
    meaning: Any = None
    #: Whether it has the short encoding, whose first operand may be a literal on any chip; and whether it commutes.
    is_short: bool = False
    commutes: bool = False
    #: The cycles for which it occupies its unit.
    passes: int = 1
    #: The only chip that has it, if there is one.
    only: str = ""


ROWS: dict[str, Row] = {}


def _rows(unit: Unit, signature: str, meanings: dict[str, Any], **facts: Any) -> None:
    result, _, operands = signature.partition(":")
    ROWS.update({name: Row(name, unit, result, operands, each, **facts) for name, each in meanings.items()})


def _shift(shift: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, by: shift(x, by & 31)


def _reversed(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: function(b, a)


def _high(a: Any, b: Any) -> Any:
    return a.astype(np.uint64) * b >> 32


def _to_integer(dtype: Any, x: Any) -> Any:
    return np.nan_to_num(x.astype(np.float64)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)


def _fma(a: Any, b: Any, c: Any) -> Any:
    """In the wider type. For f64, the product's error comes from its operands' halves."""
    if a.dtype == np.float32:
        return a.astype(np.float64) * b + c
    a_high, b_high = ((x.view(np.int64) & -1 << 27).view(np.float64).astype(np.longdouble) for x in (a, b))
    exact = a_high * b_high + c + a_high * (b - b_high) + (a - a_high) * b_high + (a - a_high) * (b - b_high)
    return np.where(np.isfinite(a) & np.isfinite(b), exact, a * b + c)


def _rough(function: Callable[..., Any]) -> Callable[..., Any]:
    """It takes denormals as 0, and gives none. For an f64, it is right only to about 27 bits."""

    def flushed(x: Any) -> Any:
        return np.where(abs(x) < np.finfo(np.float32).tiny, x * 0, x)

    def meaning(x: Any) -> Any:
        return (
            flushed(function(flushed(x)))
            if x.dtype == np.float32
            else (function(x).view(np.int64) & -1 << 25).view(x.dtype)
        )

    return meaning


def _fix_up(quotient: Any, b: Any, a: Any) -> Any:
    is_special = ~np.isfinite(a) | ~np.isfinite(b) | (a == 0) | (b == 0)
    return np.where(is_special, a / b, np.copysign(quotient, np.sign(a) * np.sign(b)))


_LEFT, _RIGHT = _shift(operator.lshift), _shift(operator.rshift)
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_ORDER = {"eq": operator.eq, "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_SHORT, _PAIR = {"is_short": True}, {"is_short": True, "commutes": True}

_rows(Unit.SCALAR, "u:u", {"s_mov_b32": np.asarray})
_rows(Unit.SCALAR, "q:q", {"s_mov_b64": np.asarray})
_rows(
    Unit.SCALAR,
    "u:uu",
    {"s_add_i32": np.add, "s_sub_i32": np.subtract, "s_mul_i32": np.multiply, "s_mul_hi_u32": _high},
)
_rows(Unit.SCALAR, "u:uu", {"s_lshl_b32": _LEFT, "s_lshr_b32": _RIGHT} | {f"s_{x}_b32": f for x, f in _LOGIC.items()})
_rows(Unit.SCALAR, "q:qq", {f"s_{name}_b64": each for name, each in _LOGIC.items()})
_rows(Unit.SCALAR, "i:ii", {"s_ashr_i32": _RIGHT})
_rows(Unit.VECTOR, "u:u", {"v_mov_b32": np.asarray}, **_SHORT)
_rows(Unit.VECTOR, "u:uu", {"v_add_u32": np.add} | {f"v_{name}_b32": each for name, each in _LOGIC.items()}, **_PAIR)
_rows(
    Unit.VECTOR,
    "u:uu",
    {"v_sub_u32": np.subtract, "v_lshlrev_b32": _reversed(_LEFT), "v_lshrrev_b32": _reversed(_RIGHT)},
    **_SHORT,
)
_rows(Unit.VECTOR, "i:ii", {"v_ashrrev_i32": _reversed(_RIGHT)}, **_SHORT)
_rows(Unit.VECTOR, "u:uu", {"v_mul_lo_u32": np.multiply, "v_mul_hi_u32": _high}, passes=4)
_rows(Unit.VECTOR, "u:uuu", {"v_lshl_add_u32": lambda x, by, y: _LEFT(x, by) + y})
_rows(Unit.VECTOR, "u:uum", {"v_cndmask_b32": lambda otherwise, chosen, mask: np.where(mask, chosen, otherwise)})
_rows(Unit.VECTOR, "f:h", {"v_cvt_f32_f16": lambda x: x.astype(np.uint16).view(np.float16)})
_rows(Unit.VECTOR, "u:f", {"v_cvt_f16_f32": lambda x: x.astype(np.float16).view(np.uint16)}, **_SHORT)
_rows(Unit.VECTOR, "d:f", {"v_cvt_f64_f32": np.asarray})
_rows(Unit.VECTOR, "f:d", {"v_cvt_f32_f64": np.asarray})
_rows(Unit.VECTOR, "f:fff", {"v_med3_f32": lambda a, b, c: np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c))})
_rows(Unit.VECTOR, "f:ff", {"v_sub_f32": np.subtract}, **_SHORT)
_rows(
    Unit.TRANSCENDENTAL,
    "f:f",
    {"v_exp_f32": _rough(np.exp2), "v_log_f32": _rough(np.log2), "v_sqrt_f32": _rough(np.sqrt)},
    **_SHORT,
)
for _x, _type in ("i", np.int32), ("u", np.uint32):
    _rows(Unit.SCALAR, f"{_x}:{_x}{_x}", {f"s_min_{_x}32": np.minimum, f"s_max_{_x}32": np.maximum})
    _rows(Unit.VECTOR, f"{_x}:{_x}{_x}", {f"v_min_{_x}32": np.minimum, f"v_max_{_x}32": np.maximum}, **_PAIR)
    _rows(Unit.VECTOR, f"m:{_x}{_x}", {f"v_cmp_{name}_{_x}32": f for name, f in (_ORDER | {"ne": operator.ne}).items()})
    for _y, _float in ("f", "f32"), ("d", "f64"):
        _rows(Unit.VECTOR, f"{_y}:{_x}", {f"v_cvt_{_float}_{_x}32": np.asarray})
        _rows(Unit.VECTOR, f"{_x}:{_y}", {f"v_cvt_{_x}32_{_float}": partial(_to_integer, _type)})
for _y, _float in ("f", "f32"), ("d", "f64"):
    for _unit, _signature, _meanings, _facts in (
        (Unit.VECTOR, "x:xx", {"add": np.add, "mul": np.multiply, "min": np.fmin, "max": np.fmax}, _PAIR),
        (Unit.VECTOR, "x:x", {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rndne": np.rint}, _SHORT),
        (Unit.VECTOR, "x:x", {"frexp_mant": lambda x: np.frexp(x)[0]}, _SHORT),
        (Unit.VECTOR, "i:x", {"frexp_exp_i32": lambda x: np.where(np.isfinite(x), np.frexp(x)[1], 0)}, _SHORT),
        (Unit.VECTOR, "x:xi", {"ldexp": np.ldexp}, {}),
        (Unit.VECTOR, "x:xxx", {"fma": _fma, "div_fixup": _fix_up}, {}),
        (Unit.VECTOR, "m:xx", {f"cmp_{x}": f for x, f in (_ORDER | {"neq": operator.ne}).items()}, {}),
        (Unit.VECTOR, "m:xx", {"cmp_u": lambda a, b: np.isnan(a) | np.isnan(b)}, {}),
        (Unit.TRANSCENDENTAL, "x:x", {"rcp": _rough(np.reciprocal), "rsq": _rough(lambda x: 1 / np.sqrt(x))}, _SHORT),
    ):
        _named = {f"v_{name}_{_float}": each for name, each in _meanings.items()}
        _rows(_unit, _signature.replace("x", _y), _named, **_facts if _y == "f" else {})

# These move values among lanes, or between files.
_rows(
    Unit.VECTOR,
    "1:1",
    dict.fromkeys(
        ("v_mov_b32_dpp", "v_readfirstlane_b32", "v_accvgpr_read_b32", "v_accvgpr_write_b32", "v_accvgpr_mov_b32")
    ),
)
_rows(Unit.VECTOR, "1:11", {"v_add_f32_dpp": None})
_rows(Unit.SHARED, "1:11", {"ds_bpermute_b32": None})

_rows(Unit.MATRIX, "4:114", {"v_mfma_f32_16x16x4_f32": "float32"}, passes=8, only="gfx942")
for _short, _long in ("f16", "float16"), ("bf16", "bfloat16"):
    _rows(Unit.MATRIX, "4:224", {f"v_mfma_f32_16x16x16_{_short}": _long}, passes=4, only="gfx942")
    _rows(Unit.MATRIX, "8:888", {f"v_wmma_f32_16x16x16_{_short}": _long}, passes=16, only="gfx1100")

# An access takes an offset in a vector register, any data, and for global memory a base.
_rows(Unit.SCALAR_MEMORY, "u:q", {"s_load_dword": 4})
_rows(Unit.SCALAR_MEMORY, "q:q", {"s_load_dwordx2": 8})
LOADS = {1: "ubyte", 2: "ushort", 4: "dword", 8: "dwordx2", 16: "dwordx4"}
for _bytes, _name in LOADS.items():
    _words = -(-_bytes // 4)
    _rows(Unit.GLOBAL, f"{_words}:1q", {f"global_load_{_name}": _bytes})
    _rows(Unit.GLOBAL, f":1{_words}q", {f"global_store_{_name.removeprefix('u')}": _bytes})
    _rows(Unit.SHARED, f"{_words}:1", {f"ds_read_{'b' if _bytes >= 4 else 'u'}{8 * _bytes}": _bytes})
    _rows(Unit.SHARED, f":1{_words}", {f"ds_write_b{8 * _bytes}": _bytes} if _bytes >= 4 else {})
for _name, _function, _kind in (
    *((name, f, np.uint32) for name, f in {"add": np.add, "and": np.bitwise_and, "or": np.bitwise_or}.items()),
    *(
        (f"{x}{name}", f, t)
        for x, t in (("s", np.int32), ("u", np.uint32))
        for name, f in (("min", np.minimum), ("max", np.maximum))
    ),
    ("add_f32", np.add, np.float32),
):
    _rows(Unit.GLOBAL, ":11q", {f"global_atomic_{_name}": (_function, _kind)})

_rows(Unit.CONTROL, ":", dict.fromkeys(("s_barrier", "s_waitcnt", "s_waitcnt_depctr", "s_nop")))
_rows(Unit.VECTOR, ":", {"v_nop": None})
#: Only the compiler writes these.
INTERNAL = "s_cmp_lt_i32", "s_cbranch_scc0", "s_cbranch_scc1", "s_endpgm", "label"
_rows(Unit.CONTROL, ":", dict.fromkeys(INTERNAL))
