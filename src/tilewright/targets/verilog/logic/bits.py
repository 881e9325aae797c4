"""Signals, and the modules that hold them. Equal combinational signals are one object, and constants fold."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import pairwise
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from tilewright.runtime.locks import ForkSafeLock

_T = TypeVar("_T")
_FOLDS: dict[str, Callable[[int, int], Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "divu": operator.floordiv,
    "modu": operator.mod,
    "shl": operator.lshift,
    "shru": operator.rshift,
}
#: These keep a value from one cycle to the next. A wire, a register and a memory are driven after they are made.
STATEFUL = "register", "memory"


def _binary(op: str) -> Callable[[Bits, Bits | int], Bits]:
    def build(a: Bits, other: Bits | int) -> Bits:
        b, ones = a.like(other), (1 << a.width) - 1
        if a.value is not None and b.value is not None:
            return constant(_FOLDS[op](a.value, b.value), a.width)
        if a.value is not None and op in ("add", "mul", "and", "or", "xor"):
            a, b = b, a
        if b.value == {"and": ones, "mul": 1, "divu": 1}.get(op, None if op == "modu" else 0) and b.value is not None:
            return a
        if (op, b.value) in (("and", 0), ("mul", 0), ("or", ones)):
            return b
        return a if a is b and op in ("and", "or") else make(op, (a, b), a.width)

    return build


class Bits:
    """Both operands of an operator have the width of its result. Slices count from the lowest bit."""

    __slots__ = ("__weakref__", "args", "data", "op", "width")

    def __init__(self, op: str, args: tuple[Bits, ...], width: int, data: Any = None) -> None:
        self.op, self.args, self.width, self.data = op, args, width, data

    __add__, __sub__, __mul__, __floordiv__, __mod__ = map(_binary, ("add", "sub", "mul", "divu", "modu"))
    __and__, __or__, __xor__ = map(_binary, ("and", "or", "xor"))

    @property
    def value(self) -> int | None:
        return self.data if self.op == "constant" else None

    def like(self, other: Bits | int) -> Bits:
        if isinstance(other, Bits) and other.width != self.width:
            raise ValueError(f"takes operands of one width, not {self.width} and {other.width}")
        return other if isinstance(other, Bits) else constant(other, self.width)

    def named(self, name: str) -> Bits:
        return self if self.op in ("constant", "input") else make("name", (self,), self.width, name)

    def __invert__(self) -> Bits:
        return self.args[0] if self.op == "xor" and self.args[1] is self.like(-1) else self ^ -1

    def __neg__(self) -> Bits:
        return self.like(0) - self

    def __getitem__(self, place: int | slice) -> Bits:
        picked = range(self.width)[place]
        low, width = (picked, 1) if isinstance(picked, int) else (picked.start, len(picked))
        if width == self.width:
            return self
        if self.value is not None or not width:
            return constant((self.value or 0) >> low, width)
        if self.op == "extract":
            return self.args[0][self.data + low : self.data + low + width]
        if self.op != "concat":
            return make("extract", (self,), width, low)
        parts = []
        for part in reversed(self.args):
            parts.append(part[max(low, 0) : max(low + width, 0)])
            low -= part.width
        return concat(*reversed(parts))

    def top(self, count: int) -> Bits:
        """Its highest bits, with zeros below them if it has too few."""
        return self[self.width - count :] if count <= self.width else concat(self, constant(0, count - self.width))

    def unsigned(self, width: int) -> Bits:
        return self[:width] if width <= self.width else concat(constant(0, width - self.width), self)

    def signed(self, width: int) -> Bits:
        if self.value is not None:
            return constant(self.value - (self.value >> self.width - 1 << self.width), width)
        return self[:width] if width <= self.width else make("sext", (self,), width)

    def times(self, count: int) -> Bits:
        """A bit, repeated."""
        return self.signed(count)

    def _compare(self, predicate: str, other: Bits | int) -> Bits:
        b = self.like(other)
        if self.value is not None and b.value is not None:
            return constant(self.value == b.value if predicate == "eq" else self.value < b.value, 1)
        if predicate == "ult" and (b.value == 0 or self.value == (1 << self.width) - 1):
            return FALSE
        return constant(predicate == "eq", 1) if self is b else make("icmp", (self, b), 1, predicate)

    def eq(self, other: Bits | int) -> Bits:
        if self.width == 1 and isinstance(other, int):
            return self if other else ~self
        return self._compare("eq", other)

    def __lt__(self, other: Bits | int) -> Bits:
        """As unsigned numbers."""
        return TRUE if isinstance(other, int) and other >> self.width else self._compare("ult", other)

    def signed_less(self, other: Bits) -> Bits:
        return concat(~self[-1], self[:-1]) < concat(~other[-1], other[:-1])

    def any(self) -> Bits:
        return ~self.eq(0)

    def all(self) -> Bits:
        return self.eq(-1 % (1 << self.width))

    def _shift(self, op: str, by: Bits) -> Bits:
        if by.value is not None:
            count = min(by.value, self.width)
            return self[count:].unsigned(self.width) if op == "shru" else self[: self.width - count].top(self.width)
        width = max(self.width, by.width)
        return _binary(op)(self.unsigned(width), by.unsigned(width))[: self.width]

    def __lshift__(self, by: Bits) -> Bits:
        return self._shift("shl", by)

    def __rshift__(self, by: Bits) -> Bits:
        return self._shift("shru", by)

    def negated_if(self, condition: Bits) -> Bits:
        return (self ^ condition.times(self.width)) + condition.unsigned(self.width)

    def drive(self, value: Bits, enable: Bits | None = None) -> Bits:
        """For a wire, or for a register."""
        self.args = (self.like(value),) if self.op == "wire" else (self.like(value), TRUE if enable is None else enable)
        return self


_interned: WeakValueDictionary[Any, Bits] = WeakValueDictionary()
_interning = ForkSafeLock()


def make(op: str, args: tuple[Bits, ...], width: int, data: Any = None) -> Bits:
    with _interning:
        return _interned.setdefault((op, args, width, data), Bits(op, args, width, data))


def constant(value: int, width: int) -> Bits:
    return make("constant", (), width, int(value) % (1 << width))


TRUE, FALSE = constant(1, 1), constant(0, 1)


def port(name: str, width: int) -> Bits:
    return make("input", (), width, name)


def wire(name: str, width: int) -> Bits:
    return Bits("wire", (), width, name)


def register(name: str, width: int, *, resets: bool = False) -> Bits:
    """A reset makes it 0."""
    return Bits("register", (), width, (name, resets))


def concat(*parts: Bits) -> Bits:
    """The first is the highest."""
    merged: list[Bits] = []
    for part in (x for each in parts if each.width for x in (each.args if each.op == "concat" else [each])):
        if merged and merged[-1].value is not None and part.value is not None:
            part = constant(merged[-1].value << part.width | part.value, merged.pop().width + part.width)
        merged.append(part)
    if len(merged) < 2:
        return merged[0] if merged else constant(0, 0)
    return make("concat", tuple(merged), sum(each.width for each in merged))


def split(word: Bits, *widths: int) -> list[Bits]:
    """Undoes `concat`."""
    ends = [sum(widths[number:]) for number in range(len(widths) + 1)]
    return [word[low:high] for high, low in pairwise(ends)]


def mux(condition: Bits, then: Bits | int, otherwise: Bits | int) -> Bits:
    typed = then if isinstance(then, Bits) else otherwise
    assert isinstance(typed, Bits) and condition.width == 1
    a, b = typed.like(then), typed.like(otherwise)
    if condition.value is not None or a is b:
        return a if condition.value else b
    if a.width == 1 and (a.value is not None or b.value is not None):
        return (
            condition & a | ~condition & b
            if a.value != 1 and b.value != 1
            else (condition | b if a.value else ~condition | a)
        )
    return (
        mux(~condition, b, a)
        if condition.op == "xor" and condition.args[1] is TRUE
        else make("mux", (condition, a, b), a.width)
    )


def tree(combine: Callable[[_T, _T], _T], values: Sequence[_T]) -> _T:
    half = len(values) // 2
    return combine(tree(combine, values[:half]), tree(combine, values[half:])) if half else values[0]


def any_of(bits: Iterable[Bits]) -> Bits:
    return tree(operator.or_, [FALSE, *bits])


def all_of(bits: Iterable[Bits]) -> Bits:
    return reduce(operator.and_, bits, TRUE)


def index_bits(count: int) -> int:
    return max(count - 1, 0).bit_length()


def lookup(name: str, values: Sequence[int], width: int, index: Bits) -> Bits:
    """A table of constants. An index past its end gives 0."""
    if index.value is not None or len(set(values)) == 1:
        return constant([*values, 0][min(index.value or 0, len(values))], width)
    return make("table", (index.unsigned(index_bits(len(values))),), width, (name, tuple(values)))


@dataclass(eq=False)
class Module:
    """It also has the ports ``clock`` and ``reset`` if it needs them."""

    name: str
    #: What it does, in a sentence.
    note: str
    inputs: Sequence[Bits]
    outputs: dict[str, Bits]
    #: For an operator: its cycles, and the estimated time in ns from its last register or else from its inputs.
    latency: int = 0
    delay: float = field(default=0, repr=False)

    def __call__(self, *values: Bits, label: str = "") -> dict[str, Bits]:
        passed = tuple(wanted.like(each) for wanted, each in zip(self.inputs, values, strict=True))
        instance = make("instance", passed, 0, (self, label or self.name))
        return {name: make("output", (instance,), each.width, name) for name, each in self.outputs.items()}

    @cached_property
    def signals(self) -> list[Bits]:
        return in_order(self.outputs.values())

    @cached_property
    def parts(self) -> list[Module]:
        """The modules within it, each after its own, and then itself."""
        inner = dict.fromkeys(each.data[0] for each in self.signals if each.op == "instance")
        return [*dict.fromkeys(part for each in inner for part in each.parts), self]

    @cached_property
    def timing_ports(self) -> list[str]:
        own = [each for part in self.parts for each in part.signals if each.op in STATEFUL]
        return ["clock"] * bool(own) + ["reset"] * any(each.op == "register" and each.data[1] for each in own)


def in_order(roots: Iterable[Bits]) -> list[Bits]:
    """Each signal after its operands, but for those of a wire or of something stateful."""
    found: dict[Bits, None] = {}
    later = list(roots)
    for root in later:
        stack: list[tuple[Bits, Iterator[Bits]]] = [(root, _operands(root))]
        while stack and root not in found:
            signal, waiting = stack[-1]
            if (operand := next((each for each in waiting if each not in found), None)) is not None:
                stack.append((operand, _operands(operand)))
                continue
            found[stack.pop()[0]] = None
            later += signal.args if signal.op in ("wire", *STATEFUL) else ()
    return list(found)


def _operands(signal: Bits) -> Iterator[Bits]:
    return iter(() if signal.op in ("wire", *STATEFUL) else signal.args)
