"""Each op of arith and math, on the values at the edges of its types."""

import itertools

import ml_dtypes
import numpy as np
from frontends.linalg.functions import DTYPES, Function, is_float, joined, tensor

INTEGERS, FLOATS = ("i1", "i8", "i16", "i32", "i64", "index"), ("f16", "bf16", "f32", "f64")
_CMPI = "eq ne slt sle sgt sge ult ule ugt uge"
_CMPF = "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true"
_EXACT = "absf ceil floor round roundeven trunc sqrt"
_ROUNDED = "acos acosh asin asinh atan atanh cbrt cos cosh erf erfc exp exp2 expm1 log log10 log1p log2 rsqrt sin sinh"


def bits(type):
    return 1 if type == "i1" else DTYPES[type].itemsize * 8


def edges(type):
    if type == "i1":
        return [0, -1]
    if not is_float(type):
        top = (1 << bits(type) - 1) - 1
        return [0, 1, -1, 2, -2, 3, 7, -7, 6, 100, -100, top, top - 1, -top, -top - 1, top // 3]
    top = float(ml_dtypes.finfo(DTYPES[type]).max)
    return [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 0.1, -0.3, 3, 8, 1000, 1e-3, top, np.inf, -np.inf, np.nan]


def _apply(f, op, types, result, allowed=lambda *_: True, suffix=None, values=None, count=1):
    """To every combination of edge values for which upstream defines it."""
    rows = [row for row in values or itertools.product(*map(edges, types)) if allowed(*row)]
    operands = [
        f.argument(tensor([len(rows)], t), column) for t, column in zip(types, zip(*rows, strict=True), strict=True)
    ]
    results = [result] * count if isinstance(result, str) else result
    outs = [f.op(f"tensor.empty() : {(type := tensor([len(rows)], each))}", type) for each in results]

    def body(*scalars):
        return f.ops(f"{op} {joined(scalars[: len(types)])} : {suffix or types[0]}", *results)

    f.results += f.generic("i", [(x, "i") for x in operands], [(x, "i") for x in outs], body)


def integer_ops(type):
    lowest, pair = -(1 << bits(type) - 1), (type, type)
    domains = {
        "addi subi muli andi ori xori maxsi maxui minsi minui": lambda a, b: True,
        "divui ceildivui remui": lambda a, b: b != 0,
        "divsi ceildivsi floordivsi remsi": lambda a, b: b != 0 and (a, b) != (lowest, -1),
        "shli shrsi shrui": lambda a, b: 0 <= b < bits(type),
    }
    for names, allowed in domains.items():
        for name in names.split():
            _apply(f := Function(f"{name} {type}"), f"arith.{name}", pair, type, allowed)
            yield f
    for predicate in _CMPI.split():
        _apply(f := Function(f"cmpi {predicate} {type}"), f"arith.cmpi {predicate},", pair, "i1")
        yield f
    if type != "index":
        f = Function(f"extended {type}")
        _apply(f, "arith.addui_extended", pair, (type, "i1"), suffix=f"{type}, i1")
        _apply(f, "arith.mulsi_extended", pair, type, count=2)
        _apply(f, "arith.mului_extended", pair, type, count=2)
        yield f
        for name in ("absi", "ctlz", "cttz", "ctpop"):
            _apply(f := Function(f"{name} {type}"), f"math.{name}", [type], type)
            yield f
    if type not in ("index", "i1"):
        _apply(f := Function(f"ipowi {type}"), "math.ipowi", pair, type, lambda a, b: a != 0 or b >= 0)
        yield f


def float_ops(type):
    pair = type, type
    for name in ("addf", "subf", "mulf", "divf", "remf", "maximumf", "minimumf", "maxnumf", "minnumf"):
        _apply(f := Function(f"{name} {type}", signed_zeros="num" not in name), f"arith.{name}", pair, type)
        yield f
    for predicate in _CMPF.split():
        _apply(f := Function(f"cmpf {predicate} {type}"), f"arith.cmpf {predicate},", pair, "i1")
        yield f
    for op in ("arith.negf", *(f"math.{name}" for name in _EXACT.split())):
        _apply(f := Function(f"{op} {type}", signed_zeros=True), op, [type], type)
        yield f
    for name in ("isnan", "isfinite"):
        _apply(f := Function(f"{name} {type}"), f"math.{name}", [type], "i1")
        yield f
    _apply(f := Function(f"copysign {type}", signed_zeros=True), "math.copysign", pair, type)
    yield f
    f = Function(f"fma {type}")
    a, b = f.random.normal(size=(2, 200)).astype(DTYPES[type])
    rows = [*zip(a, b, -a * b, strict=True), *zip(a, b, a, strict=True), (np.inf, 1, 1), (1, 1, np.inf), (0, 1, -0.0)]
    _apply(f, "math.fma", [type] * 3, type, values=[tuple(map(float, row)) for row in rows])
    yield f


def math_functions(type):
    for name in (*_ROUNDED.split(), "tan", "tanh"):
        # Upstream computes expm1 and log1p as exp(x) - 1 and log(1 + x), which lose digits near zero.
        allowed = (lambda x: not 0 < abs(x) < 0.5) if name in ("expm1", "log1p") else lambda x: True
        _apply(f := Function(f"{name} {type}", ulps=4), f"math.{name}", [type], type, allowed)
        yield f
    for name in ("powf", "atan2"):
        _apply(f := Function(f"{name} {type}", ulps=4), f"math.{name}", (type, type), type)
        yield f
    rows = list(itertools.product((0.0, -0.0, 1, -1, 0.5, -1.5, 3, np.inf), (0, 1, 2, 3, -1, -2, 5)))
    _apply(
        f := Function(f"fpowi {type}", ulps=4), "math.fpowi", (type, "i32"), type, suffix=f"{type}, i32", values=rows
    )
    yield f


def _casts(source, target):
    """Each cast between the two, and the values that it is defined for."""
    wider, top = bits(target) > bits(source), 2.0 ** (bits(target) - 1)
    if "index" in (source, target):
        names = [] if is_float(source) or is_float(target) else ["index_cast", "index_castui"]
    elif is_float(source) == is_float(target):
        kinds = (["extf"], ["truncf"]) if is_float(source) else (["extsi", "extui"], ["trunci"])
        names = [] if bits(source) == bits(target) else kinds[not wider]
    else:
        names = ["sitofp", "uitofp"] * is_float(target) + ["bitcast"] * (bits(source) == bits(target))
        if is_float(source):
            yield from (("fptosi", lambda x: -top <= x < top - 0.5), ("fptoui", lambda x: -1 < x < 2 * top))
    yield from ((name, lambda x: True) for name in names)


def casts(source):
    for target in (each for each in (*INTEGERS, *FLOATS) if each != source):
        for name, allowed in _casts(source, target):
            f = Function(f"{name} {source} to {target}", signed_zeros=True)
            _apply(f, f"arith.{name}", [source], target, allowed, f"{source} to {target}")
            yield f


FAMILIES = {
    **{f"arith-{type}": (integer_ops, type) for type in INTEGERS},
    **{f"arith-{type}": (float_ops, type) for type in FLOATS},
    **{f"math-{type}": (math_functions, type) for type in FLOATS},
    **{f"casts-{type}": (casts, type) for type in (*INTEGERS, *FLOATS)},
}
