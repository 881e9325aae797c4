"""Spells scalar and vector ops as LLVM instructions. A bf16 is held as an i16, which every target supports."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects import builtin
from xdsl.ir import Attribute, Operation

from tilewright.dtypes import BF16, BOOL, F16, F32, F64, I16, I32, I64, INDEX, DType, Number
from tilewright.ir.definition import decode
from tilewright.ir.types import dtype_of, spec_of
from tilewright.ir.upstream import PREDICATE_NAMES

_SCALARS = {F64: "double", F32: "float", F16: "half", BF16: "i16", INDEX: "i64"}


class Type(NamedTuple):
    dtype: DType
    lanes: int = 0

    def __str__(self) -> str:
        scalar = _SCALARS.get(self.dtype) or f"i{self.dtype.bits}"
        return f"<{self.lanes} x {scalar}>" if self.lanes else scalar

    @property
    def suffix(self) -> str:
        """The type as the name of an intrinsic has it."""
        scalar = f"{'f' if self.dtype.is_float and self.dtype is not BF16 else 'i'}{self.dtype.bits}"
        return f"v{self.lanes}{scalar}" if self.lanes else scalar

    def of(self, dtype: DType) -> "Type":
        return Type(dtype, self.lanes)


class Value(NamedTuple):
    name: str
    #: None for a pointer.
    type: Type | None = None

    def __str__(self) -> str:
        return f"{self.type or 'ptr'} {self.name}"

    @property
    def is_number(self) -> bool:
        """Whether it is a constant other than NaN."""
        return self.name[0] != "%" and "0x7FF8" not in self.name and "0xFFF8" not in self.name


def type_of(type: Attribute) -> Type:
    if isinstance(type, builtin.VectorType):
        shape, dtype = spec_of(type)
        return Type(dtype, shape[0])
    return Type(dtype_of(type))


def literal(number: Number, type: Type) -> Value:
    dtype = type.dtype
    if dtype in (F16, BF16):
        bits = int(np.array(number, dtype.numpy).view(np.uint16))
        text = f"0xH{bits:04X}" if dtype is F16 else str(I16.convert(bits))
    elif dtype.is_float:
        text = "0x" + struct.pack(">d", number).hex().upper()
    else:
        text = str(bool(number)).lower() if dtype is BOOL else str(int(number))
    return Value(f"splat ({Type(dtype)} {text})" if type.lanes else text, type)


_BINARY = (
    "addf:fadd subf:fsub mulf:fmul divf:fdiv remf:frem addi:add subi:sub muli:mul divsi:sdiv divui:udiv remsi:srem"
)
_BINARY += " remui:urem andi:and ori:or xori:xor shli:shl shrsi:ashr shrui:lshr"
_CASTS = "extsi:sext extui:zext trunci:trunc sitofp:sitofp uitofp:uitofp fptosi:fptosi fptoui:fptoui bitcast:bitcast"
_CASTS += " index_cast:bitcast extf:fpext truncf:fptrunc"
_INTRINSICS = "maxsi:smax minsi:smin maxui:umax minui:umin absf:fabs fma:fmuladd copysign:copysign sqrt:sqrt"
_INTRINSICS += " ceil:ceil floor:floor trunc:trunc"
_LIBRARY = "acos asin asinh atan atan2 cbrt cos erf erfc exp expm1 log log1p sin tan tanh"
_ACROSS = {
    "maximumf": "fmaximum",
    "minimumf": "fminimum",
    "maxsi": "smax",
    "minsi": "smin",
    "maxui": "umax",
    "minui": "umin",
}


def _pairs(table: str) -> dict[str, str]:
    return dict(pair.split(":") for pair in table.split())


class Instructions:
    """The text of one function's body."""

    def __init__(self, declarations: dict[str, str]) -> None:
        self.lines: list[str] = []
        self._declarations = declarations
        self._count = 0

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, text: str) -> None:
        self.lines.append(f"  {text}")

    def let(self, type: Type | None, text: str) -> Value:
        self.do(f"{(name := self.fresh())} = {text}")
        return Value(name, type)

    def call(self, type: Type | None, name: str, *args: Value, flags: str = "") -> Value:
        """With no type it has no result."""
        head = f"{type or 'void'} @{name}"
        self._declarations[name] = f"declare {head}({', '.join(str(arg.type or 'ptr') for arg in args)})"
        text = f"call {flags}{head}({', '.join(map(str, args))})"
        return self.let(type, text) if type else self.do(text) or Value("poison")  # type: ignore[func-returns-value]

    def binary(self, name: str, a: Value, b: Value | int) -> Value:
        assert a.type
        type = a.type.of(BOOL) if "cmp " in name else a.type
        return self.let(type, f"{name} {a}, {(literal(b, a.type) if isinstance(b, int) else b).name}")

    def cast(self, name: str, x: Value, type: Type) -> Value:
        name = "trunc" if x.type and name == "bitcast" and x.type.dtype.bits > type.dtype.bits else name
        return Value(x.name, type) if str(x.type) == str(type) else self.let(type, f"{name} {x} to {type}")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.let(a.type, f"select {condition}, {a}, {b}")

    def convert(self, name: str, x: Value, type: Type) -> Value:
        assert x.type
        words = type.of(I32)
        if name == "fpext" and x.type.dtype is BF16:
            return self.cast("bitcast", self.binary("shl", self.cast("zext", x, words), 16), type)
        if name == "fptrunc" and type.dtype is BF16:
            bits = self.cast("bitcast", x, words)
            to_even = self.binary("add", self.binary("and", self.binary("lshr", bits, 16), 1), 0x7FFF)
            rounded = self.binary("lshr", self.binary("add", bits, to_even), 16)
            return self.cast("trunc", self.select(self.binary("fcmp uno", x, x), literal(0x7FC0, words), rounded), type)
        return self.cast(name, x, type)

    def extreme(self, predicate: str, a: Value, b: Value) -> Value:
        """The maximum or minimum with NaN kept, in the form that x86 has one instruction for."""
        a, b = (b, a) if b.is_number else (a, b)
        chosen = self.select(self.binary(f"fcmp {predicate}", a, b), a, b)
        return chosen if a.is_number else self.select(self.binary("fcmp uno", a, a), a, chosen)

    def from_library(self, name: str, type: Type, *args: Value) -> Value:
        if not type.lanes:
            return self.call(type, name + "f" * (type.dtype is F32), *args)
        result, scalar = Value("poison", type), Type(type.dtype)
        for lane in range(type.lanes):
            element = self.from_library(
                name, scalar, *(self.let(scalar, f"extractelement {a}, i64 {lane}") for a in args)
            )
            result = self.let(type, f"insertelement {result}, {element}, i64 {lane}")
        return result

    def broadcast(self, x: Value, type: Type) -> Value:
        if x.name[0] != "%":
            return Value(f"splat ({x})", type)
        first = self.let(type, f"insertelement {type} poison, {x}, i64 0")
        return self.let(type, f"shufflevector {first}, {type} poison, {type.of(I32)} zeroinitializer")

    def across_lanes(self, kind: str, x: Value, type: Type) -> Value:
        assert x.type
        if type.dtype.is_float and kind in ("add", "mul"):
            start = literal(-0.0 if kind == "add" else 1.0, type)
            return self.call(type, f"llvm.vector.reduce.f{kind}.{x.type.suffix}", start, x, flags="reassoc ")
        flags = "nsz " if type.dtype.is_float else ""
        return self.call(type, f"llvm.vector.reduce.{_ACROSS.get(kind, kind)}.{x.type.suffix}", x, flags=flags)


