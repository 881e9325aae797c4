"""Each op of `arith` and `math`, on each element type, in terms of words.

An i32 is a `Sum`, an i64 a `Long`, an i1 a `Truth`, and an f32 or an f64 a plain value. A narrower type is a `Part`.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from xdsl.dialects.builtin import f32, f64, i1, i32
from xdsl.ir import Block, SSAValue

from tilewright.dtypes import BF16, BOOL, F32, F64, I32, I64, DType, Number
from tilewright.errors import UnsupportedError
from tilewright.ir import thread
from tilewright.ir.definition import decode
from tilewright.ir.types import element_type
from tilewright.loops.scopes import Values
from tilewright.loops.threads.halves import from_half, to_bfloat, to_half
from tilewright.loops.threads.longs import Long, Longs
from tilewright.loops.threads.machine import Machine
from tilewright.loops.threads.sums import Sum
from tilewright.loops.threads.words import Truth, Words, made_by

Scalar: TypeAlias = Any
_SIGNED = {"shrsi", "divsi", "remsi", "floordivsi", "minsi", "maxsi", "extsi", "sitofp"}
_FOLDS = {"addf": operator.add, "subf": operator.sub, "mulf": operator.mul}
_DIVISIONS = {"divsi", "remsi", "floordivsi", "divui", "remui"}


class Part(NamedTuple):
    """Some bits of a word, whose others may be anything."""

    word: Sum
    shift: int = 0


def _value_of(x: SSAValue) -> Any:
    return decode(x.owner.properties["value"]) if isinstance(x.owner, thread.Constant) else None


class Scalars(Words):
    def __init__(self, block: Block, machine: Machine) -> None:
        super().__init__(block)
        self.machine, self.longs = machine, Longs(self)

    def literal(self, value: Number, dtype: DType) -> Scalar:
        if dtype in (F32, F64, BOOL):
            return bool(value) if dtype is BOOL else self.constant(value, dtype)
        number = int(dtype.numpy.type(value).view(np.uint16) if dtype.is_float else value)
        return Long.of(number) if dtype is I64 else Sum((), number) if dtype is I32 else Part(Sum((), number))

    def extended(self, x: Scalar, dtype: DType, *, is_signed: bool = False) -> Sum:
        """For a type of up to 32 bits."""
        if dtype is BOOL:
            return self.flag(x) * (-1 if is_signed else 1)
        if dtype is F32:
            number = _value_of(x)
            if number is None:
                return self.known(self.reinterpreted(x, i32))
            return Sum((), int(np.float32(number).view(np.int32)))
        if dtype is I32:
            return x  # type: ignore[no-any-return]
        if is_signed:
            return self.bits("shrsi", x.word * (1 << 32 - dtype.bits - x.shift), 32 - dtype.bits)
        return self.bits("andi", self.bits("shrui", x.word, x.shift), (1 << dtype.bits) - 1)

    def narrowed(self, word: Sum, dtype: DType, shift: int = 0) -> Scalar:
        if dtype is BOOL:
            return self.compare("ne", self.bits("andi", word, 1), Sum())
        if dtype is F32:
            return self.constant(0, F32) if word == Sum() else self.reinterpreted(self.word(word), f32)
        return self.short(word) if dtype is I32 else Part(word, shift)

    def words_of(self, x: Scalar, dtype: DType) -> list[Sum]:
        if dtype is F64:
            return [self.known(each) for each in made_by(x, "join") or (self.apply(n, i32, x) for n in ("low", "high"))]
        return [x.low, self.longs.high(x)] if dtype is I64 else [self.extended(x, dtype)]

    def from_words(self, words: Sequence[Sum], dtype: DType) -> Scalar:
        if dtype is F64:
            return self.apply("join", f64, *map(self.word, words))
        return self.longs.joined(*words) if dtype is I64 else self.narrowed(words[0], dtype)

    def packed(self, elements: Sequence[Scalar], dtype: DType) -> list[Sum]:
        """As memory holds them. A part of a word is followed by anything."""
        if dtype.bits >= 32:
            return [word for each in elements for word in self.words_of(each, dtype)]

        def word(parts: Sequence[Part]) -> Sum:
            if all(each == Part(parts[0].word, n * dtype.bits) for n, each in enumerate(parts)):
                return parts[0].word
            return sum((self.extended(x, dtype) * (1 << n * dtype.bits) for n, x in enumerate(parts)), Sum())

        count = 32 // dtype.bits
        return [word(elements[start : start + count]) for start in range(0, len(elements), count)]

    def unpacked(self, words: Sequence[Sum], dtype: DType) -> list[Scalar]:
        if dtype.bits == 64:
            return [self.from_words(words[start : start + 2], dtype) for start in range(0, len(words), 2)]
        return [self.narrowed(word, dtype, shift) for word in words for shift in range(0, 32, dtype.bits)]

    def to_carry(self, x: Scalar, dtype: DType) -> Values:
        return [x] if dtype in (F32, F64) else list(map(self.word, self.words_of(x, dtype)))

    def carried(self, values: Iterator[SSAValue], dtype: DType) -> Scalar:
        if dtype in (F32, F64):
            return next(values)
        return self.from_words([self.known(next(values)) for _ in range(1 + (dtype is I64))], dtype)

    def choose(self, condition: Truth, a: Scalar, b: Scalar, dtype: DType) -> Scalar:
        if dtype is BOOL:
            otherwise = self.all([self.logic("xori", condition, True), b])
            return self.logic("ori", self.all([condition, a]), otherwise)
        if not isinstance(a, Part):
            return {I64: self.longs.select, I32: self.select}.get(dtype, self.either)(condition, a, b)  # type: ignore[operator]
        if a.shift == b.shift or b.word == Sum():
            return Part(self.select(condition, a.word, b.word), a.shift)
        return Part(self.select(condition, self.extended(a, dtype), self.extended(b, dtype)))

    def _divided(self, function: str, a: Scalar, b: Scalar, dtype: DType) -> Scalar:
        """For i32 or i64. Signed numbers are divided by their sizes."""
        kind: Any = self.longs if dtype is I64 else self
        zero = self.literal(0, dtype)
        signs = [kind.compare("slt", each, zero) if function in _SIGNED else False for each in (a, b)]
        quotient, rest = kind.divide(*map(kind.negated_if, signs, (a, b)))
        if function.startswith("rem"):
            return kind.negated_if(signs[0], rest)
        quotient = kind.negated_if(differ := self.logic("xori", *signs), quotient)
        if function != "floordivsi":
            return quotient
        is_rounded_up = self.flag(self.all([differ, kind.compare("ne", rest, zero)]))
        return self.longs.subtract(quotient, Long(is_rounded_up)) if dtype is I64 else quotient - is_rounded_up

    def _on_words(self, function: str, a: Sum, b: Sum) -> Sum:
        if function in ("addi", "subi", "muli"):
            return a + b if function == "addi" else a - b if function == "subi" else self.times(a, b)
        if function in _DIVISIONS:
            return self._divided(function, a, b, I32)  # type: ignore[no-any-return]
        return (self.extreme if function in ("minsi", "maxsi") else self.bits)(function, a, b)

    def _on_longs(self, function: str, a: Long, b: Long) -> Long:
        longs = self.longs
        if method := {"addi": longs.add, "subi": longs.subtract, "muli": longs.multiply}.get(function):
            return method(a, b)
        if function in _DIVISIONS:
            return self._divided(function, a, b, I64)  # type: ignore[no-any-return]
        if function[:3] not in ("min", "max"):
            return longs.shift(function, a, b.low) if function.startswith("sh") else longs.bits(function, a, b)
        if a.upper is b.upper is None:
            return Long(self._on_words(function, a.low, b.low))
        return longs.select(longs.compare(function[3] + ("lt" if function[1] == "i" else "gt"), a, b), a, b)

    def _on_integers(
        self, function: str, args: Sequence[Scalar], source: DType, dtype: DType, predicate: str
    ) -> Scalar:
        if source is BOOL and function in ("andi", "ori", "xori"):
            return self.logic(function, *args)
        if source is I64 and function != "trunci":
            return self.longs.compare(predicate, *args) if predicate else self._on_longs(function, *args)
        is_signed = function in _SIGNED or predicate.startswith("s")
        words = [args[0].low] if source is I64 else [self.extended(x, source, is_signed=is_signed) for x in args]
        if predicate:
            return self.compare(predicate, *words)
        if dtype is I64:
            return Long(words[0]) if is_signed else self.longs.joined(words[0], Sum())
        return self.narrowed(self._on_words(function, *words) if len(words) == 2 else words[0], dtype)

    def _long_to_float(self, x: Long, dtype: DType, *, is_signed: bool) -> SSAValue:
        """For an f32, the bits beyond a word are gathered in its lowest, so that it is rounded only once."""
        type, longs = element_type(dtype), self.longs
        is_below = is_signed and longs.compare("slt", x, Long.of(0))
        x = longs.negated_if(is_below, x)
        high = self.apply("uitofp", type, self.word(longs.high(x)))
        if dtype is F64:
            size = self.apply(
                "fma", type, high, self.constant(2.0**32, F64), self.apply("uitofp", type, self.word(x.low))
            )
        else:
            shift = self.extreme("maxsi", self.bits("shrui", self.extended(high, F32), 23) - 126, Sum())
            top = longs.shift("shrui", x, shift)
            lost = self.flag(longs.compare("ne", longs.shift("shli", top, shift), x))
            rounded = self.apply("uitofp", type, self.word(self.bits("ori", top.low, lost)))
            size = self.apply("mulf", type, rounded, self.narrowed((shift + 127) * (1 << 23), F32))
        return self.either(is_below, self.apply("negf", type, size), size)

    def _float_to_long(self, x: SSAValue, dtype: DType) -> Long:
        size = self.apply("trunc", type := x.type, self.apply("absf", type, x))
        high = self.apply("floor", type, self.apply("mulf", type, size, self.constant(2.0**-32, dtype)))
        low = self.apply("fma", type, high, self.constant(-(2.0**32), dtype), size)
        found = Long(*(self.known(self.apply("fptoui", i32, each)) for each in (low, high)))
        return self.longs.negated_if(self.apply("cmpf", i1, x, self.constant(0, dtype), predicate="olt"), found)

    def _widened(self, x: Scalar, dtype: DType) -> SSAValue:
        if dtype is BF16:
            return self.narrowed(self.bits("andi", x.word, -1 << 16) if x.shift else x.word * (1 << 16), F32)  # type: ignore[no-any-return]
        if dtype.bits > 16:
            return x  # type: ignore[no-any-return]
        bits = self.bits("shrui", x.word, x.shift)
        return self.apply("from_half", f32, self.word(bits)) if self.machine.has_halves else from_half(self, bits)

    def _rounded(self, x: SSAValue, dtype: DType) -> Scalar:
        if dtype is BF16:
            return Part(to_bfloat(self, x), 16)
        if dtype.bits > 16:
            return x
        return Part(self.known(self.apply("to_half", i32, x)) if self.machine.has_halves else to_half(self, x))

    def _extreme(self, function: str, a: SSAValue, b: SSAValue, dtype: DType) -> SSAValue:
        """NaN wins."""
        a, b = (b, a) if _value_of(a) is not None else (a, b)
        if (limit := _value_of(b)) is not None and not math.isnan(limit):
            return self.either(self.apply("cmpf", i1, a, b, predicate="olt" if function[1] == "a" else "ogt"), b, a)
        usual = self.apply(f"{function[:3]}numf", a.type, a, b)
        return self.either(self.apply("cmpf", i1, a, b, predicate="uno"), self.constant(math.nan, dtype), usual)

    def _on_floats(self, function: str, args: Sequence[Scalar], source: DType, dtype: DType, predicate: str) -> Scalar:
        values, wide = [self._widened(each, source) for each in args], dtype.widened
        if function in ("fptosi", "fptoui"):
            if dtype is I64:
                return self._float_to_long(values[0], source.widened)
            return self.narrowed(self.known(self.apply(function, i32, *values)), dtype)
        if function in ("maximumf", "minimumf"):
            return self._rounded(self._extreme(function, values[0], values[1], wide), dtype)
        if function in ("extf", "truncf") and source.widened is wide:
            return self._rounded(values[0], dtype)
        if function in _FOLDS and None not in (numbers := list(map(_value_of, values))):
            return self._rounded(self.constant(_FOLDS[function](*numbers), wide), dtype)
        if function not in thread.FUNCTIONS:
            raise UnsupportedError(f"a GPU's threads have no {function} for {source}")
        result = self.apply(function, element_type(wide), *values, predicate=predicate or None)
        return result if predicate else self._rounded(result, dtype)

    def compute(
        self, function: str, args: Sequence[Scalar], source: DType, dtype: DType, predicate: str = ""
    ) -> Scalar:
        """``function`` is the op's name without its dialect, and ``source`` the type of its last operand."""
        if function == "select":
            return self.choose(*args, dtype)  # type: ignore[call-arg]
        if function == "bitcast":
            return args[0] if dtype.bits < 32 else self.from_words(self.words_of(args[0], source), dtype)
        if function not in ("sitofp", "uitofp"):
            return (self._on_floats if source.is_float else self._on_integers)(function, args, source, dtype, predicate)
        x, is_signed = args[0], function == "sitofp"
        if source is I64 and (x.upper is not None or not is_signed):
            return self._rounded(self._long_to_float(x, dtype.widened, is_signed=is_signed), dtype)
        word = x.low if source is I64 else self.extended(x, source, is_signed=is_signed)
        return self._rounded(self.apply(function, element_type(dtype.widened), self.word(word)), dtype)
