"""Connects operators as a kernel's formulas say. The hardware and the simulator differ only in how they read."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from tilewright.dtypes import Shape
from tilewright.loops.affine import ZERO, Affine, variable
from tilewright.loops.expr import CONSTANT, GUARD, LOAD, Expr, Storage, guard, make, substitute
from tilewright.targets.verilog.arithmetic.numbers import Value
from tilewright.targets.verilog.arithmetic.operators import absolute, negate
from tilewright.targets.verilog.arithmetic.sums import Accumulator
from tilewright.targets.verilog.formats import Fixed, Integer
from tilewright.targets.verilog.hardware.operators import Operators
from tilewright.targets.verilog.logic.bits import Bits, constant, mux, tree
from tilewright.targets.verilog.logic.integers import Int, index_of
from tilewright.targets.verilog.real import kernels as real
from tilewright.targets.verilog.real.kernels import Kernel

#: Takes a tensor, an offset, and any value to add to that.
Read = Callable[[Storage, Affine, Bits | None], Bits]
_INTEGER_OPS: dict[str, Callable[[Bits, Bits], Bits]] = {
    **{f"arith.{name}i": getattr(operator, name) for name in ("add", "sub", "mul", "xor")},
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.maxsi": lambda a, b: mux(a.signed_less(b), b, a),
    "arith.minsi": lambda a, b: mux(a.signed_less(b), a, b),
    "arith.maxui": lambda a, b: mux(a < b, b, a),
    "arith.minui": lambda a, b: mux(a < b, a, b),
}


def _comparison(predicate: str, a: Bits, b: Bits) -> Bits:
    if predicate in ("eq", "ne"):
        return a.eq(b) ^ (predicate == "ne")
    a, b = (a, b) if predicate[1:] in ("lt", "ge") else (b, a)
    return (a.signed_less(b) if predicate[0] == "s" else a < b) ^ (predicate[2] == "e")


def _identity(combiner: str, dtype: Any) -> Expr:
    top = 1 << dtype.width - 1
    values = {
        real.MAX: -math.inf,
        real.MIN: math.inf,
        real.MUL: 1,
        "arith.muli": 1,
        "arith.andi": -1,
        "arith.minui": -1,
    }
    return make(CONSTANT, (), dtype, (values | {"arith.maxsi": -top, "arith.minsi": top - 1}).get(combiner, 0))


@dataclass(frozen=True, eq=False)
class Steps:
    """A kernel whose fold takes several terms in each step. Its variables are the result's, and then the steps'."""

    kernel: Kernel
    #: The most terms in a step, or None for all.
    units: int | None

    @cached_property
    def lanes(self) -> Shape:
        """The terms of a step along each of the fold's dimensions: for the fewest steps, and then the fewest units."""
        extents = self.kernel.fold.extents if self.kernel.fold else ()
        choices = [sorted({-(-n // steps) for steps in range(1, n + 1)}, reverse=True) for n in extents]
        found: list[Shape] = [()]
        for each in choices:
            found = [(*lanes, n) for lanes in found for n in each if math.prod(lanes) * n <= (self.units or math.inf)]
        return min(
            found,
            key=lambda lanes: (
                math.prod(-(-n // k) for n, k in zip(extents, lanes, strict=True)),
                math.prod(lanes),
                lanes,
            ),
        )

    @property
    def counts(self) -> Shape:
        rank = len(self.kernel.result.shape)
        return tuple(-(-n // k) for n, k in zip(self.kernel.extents[rank:], self.lanes, strict=True))

    @property
    def extents(self) -> Shape:
        return (*self.kernel.result.shape, *self.counts)

    @cached_property
    def step(self) -> Affine:
        """It is 0 only in the first."""
        return sum((variable(dim, n) for dim, n in enumerate(self.counts, len(self.kernel.result.shape))), ZERO)

    @cached_property
    def terms(self) -> list[tuple[Expr, ...]]:
        """Those of one step. One beyond the fold's end changes nothing."""
        if not (fold := self.kernel.fold):
            return []
        rank, terms = len(self.kernel.result.shape), []
        for lane in product(*map(range, self.lanes)):
            parts = enumerate(zip(self.counts, self.lanes, lane, strict=True), rank)
            indices = {dim: variable(dim, count) * width + own for dim, (count, width, own) in parts}
            factors = [substitute(each, indices) for each in fold.factors]
            for dim, index in indices.items():
                factors = [
                    guard(self.kernel.extents[dim] - 1 - index, x, _identity(fold.combiner, x.dtype)) for x in factors
                ]
            terms.append(tuple(factors))
        return terms + (
            [(guard(self.step * -1, fold.start, _identity(real.SUM, fold.start.dtype)),)] if fold.start else []
        )

    @cached_property
    def accumulator(self) -> Accumulator | None:
        if not (fold := self.kernel.fold) or fold.combiner != real.SUM:
            return None
        kinds: Any = tuple(dict.fromkeys(tuple(each.dtype for each in term) for term in self.terms))
        return Accumulator(kinds, math.prod(fold.extents) + bool(fold.start), fold.precision)


class Wiring:
    def __init__(self, steps: Steps, operators: Operators, counters: Mapping[int, Int], read: Read) -> None:
        self._steps, self._operators, self._counters, self._read = steps, operators, counters, read
        self._values: dict[Expr, Bits] = {}

    def holds(self, margin: Affine) -> Bits:
        return ~(index_of(margin, self._counters) < 0)

    def _applied(self, x: Any, operands: Sequence[Bits], period: float = 0) -> Bits:
        values = [Value(bits, arg.dtype) for bits, arg in zip(operands, x.args, strict=True)]
        if x.op in _INTEGER_OPS:
            return _INTEGER_OPS[x.op](*operands)
        if x.op in ("arith.extsi", "arith.extui", "arith.trunci", "arith.index_cast"):
            return (operands[0].signed if x.op == "arith.extsi" else operands[0].unsigned)(x.dtype.width)
        if x.op in (real.SELECT, "arith.cmpi"):
            return mux(*operands) if x.op == real.SELECT else _comparison(x.data, *operands)
        if x.op in (real.NEG, real.ABS):
            return (negate if x.op == real.NEG else absolute)(*values).bits
        if x.op == real.SUM:
            terms = real.terms_of(x, values)
            accumulator = Accumulator(
                tuple(dict.fromkeys(tuple(v.format for v in term) for term in terms)), len(terms), x.data[1]
            )
            return self._operators.result(accumulator, self._operators.total(accumulator, terms), x.dtype)
        if isinstance(values[0].format, Integer):
            bits = (operands[0].signed if x.data == "signed" else operands[0].unsigned)(operands[0].width + 1)
            values = [Value(bits, Fixed(bits.width, 0))]
        return self._operators.apply(x, values, period)

    def value(self, x: Any) -> Bits:
        if x not in self._values:
            if x.op == CONSTANT:
                bits = constant(int(x.dtype.encode(x.data)), x.dtype.width)
            elif x.op == LOAD:
                bits = self._read(x.data.array.storage, x.data.offset, self.value(x.args[0]) if x.args else None)
            elif x.op == GUARD:
                holds = self.holds(x.data)
                bits = (
                    mux(holds, *map(self.value, x.args)) if holds.value is None else self.value(x.args[not holds.value])
                )
            else:
                bits = self._applied(x, list(map(self.value, x.args)))
            self._values[x] = bits
        return self._values[x]

    def _combined(self, a: Bits, b: Bits, period: float = 0) -> Bits:
        fold, total = self._steps.kernel.fold, self._steps.kernel.total
        assert fold
        return self._applied(make(fold.combiner, (total, total), total.dtype), [a, b], period)

    def partial(self) -> Bits:
        """The fold of one step's terms."""
        if accumulator := self._steps.accumulator:
            terms: Any = [[Value(self.value(x), x.dtype) for x in term] for term in self._steps.terms]  # type: ignore[arg-type]
            return self._operators.total(accumulator, terms)
        return tree(self._combined, [self.value(x) for (x,) in self._steps.terms])

    def merge(self, state: Bits, partial: Bits, is_first: Bits) -> Bits:
        accumulator = self._steps.accumulator
        merged = (
            self._operators.merge(accumulator, state, partial)
            if accumulator
            else self._combined(state, partial, math.inf)
        )
        return mux(is_first, partial, merged)

    def finish(self, state: Bits | None) -> Bits:
        kernel, accumulator = self._steps.kernel, self._steps.accumulator
        if state is not None:
            out: Any = kernel.total.dtype
            self._values[kernel.total] = self._operators.result(accumulator, state, out) if accumulator else state
        return self.value(kernel.body)