def _constant(op: Operation, type: Type) -> Value:
    value = decode(op.properties["value"])
    if not type.lanes:
        return literal(value, type)
    return Value(f"<{', '.join(str(literal(each, Type(type.dtype))) for each in value.tolist())}>", type)


def _comparison(to: Instructions, op: Operation, type: Type, a: Value, b: Value) -> Value:
    predicate = PREDICATE_NAMES[op.name][decode(op.properties["predicate"])]
    return to.binary(f"{op.name[-1]}cmp {predicate}", a, b)


def _shuffle(to: Instructions, op: Operation, type: Type, a: Value, b: Value) -> Value:
    lanes = ", ".join(f"i32 {lane}" for lane in decode(op.properties["mask"]))
    return to.let(type, f"shufflevector {a}, {b}, {type.of(I32)} <{lanes}>")


def _row(method: Callable[..., Value], name: str) -> Callable[..., Value]:
    return lambda to, op, type, *args: method(to, name, type, *args)


def _intrinsic(to: Instructions, name: str, type: Type, *args: Value) -> Value:
    return to.call(type, f"llvm.{name}.{type.suffix}", *args)


#: For an op's name without its dialect, how to spell it: ``(instructions, op, result type, *operands)``.
SPELLINGS: dict[str, Callable[..., Any]] = {
    **{op: _row(lambda to, name, _, a, b: to.binary(name, a, b), name) for op, name in _pairs(_BINARY).items()},
    **{op: _row(lambda to, name, type, x: to.convert(name, x, type), name) for op, name in _pairs(_CASTS).items()},
    **{op: _row(_intrinsic, name) for op, name in _pairs(_INTRINSICS).items()},
    **{name: _row(Instructions.from_library, name) for name in _LIBRARY.split()},
    "powf": _row(Instructions.from_library, "pow"),
    "constant": lambda to, op, type: _constant(op, type),
    "cmpi": _comparison,
    "cmpf": _comparison,
    "negf": lambda to, op, type, x: to.let(type, f"fneg {x}"),
    "maximumf": lambda to, op, type, a, b: to.extreme("ogt", a, b),
    "minimumf": lambda to, op, type, a, b: to.extreme("olt", a, b),
    "broadcast": lambda to, op, type, x: to.broadcast(x, type),
    "shuffle": _shuffle,
    "insert": lambda to, op, type, element, vector, lane: to.let(type, f"insertelement {vector}, {element}, {lane}"),
    "reduction": lambda to, op, type, x: to.across_lanes(op.properties["kind"].data.value, x, type),
}
WORD = Type(I64)
