"""Writes the ops of one function as C++ statements, with a variable only where a value needs one."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects import arith, scf, vector
from xdsl.dialects.builtin import IndexType, MemRefType
from xdsl.ir import Block, Operation, SSAValue

from tilewright.dtypes import BOOL, INDEX, Size
from tilewright.errors import UnsupportedError
from tilewright.ir.definition import decode
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.loops.code import Code
from tilewright.targets.cpp.names import Names
from tilewright.targets.cpp.polynomials import Polynomials, constant_of
from tilewright.targets.cpp.spellings import (
    ATOM,
    FUNCTIONS,
    PRODUCT,
    SPELLINGS,
    SUM,
    TAKE_SCALARS,
    UNARY,
    Kind,
    Text,
    call,
    literal,
    negation,
)

WIDTH, INDENT = 120, "    "
_LONGEST_INLINED = 64
_WORDS = {"add": "sum", "fma": "sum", "sub": "difference", "mul": "product", "div": "quotient", "rem": "rest"}
_WORDS |= {"max": "most", "min": "least", "cmp": "holds", "sel": "chosen", "abs": "size", "shu": "lanes"}
_IDENTIFIER = re.compile(r"(?<![\w.])[A-Za-z_]\w*")


class Line(NamedTuple):
    depth: int
    text: str
    #: A variable that it only defines. The line goes if nothing uses that.
    defines: str | None = None


def wrap_line(text: str, indent: str = "") -> str:
    """A long line is cut after the commas of its outermost call."""
    if len(indent + text) <= WIDTH or text.startswith("//"):
        return indent + text
    depths = list(accumulate((each == "(") - (each == ")") for each in text))
    cuts = [-2, *(found.start() for found in re.finditer(", ", text) if depths[found.start()] == 1), len(text)]
    first, *pieces = (text[start + 2 : end] for start, end in pairwise(cuts))
    lines = [indent + first]
    for piece in pieces:
        lines[-1] += ","
        if len(lines[-1]) + len(piece) + 2 > WIDTH:
            lines.append(indent + INDENT[1:])
        lines[-1] += f" {piece}"
    return "\n".join(lines)


def only_user(value: SSAValue) -> Operation | None:
    """The one op that uses it, if that is in its own block."""
    use, block = value.first_use, value.owner if isinstance(value.owner, Block) else value.owner.parent
    return use.operation if use and value.has_one_use() and use.operation.parent is block else None


def _has_effect(op: Operation) -> bool:
    return bool(op.regions) or not op.results


class Statements:
    """A subclass adds the ops that touch memory, as methods that `handler` finds."""

    def __init__(self, names: Names, functions: set[tuple[str, Any]]) -> None:
        """``functions`` collects the op and the type of each call of `FUNCTIONS`."""
        self.names, self._functions = names, functions
        self.lines: list[Line] = []
        self.texts: dict[SSAValue, Text] = {}
        self.polynomials, self._depth = Polynomials(), 1
        #: The values that are written over a variable of a loop, and those whose texts read memory.
        self._in_place: dict[SSAValue, str] = {}
        self.reading: set[SSAValue] = set()
        #: The names of all loops' counters, and of those that are in scope.
        self._counters, self._open = set[str](), set[str]()
        #: For each op, how many before it in its block have an effect.
        self._effects: dict[Operation, int] = {}

    def add(self, text: str, defines: str | None = None) -> None:
        self.lines.append(Line(self._depth, text, defines))

    @contextmanager
    def braces(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.add(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.add(closing)

    def finish(self) -> tuple[str, set[str]]:
        """The body, and the names that it uses."""
        kept, used = [], set[str]()
        for depth, text, defines in reversed(self.lines):
            if defines is None or defines in used:
                used.update(() if text.startswith("//") else _IDENTIFIER.findall(text))
                kept.append(wrap_line(text, INDENT * depth) if text else "")
        return "\n".join(reversed(kept)), used

    def kind(self, value: SSAValue) -> Kind:
        return Kind.of(value.type)

    def _polynomial(self, value: SSAValue) -> Text:
        parts = []
        terms = sorted(self.polynomials(value).items(), key=lambda term: (term[1] < 0, not term[0]))
        for factors, k in terms or [((), 0)]:
            words = [*(self[each].within(ATOM) for each in factors), *[str(abs(k))] * (abs(k) != 1 or not factors)]
            parts += ["-" if k < 0 else "+", " * ".join(words)]
        text = "-" * (parts[0] == "-") + " ".join(parts[1:])
        return Text(text, SUM if len(parts) > 2 else PRODUCT if " " in text else UNARY * (parts[0] == "-"))

    def _constant(self, value: SSAValue) -> Text:
        kind, number = self.kind(value), constant_of(value)
        if not kind.lanes:
            return literal(number, kind.dtype)
        assert np.array_equal(number, np.arange(len(number)) * number[min(1, len(number) - 1)])
        return call(f"iota<{kind.element}, {kind.lanes}>", *number[1:2][number[1:2] != 1])

    def __getitem__(self, value: SSAValue) -> Text:
        if value in self.texts:
            return self.texts[value]
        if isinstance(value.owner, vector.BroadcastOp):
            return call(self.kind(value), self[value.owner.source])
        return self._polynomial(value) if self.polynomials.is_expanded(value) else self._constant(value)

    def size(self, size: Size) -> Text:
        if not is_symbolic(size):
            return literal(size, INDEX)
        value = Code(block := Block()).constant(size)
        self.ops(block.ops)
        return self[value]

    def _operands(self, op: Any) -> list[Text]:
        is_mixed = op.name in TAKE_SCALARS and not (op.name == "arith.cmpi" and decode(op.predicate) > 5)  # unsigned
        values = op.operands[isinstance(op, arith.SelectOp) :]
        spread = [each for each in values if isinstance(each.owner, vector.BroadcastOp)] if is_mixed else []
        spread = [each for each in spread if len(spread) < len(values) or each is not values[0]]
        return [self[each.owner.source if each in spread and each in values else each] for each in op.operands]

    def _is_inlined(self, value: Any, text: Text) -> bool:
        user = only_user(value)
        while isinstance(user, vector.BroadcastOp):
            user = only_user(user.vector)
        if user is None or user.regions or len(text.text) > _LONGEST_INLINED or isinstance(value.type, IndexType):
            return False
        return value not in self.reading or self._effects[user] == self._effects[value.owner]

    def define(self, value: Any, text: Text, word: str, *, reads: bool = False) -> None:
        sources = (x.owner.source if isinstance(x.owner, vector.BroadcastOp) else x for x in value.owner.operands)
        if reads or not self.reading.isdisjoint(sources):
            self.reading.add(value)
        if value not in self._in_place and self._is_inlined(value, text):
            self.texts[value] = text
            return
        self.reading.discard(value)
        if name := self._in_place.get(value):
            self.add(f"{name} = {text};")
        else:
            type = "auto" if isinstance(value.type, MemRefType) or self.kind(value).lanes else self.kind(value)
            self.add(f"const {type} {(name := self.names.fresh(word, numbered=True))} = {text};", name)
        self.texts[value] = Text(name)

    def compute(self, op: Any) -> None:
        if op.name not in SPELLINGS:
            raise UnsupportedError(f"C++ has no spelling for {op.name}")
        result, short = op.results[0], op.name.partition(".")[2]
        kind = Kind(INDEX) if isinstance(result.type, MemRefType) else self.kind(result)
        if op.name in FUNCTIONS:
            self._functions.add((op.name, kind.dtype))
        word = _WORDS.get(short[:3]) or FUNCTIONS.get(op.name) or ("holds" if kind.dtype is BOOL else "value")
        self.define(result, SPELLINGS[op.name](op, kind, self._operands(op)), word)

    def handler(self, op: Operation) -> Callable[[Any], None]:
        return getattr(self, op.name.replace(".", "_"), self.compute)

    def ops(self, ops: Iterable[Operation]) -> None:
        effects, listed = 0, list(ops)
        for op in listed:
            self._effects[op] = effects
            effects += _has_effect(op)
        for op in listed:
            is_free = isinstance(op, arith.ConstantOp | vector.BroadcastOp) or op.name.endswith(_ENDS)
            if not is_free and not (len(op.results) == 1 and self.polynomials.is_expanded(op.results[0])):
                self.handler(op)(op)

    def _declare(self, word: str, value: SSAValue, result: SSAValue, first: Text | None = None) -> str:
        name, unused = self.names.fresh(word, numbered=True), "[[maybe_unused]] " * (not result.first_use)
        self.add(f"{unused}{self.kind(value)} {name}{f' = {first}' if first else ''};")
        return name

    def _assign(self, variables: Sequence[str], values: Sequence[SSAValue]) -> None:
        """All at once: one that reads a variable which an earlier one writes is worked out first."""
        pairs = {name: self[x].text for name, x in zip(variables, values, strict=True) if self[x].text != name}
        for number, (name, text) in enumerate(list(pairs.items())):
            if not set(list(pairs)[:number]).isdisjoint(_IDENTIFIER.findall(text)):
                pairs[name] = self.names.fresh(f"next_{name}")
                self.add(f"const auto {pairs[name]} = {text};")
        for name, text in pairs.items():
            self.add(f"{name} = {text};")

    def _updates(self, carried: SSAValue, position: int) -> list[SSAValue]:
        """The values that lead from a carried one to its next, if nothing else uses any of them."""
        chain = [carried]
        while (user := only_user(chain[-1])) and not isinstance(carried.type, IndexType):
            place = list(user.operands).index(chain[-1])
            if isinstance(user, scf.YieldOp):
                return chain[1:] if place == position else []
            if isinstance(user, scf.ForOp) and place >= 3:
                chain.append(user.results[place - 3])
            elif user.name in SPELLINGS and user.results[0].type == carried.type:
                chain.append(user.results[0])
            else:
                break
        return []

    def counter(self, value: SSAValue, count: SSAValue, *, is_task: bool = False) -> tuple[str, Text]:
        """A name for a loop's counter, and its count."""
        words = ["task"] if is_task else list("ijklmn")
        return self.name_counter(value, words), self[count]

    def name_counter(self, value: SSAValue, words: Sequence[str]) -> str:
        """The first that no loop around it has. Loops that follow each other may share a name."""
        free = (x for x in words if x not in self._open and (x in self._counters or x not in self.names.taken))
        name = next(free, None) or self.names.fresh(words[-1], numbered=True)
        for names in self._open, self._counters, self.names.taken:
            names.add(name)
        self.texts[value] = Text(name)
        return name

    def scf_for(self, op: scf.ForOp) -> None:
        assert constant_of(op.step) == 1
        (counter, *carried), variables = op.body.block.args, list[str]()
        for position, (value, first, result) in enumerate(zip(carried, op.iter_args, op.results, strict=True)):
            chain = [each for each in self._updates(value, position) if each not in self._in_place]
            chain = chain if len(chain) == len(self._updates(value, position)) else []
            word = _word_of(chain)
            variables.append(name := self._in_place.get(result) or self._declare(word, value, result, self[first]))
            self._in_place |= dict.fromkeys(chain, name)
            self.texts[value] = self.texts[result] = Text(name)
        name, count = self.counter(counter, op.ub)
        with self.braces(f"for (Index {name} = {self[op.lb]}; {name} < {count.within(SUM)}; ++{name})"):
            self.ops(op.body.block.ops)
            self._assign(variables, _yielded(op.body.block))
        self._open.discard(name)

    def scf_while(self, op: scf.WhileOp) -> None:
        before, after = op.before_region.block, op.after_region.block
        holds, *passed = _yielded(before)
        assert passed == list(before.args)
        variables = [self._declare("state", x, x, self[first]) for x, first in zip(passed, op.operands, strict=True)]
        for values in before.args, after.args, op.results:
            self.texts |= zip(values, map(Text, variables), strict=True)
        with self.braces("for (;;)"):
            self.ops(before.ops)
            self.add(f"if ({negation(self[holds])}) break;")
            self.ops(after.ops)
            self._assign(variables, _yielded(after))

    def scf_if(self, op: scf.IfOp) -> None:
        variables = [self._declare("chosen", each, each) for each in op.results]
        self.texts |= zip(op.results, map(Text, variables), strict=True)
        for number, region in enumerate(op.regions):
            if number and not variables and len(list(region.ops)) < 2:
                return
            self.lines[-1:] = [] if number else self.lines[-1:]
            with self.braces("} else" if number else f"if ({self[op.cond]})"):
                self.ops(region.block.ops)
                self._assign(variables, _yielded(region.block))


_ENDS = ".yield", ".terminator", ".condition", "func.return", "scf.reduce"


def _yielded(block: Block) -> Sequence[SSAValue]:
    assert block.last_op is not None
    return block.last_op.operands


def _word_of(chain: Sequence[Any]) -> str:
    """For the variable that these values are written to."""
    if not chain:
        return "state"
    if isinstance(op := chain[-1].owner, scf.ForOp):
        return _word_of([x for x in [_yielded(op.body.block)[chain[-1].index]] if isinstance(x.owner, Operation)])
    return _WORDS.get(op.name.partition(".")[2][:3], "state")
