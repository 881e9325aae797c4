"""How each scalar and vector op reads in C++. templates/simd.hpp.txt defines the names that these use."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import VectorType
from xdsl.ir import Attribute, Operation

from tilewright.dtypes import BF16, BOOL, F16, F32, F64, I16, I32, INDEX, DType
from tilewright.errors import UnsupportedError
from tilewright.ir.definition import decode
from tilewright.ir.types import dtype_of, spec_of
from tilewright.ir.upstream import PREDICATE_NAMES

#: How loosely an expression binds. From `LOGIC` on, operands get brackets anyway, or compilers would warn.
ATOM, UNARY, PRODUCT, SUM, COMPARISON, LOGIC = range(6)
_LEVELS = dict.fromkeys("*/%", PRODUCT) | dict.fromkeys("+-", SUM)
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_NAMES = {F32: "float", F64: "double", BOOL: "bool", INDEX: "Index", F16: "int16_t", BF16: "int16_t"}
_MATH = "acos asin asinh atan atan2 cbrt cos erf erfc exp expm1 log log1p sin tan tanh"
#: Functions that the header defines only if the model uses them, by their ops.
FUNCTIONS = {f"math.{name}": name for name in _MATH.split()}
FUNCTIONS |= {"math.powf": "pow", "arith.remf": "fmod"}


class Text(NamedTuple):
    text: str
    level: int = ATOM

    def __str__(self) -> str:
        return self.text

    def within(self, level: int) -> str:
        return self.text if self.level <= level else f"({self.text})"


class Kind(NamedTuple):
    dtype: DType
    #: 0 for a scalar. A function for any length has the name of its parameter here.
    lanes: int | str = 0

    @classmethod
    def of(cls, type: Attribute) -> "Kind":
        return cls(spec_of(type).dtype, spec_of(type).shape[0]) if isinstance(type, VectorType) else cls(dtype_of(type))

    @property
    def element(self) -> str:
        return _NAMES.get(self.dtype) or f"int{self.dtype.bits}_t"

    def __str__(self) -> str:
        if not self.lanes:
            return self.element
        return f"mask<{self.lanes}>" if self.dtype is BOOL else f"simd<{self.element}, {self.lanes}>"


def call(name: object, *arguments: object) -> Text:
    return Text(f"{name}({', '.join(map(str, arguments))})")


def infix(a: Text, operator: str, b: Text) -> Text:
    level = _LEVELS.get(operator, COMPARISON if operator in _RELATIONS.values() else LOGIC)
    left, right = (level, level - 1) if level < COMPARISON else (SUM, SUM) if level == COMPARISON else (UNARY, UNARY)
    return Text(f"{a.within(left)} {operator} {b.within(right)}", level)


def negation(x: Text) -> Text:
    return Text(x.text[1:], ATOM) if x.level == UNARY and x.text[0] == "!" else Text(f"!{x.within(ATOM)}", UNARY)


def literal(value: Any, dtype: DType) -> Text:
    """Of that very type, but for an index."""
    name = Kind(dtype).element
    if dtype in (F16, BF16):
        return literal(int(np.array(value, dtype.numpy).view(np.int16)), I16)
    if dtype is BOOL:
        return Text(str(bool(value)).lower())
    if dtype.is_float:
        size = f"{dtype.numpy.type(abs(value))!s}{'f' * (dtype is F32)}"
        size = size if math.isfinite(value) else f"{'infinity' if math.isinf(value) else 'not_a_number'}<{name}>"
        return Text(f"-{size}", UNARY) if math.copysign(1, value) < 0 else Text(size)
    if value == dtype.lowest:
        return Text(f"lowest<{name}>")
    return Text(str(value), UNARY * (value < 0)) if dtype in (I32, INDEX) else Text(f"{name}{{{value}}}")


Spelling = Callable[[Operation, Kind, Sequence[Text]], Text]


def _typed(text: Text, kind: Kind) -> Text:
    """C++ works out narrow integers as ints."""
    return call(kind, text) if not kind.lanes and not kind.dtype.is_float and kind.dtype.bits in (8, 16) else text


def _operator(symbol: str, scalar: str = "") -> Spelling:
    """``scalar`` is the function that keeps C++ from leaving some results undefined."""

    def spell(_: Operation, kind: Kind, x: Sequence[Text]) -> Text:
        if scalar and not kind.lanes and (kind.dtype is not INDEX or symbol in "<<>>"):
            return call(f"{scalar}<Index>" if kind.dtype is INDEX else scalar, *x)
        return _typed(infix(x[0], symbol, x[1]), kind)

    return spell


def _logical(symbol: str, of_bools: str) -> Spelling:
    def spell(op: Operation, kind: Kind, x: Sequence[Text]) -> Text:
        if kind != Kind(BOOL):
            return _operator(symbol)(op, kind, x)
        if x[0] == x[1]:  # compilers would warn
            return infix(x[0], "&&", literal(symbol != "^", BOOL))
        return negation(x[0]) if (symbol, x[1].text) == ("^", "true") else infix(x[0], of_bools, x[1])

    return spell


def _function(name: str) -> Spelling:
    return lambda _, kind, x: call(f"{name}<Index>" if kind == Kind(INDEX) else name, *x)


def _extreme(name: str) -> Spelling:
    """With a number first, the test for NaN folds away."""
    return lambda _, kind, x: call(name, *(x[::-1] if x[1].text.lstrip("-")[0].isdigit() else x))


def _as_unsigned(x: Text, kind: Kind) -> Text:
    return call("as_unsigned", call("Index", x) if kind.dtype is INDEX and x.text.lstrip("-").isdigit() else x)


def _unsigned(name: str, symbol: str = "") -> Spelling:
    def spell(op: Operation, kind: Kind, x: Sequence[Text]) -> Text:
        if kind == Kind(INDEX) and symbol in ("/", "%"):  # of an index that is not negative
            return infix(x[0], symbol, x[1])
        a, b = (_as_unsigned(each, kind) for each in x)
        if kind.lanes:
            return call("as_signed", infix(a, symbol, b) if symbol else call(name, a, b))
        return call(kind, call(name, a, b) if name else infix(a, symbol, b))

    return spell


def _comparison(op: Operation, _: Kind, x: Sequence[Text]) -> Text:
    predicate, kind = PREDICATE_NAMES[op.name][decode(op.properties["predicate"])], Kind.of(op.operands[0].type)
    if (predicate not in ("eq", "ne", "une") and predicate[0] not in "os" and op.name == "arith.cmpf") or predicate in (
        "one",
        "ord",
    ):
        raise UnsupportedError(f"C++ has no spelling here for the comparison {predicate}")
    if op.name == "arith.cmpi" and not kind.lanes and x[0] == x[1]:  # compilers would warn
        return Text(f"(static_cast<void>({x[0]}), {literal(predicate[-2:] in ('eq', 'le', 'ge'), BOOL)})")
    if kind.dtype is BOOL:  # a mask holds true as -1, and a bool as 1
        x = x[::-1] if predicate[0] == ("u" if kind.lanes else "s") else x
    elif op.name == "arith.cmpi" and predicate[0] == "u":
        x = [_as_unsigned(each, kind) for each in x]
    return infix(x[0], _RELATIONS[predicate[-2:]], x[1])


def _select(_: Operation, kind: Kind, x: Sequence[Text]) -> Text:
    if kind.lanes:
        return call("select", *x)
    return _typed(Text(f"{x[0].within(COMPARISON)} ? {x[1].within(SUM)} : {x[2].within(SUM)}", LOGIC), kind)


def _convert(op: Operation, kind: Kind, x: Sequence[Text]) -> Text:
    (value,), source, name = x, Kind.of(op.operands[0].type), op.name.removeprefix("arith.")
    if source.dtype is BOOL:
        one, zero = (literal(n, kind.dtype) for n in (-1 if name in ("extsi", "sitofp") else 1, 0))
        return _select(op, kind, [value, call(kind, one) if kind.lanes else one, zero])
    if kind.dtype is BOOL:
        one, zero = (literal(n, source.dtype) for n in (1, 0))
        return infix(infix(value, "&", one), "!=", zero)
    if name == "bitcast":
        return call(f"bit_cast<{kind.element}>", value)
    if {source.dtype, kind.dtype} & {F16, BF16}:
        return call(f"from_{source.dtype}" if name == "extf" else f"to_{kind.dtype}", value)
    if name == "fptoui":
        return call("as_signed", call(f"convert<u{kind.element}>", value))
    value = _as_unsigned(value, source) if name in ("extui", "uitofp") else value
    return call(f"convert<{kind.element}>" if kind.lanes else kind, value)


def _reduction(op: Any, kind: Kind, x: Sequence[Text]) -> Text:
    name = op.properties["kind"].data.value
    if name.endswith("ui"):
        return call("as_signed", call(f"reduce_{name[:3]}", call("as_unsigned", *x)))
    return call(f"reduce_{name[:3]}", *x)


def _rows(dialect: str, make: Callable[..., Spelling], table: str) -> dict[str, Spelling]:
    return {f"{dialect}.{name}": make(*rest) for name, *rest in (row.split(":") for row in table.split())}


_CASTS = "extsi extui trunci sitofp uitofp fptosi fptoui bitcast index_cast extf truncf"
SPELLINGS: dict[str, Spelling] = {
    **_rows("arith", _operator, "addf:+ subf:- mulf:* divf:/ divsi:/ remsi:% shli:<<:shift_left shrsi:>>:shift_right"),
    **_rows("arith", _operator, "addi:+:wrapping_add subi:-:wrapping_sub muli:*:wrapping_mul"),
    **_rows("arith", _logical, "andi:&:&& ori:|:|| xori:^:!="),
    **_rows("arith", _unsigned, "divui::/ remui::% shrui:shift_right:>> maxui:max minui:min"),
    **_rows("arith", _extreme, "maximumf:max minimumf:min"),
    **_rows("arith", _function, "maxsi:max minsi:min"),
    **_rows("math", _function, "absf:abs fma:fma copysign:copysign sqrt:sqrt ceil:ceil floor:floor trunc:trunc"),
    **{op: _function(name) for op, name in FUNCTIONS.items()},
    **{f"arith.{name}": _convert for name in _CASTS.split()},
    "arith.cmpi": _comparison,
    "arith.cmpf": _comparison,
    "arith.select": _select,
    "arith.negf": lambda op, kind, x: Text(f"-{x[0].within(ATOM)}", UNARY),
    "vector.reduction": _reduction,
    "vector.insert": lambda op, kind, x: call("with_lane", x[1], x[2], x[0]),
    "vector.shuffle": lambda op, kind, x: call(f"shuffle<{', '.join(map(str, decode(op.properties['mask'])))}>", *x),
}
_MIXED = "addf subf mulf divf divsi remsi shli shrsi addi subi muli andi ori xori maximumf minimumf maxsi minsi select"
#: The ops that take a scalar in the place of a vector, if another of their operands is a vector of that type.
TAKE_SCALARS = {f"arith.{name}" for name in (*_MIXED.split(), "cmpf", "cmpi")} | {"math.fma", "math.copysign"}
